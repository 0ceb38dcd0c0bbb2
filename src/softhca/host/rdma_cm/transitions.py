"""The attributes that take an id's QP to its next state. librdmacm asks for them, and modifies the QP."""

from typing import Any

from softhca.host.ib_cm.connection import Connection
from softhca.host.rdma_cm.abi import QpResponse
from softhca.host.rdma_cm.dialogue import Dialogue
from softhca.host.rdma_cm.identifier import Identifier
from softhca.host.uverbs.addresses import write_ah_attributes
from softhca.host.uverbs.qp import MASK_BITS
from softhca.verbs import Access, QpState
from softhca.verbs.errors import invalid
from softhca.wire.cm import Rep, Req
from softhca.wire.opcodes import Service

LONGEST_RNR_TIMER = 0  # 655 ms, as Linux gives


def limits(connection: Connection) -> tuple[int, int]:
    """How many READs and atomics we answer, and how many we start. Once there is a REP, it decides."""
    ours, theirs = connection.ours, connection.theirs
    if ours is not None and not isinstance(theirs, Rep):
        return ours.responder_resources, ours.initiator_depth
    assert theirs is not None
    return theirs.initiator_depth, theirs.responder_resources


def to_init(identifier: Identifier) -> dict[str, Any]:
    interface = identifier.require_interface()
    pkey = interface.pkey if identifier.path is None else identifier.path.pkey
    values = {"port": interface.number, "pkey_index": interface.pkey_index(pkey)}
    if identifier.service is Service.UD:
        return values | {"qkey": identifier.qkey}
    if identifier.dialogue is None:
        return values | {"access_flags": 0}
    fetches = Access.REMOTE_READ | Access.REMOTE_ATOMIC if limits(identifier.dialogue.connection)[0] else 0
    return values | {"access_flags": Access.REMOTE_WRITE | fetches}


def met(identifier: Identifier) -> tuple[Dialogue, Req | Rep]:
    if identifier.dialogue is None or identifier.dialogue.connection.theirs is None:
        raise invalid("the id has not heard from its peer yet")
    return identifier.dialogue, identifier.dialogue.connection.theirs


def to_rtr(identifier: Identifier) -> dict[str, Any]:
    dialogue, theirs = met(identifier)
    assert identifier.path is not None
    values = {
        "av": write_ah_attributes(identifier.require_interface().address_vector(identifier.path)),
        "path_mtu": identifier.path.mtu,
        "dest_qpn": theirs.qpn,
        "rq_psn": identifier.starting_psn,
    }
    if identifier.service is Service.RC:
        values |= {"max_dest_rd_atomic": limits(dialogue.connection)[0], "min_rnr_timer": LONGEST_RNR_TIMER}
    return values


def to_rts(identifier: Identifier) -> dict[str, Any]:
    dialogue, theirs = met(identifier)
    request = dialogue.connection.request
    values = {"sq_psn": theirs.starting_psn}
    if identifier.service is Service.RC:
        values |= {
            "timeout": request.path.ack_timeout if identifier.ack_timeout is None else identifier.ack_timeout,
            "retry_cnt": request.retry_count,
            "rnr_retry": theirs.rnr_retry_count,
            "max_qp_rd_atomic": limits(dialogue.connection)[1],
        }
    return values


TRANSITIONS = {QpState.INIT.value: to_init, QpState.RTR.value: to_rtr, QpState.RTS.value: to_rts}


def attributes_for(identifier: Identifier, state: int) -> QpResponse:
    transition = to_init if identifier.service is Service.UD else TRANSITIONS.get(state)
    if transition is None:
        raise invalid(f"qp_state is {state}, expected INIT, RTR or RTS")
    values = transition(identifier) | {"state": state}
    return QpResponse(mask=sum(MASK_BITS[name] for name in values), **values)
