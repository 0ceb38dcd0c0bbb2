"""Ends the rdma_cm connections of a fabric that has peers on the real network.

When a program exits, its kernel sends a disconnect request (DREQ) for each connection, and repeats it until
the peer replies. A real kernel outlives the program, but our fabric ends with it. If the fabric left at once
and the request was lost, the peer would wait for ever.
"""

from collections.abc import Callable

from softhca.daemon.cluster import Cluster
from softhca.host.ib_cm.base import BaseCmId, CmState
from softhca.scheduler import MILLISECOND

# Linux waits 4.3 s for each reply. At that pace, a peer that is gone would hold us up for over a minute.
RESEND_INTERVAL = 200 * MILLISECOND
MAX_ROUNDS = 16
TIME_TO_SEND = 10 * MILLISECOND


def unanswered_disconnects(cluster: Cluster) -> list[BaseCmId]:
    return [
        connection
        for host in cluster.hosts
        if host.cm is not None
        for connection in host.cm.ib_cm_ids()
        if connection.state is CmState.DREQ_SENT
    ]


def finish_disconnects(cluster: Cluster, run_for: Callable[[int], None]) -> None:
    """Programs that still run lose their devices, which disconnects them too."""
    for host in cluster.hosts:
        for device_file in list(host.open_devices):
            if device_file in host.open_devices:  # Closing one may have closed another.
                device_file.close()
    run_for(TIME_TO_SEND)
    for _ in range(MAX_ROUNDS):
        if not unanswered_disconnects(cluster):
            return
        run_for(RESEND_INTERVAL)
        for connection in unanswered_disconnects(cluster):
            connection.on_timeout()
