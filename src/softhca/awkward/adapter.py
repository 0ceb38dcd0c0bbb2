"""Attaches the chosen kinds of awkwardness to one adapter."""

from collections.abc import Collection

from softhca.adapters.direct.device import DirectDevice
from softhca.adapters.mthca.device import MthcaDevice
from softhca.api.awkward_kinds import AwkwardKind
from softhca.awkward.chance import stream
from softhca.awkward.completions import AwkwardCq, Clump
from softhca.awkward.numbers import scatter_direct, scatter_mthca
from softhca.awkward.reordering import AwkwardOrder
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.scheduler import Scheduler, Task
from softhca.transport.choices import AdapterChoices
from softhca.transport.hca import Hca
from softhca.transport.responder import Responder
from softhca.verbs.device import Device


class AwkwardAdapter(AdapterChoices):
    def __init__(self, scheduler: Scheduler, kinds: Collection[AwkwardKind], seed: int, guid: int) -> None:
        self.scheduler = scheduler
        self.streams = {kind: stream(seed, kind, guid) for kind in kinds}
        self.unfinished: dict[AwkwardOrder, None] = {}
        self.common_clump = self.new_clump(AwkwardKind.LATE_COMPLETIONS)

    def new_clump(self, kind: AwkwardKind) -> Clump | None:
        if kind not in self.streams:
            return None
        return Clump(self.scheduler, self.streams[kind], has_rare_delays=kind is AwkwardKind.UNORDERED_CQS)

    def choices_for_cq(self) -> AwkwardCq:
        clump = self.new_clump(AwkwardKind.UNORDERED_CQS) or self.common_clump
        empty_events = self.streams.get(AwkwardKind.EMPTY_EVENTS)
        return AwkwardCq(clump, empty_events, AwkwardKind.STRICT_ARMING in self.streams)

    def reordering_for(self, responder: Task) -> AwkwardOrder | None:
        assert isinstance(responder, Responder)
        overtaking = self.streams.get(AwkwardKind.OVERTAKING_WRITES)
        relaxed = self.streams.get(AwkwardKind.RELAXED_ORDERING)
        if not responder.rules.is_connected or (overtaking is None and relaxed is None):
            return None
        return AwkwardOrder(responder, overtaking, relaxed, self.unfinished)

    def release_completions(self) -> None:
        if self.common_clump is not None:
            self.common_clump.release()

    def finish_writes(self) -> None:
        for order in list(self.unfinished):
            order.finish_writes()


def make_awkward(device: Device, adapter: ChannelAdapter, kinds: Collection[AwkwardKind], seed: int) -> None:
    """Call this before the device has a user. `kinds` must be ones that this adapter has."""
    assert isinstance(adapter.inbox, Hca)
    resources = adapter.inbox.resources
    resources.choices = choices = AwkwardAdapter(resources.scheduler, kinds, seed, adapter.guid)
    device.grants_exact_sizes = AwkwardKind.EXACT_SIZES in kinds
    if AwkwardKind.RELAXED_ORDERING in kinds:
        assert isinstance(device, DirectDevice)
        device.has_relaxed_ordering = True
        device.keys.before_change = choices.finish_writes
    if AwkwardKind.LARGE_NUMBERS in kinds:
        qps, keys = (stream(seed, AwkwardKind.LARGE_NUMBERS, adapter.guid, one) for one in ("QPs", "keys"))
        if isinstance(device, MthcaDevice):
            scatter_mthca(device, qps, keys)
        else:
            assert isinstance(device, DirectDevice)
            scatter_direct(device, qps, keys)
