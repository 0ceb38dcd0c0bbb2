"""The objects of the extended reliable connection (XRC), which the processes of one node share (IBA A14).

An XRC domain holds target queue pairs (QPs) and shared receive queues (SRQs). A target can deliver to every
SRQ of its domain, whichever process owns that SRQ. So one connection from a remote process serves all the
processes here.

Processes get the same domain by naming the same file. A target belongs to none of them: any process of the
domain can open it by its number, change it and get its events. A domain or a target lives until the last
process has closed it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from errno import EAGAIN
from itertools import count
from typing import TYPE_CHECKING

from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import Event, QpState
from softhca.verbs.errors import VerbError, invalid
from softhca.verbs.objects import ProtectionDomain, Resource
from softhca.verbs.qp import QpCapacity, QpInit, VerbsQp
from softhca.verbs.queues import VerbsCq, VerbsSrq
from softhca.verbs.requests import ReceiveRequest, SendRequest
from softhca.verbs.user import UserCall
from softhca.wire.opcodes import Service

if TYPE_CHECKING:  # A device and its objects own each other.
    from softhca.verbs.device import Device

TARGET_INIT = QpInit(Service.XRC, None, None, QpCapacity(0, 0, 0, 0, 0), is_target=True)


class XrcDomain:
    """`file` identifies the file that names it. A domain without one is private to its only opener."""

    def __init__(self, number: int, file: Hashable | None) -> None:
        self.number = number
        self.file = file
        self.openers = 0
        self.targets: dict[int, SharedTarget] = {}


class OpenedDomain(Resource):
    """One opening of a domain. The SRQs and targets that are reached through it keep it from being closed."""

    KIND = "XRCD"

    def __init__(self, xrc: XrcOperations, domain: XrcDomain) -> None:
        super().__init__(xrc.device)
        self.xrc = xrc
        self.domain = domain
        self.on_close: Callable[[], None] | None = None
        domain.openers += 1

    def _destroy(self) -> None:
        self.domain.openers -= 1
        if not self.domain.openers:
            self.xrc.named_domains.pop(self.domain.file, None)
        if self.on_close is not None:
            self.on_close()


def is_xrc_srq(srq: VerbsSrq) -> bool:
    return any(isinstance(used, OpenedDomain) for used in srq.uses)


class SharedTarget:
    """The driver's QP, and all who have it open."""

    def __init__(self, qp: VerbsQp) -> None:
        self.qp = qp
        self.openers: list[OpenedTarget] = []
        qp.on_event = self.raise_event

    def raise_event(self, event: Event) -> None:
        for opener in self.openers:
            opener.raise_event(event)


class QueuelessQp(VerbsQp):
    """An XRC target has no queues, so it takes no work requests."""

    capacity = TARGET_INIT.capacity

    def post_send(self, *requests: SendRequest) -> None:
        raise invalid("an XRC target has no send queue")

    def post_receive(self, *requests: ReceiveRequest) -> None:
        raise invalid("an XRC target has no receive queue: post to an SRQ of its domain")


class OpenedTarget(QueuelessQp):
    """One opening of a target. Its creator has one too."""

    KIND = "opened QP"

    def __init__(self, domain: XrcDomain, target: SharedTarget) -> None:
        super().__init__(target.qp.device, TARGET_INIT)
        self.domain = domain
        self.target = target
        self.number = target.qp.number
        target.openers.append(self)

    def query(self) -> QpAttributes:
        return self.target.qp.query()

    def is_draining(self) -> bool:
        return self.target.qp.is_draining()

    def _modify(self, change: QpAttributes, current: QpState, user: UserCall | None) -> None:
        self.target.qp._modify(change, current, user)

    def _attach_multicast(self, gid: bytes, lid: int) -> None:
        self.target.qp._attach_multicast(gid, lid)

    def _detach_multicast(self, gid: bytes, lid: int) -> None:
        self.target.qp._detach_multicast(gid, lid)

    def _destroy(self) -> None:
        self.target.openers.remove(self)
        if not self.target.openers:
            del self.domain.targets[self.number]
            self.target.qp.destroy()


class XrcOperations(ABC):
    """A device that has XRC has one of these, as `Device.xrc`."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.named_domains: dict[Hashable, XrcDomain] = {}
        self.domain_numbers = count(1)

    def open_domain(
        self,
        file: Hashable | None = None,
        may_create: bool = True,
        is_exclusive: bool = False,
        user: UserCall | None = None,
    ) -> OpenedDomain:
        """The errors are Linux's, and not those that `open` gives for the same flags."""
        known = self.named_domains.get(file)
        if known is None and file is not None and not may_create:
            raise VerbError(EAGAIN, "that file has no XRC domain on this device, and oflags lacks O_CREAT")
        if known is not None and is_exclusive:
            raise invalid("that file has an XRC domain already, and oflags has O_EXCL")
        domain = known or XrcDomain(next(self.domain_numbers), file)
        if file is not None:
            self.named_domains[file] = domain
        return self.device.objects.create(
            OpenedDomain.KIND, None, lambda: OpenedDomain(self, domain), for_kernel=user is None
        )

    def create_srq(
        self,
        opened: OpenedDomain,
        pd: ProtectionDomain,
        cq: VerbsCq,
        max_wr: int,
        max_sge: int,
        user: UserCall | None = None,
    ) -> VerbsSrq:
        """Its receives complete on `cq`. READs, WRITEs and atomics that name it may use the keys of `pd`."""
        self.device.check_srq(max_wr, max_sge)
        return self.device.objects.create(
            VerbsSrq.KIND,
            self.device.attributes.max_srq,
            lambda: self._create_srq(opened.domain, pd, cq, max_wr, max_sge, user),
            *(pd, cq, opened),
        )

    def create_target(self, opened: OpenedDomain) -> OpenedTarget:
        objects, domain = self.device.objects, opened.domain
        qp = objects.create(
            VerbsQp.KIND,
            self.device.attributes.max_qp,
            lambda: self._create_target(domain),
            for_kernel=objects.belongs_to_kernel(opened),
        )
        domain.targets[qp.number] = SharedTarget(qp)
        return self.open_target(opened, qp.number)

    def open_target(self, opened: OpenedDomain, number: int) -> OpenedTarget:
        if (target := opened.domain.targets.get(number)) is None:
            raise invalid(f"that XRC domain has no target QP {number:#x}")
        return self.device.objects.create(
            OpenedTarget.KIND, None, lambda: OpenedTarget(opened.domain, target), opened
        )

    @abstractmethod
    def _create_srq(
        self,
        domain: XrcDomain,
        pd: ProtectionDomain,
        cq: VerbsCq,
        max_wr: int,
        max_sge: int,
        user: UserCall | None,
    ) -> VerbsSrq: ...

    @abstractmethod
    def _create_target(self, domain: XrcDomain) -> QueuelessQp: ...
