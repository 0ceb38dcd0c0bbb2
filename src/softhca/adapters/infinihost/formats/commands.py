"""Firmware commands, their status codes, and the mailboxes of the commands that set the card up.

The names are those of the card's manual. SW2HW hands an object from software to hardware, and HW2SW takes it
back. FA is the firmware area, ICM the context memory, LAM and DDR the card's own memory, MGM a multicast
group, and IB a port.
"""

from enum import IntEnum
from typing import Final

from softhca.wire.headers import WORD_SIZE
from softhca.wire.layout import Layout, Octets, bits
from softhca.wire.mad import MAD_SIZE

MAILBOX_SIZE: Final = 4096
UNMAP_EVENTS: Final = 1 << 31  # in MAP_EQ's modifier
REPORT_DRAINED: Final = 1 << 31  # in RTS2SQD_QP's modifier
NO_OUTPUT: Final = 1  # opcode modifiers of the commands that take something back from the card
FROM_ANY_STATE: Final = 2
IGNORE_M_KEY: Final = 1  # opcode modifiers of MAD_IFC
IGNORE_B_KEY: Final = 2
HAS_SENDER: Final = 4
SENDER_SHIFT: Final = 16
SPECIAL_PORTS: Final = 2  # CONF_SPECIAL_QP reserves this many indexes, even on a card with one port.


class HcrOpcode(IntEnum):
    SYS_EN = 0x01
    SYS_DIS = 0x02
    QUERY_DEV_LIM = 0x03
    QUERY_FW = 0x04
    QUERY_DDR = 0x05
    QUERY_ADAPTER = 0x06
    INIT_HCA = 0x07
    CLOSE_HCA = 0x08
    INIT_IB = 0x09
    CLOSE_IB = 0x0A
    QUERY_HCA = 0x0B
    SET_IB = 0x0C
    SW2HW_MPT = 0x0D
    QUERY_MPT = 0x0E
    HW2SW_MPT = 0x0F
    WRITE_MTT = 0x11
    MAP_EQ = 0x12
    SW2HW_EQ = 0x13
    HW2SW_EQ = 0x14
    QUERY_EQ = 0x15
    SW2HW_CQ = 0x16
    HW2SW_CQ = 0x17
    QUERY_CQ = 0x18
    RST2INIT_QP = 0x19
    INIT2RTR_QP = 0x1A
    RTR2RTS_QP = 0x1B
    RTS2RTS_QP = 0x1C
    SQERR2RTS_QP = 0x1D
    TO_ERR_QP = 0x1E
    RTS2SQD_QP = 0x1F
    SQD2RTS_QP = 0x20
    TO_RST_QP = 0x21
    QUERY_QP = 0x22
    CONF_SPECIAL_QP = 0x23
    MAD_IFC = 0x24
    READ_MGM = 0x25
    WRITE_MGM = 0x26
    MGID_HASH = 0x27
    RESIZE_CQ = 0x2C
    INIT2INIT_QP = 0x2D
    SYNC_TPT = 0x2F
    NOP = 0x31
    SW2HW_SRQ = 0x35
    HW2SW_SRQ = 0x36
    QUERY_SRQ = 0x37
    SQD2SQD_QP = 0x38
    ARM_SRQ = 0x40
    RUN_FW = 0xFF6
    DISABLE_LAM = 0xFF7
    ENABLE_LAM = 0xFF8
    UNMAP_ICM = 0xFF9
    MAP_ICM = 0xFFA
    UNMAP_ICM_AUX = 0xFFB
    MAP_ICM_AUX = 0xFFC
    SET_ICM_SIZE = 0xFFD
    UNMAP_FA = 0xFFE
    MAP_FA = 0xFFF


class CommandStatus(IntEnum):
    OK = 0x00
    INTERNAL_ERR = 0x01
    BAD_OP = 0x02
    BAD_PARAM = 0x03
    BAD_SYS_STATE = 0x04
    BAD_RESOURCE = 0x05
    RESOURCE_BUSY = 0x06
    EXCEED_LIM = 0x08
    BAD_RES_STATE = 0x09
    BAD_INDEX = 0x0A
    BAD_QP_STATE = 0x10
    LAM_NOT_PRESENT = 0x22
    BAD_PKT = 0x30
    BAD_SIZE = 0x40


class FirmwareInfo(Layout, size=0x100):
    """Reply to QUERY_FW. Its addresses are on the bus, inside BAR 0."""

    pages = bits(0x00, 16, 16)
    major = bits(0x00, 0, 16)
    subminor = bits(0x04, 16, 16)
    minor = bits(0x04, 0, 16)
    log_max_commands = bits(0x0C, 0, 8)
    error_buffer = bits(0x30, 0, 64)
    error_words = bits(0x38, 0, 32)


