"""The context of a queue pair (QP): the attributes and functions that its three parts share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.fabric.capacity.transmitter import Transmitter
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.pacing import Pacer
from softhca.fabric.port import Port
from softhca.scheduler import Scheduler, Task
from softhca.trace import TRACE_COMPLETION, TRACE_STATE, Topic
from softhca.transport.attributes import AddressVector, AlternatePath
from softhca.transport.choices import AdapterChoices
from softhca.transport.codes import Event, MigrationState, QpState, QpType, Status
from softhca.transport.extension import Extension
from softhca.transport.keys import KeyTable
from softhca.transport.observer import QpObserver
from softhca.transport.path import Path
from softhca.transport.queues import CompletionQueue, ReceiveQueue, SendQueue
from softhca.transport.services import SERVICE_RULES, ServiceRules
from softhca.transport.work import Completion
from softhca.wire.backlog import Backlog
from softhca.wire.burst import Burst, packets_for
from softhca.wire.headers import DEFAULT_PKEY, GSI_QPN, MANAGEMENT_VL, PERMISSIVE_LID, SMI_QPN
from softhca.wire.opcodes import Service

MIN_MTU: Final = 256
NO_XRC_DOMAIN: Final = -1
NO_PATH: Final[Path] = Path(AddressVector(dlid=0))


@final
class Resources:
    """What all QPs of an adapter use. `explain` takes a line that tells the user why work has failed."""

    def __init__(
        self, adapter: ChannelAdapter, keys: KeyTable, scheduler: Scheduler, explain: Callable[[str], None]
    ) -> None:
        self.adapter = adapter
        self.keys = keys
        self.scheduler = scheduler
        self.explain = explain
        self.xrc_srqs: dict[int, Target] = {}  # By their numbers.
        self.latest_connection = 0
        self.choices: AdapterChoices | None = None

    def adopt_program_cq(self, cq: CompletionQueue) -> None:
        """The CQs of kernel users get no choices, since a driver may rely on the habits of its adapter."""
        if self.choices is not None:
            cq.choices = self.choices.choices_for_cq()

    def number_connection(self) -> int:
        """A number for a DC connection, which is higher than all that this adapter has given out.

        It follows the clock, so that this stays true for a peer on another machine when our fabric restarts.
        """
        self.latest_connection = max(self.latest_connection + 1, self.scheduler.now)
        return self.latest_connection


class Queues:
    """The two work queues of a QP, and the completion queue (CQ) of each."""

    def __init__(
        self, send: SendQueue, receive: ReceiveQueue, send_cq: CompletionQueue, receive_cq: CompletionQueue
    ) -> None:
        self.send = send
        self.receive = receive
        self.send_cq = send_cq
        self.receive_cq = receive_cq

    def add_receipt(self, completion: Completion) -> None:
        """An adapter may note in a completion which slots of these queues are free once it is polled."""

    def release_late_entries(self) -> None:
        """A QP's completions must precede its events, and the cleaning of its CQs after a reset."""
        self.send_cq.release_late_entries()
        self.receive_cq.release_late_entries()

    def reset(self) -> None:
        """Drops what is posted. The receives of a shared receive queue (SRQ) stay, for the other QPs."""
        self.send.reset()
        if not self.receive.is_shared:
            self.receive.reset()


@final
class Target:
    """Where an arriving message goes: the queue that gives its receive, and the CQ that reports it.

    `pd` is the protection domain to which the message's remote key must belong.
    """

    def __init__(self, queue: ReceiveQueue, cq: CompletionQueue, pd: int) -> None:
        self.queue = queue
        self.cq = cq
        self.pd = pd
        self.xrc_domain: int = NO_XRC_DOMAIN


