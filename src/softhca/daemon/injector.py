"""Puts faults and captures on the places of a fabric that users name."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from softhca.daemon.cluster import Cluster
from softhca.daemon.guests import Guests
from softhca.daemon.machines import Machine
from softhca.daemon.places import Place, find_place
from softhca.fabric import faults
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.faults import CableAction, CounterValue, Fatal, Fault
from softhca.fabric.impairment import Impairment
from softhca.fabric.link import Link
from softhca.fabric.port import EVERY_RATE, Port
from softhca.fabric.port_states import PortState
from softhca.fabric.rates import Speed, Width, speeds_up_to, widths_up_to
from softhca.support.errors import FabricError
from softhca.transport.hca import Hca

if TYPE_CHECKING:  # The capture formats are imported on first use, so that a fabric starts sooner.
    from softhca.daemon.capture import Capture


class Injector:
    def __init__(self, cluster: Cluster, guests: Guests) -> None:
        self.cluster = cluster
        self.guests = guests
        self.seed = cluster.seed
        self.original_rates: dict[Link, tuple[Width, Speed]] = {}
        self.pulled: dict[Port, Link] = {}
        self.impairments: dict[Port, Impairment] = {}
        self.captures: dict[str, Capture] = {}

    def link_of(self, port: Port) -> Link | None:
        return self.pulled.get(port, port.link)

    def cabled_ports(self, place: Place) -> list[Port]:
        return [port for port in place.ports if self.link_of(port) is not None]

    def find(self, at: str | None) -> Place:
        place = find_place(self.cluster, at)
        if at is not None and not self.cabled_ports(place):
            raise FabricError(f"{at!r} has no cable")
        return place

    def links_at(self, place: Place) -> list[Link]:
        return list(dict.fromkeys(link for port in place.ports if (link := self.link_of(port)) is not None))

    def start_capture(self, path: str, at: str | None, has_payload: bool) -> None:
        from softhca.daemon.capture import Capture

        if path in self.captures:
            raise FabricError(f"a capture to {path!r} runs already")
        ends = [end for link in self.links_at(self.find(at)) for end in (link.near, link.far)]
        self.captures[path] = Capture(Path(path), self.cluster.is_roce, has_payload)
        self.captures[path].watch(ends, at is None)

    def stop_capture(self, path: str) -> None:
        if path in self.captures:
            self.captures.pop(path).stop()

    def inject(self, spec: str, at: str | None = None) -> None:
        """Each part is checked before any takes effect."""
        spec, sign, suffix = spec.partition("@")
        if sign and at is not None:
            raise FabricError("the fault has two places: use either @ or --at")
        try:
            parsed = faults.parse(spec)
        except ValueError as error:
            raise FabricError(str(error)) from None
        at = suffix.strip() if sign else at
        place = self.find(at)
        for step in [step for fault in parsed for step in self.plan(fault, place, at)]:
            step()

    def plan(self, fault: Fault, place: Place, at: str | None) -> list[Callable[[], None]]:
        if isinstance(fault, Fatal):
            return self.plan_fatal(fault, place, at)
        if isinstance(fault, CounterValue):
            return [
                partial(setattr, port.counters, fault.counter, fault.value)
                for port in self.cabled_ports(place)
            ]
        links = self.links_at(place)
        if isinstance(fault, Width | Speed):
            for link in links:
                self.check_rate(link, fault)
        return [partial(self.change, link, fault) for link in links]

    def check_rate(self, link: Link, rate: Width | Speed) -> None:
        if self.cluster.is_roce:
            raise FabricError("widths and speeds are InfiniBand's: on RoCE, use rate=")
        width, speed = self.original_rates.get(link, (link.top_width, link.top_speed))
        if not rate & (widths_up_to(width) if isinstance(rate, Width) else speeds_up_to(speed)):
            raise FabricError(f"the cable at {link.near} is {width.lanes}X {speed.name}, and cannot run so")

    def plan_fatal(self, fault: Fatal, place: Place, at: str | None) -> list[Callable[[], None]]:
        if place.machine is None:
            raise FabricError("a fatal error needs a node: name it with --at")
        if fault.kind == "device":
            return [partial(self.fail_devices, place.machine, place.devices)]
        adapters = dict.fromkeys(port.node for port in self.cabled_ports(place))
        hcas = [
            one.inbox for one in adapters if isinstance(one, ChannelAdapter) and isinstance(one.inbox, Hca)
        ]
        qps = [qp for hca in hcas for qp in hca.qps.values()]
        named = [qp for qp in qps if qp.number == fault.qpn]
        if len(named) != 1:
            raise FabricError(f"{at!r} has {len(named)} QPs with the number {fault.qpn:#x}")
        if fault.kind == "qp":
            return [partial(named[0].fail, "a fault says so")]
        cq = named[0].queues.send_cq
        users = [qp for qp in qps if cq in (qp.queues.send_cq, qp.queues.receive_cq)]
        return [cq.overrun, *(partial(qp.fail, "its CQ has failed") for qp in users)]

    def fail_devices(self, machine: Machine, names: Sequence[str]) -> None:
        """As Linux does after a catastrophic error, the driver removes the device and probes it again."""
        if machine.is_guest:
            self.guests.fail(machine, names)
        elif machine.host is not None:
            self.cluster.unload_drivers(machine, names)
            self.cluster.load_drivers(machine, machine.host, names)

    def change(self, link: Link, fault: Fault) -> None:
        ends = (link.near, link.far)
        match fault:
            case CableAction.DOWN:
                self.pulled |= dict.fromkeys(ends, link)
                link.unplug()
            case CableAction.UP if link.near in self.pulled:
                del self.pulled[link.near], self.pulled[link.far]
                self.plug(link)
            case CableAction.CLEAR:
                self.clear(link)
            case Width() | Speed():
                self.original_rates.setdefault(link, (link.top_width, link.top_speed))
                setattr(link, "top_width" if isinstance(fault, Width) else "top_speed", fault)
                link.retrain()
            case faults.Rate(bits_per_second):
                self.cluster.flow_control.set_rate(link, bits_per_second)
            case faults.Chance() | faults.Nth() | faults.Delay():
                if isinstance(fault, faults.Chance):
                    self.seed.announce("faults")
                for port in ends:
                    if port not in self.impairments:
                        self.impairments[port] = Impairment(port, self.cluster.scheduler, self.seed.value)
                    self.impairments[port].add(fault)

    def plug(self, link: Link) -> None:
        mtus = {port: port.mtu for port in (link.near, link.far)}
        link.plug()
        if self.cluster.is_roce:  # Ethernet has no subnet manager that would activate the ports.
            for port, mtu in mtus.items():
                port.mtu = mtu
                port.set_state(PortState.ACTIVE)

    def clear(self, link: Link) -> None:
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
        self.change(link, CableAction.UP)
