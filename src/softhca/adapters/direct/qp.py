"""A queue pair (QP) that is an adapter's queues in front of a QP of transport/, which is its `engine`."""

from abc import abstractmethod

from softhca.adapters.direct.device import DirectDevice
from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import QpState, QpType
from softhca.transport.context import Queues
from softhca.transport.windows import Window
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.qp import SENDING_STATES, VerbsQp
from softhca.verbs.requests import SendRequest
from softhca.verbs.user import UserCall
from softhca.wire.sa import RATE_CODES

VALID_RATES = {0, *RATE_CODES.values()}  # 0 stands for the port's own rate


class DirectQp(VerbsQp):
    device: DirectDevice

    def create_engine(self, pd: int, queues: Queues) -> None:
        hca, init = self.device.hca, self.init
        if init.special is None:
            self.number = self.device.qp_numbers.take()
            if init.type is QpType.DCT:
                self.engine = hca.create_dct(self.number, pd, queues, init.dc_key)
            else:
                self.engine = hca.create_qp(self.number, init.service, pd, queues)
        else:
            self.number, port = init.special
            self.engine = hca.create_special_qp(self.number, self.number, port, pd, queues)
        self.engine.on_event = self.raise_event
        self.engine.on_state = self.state_changed

    @abstractmethod
    def state_changed(self, state: QpState) -> None: ...

    def query(self) -> QpAttributes:
        return self.engine.query()

    def is_draining(self) -> bool:
        return self.engine.is_draining

    def check_can_send(self) -> None:
        if self.engine.state not in SENDING_STATES:
            raise invalid(f"sends need the RTS state, and the QP is in {self.engine.state.name}")

    def check_can_receive(self) -> None:
        if self.engine.state is QpState.RESET or self.init.srq is not None:
            raise invalid("a QP in RESET, or with an SRQ, takes no receives")

    def check_pkey_index(self, request: SendRequest) -> None:
        if request.pkey_index and self.init.special is not None:
            check_range("pkey_index", request.pkey_index, 0, len(self.engine.port.pkeys) - 1)

    def _modify(self, change: QpAttributes, current: QpState, user: UserCall | None) -> None:
        for av in (change.av, None if change.alt_path is None else change.alt_path.av):
            if av is not None and av.static_rate not in VALID_RATES:
                raise invalid(f"static_rate is {av.static_rate}, which is no value of enum ibv_rate")
        self.engine.modify(change)
        if change.av is not None and self.engine.rules.has_fixed_peer:
            self.engine.path = self.device.path_to(change.av)

    def _attach_multicast(self, gid: bytes, lid: int) -> None:
        self.device.hca.multicast.attach(self.engine, gid)

    def _detach_multicast(self, gid: bytes, lid: int) -> None:
        self.device.hca.multicast.detach(self.engine, gid)

    def _destroy(self) -> None:
        self.device.hca.destroy_qp(self.engine)
        if self.init.special is None:
            self.device.qp_numbers.give_back(self.number)
        if self.device.objects.counts["MW"]:
            for region in self.device.keys.table.regions.values():
                if isinstance(region, Window) and region.only_qpn == self.number:
                    region.unbind()
