"""One direction of a faulty cable, which drops, corrupts, duplicates or reorders chosen packets."""

from random import Random

from softhca.fabric.counters import Loss
from softhca.fabric.faults import Chance, Damage, Delay, Nth
from softhca.fabric.port import Port
from softhca.scheduler import MILLISECOND, Scheduler, Timer
from softhca.wire.burst import Burst

LONGEST_HOLD = MILLISECOND  # A reordered packet that nothing overtakes goes on after this time.


class Impairment:
    """It stands in the port's egress from its creation until `remove`."""

    def __init__(self, port: Port, scheduler: Scheduler, seed: int) -> None:
        self.port = port
        self.scheduler = scheduler
        # Each direction has its own random sequence, so that traffic elsewhere does not change its choices.
        self.random = Random(f"{seed} {port.node.guid} {port.number}")
        self.chances: dict[Damage, float] = {}
        self.countdowns: list[Nth] = []
        self.held: list[tuple[int, Burst]] = []  # Each packet comes with the time since which it is held.
        self.hold_timer = Timer(scheduler, self.release_held)
        port.egress.impairment = self.send

    def add(self, fault: Chance | Nth | Delay) -> None:
        match fault:
            case Chance(damage, probability):
                self.chances[damage] = probability
            case Nth():
                self.countdowns.append(fault)
            case Delay(nanoseconds):
                self.port.egress.set_delay(nanoseconds, self.scheduler)

    def remove(self) -> None:
        """What is on its way arrives at once."""
        self.port.egress.impairment = None
        self.release_held()
        self.port.egress.remove_delay()

    def send(self, burst: Burst) -> None:
        """A damaged packet is cut out of its burst, and the packets around it go on as shorter bursts."""
        start = 0
        for index in range(burst.count if self.chances or self.countdowns else 0):
            if (damage := self.choose(burst, index)) is not None:
                if start < index:
                    self.pass_on(burst.slice(start, index))
                self.apply(burst.slice(index, index + 1), damage)
                start = index + 1
        if start < burst.count:
            self.pass_on(burst.slice(start, burst.count) if start else burst)

    def choose(self, burst: Burst, index: int) -> Damage | None:
        chosen = None
        for damage, probability in self.chances.items():
            if self.random.random() < probability:
                chosen = chosen or damage
        for place, nth in reversed(list(enumerate(self.countdowns))):
            if nth.opcode is burst.opcode_at(index):
                self.countdowns[place] = Nth(nth.damage, nth.opcode, nth.number - 1)
                if nth.number == 1:
                    chosen = self.countdowns.pop(place).damage
        return chosen

    def apply(self, packet: Burst, damage: Damage) -> None:
        if damage is Damage.DUPLICATE:
            self.pass_on(packet)
            self.pass_on(packet)
        elif damage is Damage.REORDER:
            if not self.held:
                self.hold_timer.start(LONGEST_HOLD)
            self.held.append((self.scheduler.now, packet))
        elif damage is Damage.DROP:
            self.port.discard(packet, Loss.INACTIVE, f"a fault drops packets at {self.port}")
        elif (peer := self.port.peer()) is not None:  # The receiver finds the CRCs wrong, and drops it.
            peer.counters.symbol_errors += 1
            peer.discard(packet, Loss.PHYSICAL_ERROR, f"a fault corrupts packets from {self.port}")

    def pass_on(self, burst: Burst) -> None:
        self.port.egress.enqueue(burst)
        self.release_held()

    def release_held(self) -> None:
        held, self.held = self.held, []
        for since, packet in held:
            self.port.egress.enqueue(packet.after_waiting(self.port.node, self.scheduler.now - since))
