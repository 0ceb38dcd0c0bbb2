"""Event queues (EQs), and the interrupts that they raise.

An EQ is a ring in host memory with an ownership bit in each entry, like a completion queue. The card writes
an entry when an armed completion queue gets a completion, when a port changes its state, when a queue fails,
or when a command ends. If the EQ is armed, the card then interrupts the host. That disarms the EQ, so that
one interrupt serves all events until the driver has read them and arms it again.
"""

from collections.abc import Callable

from softhca.adapters.bus import PAGE_MASK, BusError
from softhca.adapters.infinihost.formats.contexts import EqContext, EqState, QueueStatus
from softhca.adapters.infinihost.formats.entries import INDEX_MASK, Eqe, EventType
from softhca.adapters.infinihost.formats.registers import FIRST_MSIX_INTERRUPT, EqCommand, EqDoorbell
from softhca.adapters.infinihost.translation import QueuePages
from softhca.adapters.pci import PciFunction
from softhca.native import order
from softhca.trace import TRACE_CARD
from softhca.wire.layout import U64_LIMIT


class CardEq:
    """One EQ. Its indexes and its state are kept in `context`, which QUERY_EQ returns as it is."""

    def __init__(self, context: EqContext, memory: QueuePages, is_memfree: bool) -> None:
        self.context = context
        self.memory = memory
        self.size = 1 << context.log_size
        self.index_mask = INDEX_MASK if is_memfree else self.size - 1

    def unread(self) -> int:
        return (self.context.producer - self.context.consumer) & self.index_mask

    def write(self, entry: Eqe) -> None:
        """Raises BusError if the entry cannot be written. The queue then stays in an error status."""
        context = self.context
        if self.unread() >= min(self.size, self.index_mask) and not context.ignores_overrun:
            context.status = QueueStatus.OVERFLOW
            raise BusError("it is full")
        address = (context.start + context.producer % self.size * Eqe.SIZE) % U64_LIMIT
        context.status = QueueStatus.WRITE_FAILED
        page, last_word = self.memory.page(address, Eqe.SIZE), Eqe.hardware_owns.offset
        page.copy(address & PAGE_MASK, entry, 0, last_word)
        order()
        page.put(address & PAGE_MASK, Eqe.hardware_owns, 0)
        context.status, context.producer = QueueStatus.OK, (context.producer + 1) & INDEX_MASK


class CardEqs:
    """All EQs of the card, and which of them gets each type of event."""

    def __init__(
        self, pci: PciFunction, trace: Callable[[str, Eqe], None], fail: Callable[[str], None]
    ) -> None:
        self.pci = pci
        self.trace = trace
        self.fail = fail
        self.queues: dict[int, CardEq] = {}
        self.routes: dict[EventType, int] = {}
        """The EQ for each type of event. The other types are dropped."""
        self.causes = 0
        """The event cause register (ECR): one bit for each EQ that has fired."""

    def post(self, entry: Eqe, eqn: int | None = None) -> None:
        eqn = self.routes.get(EventType(entry.kind)) if eqn is None else eqn
        if eqn is None or eqn not in self.queues or self.queues[eqn].context.status != QueueStatus.OK:
            return
        if TRACE_CARD.is_on:
            self.trace(f"event {EventType(entry.kind).name} to EQ {eqn}", entry)
        try:
            self.queues[eqn].write(entry)
        except BusError as error:
            self.fail(f"EQ {eqn} cannot take an event: {error}")
        else:
            self.fire(eqn)

    def fire(self, eqn: int) -> None:
        """Interrupts the host if the EQ is armed and has unread entries."""
        context = self.queues[eqn].context
        if context.state not in (EqState.ARMED, EqState.ALWAYS_ARMED) or not self.queues[eqn].unread():
            return
        if context.state == EqState.ARMED:
            context.state = EqState.FIRED
        self.causes |= 1 << eqn
        if context.interrupt >= FIRST_MSIX_INTERRUPT:
            self.pci.send_msix(context.interrupt - FIRST_MSIX_INTERRUPT)
        else:
            self.pci.set_intx(True)

    def arm(self, eqn: int, state: EqState = EqState.ARMED) -> None:
        if eqn in self.queues:
            self.queues[eqn].context.state = state
            self.fire(eqn)

    def set_consumer(self, eqn: int, index: int) -> None:
        if eqn in self.queues:
            self.queues[eqn].context.consumer = index & INDEX_MASK

    def ring(self, uar: int, doorbell: EqDoorbell) -> bool:
        """Executes a Tavor's EQ doorbell. Returns False if the EQ or the command is not valid."""
        queue = self.queues.get(doorbell.eqn)
        if queue is None or queue.context.uar != uar:
            return False
        match doorbell.command:
            case EqCommand.INCREMENT_CI:
                self.set_consumer(doorbell.eqn, queue.context.consumer + 1)
            case EqCommand.SET_CI:
                self.set_consumer(doorbell.eqn, doorbell.parameter)
            case EqCommand.ARM:
                self.arm(doorbell.eqn)
            case EqCommand.ALWAYS_ARM:
                self.arm(doorbell.eqn, EqState.ALWAYS_ARMED)
            case command:
                return command == EqCommand.DISARM_CQ  # Its own event has disarmed the CQ already.
        return True
