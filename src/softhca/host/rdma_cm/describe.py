"""Puts the events of rdma_cm into words, for `--trace=cm`."""

from errno import errorcode

from softhca.host.ib_cm.describe import describe_gid, name_of
from softhca.host.rdma_cm.abi import DatagramParameters, RdmaCmEventType
from softhca.host.rdma_cm.channel import RdmaCmEvent
from softhca.host.rdma_cm.cm_id import RdmaCmId
from softhca.host.rdma_cm.multicast import Membership
from softhca.wire.cm import RejectReason, SidrStatus
from softhca.wire.headers import MTU_BY_CODE
from softhca.wire.opcodes import Service
from softhca.wire.sa import PathRecord


def describe_path(path: PathRecord) -> str:
    """A path on RoCE has no LIDs."""
    if path.dlid:
        ends = f"from LID {path.slid} to LID {path.dlid}, SL {path.sl}"
    else:
        ends = f"from {describe_gid(path.sgid)} to {describe_gid(path.dgid)}"
    return f"the path is {ends}, MTU {MTU_BY_CODE.get(path.mtu, 'invalid')}"


def describe_outcome(event: RdmaCmEvent[RdmaCmId]) -> str:
    cm_id = event.owner
    if event.status < 0:
        return f"status {errorcode[-event.status]}"
    match event.type:
        case RdmaCmEventType.ADDR_RESOLVED if cm_id.destination is not None:
            return f"{cm_id.destination.host} has {describe_gid(cm_id.dgid)}"
        case RdmaCmEventType.ROUTE_RESOLVED if cm_id.path is not None:
            return describe_path(cm_id.path)
        case RdmaCmEventType.CONNECT_REQUEST if event.new_id is not None:
            return f"{event.new_id.destination} wants to connect, and gets rdma_cm id {event.new_id.handle}"
        case RdmaCmEventType.CONNECT_RESPONSE:
            return f"{cm_id.destination} has accepted"
        case RdmaCmEventType.ESTABLISHED if cm_id.service is Service.UD:
            peer = DatagramParameters.parse(event.parameters)
            return f"{cm_id.destination} takes datagrams at QPN {peer.qpn:#x} with Q_Key {peer.qkey:#x}"
        case RdmaCmEventType.ESTABLISHED:
            return f"connected to {cm_id.destination}"
        case RdmaCmEventType.DISCONNECTED:
            return f"the connection to {cm_id.destination} has ended"
        case RdmaCmEventType.REJECTED:
            return f"reason {name_of(RejectReason, event.status)}"
        case RdmaCmEventType.UNREACHABLE:
            return f"status {name_of(SidrStatus, event.status)}"
        case RdmaCmEventType.MULTICAST_JOIN if isinstance(event.membership, Membership):
            return f"member of the group {event.membership.group.host}"
        case RdmaCmEventType.TIMEWAIT_EXIT:
            return "the QP can be used again"
    return ""


def describe_event(event: RdmaCmEvent[RdmaCmId]) -> str:
    head, outcome = f"rdma_cm id {event.owner.handle}: event {event.type.name}", describe_outcome(event)
    return f"{head}: {outcome}" if outcome else head
