"""Finds *credit loops*: lanes that can never send, because each waits for the buffer that the next one holds.

Shortest paths round a ring of switches make such a loop. Each switch's buffer fills with packets for the next
switch, whose buffer is full too. Only the lifetimes of the switches end that, by discarding packets. A
routing engine avoids it by forbidding some turns (up/down), or by moving some paths to other lanes (DFSSSP).
"""

from collections import defaultdict
from collections.abc import Sequence

from softhca.fabric.capacity.clock import LinkClock
from softhca.fabric.capacity.lane import Arrival, Lane
from softhca.fabric.capacity.transmitter import Transmitter
from softhca.scheduler import NEVER, Timer
from softhca.trace import explain
from softhca.wire.headers import LONGEST_LIFETIME

MAX_NAMED_PORTS = 12

Blocked = dict[Lane, Transmitter]
Holders = dict[Lane, dict[Arrival, list[Lane]]]
"""For each lane, the bursts in the buffer at its end, each with the lanes for which it waits."""


class DeadlockWatch:
    """A transmitter starts the timer whenever it lacks credits."""

    def __init__(self, clock: LinkClock) -> None:
        self.clock = clock
        self.transmitters: Sequence[Transmitter] = ()
        self.explained: set[frozenset[Lane]] = set()
        self.looked_at = 0
        self.timer = Timer(clock.scheduler, self.look)

    def look(self) -> None:
        transmitters = [one for one in self.transmitters if one.lacks_credits]
        blocked = {
            lane: transmitter
            for transmitter in transmitters
            for lane in transmitter.lanes.values()
            if lane.size and lane.head_since <= self.looked_at
        }
        self.looked_at = self.clock.now()
        holders = find_holders(blocked)
        stuck = keep_stuck(blocked, holders)
        for lane in stuck:
            lane.is_deadlocked = True
            loop = find_loop(lane, stuck, holders)
            if frozenset(loop) not in self.explained:
                self.explained.add(frozenset(loop))
                explain_loop(loop, stuck)
        for transmitter in transmitters:  # This also keeps their PortXmitWait current.
            self.clock.scheduler.soon(transmitter)


def find_holders(blocked: Blocked) -> Holders:
    holders: Holders = defaultdict(lambda: defaultdict(list))
    for lane in blocked:
        for entry in lane.entries():
            if entry.arrival is not None:
                holders[entry.arrival.lane][entry.arrival].append(lane)
    return holders


def keep_stuck(blocked: Blocked, holders: Holders) -> Blocked:
    """Strikes out each lane that would have credits if the lanes struck out so far sent all their packets."""

    def is_stuck(lane: Lane, transmitter: Transmitter) -> bool:
        held = sum(
            one.credits for one, lanes in holders[lane].items() if not blocked.keys().isdisjoint(lanes)
        )
        return held + transmitter.credits_needed(lane.next_input(NEVER).first()) > transmitter.credit_limit()

    while len(stuck := dict(item for item in blocked.items() if is_stuck(*item))) < len(blocked):
        blocked = stuck
    return stuck


def find_loop(lane: Lane, stuck: Blocked, holders: Holders) -> list[Lane]:
    """Each stuck lane waits for another, so following them must come round."""
    passed: list[Lane] = []
    while lane not in passed:
        passed.append(lane)
        lane = next(one for lanes in holders[lane].values() for one in lanes if one in stuck)
    return passed[passed.index(lane) :]


def explain_loop(loop: list[Lane], stuck: Blocked) -> None:
    ports = [stuck[lane].port for lane in loop]
    names = [
        f"{port.node.description}:{port.number} VL {lane.number}"
        for port, lane in zip(ports, loop, strict=True)
    ]
    first = names.index(min(names))
    ports, names = ports[first:] + ports[:first], names[first:] + names[:first]
    if len(names) > MAX_NAMED_PORTS:
        names[MAX_NAMED_PORTS:] = [f"{len(names) - MAX_NAMED_PORTS} more"]
    has_lifetime = any(min(port.head_of_queue_life, port.node.lifetime) <= LONGEST_LIFETIME for port in ports)
    outcome = (
        "until their lifetimes discard packets" if has_lifetime else "for ever, since they have no lifetimes"
    )
    explain(
        ports[0].node.place,
        f"a credit loop has deadlocked: {' -> '.join(names)} -> back to the first. Each waits for room in "
        f"the next {outcome}. Use a routing engine that avoids credit loops, such as OpenSM's updn",
    )
