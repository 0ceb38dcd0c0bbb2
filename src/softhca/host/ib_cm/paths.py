"""Converts between a path record and the path in a connection request (REQ).

Only the client asks the subnet administrator for a path. It copies the path into its REQ, and the server
swaps the two ends to get its own path back to the client.
"""

from softhca.mad.messages import MadAddress
from softhca.wire.cm import Req, RequestPath
from softhca.wire.headers import PERMISSIVE_LID
from softhca.wire.sa import EXACT, PathRecord

SAME_FIELDS = ("flow_label", "rate", "traffic_class", "hop_limit", "sl")
MAX_ACK_TIMEOUT = (1 << RequestPath.ack_timeout.width) - 1


def exact_path(**values: int | bytes) -> PathRecord:
    """A record of one reversible path, whose MTU, rate and packet lifetime are exactly those given."""
    return PathRecord(is_reversible=True, path_count=1, **EXACT, **values)


def ack_timeout(lifetime: int, ack_delay: int) -> int:
    """How long a queue pair waits for an ACK: two packet lifetimes, plus the adapter's delay (IBA 12.7.34).

    All three times are exponents of two. So adding 1 doubles the lifetime, and the sum is rounded: it is the
    longer time, or twice that if the shorter one is at least half as long.
    """
    shorter, longer = sorted((lifetime + 1, ack_delay))
    return min(longer + (shorter >= longer - 1), MAX_ACK_TIMEOUT)


def write_path(request: Req, path: PathRecord, ack_delay: int) -> None:
    is_local = path.hop_limit <= 1  # A local identifier (LID) means nothing beyond a router.
    request.pkey, request.mtu = path.pkey, path.mtu
    request.path = RequestPath(
        local_lid=path.slid if is_local else PERMISSIVE_LID,
        remote_lid=path.dlid if is_local else PERMISSIVE_LID,
        local_gid=path.sgid,
        remote_gid=path.dgid,
        is_subnet_local=is_local,
        ack_timeout=ack_timeout(path.lifetime, ack_delay),
        **{name: getattr(path, name) for name in SAME_FIELDS},
    )


def reverse_path(request: Req, peer: MadAddress, own_lid: int) -> PathRecord:
    """The server's path to the client. Where the REQ gives no LIDs, those of its own packet are used."""
    forward = request.path
    return exact_path(
        service_id=request.service_id,
        sgid=forward.remote_gid,
        dgid=forward.local_gid,
        slid=own_lid | peer.path_bits if forward.remote_lid == PERMISSIVE_LID else forward.remote_lid,
        dlid=peer.lid if forward.local_lid == PERMISSIVE_LID else forward.local_lid,
        pkey=request.pkey,
        mtu=request.mtu,
        lifetime=max(forward.ack_timeout - 1, 0),
        **{name: getattr(forward, name) for name in SAME_FIELDS},
    )
