"""Puts faults and captures on the places of a fabric that users name."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from softhca.daemon.cluster import Cluster
from softhca.daemon.guests import Guests
from softhca.daemon.link_faults import GivenFault, LinkFaults
from softhca.daemon.machines import Machine
from softhca.daemon.places import Place, find_place
from softhca.daemon.timetable import PendingFaults, Timetable
from softhca.fabric import faults
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.faults import CableAction, CounterValue, Fatal, Flap, Onset
from softhca.fabric.link import Link
from softhca.fabric.port import Port
from softhca.fabric.rates import Speed, Width, speeds_up_to, widths_up_to
from softhca.support.errors import FabricError
from softhca.trace import explain
from softhca.transport.hca import Hca

if TYPE_CHECKING:  # The capture formats are imported on first use, so that a fabric starts sooner.
    from softhca.daemon.capture import Capture

Step = Callable[[], None]


def read_spec(spec: str, at: str | None) -> tuple[list[GivenFault], Onset | None]:
    """Returns the faults of a specification, and its time if it has one."""
    try:
        parsed = faults.parse(spec)
    except ValueError as error:
        raise FabricError(str(error)) from None
    texts = ("".join(text.split()) for text in spec.split(","))
    given = [
        GivenFault(one, text, at)
        for one, text in zip(parsed, texts, strict=True)
        if not isinstance(one, Onset)
    ]
    onsets = [one for one in parsed if isinstance(one, Onset)]
    if not given:
        raise FabricError(f"{spec!r} has a time but no fault: write it as in down,after=5s")
    if len(onsets) > 1:
        raise FabricError(f"{spec!r} has {len(onsets)} times: give the faults of each time separately")
    return given, next(iter(onsets), None)


class Injector:
    def __init__(self, cluster: Cluster, guests: Guests) -> None:
        self.cluster = cluster
        self.guests = guests
        self.link_faults = LinkFaults(cluster)
        self.timetable = Timetable(cluster.scheduler, self.on_due)
        self.captures: dict[str, Capture] = {}

    def cabled_ports(self, place: Place) -> list[Port]:
        return [port for port in place.ports if self.link_faults.link_of(port) is not None]

    def find(self, at: str | None) -> Place:
        place = find_place(self.cluster, at)
        if at is not None and not self.cabled_ports(place):
            raise FabricError(f"{at!r} has no cable")
        return place

    def links_at(self, place: Place) -> list[Link]:
        return self.link_faults.links_of(place.ports)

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
        """Each part is checked before any takes effect, and at once even if it takes effect later."""
        spec, sign, suffix = spec.partition("@")
        if sign and at is not None:
            raise FabricError("the fault has two places: use either @ or --at")
        at = suffix.strip() if sign else at
        given, onset = read_spec(spec, at)
        place = self.find(at)
        for one in given:
            self.check(one.fault, place)
        # A link that flapped before the start could keep OpenSM from ever bringing the subnet up.
        if self.timetable.started_at is None and any(isinstance(one.fault, Flap) for one in given):
            onset = onset or Onset(0, counts_from_start=True)
        if onset is not None:
            self.timetable.add(given, place, onset)
            return
        self.apply(given, place)
        if any(one.fault is CableAction.CLEAR for one in given):
            self.cancel_pending(place)

    def on_due(self, pending: PendingFaults) -> None:
        """A `clear` that comes at its time cancels nothing, so that further faults can follow it."""
        try:
            self.apply(pending.faults, pending.place)
        except FabricError as error:
            explain("faults", f"{','.join(one.text for one in pending.faults)} is due, but {error}")

    def cancel_pending(self, place: Place) -> None:
        """A fault that is also to come on other links stays for those."""
        ends = {end for link in self.links_at(place) for end in (link.near, link.far)}
        remaining = []
        for one in self.timetable.pending:
            one.place = one.place._replace(ports=[port for port in one.place.ports if port not in ends])
            if self.cabled_ports(one.place):
                remaining.append(one)
        self.timetable.replace(remaining)

    def check(self, fault: faults.Fault, place: Place) -> None:
        if isinstance(fault, Fatal) and place.machine is None:
            raise FabricError("a fatal error needs a node: name it with --at")
        if isinstance(fault, Width | Speed):
            for link in self.links_at(place):
                self.check_rate(link, fault)

    def check_rate(self, link: Link, rate: Width | Speed) -> None:
        if self.cluster.is_roce:
            raise FabricError("widths and speeds are InfiniBand's: on RoCE, use rate=")
        width, speed = self.link_faults.original_rate(link)
        if not rate & (widths_up_to(width) if isinstance(rate, Width) else speeds_up_to(speed)):
            raise FabricError(f"the cable at {link.near} is {width.lanes}X {speed.name}, and cannot run so")

    def apply(self, given: Sequence[GivenFault], place: Place) -> None:
        """If a QP that a fault names does not exist, none of the faults takes effect."""
        for step in [step for one in given for step in self.plan(one, place)]:
            step()

    def plan(self, given: GivenFault, place: Place) -> list[Step]:
        fault = given.fault
        if isinstance(fault, Fatal):
            return self.plan_fatal(fault, place)
        if isinstance(fault, CounterValue):
            return [
                partial(setattr, port.counters, fault.counter, fault.value)
                for port in self.cabled_ports(place)
            ]
        return [partial(self.link_faults.add, given, self.links_at(place))]

    def plan_fatal(self, fault: Fatal, place: Place) -> list[Step]:
        assert place.machine is not None
        adapters = place.nodes
        if fault.kind == "device":
            names = [name for name, adapter in place.machine.adapters.items() if adapter in adapters]
            return [partial(self.fail_devices, place.machine, names)]
        hcas = [
            one.inbox for one in adapters if isinstance(one, ChannelAdapter) and isinstance(one.inbox, Hca)
        ]
        qps = [qp for hca in hcas for qp in hca.qps.values()]
        named = [qp for qp in qps if qp.number == fault.qpn]
        if len(named) != 1:
            raise FabricError(f"{place.text!r} has {len(named)} QPs with the number {fault.qpn:#x}")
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
