"""The state machine of a queue pair (IBA 10.3.1 and 11.2.4.2).

A new queue pair is in RESET. In INIT it has a port, and receives may be posted. In RTR (ready to receive) it
knows its peer and executes requests. In RTS (ready to send) it also sends. In SQD (send queue drained) it
begins no new sends, so that its attributes can change safely. SQE (send queue error) follows a failed send on
an unreliable service. ERR follows any other failure, and completes all work with a flush error.

Each transition lists, by the QP's type, the attributes that it requires and those that it also allows.
Any state may go to RESET, and any but RESET to ERR, with no attributes. DC is not in the specification. Its
QPs have the fewer transitions that Linux's mlx5 driver allows them.
"""

from collections.abc import Iterable
from functools import cache

from softhca.transport.codes import QpState, QpType

RC, UC, UD, XRC_INI, XRC_TGT, DCI, DCT = QpType
RESET, INIT, RTR, RTS, SQD, SQE, ERR = QpState

Names = dict[QpType, str]

_CONNECTED = (RC, UC, XRC_INI, XRC_TGT)
_STANDARD = (UD, *_CONNECTED)
_PEER = "av path_mtu dest_qpn rq_psn"
_RETRIES = "timeout retry_cnt rnr_retry max_qp_rd_atomic"
_RESPONDER = "max_dest_rd_atomic min_rnr_timer"
_PATHS = "access_flags alt_path path_mig_state"
_TO_INIT: Names = {
    UD: "pkey_index port qkey",
    DCI: "pkey_index port",
    **dict.fromkeys(_CONNECTED, "pkey_index port access_flags"),
}
_TO_RTS: Names = {
    UD: "cur_state qkey",
    **dict.fromkeys((UC, XRC_INI), f"cur_state {_PATHS}"),
    **dict.fromkeys((RC, XRC_TGT), f"cur_state {_PATHS} min_rnr_timer"),
}

# A transition is open to the types that it names, in either column.
TRANSITIONS: dict[tuple[QpState, QpState], tuple[Names, Names]] = {
    (RESET, INIT): (_TO_INIT | {DCT: "pkey_index port access_flags"}, {}),
    (INIT, INIT): ({}, _TO_INIT),
    (INIT, RTR): (
        {
            **dict.fromkeys((UC, XRC_INI), _PEER),
            **dict.fromkeys((RC, XRC_TGT), f"{_PEER} {_RESPONDER}"),
            DCI: "path_mtu",
            DCT: "av path_mtu min_rnr_timer",
        },
        {
            UD: "pkey_index qkey",
            DCI: "pkey_index av",
            **dict.fromkeys(_CONNECTED, "pkey_index access_flags alt_path"),
        },
    ),
    (RTR, RTS): (
        {
            **dict.fromkeys((UD, UC), "sq_psn"),
            **dict.fromkeys((RC, XRC_INI, DCI), f"sq_psn {_RETRIES}"),
            XRC_TGT: "sq_psn timeout",
        },
        _TO_RTS | {DCI: "min_rnr_timer"},
    ),
    (RTS, RTS): ({}, _TO_RTS | {DCI: "min_rnr_timer"}),
    (RTS, SQD): ({}, dict.fromkeys(_STANDARD, "en_sqd_async_notify")),
    (SQD, RTS): ({}, _TO_RTS),
    (SQD, SQD): (
        {},
        {
            UD: "pkey_index qkey",
            UC: f"pkey_index av {_PATHS}",
            RC: f"pkey_index av {_PATHS} port {_RETRIES} {_RESPONDER}",
            XRC_INI: f"pkey_index av {_PATHS} port {_RETRIES}",
            XRC_TGT: f"pkey_index av {_PATHS} port timeout {_RESPONDER}",
        },
    ),
    (SQE, RTS): ({}, {UD: "cur_state qkey", UC: "cur_state access_flags"}),
    **{(state, RESET): ({}, dict.fromkeys((*_STANDARD, DCI), "")) for state in QpState},
    **{(state, ERR): ({}, dict.fromkeys((*_STANDARD, DCI), "")) for state in QpState if state is not RESET},
}


def flag_names(attributes: Iterable[str]) -> str:
    return ", ".join(f"IBV_QP_{name.upper()}" for name in sorted(attributes))


@cache
def next_states(qp_type: QpType, current: QpState) -> tuple[QpState, ...]:
    return tuple(
        target
        for (origin, target), (required, optional) in TRANSITIONS.items()
        if origin is current and (qp_type in required or qp_type in optional)
    )


@cache
def attributes_of(
    qp_type: QpType, current: QpState, target: QpState
) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that a transition requires, and those that it also allows."""
    required, optional = TRANSITIONS[current, target]
    return frozenset(required.get(qp_type, "").split()), frozenset(optional.get(qp_type, "").split())


def check_transition(qp_type: QpType, current: QpState, target: QpState, given: set[str]) -> None:
    """Raises ValueError, with the cause, unless the table allows this change."""
    if target not in (choices := next_states(qp_type, current)):
        others = f"only to {', '.join(one.name for one in choices)}" if choices else "nor to any other state"
        raise ValueError(f"cannot go from {current.name} to {target.name}, {others}")
    required, optional = attributes_of(qp_type, current, target)
    if missing := required - given:
        problem = f"needs {flag_names(missing)}"
    elif extra := given - required - optional - {"state"}:
        problem = f"does not allow {flag_names(extra)}"
    else:
        return
    raise ValueError(f"{current.name} to {target.name} on {qp_type.name} {problem} in the attribute mask")
