"""The kinds of adapter that a node can have."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from softhca.adapters.connectx import identity as connectx
from softhca.adapters.infinihost.profile import ARBEL, TAVOR, Profile
from softhca.adapters.soft import device as soft
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.counters import HwCounters
from softhca.scheduler import Scheduler
from softhca.verbs.device import Device
from softhca.verbs.queues import VerbsCq

Log = Callable[[str], None]


@dataclass(frozen=True)
class AdapterKind:
    name_pattern: str
    ports: int
    """How many ports the adapter has in a generated topology."""
    equip: Callable[[ChannelAdapter], None]
    """Sets what the adapter shows the fabric before a driver runs. Call it before adding links."""
    make_device: Callable[[ChannelAdapter, Scheduler, Log], Device]
    queue_of: Callable[[Any], object] = attrgetter("queue")
    """Finds the transport's queue behind a CQ or an SRQ of the verbs, for `status` and explanations."""

    def boot(self, adapter: ChannelAdapter, scheduler: Scheduler, explain: Log) -> Device:
        """Loads the driver of an adapter, and returns its device."""
        device = self.make_device(adapter, scheduler, explain)
        device.port_counters = {number: port.counters for number, port in adapter.ports.items()}
        for port in adapter.ports.values():  # In Linux these counters begin at 0 when the driver is loaded.
            port.hw_counters = HwCounters()
        device.hw_counters = {number: port.hw_counters for number, port in adapter.ports.items()}
        device.on_multicast = lambda port, lid, on: adapter.listen_to_multicast(adapter.ports[port], lid, on)
        return device


def make_connectx(adapter: ChannelAdapter, scheduler: Scheduler, explain: Log) -> Device:
    # This and the next function import late, so that a fabric starts without the code of other adapters.
    from softhca.adapters.connectx.device import ConnectXDevice

    return ConnectXDevice(adapter, scheduler, explain)


def make_mthca(profile: Profile, adapter: ChannelAdapter, scheduler: Scheduler, explain: Log) -> Device:
    from softhca.adapters.infinihost.card import Card
    from softhca.adapters.mthca.device import MthcaDevice

    return MthcaDevice(Card(profile, adapter, scheduler, explain), scheduler)


def queue_in_card(resource: Any) -> object:
    """The mthca driver knows only its card's registers, so this looks past the driver."""
    queues = resource.device.hardware.pci.queues
    return (queues.cqs if resource.KIND == VerbsCq.KIND else queues.srqs).get(resource.number)


PROFILES = {"infinihost": ARBEL, "infinihost-tavor": TAVOR}
KINDS = {
    "soft": AdapterKind("softhca%d", 1, soft.equip, soft.SoftDevice),
    "connectx": AdapterKind(connectx.NAME_PATTERN, 1, connectx.equip, make_connectx),
} | {
    name: AdapterKind(
        "mthca%d", profile.limits.num_ports, profile.equip, partial(make_mthca, profile), queue_in_card
    )
    for name, profile in PROFILES.items()
}
