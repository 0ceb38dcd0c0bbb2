"""The ConnectX's target QPs and shared receive queues (SRQs) for XRC. verbs/xrc.py explains them.

An initiator is an ordinary QP, whose work queue elements have one more segment.
"""

from softhca.adapters.connectx.cq import ConnectXCq
from softhca.adapters.connectx.kernel_qp import next_user_index
from softhca.adapters.connectx.srq import ConnectXSrq
from softhca.adapters.connectx.work_queues import SrqCompletions
from softhca.adapters.direct.device import DirectDevice
from softhca.adapters.direct.qp import DirectQp
from softhca.transport.codes import QpState
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import ProtectionDomain
from softhca.verbs.queues import VerbsCq
from softhca.verbs.user import UserCall
from softhca.verbs.xrc import TARGET_INIT, QueuelessQp, XrcDomain, XrcOperations


class XrcTarget(QueuelessQp, DirectQp):
    def __init__(self, device: DirectDevice, domain: XrcDomain) -> None:
        super().__init__(device, TARGET_INIT)
        self.number = device.qp_numbers.take()
        self.engine = device.hca.create_xrc_target(self.number, domain.number)
        self.engine.on_event = self.raise_event

    def state_changed(self, state: QpState) -> None:
        """It has no doorbell whose watch would depend on the state."""


class XrcSrq(ConnectXSrq):
    device: DirectDevice

    def deliver_to(self, domain: XrcDomain, cq: ConnectXCq) -> None:
        self.poller = cq.poller
        if self.poller is not None and self.poster is not None:
            self.user_index = next_user_index(self.device)
            self.poller.receivers[self.user_index] = self.poster, None
        completions = SrqCompletions(cq.queue, self.user_index)
        self.device.hca.add_xrc_srq(self.number, domain.number, self.queue, completions)

    def _destroy(self) -> None:
        self.device.hca.remove_xrc_srq(self.number)
        if self.poller is not None:
            self.poller.discard(self.user_index)
            del self.poller.receivers[self.user_index]
        super()._destroy()


class ConnectXXrc(XrcOperations):
    device: DirectDevice

    def __init__(self, device: DirectDevice, srq_numbers: NumberPool) -> None:
        super().__init__(device)
        self.srq_numbers = srq_numbers

    def _create_srq(
        self,
        domain: XrcDomain,
        pd: ProtectionDomain,
        cq: VerbsCq,
        max_wr: int,
        max_sge: int,
        user: UserCall | None,
    ) -> XrcSrq:
        assert isinstance(cq, ConnectXCq)
        srq = XrcSrq(self.device, self.srq_numbers, pd.number, max_wr, max_sge, user)
        srq.deliver_to(domain, cq)
        return srq

    def _create_target(self, domain: XrcDomain) -> XrcTarget:
        return XrcTarget(self.device, domain)