class TransportContext(Task):
    """The base of QueuePair and DcConnection. It is a task only for the sake of `complete`."""

    def __init__(self, resources: Resources, number: int, qp_type: QpType, pd: int, queues: Queues) -> None:
        Task.__init__(self)
        self.resources = resources
        self.adapter: ChannelAdapter = resources.adapter
        self.keys: KeyTable = resources.keys
        self.scheduler: Scheduler = resources.scheduler
        self.number = number
        self.wire_number = number  # Packets address a port's management QPs as 0 and 1, whatever `number` is.
        self.type = qp_type
        self.rules: ServiceRules = SERVICE_RULES[qp_type]
        self.service: Service = self.rules.service
        self.pd = pd
        self.queues = queues
        self.own_target = Target(queues.receive, queues.receive_cq, pd)
        self.xrc_domain: int = NO_XRC_DOMAIN  # Only an XRC target has one.
        self.extension: Extension | None = None
        self.observer: QpObserver | None = None
        self.signals_all = False  # Every send gets a completion, whether it asks for one or not.
        self.on_event: Callable[[Event], None] | None = None
        self.on_state: Callable[[QpState], None] | None = None
        self.state = QpState.RESET
        self.is_draining = False  # The state is SQD, and sends that had begun before are not yet complete.
        self.reports_drained = False
        # The rest is set by modifying the QP, and QpAttributes explains it.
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

    def count_drop(self, burst: Burst) -> None:
        """An unreliable message has found no receive."""
        raise NotImplementedError

    def choose_target(self, request: Burst) -> Target:
        """An XRC request names an SRQ. If the domain has none such, it gets the QP's own, empty queues."""
        if self.xrc_domain == NO_XRC_DOMAIN:
            return self.own_target
        target: Target | None = self.resources.xrc_srqs.get(request.srqn)
        return target if target is not None and target.xrc_domain == self.xrc_domain else self.own_target

    def explain(self, text: str) -> None:
        self.resources.explain(f"QP {self.number:#x}: {text}")

    def trace(self, topic: Topic, text: str) -> None:
        topic.log(self.adapter.place, f"QP {self.number:#x}: {text}")

    def describe_peer(self) -> str:
        return f"QP {self.dest_qpn:#x} at {self.path.describe(self.port)}"

    def describe_owner(self) -> str:
        owner = self.adapter.find_owner(self.port.lid, self.number)
        return f"process {owner.pid}" if owner is not None and owner.pid else "its owner"

    def raise_event(self, event: Event) -> None:
        if TRACE_STATE.is_on:
            self.trace(TRACE_STATE, f"raises the event {event.name}")
        self.queues.release_late_entries()
        if self.on_event is not None:
            self.on_event(event)

    def complete(self, cq: CompletionQueue, completion: Completion) -> None:
        """A CQ overrun moves the QP to the error state in a later task, since the caller is still at work."""
        completion.qpn = self.number
        if TRACE_COMPLETION.is_on:
            self.trace_completion(cq, completion)
        self.queues.add_receipt(completion)
        if cq.choices is not None and cq.choices.hold(cq, completion, self):
            return
        if not cq.add(completion):
            self.scheduler.soon(self)

    def trace_completion(self, cq: CompletionQueue, completion: Completion) -> None:
        request = cq.name_request(completion.opcode.name, completion.wr_id)
        size = f", {completion.byte_len} bytes" if completion.status is Status.SUCCESS else ""
        self.trace(TRACE_COMPLETION, f"completes {request}: {completion.status.name}{size}")

    def run(self) -> None:
        self.fail("its CQ overran; poll the CQ sooner or create it larger")

    def fail(self, reason: str) -> None:
        if self.state is not QpState.ERR and self.state is not QpState.RESET:
            self.explain(f"QP_FATAL: {reason}")
            self.raise_event(Event.QP_FATAL)
            self.set_state(QpState.ERR)

    def address_to_peer(self, burst: Burst) -> None:
        self.path.address(burst, self.port)
        burst.dest_qp = self.dest_qpn

    def grant(self, sender: Task, path: Path, length: int, backlog: Backlog | None) -> int:
        """How many packets a sender may make of `length` bytes. If none, it runs again as soon as it may.

        `backlog` is that of the peer, if the packets are responses.
        """
        port = self.port
        packets = packets_for(length, self.mtu)
        pacer: Pacer | None = port.egress.pacer
        if pacer is not None and path.dlid in pacer.lids:
            packets = pacer.grant(sender, packets, self.rules.is_reliable)
        transmitter: Transmitter | None = port.egress.transmitter
        if transmitter is None or not packets or self.wire_number == SMI_QPN or port.has_lid(path.dlid):
            return packets
        lane = transmitter.lane(port.lane_of(path.sl, 0))
        length = min(length, packets * self.mtu)
        return transmitter.senders.grant(sender, lane, length, self.mtu, path.av.static_rate, backlog)

    def transmit(self, burst: Burst) -> None:
        """Sends a burst that has its destination, after adding the fields that come from the QP itself."""
        burst.mtu = self.mtu
        if self.wire_number == SMI_QPN:
            burst.vl = MANAGEMENT_VL
            burst.pkey = DEFAULT_PKEY
            if burst.dlid == PERMISSIVE_LID:
                burst.slid = PERMISSIVE_LID
        elif self.wire_number != GSI_QPN:  # QP1 has taken its P_Key from the work request.
            burst.pkey = self.port.pkeys[self.pkey_index]
        burst.migrated = self.migration is MigrationState.MIGRATED
        if self.extension is not None:
            self.extension.on_send(burst)
        self.adapter.send(burst, self.port)

    def migrate(self) -> None:
        """Makes the alternate path the primary one, which is automatic path migration (IBA 17.2.8)."""
        alternate = self.alternate
        self.migration = MigrationState.MIGRATED
        if alternate is not None:
            self.path = Path(alternate.av)
            self.port = self.adapter.ports[alternate.port]
            self.pkey_index = alternate.pkey_index
            self.timeout = alternate.timeout
            self.raise_event(Event.PATH_MIG)
