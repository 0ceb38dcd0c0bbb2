"""Says what is wrong with a link or a switch, for `softhca status`, `top` and `draw`."""

from collections.abc import Mapping
from operator import attrgetter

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
    values = read_errors(port.counters)
    if not any(values):
        return {}
    return {name: value for name, value in zip(ERROR_COUNTERS, values, strict=True) if value}


def best_rate(link: Link, width: Width, speed: Speed) -> tuple[Width, Speed]:
    """What the ends of a link allow. `width` and `speed` are those of its cable, without any fault.

    A topology file has only the rate at which each link ran. So a port is taken to allow the speed of its
    node's fastest link, and 1X is taken for a 4X link that has lost lanes. The planes of XDR are an
    exception, since each may have a single lane.
    """
    has_lost_lanes = width is Width.X1 and speed < Speed.XDR
    return Width.X4 if has_lost_lanes else width, max(speed, min(link.near.top_speed, link.far.top_speed))


def link_trouble(link: Link, best: tuple[Width, Speed]) -> list[str]:
    """Says in a few words each how the link differs from one that is active at its best rate."""
    state = min(link.near.state, link.far.state)
    if state is PortState.DOWN:
        return ["down: a port is disabled" if link.near.is_disabled or link.far.is_disabled else "down"]
    trouble = []
    if state is not PortState.ACTIVE:
        trouble.append(f"{state.name}: waits for a subnet manager")
    if (link.width, link.speed) != best:
        trouble.append(f"{link.width.lanes}X {link.speed.name}, could be {best[0].lanes}X {best[1].name}")
    return trouble


def is_dead(switch: Switch, pulled: Mapping[Port, Link]) -> bool:
    """Whether the switch has cables, and all of their links are down."""
    states = (port.state for port in switch.by_number if port.link is not None or port in pulled)
    return max(states, default=None) is PortState.DOWN
