"""A path record, to and from the form that it has in a REQ."""

from softhca.mad.messages import MadAddress
from softhca.wire.cm import Req, RequestPath
from softhca.wire.headers import PERMISSIVE_LID
from softhca.wire.sa import EXACT, PathRecord

SAME_FIELDS = ("flow_label", "rate", "traffic_class", "hop_limit", "sl")
MAX_TIMEOUT = 31


def exact_path(**values: int | bytes) -> PathRecord:
    return PathRecord(is_reversible=True, path_count=1, **EXACT, **values)


def ack_timeout(lifetime: int, ack_delay: int) -> int:
    """A round trip and the adapter's delay, all as powers of two (IBA 12.7.34)."""
    shorter, longer = sorted((lifetime + 1, ack_delay))
    return min(longer + (shorter >= longer - 1), MAX_TIMEOUT)


def offer_path(request: Req, path: PathRecord, ack_delay: int) -> None:
    is_local = path.hop_limit <= 1  # LIDs mean nothing beyond a router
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


def path_back(request: Req, peer: MadAddress, own_lid: int) -> PathRecord:
    offered = request.path
    return exact_path(
        service_id=request.service_id,
        sgid=offered.remote_gid,
        dgid=offered.local_gid,
        slid=own_lid | peer.path_bits if offered.remote_lid == PERMISSIVE_LID else offered.remote_lid,
        dlid=peer.lid if offered.local_lid == PERMISSIVE_LID else offered.local_lid,
        pkey=request.pkey,
        mtu=request.mtu,
        lifetime=max(offered.ack_timeout - 1, 0),
        **{name: getattr(offered, name) for name in SAME_FIELDS},
    )
