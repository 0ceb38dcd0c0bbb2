"""BAR 2: the user access regions (UARs), each of which is one page of doorbell registers.

The driver maps one UAR into each process. So a program can give work to the card with a single store and no
system call, while it still cannot touch the control registers or the doorbells of another program.
"""

from softhca.adapters.bus import PAGE_SIZE
from softhca.adapters.infinihost.core import CardCore
from softhca.adapters.infinihost.doorbells import CqRegister, ReceiveRegister, SendRegister
from softhca.adapters.infinihost.formats.registers import (
    CQ_DOORBELL,
    DOORBELL_SIZE,
    EQ_DOORBELL,
    RECEIVE_DOORBELL,
    SEND_DOORBELL,
    ArbelSendDoorbell,
    CqDoorbell,
    EqDoorbell,
    ReceiveDoorbell,
    TavorSendDoorbell,
)
from softhca.native import U64
from softhca.trace import TRACE_CARD
from softhca.verbs.doorbell import Doorbell
from softhca.wire.layout import Layout


class EqRegister(Doorbell):
    def __init__(self, card: CardCore, uar: int) -> None:
        self.card = card
        self.uar = uar

    def ring(self, value: U64) -> None:
        doorbell = EqDoorbell.parse(value.to_bytes(DOORBELL_SIZE))
        if not self.card.events.ring(self.uar, doorbell):
            self.card.explain(f"ignored {doorbell} on UAR {self.uar}")


class UnusedRegister(Doorbell):
    def __init__(self, card: CardCore, offset: int) -> None:
        self.card = card
        self.offset = offset

    def ring(self, value: U64) -> None:
        self.card.explain(f"ignored a write at {self.offset:#x} of BAR 2, where no doorbell is")


class TracedRegister(Doorbell):
    """Stands in front of a register while the card is traced, so that tracing costs nothing when off."""

    def __init__(self, card: CardCore, uar: int, register: Doorbell, layout: type[Layout]) -> None:
        self.card = card
        self.uar = uar
        self.register = register
        self.layout = layout

    def ring(self, value: U64) -> None:
        self.card.trace(f"doorbell on UAR {self.uar}", self.layout.parse(value.to_bytes(DOORBELL_SIZE)))
        self.register.ring(value)


def doorbell_at(card: CardCore, offset: int) -> Doorbell:
    """The register at an offset of BAR 2."""
    uar, place = divmod(offset, PAGE_SIZE)
    register: Doorbell
    layout: type[Layout]
    if place == SEND_DOORBELL:
        register = SendRegister(card.queues, uar)
        layout = ArbelSendDoorbell if card.profile.is_memfree else TavorSendDoorbell
    elif place == CQ_DOORBELL:
        register, layout = CqRegister(card.queues, uar), CqDoorbell
    elif place == RECEIVE_DOORBELL and not card.profile.is_memfree:
        register, layout = ReceiveRegister(card.queues, uar), ReceiveDoorbell
    elif place == EQ_DOORBELL and not card.profile.is_memfree:
        register, layout = EqRegister(card, uar), EqDoorbell
    else:
        return UnusedRegister(card, offset)
    return TracedRegister(card, uar, register, layout) if TRACE_CARD.is_on else register
