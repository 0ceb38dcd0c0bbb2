"""What each direction of each link has done between two samples of the fabric."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from softhca.cli.links import BITS_PER_BYTE, Direction, Json, defects_of, directions, is_down

MEGABYTE = 1e6
FULL, LONG_WAIT = 0.9, 0.1


class Interval(NamedTuple):
    seconds: float
    link_seconds: float
    """This is less if the daemon cannot keep up. Shares refer to it, so a full link still shows as full."""

    @classmethod
    def between(cls, before: Json, after: Json) -> "Interval":
        """Nothing has moved between two samples of one time, so then any length gives the right rates."""
        link_seconds = after["link_time"] - before["link_time"] or 1
        return cls(link_seconds + after["lost_time"] - before["lost_time"], link_seconds)


class Reading:
    def __init__(self, old: Direction, new: Direction, interval: Interval, left_out: Collection[str]) -> None:
        self.link, self.sender, self.receiver = new.link, new.sender, new.receiver
        self.old = old
        sent, waited = new.sent - old.sent, new.sender["waited"] - old.sender["waited"]
        self.megabytes_per_second = sent / MEGABYTE / interval.seconds
        self.packets_per_second = self.increase("xmit_packets") / interval.seconds
        # A burst is counted when it begins, so a short interval can seem to hold more than fits into it.
        room = (new.link["capacity"] or 0) * interval.link_seconds / BITS_PER_BYTE
        self.load: float | None = min(sent / room, 1) if room else None
        self.waiting: float = min(waited / interval.link_seconds, 1)
        self.is_full = (self.load or 0) >= FULL
        self.is_held_back = self.waiting >= LONG_WAIT
        self.new_errors = errors_of(new.link) - errors_of(old.link)
        self.new_retries = sum(self.increase("retries", index) for index in (0, 1))
        self.defects = [one for one in defects_of(new.link) if one not in left_out]
        self.is_failing = bool(self.defects or self.new_errors or self.new_retries)
        """Whether something is wrong at present. Old errors do not count."""
        self.has_trouble = self.is_failing or bool(errors_of(new.link))

    def increase(self, counter: str, end: int = 0) -> int:
        """End 0 is the sender. A program may have cleared the counter meanwhile."""
        before, after = ((one.sender, one.receiver)[end]["counters"][counter] for one in (self.old, self))
        return int(after - before if after >= before else after)

    def is_idle(self) -> bool:
        return not (self.megabytes_per_second or self.waiting)

    def trouble(self) -> str:
        """Says what is wrong with the link, with the errors of both ends."""
        errors = [
            f"{name} {total}" + f" (+{self.new_errors[name]})" * (name in self.new_errors)
            for name, total in errors_of(self.link).items()
        ]
        retries = [f"retries +{self.new_retries}"] * bool(self.new_retries)
        return "; ".join([*self.defects, *retries, *errors])

    def rank(self, congested: Collection[str], roots: Collection[str]) -> tuple[float, ...]:
        return (
            is_down(self.link),
            self.is_failing,
            self.has_trouble,
            self.is_full and self.sender["guid"] in roots,
            self.is_full and self.sender["guid"] in congested,
            self.is_held_back,
            round(self.load or 0, 2),
            self.megabytes_per_second,
        )


def errors_of(link: Json) -> Counter[str]:
    near, far = (Counter(end["errors"]) for end in link["ends"])
    errors = near + far
    errors["link_downed"] = max(near["link_downed"], far["link_downed"])  # Both ends count the same event.
    return +errors


def readings_between(before: Json, after: Json, left_out: Collection[str] = ()) -> list[Reading]:
    """Trouble comes first, then congestion, then the busiest. The defects in `left_out` do not count."""
    interval = Interval.between(before, after)
    pairs = zip(directions(before), directions(after), strict=True)
    readings = [Reading(old, new, interval, left_out) for old, new in pairs]
    # A full port of a switch that makes others wait is a likely bottleneck, above all if the switch itself
    # waits for nobody.
    congested = {one.receiver["guid"] for one in readings if one.is_held_back}
    roots = congested - {one.sender["guid"] for one in readings if one.is_held_back}
    return sorted(readings, key=lambda one: one.rank(congested, roots), reverse=True)
