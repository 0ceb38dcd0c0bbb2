"""Says what is wrong with a link or a switch, for `softhca status`, `top` and `draw`."""

from operator import attrgetter

from softhca.daemon.link_faults import LinkFaults
from softhca.fabric.faults import CableAction
from softhca.fabric.link import Link
from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.fabric.rates import Speed, Width
from softhca.fabric.switch import Switch

# PortXmitWait is not among them, because a busy link waits without any error.
ERROR_COUNTERS = (
    *("symbol_errors", "link_error_recovery", "link_downed", "rcv_errors", "rcv_remote_physical_errors"),
    *("rcv_switch_relay_errors", "xmit_discards", "hoq_lifetime_discards", "switch_lifetime_discards"),
    *("xmit_constraint_errors", "rcv_constraint_errors", "local_link_integrity_errors"),
    *("excessive_buffer_overrun_errors", "vl15_dropped", "pkey_violations", "qkey_violations"),
    "mkey_violations",
)
read_errors = attrgetter(*ERROR_COUNTERS)


def errors_of(port: Port) -> dict[str, int]:
    """The error counters that are not 0. That a link which is down has gone down once is left out."""
    values = read_errors(port.counters)
    if not any(values):
        return {}
    errors = {name: value for name, value in zip(ERROR_COUNTERS, values, strict=True) if value}
    if port.state is PortState.DOWN and port.counters.link_downed == 1:
        del errors["link_downed"]
    return errors


def best_rate(link: Link, faults: LinkFaults) -> tuple[Width, Speed]:
    """What the ends of a link allow.

    A topology file has only the rate at which each link ran. So a port is taken to allow the speed of its
    node's fastest link, and 1X is taken for a 4X link that has lost lanes. The planes of XDR are an
    exception, since each may have a single lane.
    """
    width, speed = faults.original_rate(link)
    has_lost_lanes = width is Width.X1 and speed < Speed.XDR
    return Width.X4 if has_lost_lanes else width, max(speed, min(link.near.top_speed, link.far.top_speed))


def link_trouble(link: Link, faults: LinkFaults) -> list[str]:
    """Says in a few words each what is wrong with a link, the worst first."""
    state = min(link.near.state, link.far.state)
    width, speed = best_rate(link, faults)
    trouble = []
    if state is PortState.DOWN:
        trouble.append(
            "down: a port is disabled" if link.near.is_disabled or link.far.is_disabled else "down"
        )
    elif state is not PortState.ACTIVE:
        trouble.append(f"{state.name}: waits for a subnet manager")
    if state is not PortState.DOWN and (link.width, link.speed) != (width, speed):
        trouble.append(f"{link.width.lanes}X {link.speed.name}, could be {width.lanes}X {speed.name}")
    # A pulled cable, a width or a speed is left out, because the entries above show its effect.
    others = (one for one in faults.in_force(link) if not isinstance(one.fault, CableAction | Width | Speed))
    trouble += [f"fault {one.text}" for one in others]
    if errors := errors_of(link.near) | errors_of(link.far):
        trouble.append(f"errors: {', '.join(errors)}")
    return trouble


def is_dead(switch: Switch, faults: LinkFaults) -> bool:
    """Whether the switch has cables, and all of their links are down."""
    states = (port.state for port in switch.by_number if faults.link_of(port) is not None)
    return max(states, default=None) is PortState.DOWN
