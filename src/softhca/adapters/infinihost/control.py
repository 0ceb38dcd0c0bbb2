"""BAR 0: the control registers. They are accessed a word at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from softhca.adapters.infinihost.events import INTA_PIN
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
from softhca.wire.headers import WORD_SIZE
from softhca.wire.layout import WORD_BITS

if TYPE_CHECKING:
    from softhca.adapters.infinihost.card import Card

WORD_MASK = (1 << WORD_BITS) - 1
# A driver learns these from QUERY_FW.
EQ_ARM = 0x80800
EQ_SET_CI = 0x80A00
ERROR_BUFFER = 0x80C00
ERROR_WORDS = 16
MAX_EQS = 64


def read_word(card: Card, offset: int) -> bytes:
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
    """Where a word lies in its 64-bit register."""
    return 0 if offset & LOW_WORD else WORD_BITS


def write_word(card: Card, offset: int, data: bytes) -> bool:
    """Returns whether a register is there."""
    value, is_memfree = int.from_bytes(data), card.profile.is_memfree
    if HCR <= offset < HCR + Hcr.SIZE:
        card.hcr.write(offset - HCR, data)
        if card.hcr.go:
            card.execute_command()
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
    elif offset in range(EQ_SET_CI, EQ_SET_CI + MAX_EQS * EQ_CI_STRIDE, EQ_CI_STRIDE) and is_memfree:
        card.events.set_consumer((offset - EQ_SET_CI) // EQ_CI_STRIDE, value)
    else:
        return False
    return True
