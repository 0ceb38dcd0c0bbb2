"""The attributes that describe each kind of object, apart from its number and its owner.

Each function takes the port that the request asks about, if any, and returns None for an object of another
port. Linux shows the keys of memory regions only to an administrator, so they are left out.
"""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import TYPE_CHECKING

from softhca.host.netlink.rdma import abi
from softhca.host.netlink.rdma.owners import OwnedObject
from softhca.host.uverbs.abi import SrqType
from softhca.host.uverbs.qp import USER_TYPES
from softhca.verbs import RECEIVING_TYPES, SENDING_TYPES, SERVICE_RULES, QpState
from softhca.verbs.objects import MemoryRegion, ProtectionDomain, Resource, UserContext
from softhca.verbs.qp import VerbsQp
from softhca.verbs.queues import VerbsCq, VerbsSrq
from softhca.verbs.xrc import is_xrc_srq

if TYPE_CHECKING:  # rdma_cm is imported on first use.
    from softhca.host.rdma_cm.cm_id import RdmaCmId

POLLED_BY_WORKQUEUE = 2  # A kernel user polls its completion queue in a task, as in a Linux workqueue.
MAX_QP_RANGES = 128  # With more, the entry of an SRQ might not fit into a datagram.
SOCKADDR_STORAGE_SIZE = 128
# The names of Linux's `enum rdma_cm_state`, in the order of their values
CM_STATES = (
    *("IDLE", "ADDR_QUERY", "ADDR_RESOLVED", "ROUTE_QUERY", "ROUTE_RESOLVED", "CONNECT", "DISCONNECT"),
    *("ADDR_BOUND", "LISTEN", "DEVICE_REMOVAL", "DESTROYING"),
)


def name_context(owned: OwnedObject[ProtectionDomain] | OwnedObject[VerbsCq]) -> bytes:
    return b"" if owned.context is None else abi.RES_CTXN(owned.context.serial)


def name_pd(resource: Resource) -> bytes:
    return b"".join(abi.RES_PDN(used.serial) for used in resource.uses if isinstance(used, ProtectionDomain))


def count_uses(resource: Resource) -> bytes:
    """A queue pair that has one completion queue for both its sends and its receives uses it twice."""
    return abi.RES_USECNT(sum(user.uses.count(resource) for user in resource.users))


def describe_context(owned: OwnedObject[UserContext], port: int | None) -> bytes:
    """A context has only its number and its owner."""
    return b""


def describe_pd(owned: OwnedObject[ProtectionDomain], port: int | None) -> bytes:
    return count_uses(owned.subject) + name_context(owned)


def describe_mr(owned: OwnedObject[MemoryRegion], port: int | None) -> bytes:
    return abi.RES_MRLEN(owned.subject.length) + name_pd(owned.subject)


def describe_cq(owned: OwnedObject[VerbsCq], port: int | None) -> bytes:
    cq = owned.subject
    poller = abi.RES_POLL_CTX(POLLED_BY_WORKQUEUE) if owned.belongs_to_kernel else name_context(owned)
    return abi.RES_CQE(cq.entries) + count_uses(cq) + abi.DEV_DIM(False) + poller


def describe_qp_ranges(numbers: list[int]) -> Iterator[bytes]:
    """An entry for each run of consecutive numbers."""
    for _, run in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        yield abi.RES_QP_ENTRY(
            abi.MIN_RANGE(first) + abi.MAX_RANGE(rest[-1]) if rest else abi.RES_LQPN(first)
        )


def describe_srq(owned: OwnedObject[VerbsSrq], port: int | None) -> bytes:
    srq = owned.subject
    ranges = describe_qp_ranges([user.number for user in srq.users if isinstance(user, VerbsQp)])
    cq = b"".join(abi.RES_CQN(used.serial) for used in srq.uses if isinstance(used, VerbsCq))
    srq_type = SrqType.XRC if is_xrc_srq(srq) else SrqType.BASIC
    return abi.RES_TYPE(srq_type) + name_pd(srq) + cq + abi.RES_QP(*islice(ranges, MAX_QP_RANGES))


def describe_qp(owned: OwnedObject[VerbsQp], port: int | None) -> bytes | None:
    qp = owned.subject
    present, qp_type, special = qp.query(), qp.init.type, qp.init.special
    # A queue pair gets its port on the way out of the state RESET.
    own_port = None if present.state is QpState.RESET else present.port
    if port not in (None, own_port):
        return None
    parts = [
        # The types of the special queue pairs, SMI and GSI, have the same values as their numbers.
        abi.RES_TYPE(USER_TYPES[qp_type] if special is None else special.number),
        abi.RES_STATE(present.state or QpState.RESET),
        abi.RES_SQ_PSN(present.sq_psn or 0),
    ]
    if own_port:
        parts.append(abi.PORT_INDEX(own_port))
    if SERVICE_RULES[qp_type].has_fixed_peer:
        parts += [abi.RES_RQPN(present.dest_qpn or 0), abi.RES_RQ_PSN(present.rq_psn or 0)]
        parts.append(abi.RES_PATH_MIG_STATE(present.path_mig_state or 0))
    if not owned.belongs_to_kernel:
        parts.append(name_pd(qp))
    return b"".join(parts)


def describe_cm_id(owned: "OwnedObject[RdmaCmId]", port: int | None) -> bytes | None:
    from softhca.host.ib_cm.connection import IbCmId
    from softhca.wire.cm import sender_qpn

    cm_id = owned.subject
    own_port = None if cm_id.interface is None else cm_id.interface.number
    if port not in (None, own_port):
        return None
    parts = [abi.RES_PS(cm_id.space), abi.RES_STATE(CM_STATES.index(cm_id.state.name))]
    if own_port is not None:
        parts.append(abi.PORT_INDEX(own_port))
    if isinstance(cm_id.ib_id, IbCmId) and cm_id.ib_id.local is not None:
        types = SENDING_TYPES if cm_id.ib_id.local is cm_id.ib_id.request else RECEIVING_TYPES
        parts += [abi.RES_LQPN(sender_qpn(cm_id.ib_id.local)), abi.RES_TYPE(types[cm_id.service])]
    for attribute, endpoint in ((abi.RES_SRC_ADDR, cm_id.source), (abi.RES_DST_ADDR, cm_id.destination)):
        if endpoint is not None:
            parts.append(attribute(bytes(endpoint).ljust(SOCKADDR_STORAGE_SIZE, b"\0")))
    return b"".join(parts)