class ArbelFirmware(FirmwareInfo, size=0x100):
    clear_interrupt = bits(0x20, 0, 64)
    eq_arm = bits(0x40, 0, 64)
    eq_set_ci = bits(0x48, 0, 64)


class TavorFirmware(FirmwareInfo, size=0x100):
    """The firmware takes this part of the card's memory."""

    start = bits(0x20, 0, 64)
    end = bits(0x28, 0, 64)


class Ddr(Layout, size=0x100):
    """Reply to QUERY_DDR: the bus addresses of a Tavor's own memory."""

    start = bits(0x00, 0, 64)
    end = bits(0x08, 0, 64)


class AdapterInfo(Layout, size=0x100):
    """Reply to QUERY_ADAPTER. Each word of the board's id has its bytes reversed."""

    vendor_id = bits(0x00, 0, 32)
    device_id = bits(0x04, 0, 32)
    revision = bits(0x08, 0, 32)
    inta_pin = bits(0x10, 24, 8)
    board_id = Octets(0xF0, 16)


def swap_words(data: bytes) -> bytes:
    return b"".join(
        data[at : at + WORD_SIZE].ljust(WORD_SIZE, b"\0")[::-1] for at in range(0, len(data), WORD_SIZE)
    )


class PageMapping(Layout, size=16):
    """An entry for MAP_FA, MAP_ICM_AUX or MAP_ICM: 2 ** log_pages pages."""

    icm_page = bits(0, 12, 52)
    bus_page = bits(8, 12, 52)
    log_pages = bits(12, 0, 6)


class InitHca(Layout, size=0x200):
    """Input of INIT_HCA: where each table is. The low bits of a base hold the logarithm of its size."""

    checks_av_port = bits(0x14, 0, 1)
    is_big_endian = bits(0x14, 1, 1)
    qpc_base = bits(0x30, 0, 64)
    log_qps = bits(0x34, 0, 5)
    srqc_base = bits(0x48, 0, 64)
    log_srqs = bits(0x4C, 0, 5)
    cqc_base = bits(0x50, 0, 64)
    log_cqs = bits(0x54, 0, 5)
    eqpc_base = bits(0x60, 0, 64)
    eqc_base = bits(0x80, 0, 64)
    log_eqs = bits(0x84, 0, 4)
    rdb_base = bits(0x90, 0, 64)
    mc_base = bits(0xC0, 0, 64)
    log_mc_entry_size = bits(0xD0, 0, 16)
    mc_hash_size = bits(0xD4, 0, 17)
    log_mc_entries = bits(0xD8, 0, 5)
    mpt_base = bits(0xF0, 0, 64)
    log_mpts = bits(0xF8, 0, 6)
    mtt_base = bits(0x100, 0, 64)
    log_uarc_pages = bits(0x128, 16, 8)
    log_uars = bits(0x128, 8, 8)
    log_uar_pages = bits(0x128, 0, 8)
    uar_scratch_base = bits(0x130, 0, 64)
    uarc_base = bits(0x138, 0, 64)


class InitIb(Layout, size=0x38):
    """Input of INIT_IB, which opens a port."""

    sets_system_guid = bits(0x00, 18, 1)
    sets_node_guid = bits(0x00, 17, 1)
    sets_port_guid = bits(0x00, 16, 1)
    mtu_cap = bits(0x00, 12, 4)
    width_cap = bits(0x00, 8, 4)
    vl_cap = bits(0x00, 4, 4)
    gids = bits(0x04, 0, 16)
    pkeys = bits(0x08, 0, 16)
    port_guid = Octets(0x10, 8)
    node_guid = bits(0x18, 0, 64)
    system_guid = bits(0x20, 0, 64)


class SetIb(Layout, size=0x40):
    """Input of SET_IB, which changes an open port."""

    sets_system_guid = bits(0x00, 18, 1)
    resets_qkey_counter = bits(0x00, 0, 1)
    capabilities = bits(0x04, 0, 32)
    system_guid = bits(0x08, 0, 64)


class MadBox(Layout, size=MAD_SIZE):
    """Input and reply of MAD_IFC: one management datagram."""

    mad = Octets(0, MAD_SIZE)


class MttHeader(Layout, size=16):
    """Input of WRITE_MTT: where the entries that follow it are to go."""

    address = bits(0, 0, 64)


class Mgid(Layout, size=16):
    """Input of MGID_HASH: the address of a multicast group."""

    gid = Octets(0, 16)
