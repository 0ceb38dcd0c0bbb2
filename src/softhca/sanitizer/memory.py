"""Follows registered memory: where each region was registered, and what has become of its pages since."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from softhca.api.findings import STALE_KEY, STALE_REGISTRATION, FindingKind
from softhca.host.memory.pins import Pin
from softhca.sanitizer.log import FindingLog, ProgramId
from softhca.sanitizer.stacks import Stack

REMEMBERED_KEYS = 4096
REMEMBERED_LOSSES = 64
REMEMBERED_RECEIVES = 65536


class Span(NamedTuple):
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)


@dataclass(eq=False)
class WatchedRegion:
    """A memory region of `length` bytes at `address`, which work requests address from `iova`."""

    key: int
    address: int
    length: int
    iova: int
    pin: Pin | None
    """A region that is gone has none, since its pin would keep the whole open device in memory."""
    owner: ProgramId
    registered: Stack
    deregistered: Stack | None = None
    losses: list[tuple[Span, Stack]] = field(default_factory=list)
    """The calls that have unmapped its pages."""
    receives: dict[int, tuple[int, Stack]] = field(default_factory=dict)
    """The buffers that have been posted as receives, by their iova: the length, and the latest post."""
    is_reported: bool = False

    def __str__(self) -> str:
        return f"MR {self.key:#x}"

    def span(self, iova: int, length: int) -> Span:
        start = iova - self.iova + self.address
        return Span(start, start + length)

    def add_loss(self, span: Span, stack: Stack) -> None:
        if len(self.losses) < REMEMBERED_LOSSES:
            self.losses.append((span, stack))

    def is_stale(self, iova: int, length: int) -> bool:
        """Whether the program has given up some of these pages. The region keeps them, as on hardware."""
        for extent in () if self.pin is None else self.pin.extents:
            is_given_up = extent.is_lost or (extent.kept is not None and extent.kept.is_stale)
            if is_given_up and self.span(iova, length).overlaps(
                Span(extent.origin, extent.origin + extent.length)
            ):
                return True
        return False

    def loss_of(self, span: Span) -> Stack:
        return next((stack for lost, stack in self.losses if lost.overlaps(span)), ())


class Release(NamedTuple):
    """A call by which a program gives up a part of a region. `kind` is the finding if that is in use."""

    region: WatchedRegion
    span: Span
    kind: FindingKind
    verb: str
    stack: Stack

    def covers(self, iova: int, length: int) -> bool:
        return self.region.span(iova, length).overlaps(self.span)


class RegionKeys:
    """The regions of one adapter by their keys, and the latest of those that have been deregistered."""

    def __init__(self, log: FindingLog) -> None:
        self.log = log
        self.current: dict[int, WatchedRegion] = {}
        self.former: OrderedDict[int, WatchedRegion] = OrderedDict()
        self.released: OrderedDict[tuple[int, int], tuple[Release, Stack]] = OrderedDict()
        """Buffers that were given up after their post as a receive, by key and iova. Most had completed."""

    def add(self, region: WatchedRegion) -> None:
        self.current[region.key] = region
        self.former.pop(region.key, None)
        assert region.pin is not None
        region.pin.explain = partial(self.on_stale_dma, region, region.pin.explain)

    def remove(self, region: WatchedRegion) -> None:
        self.current.pop(region.key, None)
        region.pin = None
        if region.deregistered is not None:
            self.former[region.key] = region
            if len(self.former) > REMEMBERED_KEYS:
                self.former.popitem(last=False)

    def add_receive(self, key: int, iova: int, length: int, stack: Stack) -> None:
        self.released.pop((key, iova), None)
        if (region := self.current.get(key)) is not None:
            region.receives[iova] = length, stack
            if len(region.receives) > REMEMBERED_RECEIVES:
                del region.receives[next(iter(region.receives))]

    def release_receives(self, release: Release) -> bool:
        """Returns whether any of the memory has been posted as a receive."""
        region = release.region
        covered = [iova for iova, (length, _) in region.receives.items() if release.covers(iova, length)]
        for iova in covered:
            self.released[region.key, iova] = release, region.receives.pop(iova)[1]
            if len(self.released) > REMEMBERED_RECEIVES:
                self.released.popitem(last=False)
        return bool(covered)

    def find_stale(self, key: int, iova: int, length: int) -> WatchedRegion | None:
        """The region of a buffer that a request names, if the request must not use it."""
        if (region := self.current.get(key)) is None:
            return self.former.get(key) if length else None
        if not region.is_stale(iova, length):
            return None
        region.is_reported = True
        return region

    def report_stale(
        self, region: WatchedRegion, program: ProgramId, request: str, iova: int, length: int, posted: Stack
    ) -> None:
        whose = "" if region.owner == program else f" of process {region.owner.pid} on {region.owner.node}"
        calls = ("posted", posted), ("registered", region.registered)
        if region.deregistered is None:
            message = f"{request} uses {region}{whose}, whose memory at {iova:#x} has been freed or unmapped"
            freed = region.loss_of(region.span(iova, length))
            self.log.report(STALE_REGISTRATION, program, message, *calls, ("freed", freed))
        else:
            message = f"{request} uses the key of {region}{whose}, which has been deregistered"
            self.log.report(STALE_KEY, program, message, *calls, ("deregistered", region.deregistered))

    def on_stale_dma(self, region: WatchedRegion, explain: Callable[[str], None] | None, text: str) -> None:
        """This catches the uses that no request shows, such as one through a memory window."""
        if region.pin is None or region.pin.is_orphan:  # The process has ended, which is no mistake.
            if explain is not None:
                explain(text)
        elif not region.is_reported:
            calls = ("registered", region.registered), ("freed", region.losses[0][1] if region.losses else ())
            self.log.report(STALE_REGISTRATION, region.owner, f"{region}: {text.rpartition('; ')[0]}", *calls)
