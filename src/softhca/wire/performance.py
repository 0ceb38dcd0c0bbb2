"""The attributes of performance management (IBA 16.1).

Each node has a performance management agent (PMA), which reports the counters of its ports. A Get reads them,
and a Set clears those whose bits are set in `counter_select`. The layouts declare the counters in the order
of those bits, which agents/pma.py relies on.

Some attributes have no named fields, but a row of 16 counters: one for each service level (SL), or one for
each virtual lane (VL). Bit n selects counter n.
"""

from enum import IntEnum, IntFlag
from typing import Final

from softhca.native import Field
from softhca.wire.layout import Layout, Octets, bits
from softhca.wire.mad import MAD_SIZE, Mad

PMA_CLASS_VERSION: Final = 1
ALL_PORTS: Final = 0xFF
ROW_LENGTH: Final = 16


class PmaAttribute(IntEnum):
    PORT_COUNTERS = 0x12
    PORT_RCV_ERROR_DETAILS = 0x15
    PORT_XMIT_DISCARD_DETAILS = 0x16
    PORT_VL_XMIT_WAIT_COUNTERS = 0x1C
    PORT_COUNTERS_EXTENDED = 0x1D
    SW_PORT_VL_CONGESTION = 0x30
    PORT_XMIT_DATA_SL = 0x36
    PORT_RCV_DATA_SL = 0x37


class PmaCapability(IntFlag):
    ALL_PORT_SELECT = 1 << 8
    EXTENDED_WIDTH = 1 << 9
    XMIT_WAIT = 1 << 12


class PmaMad(Mad, size=MAD_SIZE):
    payload = Octets(64, 192)


class CounterSelection(Layout, size=4):
    port_select = bits(0, 16, 8)
    counter_select = bits(0, 0, 16)


class PortCounters(CounterSelection, size=44):
    symbol_errors = bits(4, 16, 16)
    link_error_recovery = bits(4, 8, 8)
    link_downed = bits(4, 0, 8)
    rcv_errors = bits(8, 16, 16)
    rcv_remote_physical_errors = bits(8, 0, 16)
    rcv_switch_relay_errors = bits(12, 16, 16)
    xmit_discards = bits(12, 0, 16)
    xmit_constraint_errors = bits(16, 24, 8)
    rcv_constraint_errors = bits(16, 16, 8)
    local_link_integrity_errors = bits(16, 4, 4)
    excessive_buffer_overrun_errors = bits(16, 0, 4)
    vl15_dropped = bits(20, 0, 16)
    xmit_data = bits(24, 0, 32)
    rcv_data = bits(28, 0, 32)
    xmit_packets = bits(32, 0, 32)
    rcv_packets = bits(36, 0, 32)
    xmit_wait = bits(40, 0, 32)
    counter_select_2 = bits(16, 8, 8)  # The bits that follow those of counter_select.


class PortCountersExtended(CounterSelection, size=72):
    xmit_data = bits(8, 0, 64)
    rcv_data = bits(16, 0, 64)
    xmit_packets = bits(24, 0, 64)
    rcv_packets = bits(32, 0, 64)
    unicast_xmit_packets = bits(40, 0, 64)
    unicast_rcv_packets = bits(48, 0, 64)
    multicast_xmit_packets = bits(56, 0, 64)
    multicast_rcv_packets = bits(64, 0, 64)


class PortRcvErrorDetails(CounterSelection, size=16):
    """The first three are the causes of `rcv_errors`, and the others those of `rcv_switch_relay_errors`."""

    local_physical_errors = bits(4, 16, 16)
    malformed_packet_errors = bits(4, 0, 16)
    buffer_overrun_errors = bits(8, 16, 16)
    dlid_mapping_errors = bits(8, 0, 16)
    vl_mapping_errors = bits(12, 16, 16)
    looping_errors = bits(12, 0, 16)


class PortXmitDiscardDetails(CounterSelection, size=12):
    """The causes of `xmit_discards`."""

    inactive_discards = bits(4, 16, 16)
    neighbor_mtu_discards = bits(4, 0, 16)
    switch_lifetime_discards = bits(8, 16, 16)
    hoq_lifetime_discards = bits(8, 0, 16)


class LevelCounters(CounterSelection, size=68):
    """PortXmitDataSL and PortRcvDataSL, with 32 bits for each SL."""

    ROW: Final[tuple[Field, ...]] = tuple(bits(4 + 4 * level, 0, 32) for level in range(ROW_LENGTH))


class LaneCounters(CounterSelection, size=36):
    """PortVLXmitWaitCounters and SwPortVLCongestion, with 16 bits for each VL."""

    ROW: Final[tuple[Field, ...]] = tuple(
        bits(4 + 4 * word, lowest, 16) for word in range(ROW_LENGTH // 2) for lowest in (16, 0)
    )
