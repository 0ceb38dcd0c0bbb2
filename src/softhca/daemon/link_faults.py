"""Puts faults on links, and knows which are in force on each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from softhca.daemon.cluster import Cluster
from softhca.fabric.faults import CableAction, Chance, Delay, Fault, Flap, Nth, Rate
from softhca.fabric.impairment import Impairment
from softhca.fabric.link import Link
from softhca.fabric.port import EVERY_RATE, Port
from softhca.fabric.port_states import PortState
from softhca.fabric.rates import Speed, Width
from softhca.scheduler import Timer


@dataclass(eq=False)
class GivenFault:
    """A fault, with the user's words for it and for its place."""

    fault: Fault
    text: str
    at: str | None


def kind_of(fault: Fault) -> object:
    """A fault takes the place of an earlier one of the same kind."""
    match fault:
        case Chance(damage):
            return damage
        case Nth():
            return fault
        case Flap():
            return CableAction
    return type(fault)


class Flapping:
    """Pulls some cables and puts them back, again and again, for as long as it has any."""

    def __init__(self, owner: "LinkFaults", flap: Flap, links: Iterable[Link]) -> None:
        self.owner = owner
        self.flap = flap
        self.links = dict.fromkeys(links)
        self.is_down = False
        self.timer = Timer(owner.cluster.scheduler, self.toggle)

    def toggle(self) -> None:
        self.is_down = not self.is_down
        for link in self.links:
            (self.owner.pull if self.is_down else self.owner.put_back)(link)
        self.timer.start(self.flap.down_time if self.is_down else self.flap.up_time)

    def remove(self, link: Link) -> None:
        del self.links[link]
        if not self.links:
            self.timer.cancel()


class LinkFaults:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.given: dict[Link, dict[object, GivenFault]] = {}
        self.original_rates: dict[Link, tuple[Width, Speed]] = {}
        self.pulled: dict[Port, Link] = {}
        self.impairments: dict[Port, Impairment] = {}
        self.flapping: dict[Link, Flapping] = {}

    def link_of(self, port: Port) -> Link | None:
        """The port's cable, even if a fault has pulled it."""
        return self.pulled.get(port, port.link)

    def links_of(self, ports: Iterable[Port]) -> list[Link]:
        return list(dict.fromkeys(link for port in ports if (link := self.link_of(port)) is not None))

    def original_rate(self, link: Link) -> tuple[Width, Speed]:
        return self.original_rates.get(link, (link.top_width, link.top_speed))

    def in_force(self, link: Link) -> list[GivenFault]:
        return [one for one in self.given.get(link, {}).values() if self.has_effect(one.fault, link)]

    def has_effect(self, fault: Fault, link: Link) -> bool:
        match fault:
            case Chance(_, amount) | Delay(amount):
                return amount > 0
            case Nth(damage, opcode):
                awaited = (one for end in (link.near, link.far) for one in self.impairments[end].countdowns)
                return any(one.damage is damage and one.opcode is opcode for one in awaited)
            case Width() | Speed():
                return all(fault is not original for original in self.original_rate(link))
        return fault is not CableAction.UP

    def add(self, given: GivenFault, links: Sequence[Link]) -> None:
        fault = given.fault
        for link in links:
            self.given.setdefault(link, {})[kind_of(fault)] = given
            if kind_of(fault) is CableAction and link in self.flapping:
                self.flapping.pop(link).remove(link)
            self.change(link, fault)
        if isinstance(fault, Flap) and links:
            flapping = Flapping(self, fault, links)
            self.flapping |= dict.fromkeys(links, flapping)
            flapping.toggle()

    def change(self, link: Link, fault: Fault) -> None:
        match fault:
            case CableAction.DOWN:
                self.pull(link)
            case CableAction.UP:
                self.put_back(link)
            case CableAction.CLEAR:
                self.clear(link)
            case Width() | Speed():
                self.original_rates[link] = self.original_rate(link)
                setattr(link, "top_width" if isinstance(fault, Width) else "top_speed", fault)
                link.retrain()
            case Rate(bits_per_second):
                self.cluster.flow_control.set_rate(link, bits_per_second)
            case Chance() | Nth() | Delay():
                seed = self.cluster.seed
                if isinstance(fault, Chance):
                    seed.announce("faults")
                for port in (link.near, link.far):
                    if port not in self.impairments:
                        self.impairments[port] = Impairment(port, self.cluster.scheduler, seed.value)
                    self.impairments[port].add(fault)

    def pull(self, link: Link) -> None:
        self.pulled |= {link.near: link, link.far: link}
        link.unplug()

    def put_back(self, link: Link) -> None:
        if link.near not in self.pulled:
            return
        del self.pulled[link.near], self.pulled[link.far]
        mtus = {port: port.mtu for port in (link.near, link.far)}
        link.plug()
        if self.cluster.is_roce:  # Ethernet has no subnet manager that would activate the ports.
            for port, mtu in mtus.items():
                port.mtu = mtu
                port.set_state(PortState.ACTIVE)

    def clear(self, link: Link) -> None:
        if Rate in self.given.pop(link):
            self.cluster.flow_control.set_rate(link, None)
        for port in (link.near, link.far):
            if port in self.impairments:
                self.impairments.pop(port).remove()
        if link in self.original_rates:
            link.top_width, link.top_speed = self.original_rates.pop(link)
            # A subnet manager may have enabled only the rates that the bad cable could do.
            for port in (link.near, link.far):
                port.widths_enabled = port.speeds_enabled = EVERY_RATE
            link.retrain()
        self.put_back(link)
