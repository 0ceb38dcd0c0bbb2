"""The transport layer of one host channel adapter (HCA): its QPs, and which of them a packet is for.

A packet names its QP by number. Each port has two special QPs for management: QP0 for the subnet manager,
and QP1 for all other managers. A multicast packet names a group instead, by its multicast GID, and every QP
that is attached to the group gets it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import final

from softhca.fabric.inbox import Inbox
from softhca.fabric.port import Port
from softhca.transport.context import Queues, Resources
from softhca.transport.errors import NO_SUCH_QP
from softhca.transport.extension import Extension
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


@final
class Hca(Inbox):
    def __init__(self, resources: Resources, multicast: MulticastTable) -> None:
        Inbox.__init__(self, resources.scheduler)
        self.resources = resources
        self.multicast = multicast
        self.qps: dict[int, QueuePair] = {}
        self.special_qps: dict[tuple[int, int], QueuePair] = {}  # The key is the port's number, and 0 or 1.
        self.recent: QueuePair | None = None  # The next packet is most often for the same QP as the last.
        self.make_extension: Callable[[QueuePair], Extension] | None = None
        resources.adapter.inbox = self

    def create_qp(self, number: int, service: Service, pd: int, queues: Queues) -> QueuePair:
        qp = QueuePair(self.resources, number, service, pd, queues)
        if self.make_extension is not None and qp.rules.is_reliable:
            qp.extension = self.make_extension(qp)
        self.qps[number] = qp
        return qp

    def create_special_qp(
        self, number: int, wire_number: int, port: int, pd: int, queues: Queues
    ) -> QueuePair:
        """QP0 or QP1 of a port. `number` is what the adapter calls it in completions."""
        qp = QueuePair(self.resources, number, Service.UD, pd, queues)
        qp.wire_number = wire_number
        qp.port = self.resources.adapter.ports[port]
        self.special_qps[port, wire_number] = qp
        return qp

    def destroy_qp(self, qp: QueuePair) -> None:
        qp.on_state = qp.on_event = None
        qp.stop()
        if qp.wire_number <= GSI_QPN:
            del self.special_qps[qp.port.number, qp.wire_number]
        else:
            del self.qps[qp.number]
            self.recent = None

    def find(self, number: int) -> QueuePair | None:
        if self.recent is None or self.recent.number != number:
            self.recent = self.qps.get(number)
        return self.recent

    def process(self, burst: Burst, port: Port) -> None:
        qp: QueuePair | None
        if burst.is_multicast():
            if burst.grh is not None and burst.dest_qp == MULTICAST_QPN:
                for qp in self.multicast.members(burst.grh.dgid):
                    qp.receive(burst, port)
            return
        node = port.node
        if burst.grh is not None and burst.grh.dgid not in port.gids:
            node.drop(burst, f"the GRH names GID {burst.grh.dgid.hex(':', 2)}, which {port} does not have")
            return
        if (burst.dest_qp == SMI_QPN) != (burst.vl == MANAGEMENT_VL):
            node.drop(burst, "QP0 and VL15 go together")
            return
        if burst.dest_qp <= GSI_QPN:
            qp = self.special_qps.get((port.number, burst.dest_qp))
        else:
            qp = self.find(burst.dest_qp)
        if qp is None:
            node.drop(burst, f"{node.description} {NO_SUCH_QP}")
        else:
            qp.receive(burst, port)
