"""The transport layer of one adapter: its QPs and multicast groups, and which of them a packet is for."""

from __future__ import annotations

from collections.abc import Callable

from softhca.fabric.channel_adapter import Consumer
from softhca.fabric.port import Port
from softhca.native import Fifo
from softhca.scheduler import Task
from softhca.transport.context import Queues, Resources
from softhca.transport.qp import QueuePair
from softhca.wire.burst import Burst
from softhca.wire.headers import GSI_QPN, MANAGEMENT_VL, MULTICAST_QPN, SMI_QPN
from softhca.wire.opcodes import Service


class MulticastTable:
    """Which QPs are attached to each multicast GID."""

    def __init__(self) -> None:
        self.groups: dict[bytes, list[QueuePair]] = {}

    def members(self, mgid: bytes) -> list[QueuePair]:
        return self.groups.get(mgid, [])

    def attach(self, qp: QueuePair, mgid: bytes) -> None:
        self.groups.setdefault(mgid, []).append(qp)

    def detach(self, qp: QueuePair, mgid: bytes) -> None:
        self.groups[mgid].remove(qp)
        if not self.groups[mgid]:
            del self.groups[mgid]


class Inbox(Task):
    """Packets wait here for the end of their sender's work, so that no QP is ever entered twice."""

    def __init__(self, multicast: MulticastTable) -> None:
        Task.__init__(self)
        self.multicast = multicast
        self.qps: dict[int, QueuePair] = {}
        self.special_qps: dict[tuple[int, int], QueuePair] = {}  # by port, and 0 or 1
        self.recent: QueuePair | None = None  # the next packet is most often for the same
        self.bursts: Fifo[Burst] = Fifo()
        self.ports: Fifo[Port] = Fifo()

    def run(self) -> None:
        for _ in range(self.bursts.count):
            self.deliver(self.bursts.take(), self.ports.take())

    def find(self, number: int) -> QueuePair | None:
        if self.recent is None or self.recent.number != number:
            self.recent = self.qps.get(number)
        return self.recent

    def deliver(self, burst: Burst, port: Port) -> None:
        qp: QueuePair | None
        if burst.is_multicast():
            if burst.grh is not None and burst.dest_qp == MULTICAST_QPN:
                for qp in self.multicast.members(burst.grh.dgid):
                    qp.receive(burst, port)
            return
        if burst.grh is not None and burst.grh.dgid not in port.gids:
            burst.lose(f"the GRH names GID {burst.grh.dgid.hex(':', 2)}, which {port} does not have")
            return
        if (burst.dest_qp == SMI_QPN) != (burst.vl == MANAGEMENT_VL):
            burst.lose("QP0 and VL15 go together")
            return
        if burst.dest_qp <= GSI_QPN:
            qp = self.special_qps.get((port.number, burst.dest_qp))
        else:
            qp = self.find(burst.dest_qp)
        if qp is None:
            burst.lose(f"{port.node.description} has no such QP, or it is in the RESET state")
        else:
            qp.receive(burst, port)


class Hca(Consumer):
    def __init__(self, resources: Resources, multicast: MulticastTable) -> None:
        self.resources = resources
        self.multicast = multicast
        self.inbox = Inbox(multicast)
        self.make_rc_qp: Callable[[Resources, int, Service, int, Queues], QueuePair] = QueuePair
        resources.adapter.consumer = self

    def accept(self, burst: Burst, port: Port) -> None:
        self.inbox.bursts.push(burst)
        self.inbox.ports.push(port)
        self.resources.scheduler.soon(self.inbox)

    def create_qp(self, number: int, service: Service, pd: int, queues: Queues) -> QueuePair:
        make = self.make_rc_qp if service is Service.RC else QueuePair
        qp = make(self.resources, number, service, pd, queues)
        self.inbox.qps[number] = qp
        return qp

    def create_special_qp(
        self, number: int, wire_number: int, port: int, pd: int, queues: Queues
    ) -> QueuePair:
        """QP0 or QP1 of a port. `number` is what the adapter calls it in completions."""
        qp = QueuePair(self.resources, number, Service.UD, pd, queues)
        qp.wire_number = wire_number
        qp.port = self.resources.adapter.ports[port]
        self.inbox.special_qps[port, wire_number] = qp
        return qp

    def destroy_qp(self, qp: QueuePair) -> None:
        qp.on_state = qp.on_event = None
        qp.stop()
        if qp.wire_number <= GSI_QPN:
            del self.inbox.special_qps[qp.port.number, qp.wire_number]
        else:
            del self.inbox.qps[qp.number]
            self.inbox.recent = None
