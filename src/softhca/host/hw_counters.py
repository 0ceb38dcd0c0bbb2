"""The counters that Linux shows in a port's folder `hw_counters`, and through `rdma statistic`.

Each driver chooses its own. Monitoring tools know those of mlx5, so every adapter here has the ones of mlx5.
"""

from operator import attrgetter

from softhca.verbs import HwCounters
from softhca.verbs.device import Device

# They are in the order in which Linux lists them.
HW_COUNTER_NAMES = (
    *("rx_write_requests", "rx_read_requests", "rx_atomic_requests", "rx_dct_connect", "out_of_buffer"),
    *("out_of_sequence", "duplicate_request", "rnr_nak_retry_err", "packet_seq_err", "implied_nak_seq_err"),
    *("local_ack_timeout_err", "resp_local_length_error", "resp_cqe_error", "req_cqe_error"),
    *("req_remote_invalid_request", "req_remote_access_errors", "resp_remote_access_errors"),
    *("resp_cqe_flush_error", "req_cqe_flush_error", "req_transport_retries_exceeded"),
    "req_rnr_retries_exceeded",
)
# No switch here marks packets as congested, so there is never a congestion notification packet (CNP) either.
CONGESTION_COUNTERS = ("rp_cnp_ignored", "rp_cnp_handled", "np_ecn_marked_roce_packets", "np_cnp_sent")
read_hw_counters = attrgetter(*HW_COUNTER_NAMES)


def by_name(counters: HwCounters) -> dict[str, int]:
    counted = dict(zip(HW_COUNTER_NAMES, read_hw_counters(counters), strict=True))
    return counted | dict.fromkeys(CONGESTION_COUNTERS, 0)


def hw_counters(device: Device, port: int) -> dict[str, int]:
    return by_name(device.hw_counters[port])
