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
from softhca.native import U64
from softhca.transport.codes import QpType
from softhca.transport.context import Queues, Resources, Target
from softhca.transport.dc_target import DcTarget
from softhca.transport.errors import NO_SUCH_QP
from softhca.transport.extension import Extension
from softhca.transport.keys import NO_PD
from softhca.transport.qp import QueuePair
from softhca.transport.queues import CompletionQueue, NoReceiveQueue, NoSendQueue, ReceiveQueue
from softhca.transport.services import SENDING_TYPES
from softhca.wire.burst import Burst
from softhca.wire.headers import GSI_QPN, MANAGEMENT_VL, MULTICAST_QPN, SMI_QPN
from softhca.wire.opcodes import Service
from softhca.wire.roce import GidType, RoceV1Grh


def no_queues() -> Queues:
    no_cq = CompletionQueue()
    return Queues(NoSendQueue(), NoReceiveQueue(NO_PD, True), no_cq, no_cq)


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
        self.xrc_targets: set[QueuePair] = set()
        self.recent: QueuePair | None = None  # The next packet is most often for the same QP as the last.
        self.no_qp: QueuePair | None = None  # It stays in the RESET state. See `QueuePair.dismantle`.
        self.make_extension: Callable[[QueuePair], Extension] | None = None
        self.on_new_qp: Callable[[QueuePair], None] | None = None
        resources.adapter.inbox = self

    def create_qp(self, number: int, service: Service, pd: int, queues: Queues) -> QueuePair:
        """On XRC and DC it is an initiator, whose receive queue may be a `NoReceiveQueue`."""
        qp = self.add_qp(number, SENDING_TYPES[service], pd, queues)
        if self.make_extension is not None and service is Service.RC:
            qp.extension = self.make_extension(qp)
        return qp

    def create_xrc_target(self, number: int, domain: int) -> QueuePair:
        """It has no queues and no PD. Each request brings those of an SRQ in the same XRC domain."""
        qp = self.add_qp(number, QpType.XRC_TGT, NO_PD, no_queues())
        qp.xrc_domain = domain
        self.xrc_targets.add(qp)
        return qp

    def create_dct(self, number: int, pd: int, queues: Queues, key: U64) -> QueuePair:
        """A DC target, for the initiators that know its key. `queues` has an SRQ, and a `NoSendQueue`."""
        qp = self.add_qp(number, QpType.DCT, pd, queues)
        qp.dct = DcTarget(qp, key)
        return qp

    def add_qp(self, number: int, qp_type: QpType, pd: int, queues: Queues) -> QueuePair:
        qp = QueuePair(self.resources, number, qp_type, pd, queues)
        self.qps[number] = qp
        if self.on_new_qp is not None:
            self.on_new_qp(qp)
        return qp

    def add_xrc_srq(self, number: int, domain: int, queue: ReceiveQueue, cq: CompletionQueue) -> None:
        """Lets the XRC targets of a domain deliver to this SRQ."""
        target = Target(queue, cq, queue.pd)
        target.xrc_domain = domain
        self.resources.xrc_srqs[number] = target

    def remove_xrc_srq(self, number: int) -> None:
        qp: QueuePair
        target: Target = self.resources.xrc_srqs.pop(number)
        if self.resources.choices is not None:
            self.resources.choices.finish_writes()
        target.cq.release_late_entries()
        for qp in self.xrc_targets:
            qp.responder.receiver.forget(target)

    def create_special_qp(
        self, number: int, wire_number: int, port: int, pd: int, queues: Queues
    ) -> QueuePair:
        """QP0 or QP1 of a port. `number` is what the adapter calls it in completions."""
        qp = QueuePair(self.resources, number, QpType.UD, pd, queues)
        qp.wire_number = wire_number
        qp.port = self.resources.adapter.ports[port]
        self.special_qps[port, wire_number] = qp
        return qp

    def destroy_qp(self, qp: QueuePair) -> None:
        qp.on_state = qp.on_event = None
        if qp.observer is not None:
            qp.observer.on_destroy()
        qp.stop()
        if qp.wire_number <= GSI_QPN:
            del self.special_qps[qp.port.number, qp.wire_number]
        else:
            del self.qps[qp.number]
            self.xrc_targets.discard(qp)
            self.recent = None
        if self.no_qp is None:
            self.no_qp = QueuePair(self.resources, 0, QpType.RC, NO_PD, no_queues())
        qp.dismantle(self.no_qp)

    def find(self, number: int) -> QueuePair | None:
        if self.recent is None or self.recent.number != number:
            self.recent = self.qps.get(number)
        return self.recent

    def process(self, burst: Burst, port: Port) -> None:
        qp: QueuePair | None
        if isinstance(burst.grh, RoceV1Grh) and GidType.ROCE_V1 not in port.roce_versions:
            port.node.drop(burst, f"it was sent from a GID for RoCE v1, and {port} has only RoCE v2")
            return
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
            # The kernel's completions are never late, and a peer's disconnect must not overtake earlier work.
            if self.resources.choices is not None:
                self.resources.choices.release_completions()
        else:
            qp = self.find(burst.dest_qp)
        if qp is None:
            node.drop(burst, f"{node.description} {NO_SUCH_QP}")
        else:
            qp.receive(burst, port)
