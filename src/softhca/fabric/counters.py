"""What a port counts. Tools such as perfquery read these through the performance management agent."""

from __future__ import annotations

from typing import final


@final
class Counters:
    """Data is counted in 32-bit words, as the performance manager reports it."""

    def __init__(self) -> None:
        self.xmit_data = 0
        self.rcv_data = 0
        self.unicast_xmit_packets = 0
        self.unicast_rcv_packets = 0
        self.multicast_xmit_packets = 0
        self.multicast_rcv_packets = 0
        self.xmit_discards = 0
        self.rcv_errors = 0
        self.rcv_switch_relay_errors = 0
        self.link_downed = 0
        self.pkey_violations = 0
        self.qkey_violations = 0
        self.mkey_violations = 0
        self.retries = 0  # This counts for the port's RC QPs, and is no counter of the specification.
        # These count errors of real cables and buffers, so here only a fault raises them.
        self.symbol_errors = 0
        self.link_error_recovery = 0
        self.rcv_remote_physical_errors = 0
        self.xmit_constraint_errors = 0
        self.rcv_constraint_errors = 0
        self.local_link_integrity_errors = 0
        self.excessive_buffer_overrun_errors = 0
        self.vl15_dropped = 0
        self.xmit_wait = 0

    @property
    def xmit_packets(self) -> int:
        return self.unicast_xmit_packets + self.multicast_xmit_packets

    @property
    def rcv_packets(self) -> int:
        return self.unicast_rcv_packets + self.multicast_rcv_packets
