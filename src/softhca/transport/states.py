"""The state machine of a queue pair (IBA 10.3.1 and 11.2.4.2).

A new queue pair is in RESET. In INIT it has a port, and receives may be posted. In RTR (ready to receive) it
knows its peer and executes requests. In RTS (ready to send) it also sends. In SQD (send queue drained) it
begins no new sends, so that its attributes can change safely. SQE (send queue error) follows a failed send on
an unreliable service. ERR follows any other failure, and completes all work with a flush error.

Each transition lists, by service, the attributes that it requires and those that it also allows.
Any state may go to RESET, and any but RESET to ERR, with no attributes.
"""

from collections.abc import Iterable

from softhca.transport.codes import QpState
from softhca.wire.opcodes import Service

RC, UC, UD = Service.RC, Service.UC, Service.UD
RESET, INIT, RTR, RTS, SQD, SQE, ERR = QpState

_PEER = "av path_mtu dest_qpn rq_psn"
_RETRIES = "timeout retry_cnt rnr_retry max_qp_rd_atomic"
_PATHS = "access_flags alt_path path_mig_state"
_TO_RTS = {UD: "cur_state qkey", UC: f"cur_state {_PATHS}", RC: f"cur_state {_PATHS} min_rnr_timer"}
_TO_INIT = {
    UD: "pkey_index port qkey",
    UC: "pkey_index port access_flags",
    RC: "pkey_index port access_flags",
}

Names = dict[Service, str]
TRANSITIONS: dict[tuple[QpState, QpState], tuple[Names, Names]] = {
    (RESET, INIT): (_TO_INIT, {}),
    (INIT, INIT): ({}, _TO_INIT),
    (INIT, RTR): (
        {UC: _PEER, RC: f"{_PEER} max_dest_rd_atomic min_rnr_timer"},
        {UD: "pkey_index qkey", **dict.fromkeys((UC, RC), "pkey_index access_flags alt_path")},
    ),
    (RTR, RTS): ({UD: "sq_psn", UC: "sq_psn", RC: f"sq_psn {_RETRIES}"}, _TO_RTS),
    (RTS, RTS): ({}, _TO_RTS),
    (RTS, SQD): ({}, dict.fromkeys(Service, "en_sqd_async_notify")),
    (SQD, RTS): ({}, _TO_RTS),
    (SQD, SQD): (
        {},
        {
            UD: "pkey_index qkey",
            UC: f"pkey_index av {_PATHS}",
            RC: f"pkey_index av {_PATHS} port {_RETRIES} max_dest_rd_atomic min_rnr_timer",
        },
    ),
    (SQE, RTS): ({}, {UD: "cur_state qkey", UC: "cur_state access_flags"}),
    **{(state, RESET): ({}, {}) for state in QpState},
    **{(state, ERR): ({}, {}) for state in QpState if state is not RESET},
}


def flag_names(attributes: Iterable[str]) -> str:
    return ", ".join(f"IBV_QP_{name.upper()}" for name in sorted(attributes))


def check_transition(service: Service, current: QpState, target: QpState, given: set[str]) -> None:
    """Raises ValueError, with the cause, unless the specification allows this change."""
    if (current, target) not in TRANSITIONS:
        choices = ", ".join(to.name for origin, to in TRANSITIONS if origin is current)
        raise ValueError(f"cannot go from {current.name} to {target.name}, only to {choices}")
    required, optional = (set(names.get(service, "").split()) for names in TRANSITIONS[current, target])
    step = f"{current.name} to {target.name} on {service.name}"
    if missing := required - given:
        raise ValueError(f"{step} needs {flag_names(missing)} in the attribute mask")
    if extra := given - required - optional - {"state"}:
        raise ValueError(f"{step} does not allow {flag_names(extra)} in the attribute mask")
