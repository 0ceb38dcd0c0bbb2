"""The card's registers, by the base address register (BAR) that they lie in. All are big-endian.

BAR 0 has the command register (HCR), the event cause register (ECR) and the other control registers. BAR 2 is
an array of user access regions (UARs), each a page of doorbells. BAR 4 is a Tavor's own memory.
"""

from enum import IntEnum
from typing import Final

from softhca.wire.layout import Layout, bits

ARBEL_DEVICE: Final = 0x6282
TAVOR_DEVICE: Final = 0x6278

CONTROL_BAR: Final = 0
UAR_BAR: Final = 2
DDR_BAR: Final = 4

HCR: Final = 0x80680
ECR: Final = 0x80700
ECR_CLEAR: Final = 0x80708
MSIX_TABLE: Final = 0x82000
MSIX_PENDING: Final = 0x82200
RESET: Final = 0xF0010
CLEAR_INTERRUPT: Final = 0xF00D8
RESET_VALUE: Final = 1
LOW_WORD: Final = 4  # of a 64-bit register that has one bit for each EQ or pin
EQ_CI_STRIDE: Final = 8

POLLING_TOKEN: Final = 0xFFFF
FIRST_MSIX_INTERRUPT: Final = 0x80

# Within a page of the UAR BAR
SEND_DOORBELL: Final = 0x10
RECEIVE_DOORBELL: Final = 0x18
CQ_DOORBELL: Final = 0x20
EQ_DOORBELL: Final = 0x28
DOORBELL_SIZE: Final = 8


class Hcr(Layout, size=0x1C):
    """The command register. Writing its last word with `go` set starts the command."""

    in_param = bits(0x00, 0, 64)
    in_modifier = bits(0x08, 0, 32)
    out_param = bits(0x0C, 0, 64)
    token = bits(0x14, 16, 16)
    status = bits(0x18, 24, 8)
    go = bits(0x18, 23, 1)
    by_event = bits(0x18, 22, 1)
    op_modifier = bits(0x18, 12, 4)
    opcode = bits(0x18, 0, 12)


class SendDoorbell(Layout, size=DOORBELL_SIZE):
    """Describes the first work queue element (WQE) of a chain. `wqe_size` is in units of 16 bytes."""

    fence = bits(0, 5, 1)
    opcode = bits(0, 0, 5)
    qpn = bits(4, 8, 24)
    wqe_size = bits(4, 0, 6)


class ArbelSendDoorbell(SendDoorbell, size=DOORBELL_SIZE):
    count = bits(0, 24, 8)
    counter = bits(0, 8, 16)


class TavorSendDoorbell(SendDoorbell, size=DOORBELL_SIZE):
    wqe = bits(0, 6, 26)


class ReceiveDoorbell(Layout, size=DOORBELL_SIZE):
    """Tavor only. With no `wqe_size`, `number` is that of an SRQ. A count of 0 means 256."""

    wqe = bits(0, 6, 26)
    wqe_size = bits(0, 0, 6)
    number = bits(4, 8, 24)
    count = bits(4, 0, 8)


class CqDoorbell(Layout, size=DOORBELL_SIZE):
    sequence = bits(0, 28, 2)
    command = bits(0, 24, 4)
    cqn = bits(0, 0, 24)
    parameter = bits(4, 0, 32)


class ArbelCqCommand(IntEnum):
    ARM_SOLICITED = 1
    ARM = 2


class TavorCqCommand(IntEnum):
    INCREMENT_CI = 1
    ARM = 2
    ARM_SOLICITED = 3
    SET_CI = 4


class EqDoorbell(Layout, size=DOORBELL_SIZE):
    """Tavor only."""

    command = bits(0, 24, 8)
    eqn = bits(0, 0, 6)
    parameter = bits(4, 0, 32)


class EqCommand(IntEnum):
    INCREMENT_CI = 1
    ARM = 2
    DISARM_CQ = 3
    SET_CI = 4
    ALWAYS_ARM = 5


class DoorbellRecord(Layout, size=8):
    """Arbel only: a queue's counter, in memory that the card reads when it needs to."""

    counter = bits(0, 0, 32)
    number = bits(4, 8, 24)
    resource = bits(4, 5, 3)


class RecordKind(IntEnum):
    CQ_CONSUMER = 1
    CQ_ARM = 2
    SQ = 3
    RQ = 4
    SRQ = 5
