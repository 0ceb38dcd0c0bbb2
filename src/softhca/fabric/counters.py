"""What a port counts: the traffic and errors of its link, and those of the QPs that use it."""

from __future__ import annotations

from enum import Enum
from typing import final


class Loss(Enum):
    """Why a port discards a packet. Each cause names its total in PortCounters, and its own counter."""

    INACTIVE = "xmit_discards", "inactive_discards"
    NEIGHBOR_MTU = "xmit_discards", "neighbor_mtu_discards"
    SWITCH_LIFETIME = "xmit_discards", "switch_lifetime_discards"
    HOQ_LIFETIME = "xmit_discards", "hoq_lifetime_discards"
    PHYSICAL_ERROR = "rcv_errors", "local_physical_errors"
    MALFORMED = "rcv_errors", "malformed_packet_errors"
    DLID_MAPPING = "rcv_switch_relay_errors", "dlid_mapping_errors"
    VL_MAPPING = "rcv_switch_relay_errors", "vl_mapping_errors"
    LOOPING = "rcv_switch_relay_errors", "looping_errors"


@final
class Counters:
    """What tools such as perfquery read from the performance management agent. Data is in 32-bit words."""

    def __init__(self) -> None:
        self.xmit_data = 0
        self.rcv_data = 0
        self.unicast_xmit_packets = 0
        self.unicast_rcv_packets = 0
        self.multicast_xmit_packets = 0
        self.multicast_rcv_packets = 0
        self.xmit_discards = 0
        self.inactive_discards = 0
        self.neighbor_mtu_discards = 0
        self.hoq_lifetime_discards = 0
        self.switch_lifetime_discards = 0
        self.xmit_wait = 0  # The port had a packet, but no credits. A tick is the time of one word.
        self.rcv_errors = 0
        self.local_physical_errors = 0
        self.malformed_packet_errors = 0
        self.buffer_overrun_errors = 0  # It stays zero, because no port sends without credits.
        self.rcv_switch_relay_errors = 0
        self.dlid_mapping_errors = 0
        self.vl_mapping_errors = 0
        self.looping_errors = 0
        self.xmit_constraint_errors = 0  # A switch's port has refused the P_Key of these packets.
        self.rcv_constraint_errors = 0
        self.link_downed = 0
        self.pkey_violations = 0
        self.qkey_violations = 0
        self.mkey_violations = 0
        self.retries = 0  # This counts for the port's RC QPs, and is no counter of the specification.
        self.dropped_mads = 0  # Nor is this: they found no agent, or one whose program had stopped reading.
        self.vl15_dropped = 0  # These packets found no receive on QP0.
        # These count errors of real cables and buffers, so here only a fault raises them.
        self.symbol_errors = 0
        self.link_error_recovery = 0
        self.rcv_remote_physical_errors = 0
        self.local_link_integrity_errors = 0
        self.excessive_buffer_overrun_errors = 0

    @property
    def xmit_packets(self) -> int:
        return self.unicast_xmit_packets + self.multicast_xmit_packets

    @property
    def rcv_packets(self) -> int:
        return self.unicast_rcv_packets + self.multicast_rcv_packets


def count_loss(counters: Counters, loss: Loss, packets: int) -> None:
    for name in loss.value:
        setattr(counters, name, getattr(counters, name) + packets)


@final
class DataByLevel:
    """The words that a port has sent, or received, on each service level (SL).

    Most traffic has SL 0, so that level has a plain integer, and the table is made only when it is needed.
    """

    def __init__(self) -> None:
        self.new_on_level_0 = 0
        self.words: dict[int, int] | None = None

    def add(self, level: int, words: int) -> None:
        if level == 0:
            self.new_on_level_0 += words
        else:
            table = self.table()
            table[level] = table.get(level, 0) + words

    def table(self) -> dict[int, int]:
        """Brings the table up to date. The caller may clear its entries."""
        if self.words is None:
            self.words = {}
        if self.new_on_level_0:
            self.words[0] = self.words.get(0, 0) + self.new_on_level_0
            self.new_on_level_0 = 0
        return self.words


@final
class HwCounters:
    """What the transport layer counts for all QPs of a port, under the names of Linux's mlx5 driver.

    The specification has no such counters. In the names, `req` is the requester and `resp` the responder.
    docs/faults.md says what each one counts.
    """

    def __init__(self) -> None:
        self.rx_write_requests = 0
        self.rx_read_requests = 0
        self.rx_atomic_requests = 0
        self.rx_dct_connect = 0
        self.out_of_buffer = 0
        self.out_of_sequence = 0
        self.duplicate_request = 0
        # These four leave out the event at which the retries run out. The last two below count that one.
        self.rnr_nak_retry_err = 0
        self.packet_seq_err = 0
        self.implied_nak_seq_err = 0
        self.local_ack_timeout_err = 0
        self.resp_local_length_error = 0
        self.resp_cqe_error = 0
        self.req_cqe_error = 0
        self.req_remote_invalid_request = 0
        self.req_remote_access_errors = 0
        self.resp_remote_access_errors = 0
        self.resp_cqe_flush_error = 0
        self.req_cqe_flush_error = 0
        self.req_transport_retries_exceeded = 0
        self.req_rnr_retries_exceeded = 0
