"""BAR 0: the card's control registers, which only the driver may touch. Each access is one 32-bit word.

The command register (HCR) starts a firmware command when its `go` bit is written. The other registers reset
the card, report a catastrophic error, and serve interrupts. The event cause register (ECR) says which event
queues (EQs) have fired, and others clear the interrupt, arm an EQ or set its consumer index.
"""

from softhca.adapters.infinihost.core import CardCore
from softhca.adapters.infinihost.firmware.dispatch import execute
from softhca.adapters.infinihost.formats.registers import (
    CLEAR_INTERRUPT,
    ECR,
    ECR_CLEAR,
    EQ_CI_STRIDE,
    HCR,
    LOW_WORD,
    MSIX_PENDING,
    MSIX_TABLE,
    RESET,
    RESET_VALUE,
    Hcr,
)
from softhca.adapters.infinihost.profile import EQ_ARM, EQ_SET_CI, ERROR_BUFFER, INTA_PIN, MAX_EQS
from softhca.wire.headers import WORD_SIZE
from softhca.wire.layout import WORD_BITS

WORD_MASK = (1 << WORD_BITS) - 1
SET_CI_REGISTERS = range(EQ_SET_CI, EQ_SET_CI + MAX_EQS * EQ_CI_STRIDE, EQ_CI_STRIDE)


def read_word(card: CardCore, offset: int) -> bytes:
    if HCR <= offset < HCR + Hcr.SIZE:
        return card.hcr.read(offset - HCR, WORD_SIZE)
    if MSIX_TABLE <= offset < MSIX_TABLE + card.msix_table.size:
        return card.msix_table.read(offset - MSIX_TABLE, WORD_SIZE)
    if offset == MSIX_PENDING:
        return card.msix_pending.to_bytes(WORD_SIZE, "little")
    if offset in (ECR, ECR + LOW_WORD) and not card.profile.is_memfree:
        return (card.events.causes >> shift_of(offset) & WORD_MASK).to_bytes(WORD_SIZE)
    return card.error_word.to_bytes(WORD_SIZE) if offset == ERROR_BUFFER else bytes(WORD_SIZE)


def shift_of(offset: int) -> int:
    """How far a word is shifted within its big-endian 64-bit register."""
    return 0 if offset & LOW_WORD else WORD_BITS


def write_word(card: CardCore, offset: int, data: bytes) -> bool:
    """Returns False if there is no register at this offset."""
    value, is_memfree = int.from_bytes(data), card.profile.is_memfree
    if HCR <= offset < HCR + Hcr.SIZE:
        card.hcr.write(offset - HCR, data)
        if card.hcr.go:
            execute(card, card.hcr)
    elif MSIX_TABLE <= offset < MSIX_TABLE + card.msix_table.size:
        card.msix_table.write(offset - MSIX_TABLE, data)
        card.send_pending()
    elif offset == RESET and value == RESET_VALUE:
        card.reset()
    elif offset in (CLEAR_INTERRUPT, CLEAR_INTERRUPT + LOW_WORD):
        if value << shift_of(offset) >> INTA_PIN & 1:
            card.set_intx(False)
    elif offset in (ECR_CLEAR, ECR_CLEAR + LOW_WORD) and not is_memfree:
        card.events.causes &= ~(value << shift_of(offset))
    elif offset in (EQ_ARM, EQ_ARM + LOW_WORD) and is_memfree:
        for bit in range(value.bit_length()):
            if value >> bit & 1:
                card.events.arm(bit + shift_of(offset))
    elif offset in SET_CI_REGISTERS and is_memfree:
        card.events.set_consumer((offset - EQ_SET_CI) // EQ_CI_STRIDE, value)
    else:
        return False
    return True
