"""The doorbell registers for work queues and completion queues (CQs).

The card does not watch its queues. After a user has written work queue elements (WQEs), it writes 64 bits to
a doorbell, which say which queue has work and where the first WQE is. Another doorbell arms a CQ, so that its
next completion raises an event. Each queue belongs to one user access region (UAR), and the card ignores a
doorbell that comes through another, so a process can ring only for its own queues.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.adapters.infinihost.cq import CardCq
from softhca.adapters.infinihost.formats.entries import WQE_SHIFT
from softhca.adapters.infinihost.formats.registers import (
    DOORBELL_SIZE,
    ArbelCqCommand,
    ArbelSendDoorbell,
    CqDoorbell,
    ReceiveDoorbell,
    SendDoorbell,
    TavorCqCommand,
    TavorSendDoorbell,
)
from softhca.adapters.infinihost.receive_queues import ADDRESS_MASK, CardReceiveQueue, ChainedReceives
from softhca.adapters.infinihost.send_queue import SendChains, WqeChain
from softhca.native import U64, Buffer, Field
from softhca.transport.codes import QpState
from softhca.transport.qp import QueuePair
from softhca.verbs.doorbell import Doorbell
from softhca.wire.layout import bits

WHOLE: Final[Field] = bits(0, 0, 64)
FULL_COUNT: Final = 256  # what a count of 0 stands for


@final
class CardQp:
    """What the doorbells need of a queue pair (QP). Only an Arbel knows the geometry of the send ring."""

    def __init__(self, engine: QueuePair, uar: int, send: SendChains) -> None:
        self.engine = engine
        self.uar = uar
        self.send = send
        self.ring_start = 0
        self.ring_mask = 0
        self.ring_stride = 0


@final
class CardQueues:
    """The queues that the card owns, by their index in its tables."""

    def __init__(self, is_memfree: bool, explain: Callable[[str], None]) -> None:
        self.is_memfree = is_memfree
        self.explain = explain
        self.qps: dict[int, CardQp] = {}
        self.cqs: dict[int, CardCq] = {}
        self.srqs: dict[int, CardReceiveQueue] = {}
        self.qp_mask = 0  # a driver may use the higher bits of a number as it likes
        self.cq_mask = 0
        self.srq_mask = 0


class UarRegister(Doorbell):
    def __init__(self, queues: CardQueues, uar: int) -> None:
        self.queues = queues
        self.uar = uar
        self.word: Buffer = Buffer(DOORBELL_SIZE)

    def find_qp(self, number: int) -> CardQp | None:
        qp: CardQp | None = self.queues.qps.get(number & self.queues.qp_mask)
        if qp is None or qp.uar != self.uar:
            self.queues.explain(f"ignored a doorbell: QP {number:#x} is in RESET, or not of UAR {self.uar}")
            return None
        return qp


@final
class SendRegister(UarRegister):
    def ring(self, value: U64) -> None:
        word = self.word
        word.put(0, WHOLE, value)
        qp = self.find_qp(word.get(0, SendDoorbell.qpn))
        if qp is None:
            return
        chain = WqeChain()
        chain.opcode = word.get(0, SendDoorbell.opcode)
        chain.fence = word.get(0, SendDoorbell.fence)
        chain.size = word.get(0, SendDoorbell.wqe_size)
        if self.queues.is_memfree:
            index = word.get(0, ArbelSendDoorbell.counter) & qp.ring_mask
            chain.address = (qp.ring_start + index * qp.ring_stride) & ADDRESS_MASK
            chain.count = word.get(0, ArbelSendDoorbell.count) or FULL_COUNT
        else:
            chain.address = word.get(0, TavorSendDoorbell.wqe) << WQE_SHIFT
            chain.count = qp.send.depth  # This bounds a chain whose links form a cycle.
        if qp.engine.state is QpState.INIT or qp.engine.state is QpState.RTR:
            qp.engine.explain(
                f"ignored a send: it needs the RTS state, and the QP is in {qp.engine.state.name}"
            )
        elif qp.send.add(chain):
            qp.engine.ring_send_doorbell()
        else:
            qp.engine.explain("ignored a send: there are more doorbells than the queue has WQEs")


@final
class ReceiveRegister(UarRegister):
    """Tavor only. A doorbell with no WQE size is for a shared receive queue."""

    def ring(self, value: U64) -> None:
        word = self.word
        word.put(0, WHOLE, value)
        number = word.get(0, ReceiveDoorbell.number)
        chain = WqeChain()
        chain.address = word.get(0, ReceiveDoorbell.wqe) << WQE_SHIFT
        chain.size = word.get(0, ReceiveDoorbell.wqe_size)
        chain.count = word.get(0, ReceiveDoorbell.count) or FULL_COUNT
        if chain.size:
            qp = self.find_qp(number)
            if qp is not None and not qp.engine.queues.receive.is_shared:
                self.post(qp.engine.queues.receive, number, chain)
                qp.engine.ring_receive_doorbell()
        else:
            self.post(self.queues.srqs.get(number & self.queues.srq_mask), number, chain)

    def post(self, queue: object, number: int, chain: WqeChain) -> None:
        receives: ChainedReceives | None = queue if isinstance(queue, ChainedReceives) else None
        if receives is None or receives.uar != self.uar or not receives.add(chain):
            self.queues.explain(
                f"ignored a receive doorbell: queue {number:#x} is full, or not of UAR {self.uar}"
            )


@final
class CqRegister(UarRegister):
    def ring(self, value: U64) -> None:
        word = self.word
        word.put(0, WHOLE, value)
        number = word.get(0, CqDoorbell.cqn)
        command = word.get(0, CqDoorbell.command)
        parameter = word.get(0, CqDoorbell.parameter)
        cq: CardCq | None = self.queues.cqs.get(number & self.queues.cq_mask)
        if cq is None or cq.uar != self.uar:
            self.queues.explain(
                f"ignored a doorbell: CQ {number:#x} does not exist, or is not of UAR {self.uar}"
            )
        elif self.queues.is_memfree and command in (ArbelCqCommand.ARM, ArbelCqCommand.ARM_SOLICITED):
            cq.consumer = parameter
            cq.arm(command == ArbelCqCommand.ARM_SOLICITED)
        elif self.queues.is_memfree or not self.run_tavor_command(cq, command, parameter):
            self.queues.explain(f"ignored a doorbell of CQ {number:#x}: command {command} is not supported")

    def run_tavor_command(self, cq: CardCq, command: int, parameter: int) -> bool:
        if command == TavorCqCommand.INCREMENT_CI:
            cq.consumer = (cq.consumer + parameter + 1) & cq.index_mask
        elif command == TavorCqCommand.SET_CI:
            cq.consumer = parameter
        elif command in (TavorCqCommand.ARM, TavorCqCommand.ARM_SOLICITED):
            cq.arm(command == TavorCqCommand.ARM_SOLICITED)
        else:
            return False
        return True
