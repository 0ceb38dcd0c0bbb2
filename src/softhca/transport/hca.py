"""The transport layer of one adapter: its QPs and multicast groups, and which of them a packet is for."""

from __future__ import annotations

from softhca.fabric.nodes import Consumer
from softhca.fabric.port import Port
from softhca.scheduler import Task
from softhca.transport.codes import QpState
from softhca.transport.context import Queues, Resources
from softhca.transport.qp import QueuePair
from softhca.wire.burst import Burst
from softhca.wire.headers import FIRST_MULTICAST_LID, MULTICAST_QPN
from softhca.wire.opcodes import Service


class Inbox(Task):
    """Packets wait here for the end of their sender's work, so that no QP is ever entered twice."""

    def __init__(self, qps: dict[int, QueuePair], groups: dict[bytes, list[QueuePair]]) -> None:
        Task.__init__(self)
        self.qps = qps
        self.groups = groups
        self.bursts: list[Burst] = []
        self.ports: list[Port] = []

    def run(self) -> None:
        bursts = self.bursts
        ports = self.ports
        self.bursts = []
        self.ports = []
        for index in range(len(bursts)):
            self.deliver(bursts[index], ports[index])

    def deliver(self, burst: Burst, port: Port) -> None:
        qp: QueuePair | None
        if burst.dlid >= FIRST_MULTICAST_LID:
            if burst.grh is not None and burst.dest_qp == MULTICAST_QPN:
                for qp in self.groups.get(burst.grh.dgid, ()):
                    qp.receive(burst, port)
            return
        if burst.grh is not None and burst.grh.dgid not in port.gids:
            burst.lose(f"the GRH names GID {burst.grh.dgid.hex(':', 2)}, which {port} does not have")
            return
        qp = self.qps.get(burst.dest_qp)
        if qp is None:
            burst.lose(f"{port.node.description} has no such QP")
        else:
            qp.receive(burst, port)


class Hca(Consumer):
    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.qps: dict[int, QueuePair] = {}
        self.groups: dict[bytes, list[QueuePair]] = {}  # by multicast GID
        self.inbox = Inbox(self.qps, self.groups)
        resources.adapter.consumer = self

    def accept(self, burst: Burst, port: Port) -> None:
        self.inbox.bursts.append(burst)
        self.inbox.ports.append(port)
        self.resources.scheduler.soon(self.inbox)

    def create_qp(self, number: int, service: Service, pd: int, queues: Queues) -> QueuePair:
        qp = QueuePair(self.resources, number, service, pd, queues)
        self.qps[number] = qp
        return qp

    def destroy_qp(self, qp: QueuePair) -> None:
        qp.on_state = qp.on_event = None
        qp.set_state(QpState.RESET)
        del self.qps[qp.number]

    def attach(self, qp: QueuePair, mgid: bytes) -> None:
        self.groups.setdefault(mgid, []).append(qp)

    def detach(self, qp: QueuePair, mgid: bytes) -> None:
        self.groups[mgid].remove(qp)
        if not self.groups[mgid]:
            del self.groups[mgid]
