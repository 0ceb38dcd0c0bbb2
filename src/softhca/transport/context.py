"""The queue pair context: the attributes and services that its requester and responder share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import Port
from softhca.scheduler import Scheduler, Task
from softhca.transport.attributes import AddressVector, AlternatePath
from softhca.transport.codes import Event, MigrationState, QpState
from softhca.transport.keys import KeyTable
from softhca.transport.pacer import Pacer
from softhca.transport.queues import CompletionQueue, ReceiveQueue, SendQueue
from softhca.transport.work import Completion, Path
from softhca.wire.burst import Burst
from softhca.wire.headers import DEFAULT_PKEY, GSI_QPN, MANAGEMENT_VL, PERMISSIVE_LID, SMI_QPN
from softhca.wire.opcodes import Service

MIN_MTU: Final = 256
NO_PATH: Final[Path] = Path(AddressVector(dlid=0))


class Resources:
    """What an adapter lends to all its QPs. `explain` takes a line that tells the user why work failed."""

    def __init__(
        self, adapter: ChannelAdapter, keys: KeyTable, scheduler: Scheduler, explain: Callable[[str], None]
    ) -> None:
        self.adapter = adapter
        self.keys = keys
        self.scheduler = scheduler
        self.explain = explain
        self.pacer: Pacer = Pacer(scheduler)


class Queues:
    def __init__(
        self, send: SendQueue, receive: ReceiveQueue, send_cq: CompletionQueue, receive_cq: CompletionQueue
    ) -> None:
        self.send = send
        self.receive = receive
        self.send_cq = send_cq
        self.receive_cq = receive_cq

    def add_receipt(self, completion: Completion) -> None:
        """An adapter may note in a completion which slots of these queues are free once it is polled."""

    def reset(self) -> None:
        """Drops what is posted. The receives of an SRQ stay, for the other QPs."""
        self.send.reset()
        if not self.receive.is_shared:
            self.receive.reset()


class QpContext(Task):
    """As a task it runs only to fail, so that an overrun CQ never pulls the QP from under its own feet."""

    def __init__(self, resources: Resources, number: int, service: Service, pd: int, queues: Queues) -> None:
        Task.__init__(self)
        self.resources = resources
        self.adapter: ChannelAdapter = resources.adapter
        self.keys: KeyTable = resources.keys
        self.scheduler: Scheduler = resources.scheduler
        self.number = number
        self.wire_number = number  # differs for QP0 and QP1, which each port has
        self.service = service
        self.pd = pd
        self.queues = queues
        self.signals_all = False
        self.on_event: Callable[[Event], None] | None = None
        self.on_state: Callable[[QpState], None] | None = None
        self.state = QpState.RESET
        self.is_draining = False
        self.reports_drained = False
        self.port: Port = resources.adapter.ports[1]
        self.pkey_index = 0
        self.qkey = 0
        self.access = 0
        self.path: Path = NO_PATH
        self.alternate: AlternatePath | None = None
        self.migration = MigrationState.MIGRATED
        self.mtu: int = MIN_MTU
        self.dest_qpn = 0
        self.timeout = 0
        self.retry_count = 0
        self.rnr_retry = 0
        self.min_rnr_timer = 0
        self.max_rd_atomic = 0
        self.max_dest_rd_atomic = 0

    def set_state(self, state: QpState) -> None:
        raise NotImplementedError

    def explain(self, text: str) -> None:
        self.resources.explain(f"QP {self.number:#x}: {text}")

    def raise_event(self, event: Event) -> None:
        if self.on_event is not None:
            self.on_event(event)

    def complete(self, cq: CompletionQueue, completion: Completion) -> None:
        completion.qpn = self.number
        self.queues.add_receipt(completion)
        if not cq.add(completion):
            self.scheduler.soon(self)

    def run(self) -> None:
        self.fail("its CQ overran; poll the CQ sooner or create it larger")

    def fail(self, reason: str) -> None:
        if self.state is not QpState.ERR and self.state is not QpState.RESET:
            self.explain(f"QP_FATAL: {reason}")
            self.raise_event(Event.QP_FATAL)
            self.set_state(QpState.ERR)

    def transmit(self, burst: Burst) -> None:
        """Adds the headers that are the same for the whole connection, and sends."""
        if self.service is not Service.UD:
            self.path.address(burst, self.port)
            burst.dest_qp = self.dest_qpn
        burst.mtu = self.mtu
        if self.wire_number == SMI_QPN:
            burst.vl = MANAGEMENT_VL
            burst.pkey = DEFAULT_PKEY
            if burst.dlid == PERMISSIVE_LID:
                burst.slid = PERMISSIVE_LID
        elif self.wire_number != GSI_QPN:
            burst.pkey = self.port.pkeys[self.pkey_index]
        burst.migrated = self.migration is MigrationState.MIGRATED
        self.adapter.send(burst, self.port)

    def migrate(self) -> None:
        """Makes the alternate path the primary one (IBA 17.2.8)."""
        alternate = self.alternate
        self.migration = MigrationState.MIGRATED
        if alternate is not None:
            self.path = Path(alternate.av)
            self.port = self.adapter.ports[alternate.port]
            self.pkey_index = alternate.pkey_index
            self.timeout = alternate.timeout
            self.raise_event(Event.PATH_MIG)
