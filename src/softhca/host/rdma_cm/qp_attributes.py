"""The attributes that take an id's queue pair (QP) to each of its states.

librdmacm asks for them (`rdma_init_qp_attr`), and passes them to `ibv_modify_qp`. This is where the values
that the connection request (REQ) and its reply (REP) have carried reach the QP. The state INIT needs only the
local port. "Ready to receive" (RTR) needs the path and the peer's QP number, and "ready to send" (RTS) needs
the packet sequence number that the peer expects, and the limits of retries.
"""

from typing import Any, NamedTuple

from softhca.host.ib_cm.connection import IbCmId
from softhca.host.rdma_cm.abi import InitQpAttrResponse
from softhca.host.rdma_cm.cm_id import RdmaCmId
from softhca.host.uverbs.addresses import write_ah_attributes
from softhca.host.uverbs.qp import MASK_BITS
from softhca.verbs import Access, QpState
from softhca.verbs.errors import invalid
from softhca.wire.cm import Rep, Req, sender_qpn
from softhca.wire.opcodes import Service

RELIABLE = (Service.RC, Service.XRC)  # Each end of XRC ignores the attributes that are for the other.
LONGEST_RNR_TIMER = 0  # The code for a wait of 655 ms after "receiver not ready", which Linux gives too.


class ReadLimits(NamedTuple):
    """How many READs and atomics our QP serves at once, and how many of its own it may have outstanding."""

    responder_resources: int
    initiator_depth: int


def read_limits(connection: IbCmId) -> ReadLimits:
    """The REQ proposes the limits. Once there is a REP, that decides them for both sides."""
    local, remote = connection.local, connection.remote
    if local is not None and not isinstance(remote, Rep):
        return ReadLimits(local.responder_resources, local.initiator_depth)
    assert remote is not None
    return ReadLimits(remote.initiator_depth, remote.responder_resources)


def require_remote(cm_id: RdmaCmId) -> tuple[IbCmId, Req | Rep]:
    """The id's connection, and the message in which the peer has described its QP."""
    if not isinstance(connection := cm_id.ib_id, IbCmId) or connection.remote is None:
        raise invalid("the id has not heard from its peer yet")
    return connection, connection.remote


def init_attributes(cm_id: RdmaCmId) -> dict[str, Any]:
    interface = cm_id.require_interface()
    pkey = interface.pkey if cm_id.path is None else cm_id.path.pkey
    values = {"port": interface.number, "pkey_index": interface.pkey_index(pkey)}
    if cm_id.service is Service.UD:
        return values | {"qkey": cm_id.qkey}
    if cm_id.ib_id is None:
        return values | {"access_flags": 0}
    serves_reads = read_limits(cm_id.require_connection()).responder_resources > 0
    read_access = Access.REMOTE_READ | Access.REMOTE_ATOMIC if serves_reads else 0
    return values | {"access_flags": Access.REMOTE_WRITE | read_access}


def rtr_attributes(cm_id: RdmaCmId) -> dict[str, Any]:
    connection, remote = require_remote(cm_id)
    assert cm_id.path is not None
    values = {
        "av": write_ah_attributes(cm_id.require_interface().address_vector(cm_id.path)),
        "path_mtu": cm_id.path.mtu,
        "dest_qpn": sender_qpn(remote),
        "rq_psn": cm_id.starting_psn,
    }
    if cm_id.service in RELIABLE:
        values |= {
            "max_dest_rd_atomic": read_limits(connection).responder_resources,
            "min_rnr_timer": LONGEST_RNR_TIMER,
        }
    return values


def rts_attributes(cm_id: RdmaCmId) -> dict[str, Any]:
    connection, remote = require_remote(cm_id)
    req = connection.request
    values = {"sq_psn": remote.starting_psn}
    if cm_id.service in RELIABLE:
        values |= {
            "timeout": req.path.ack_timeout if cm_id.ack_timeout is None else cm_id.ack_timeout,
            "retry_cnt": req.retry_count,
            "rnr_retry": remote.rnr_retry_count,
            "max_qp_rd_atomic": read_limits(connection).initiator_depth,
        }
    return values


ATTRIBUTES_BY_STATE = {
    QpState.INIT.value: init_attributes,
    QpState.RTR.value: rtr_attributes,
    QpState.RTS.value: rts_attributes,
}


def attributes_for(cm_id: RdmaCmId, state: int) -> InitQpAttrResponse:
    """A datagram QP has no peer, so it gets the attributes of INIT for whichever state is asked."""
    attributes = init_attributes if cm_id.service is Service.UD else ATTRIBUTES_BY_STATE.get(state)
    if attributes is None:
        raise invalid(f"qp_state is {state}, expected INIT, RTR or RTS")
    values = attributes(cm_id) | {"state": state}
    return InitQpAttrResponse(mask=sum(MASK_BITS[name] for name in values), **values)
