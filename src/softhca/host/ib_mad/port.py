"""The MAD layer of one port: it stands between the special QPs, the device's firmware and the agents."""

from __future__ import annotations

from softhca.agents.answers import is_for_firmware
from softhca.agents.firmware import is_directed
from softhca.host.ib_mad.mad_qp import MadQp, address_vector
from softhca.mad.directed import ARRIVED, advance, starts_by_lid
from softhca.mad.dispatch import Dispatcher
from softhca.mad.messages import MadAddress, is_smp, message_of
from softhca.native import Buffer
from softhca.scheduler import Scheduler, Task
from softhca.verbs.device import Device
from softhca.verbs.errors import check_range
from softhca.verbs.qp import SpecialQp
from softhca.wire.headers import GSI_QPN, PERMISSIVE_LID, SMI_QPN
from softhca.wire.mad import MAD_SIZE


class MadPort(Task):
    """Agents register with `dispatcher`."""

    def __init__(self, device: Device, number: int, scheduler: Scheduler, place: str) -> None:
        Task.__init__(self)
        self.device = device
        self.number = number
        self.scheduler = scheduler
        self.dispatcher = Dispatcher(scheduler, self.transmit, place)
        self.smi: MadQp | None = None
        if device.protocol(number).has_smi:
            self.smi = MadQp(device, SpecialQp(SMI_QPN, number), scheduler, self.receive_smp)
        self.gsi = MadQp(device, SpecialQp(GSI_QPN, number), scheduler, self.receive_gmp)
        self.qps: list[MadQp] = [self.gsi] if self.smi is None else [self.smi, self.gsi]
        self.next_hop = MadAddress(PERMISSIVE_LID, SMI_QPN)
        self.local_smps: list[Buffer] = []  # directed routes of no hops
        self.has_manager = False

    def close(self) -> None:
        self.scheduler.forget((self,))
        for qp in self.qps:
            qp.close()

    def check_address(self, peer: MadAddress) -> None:
        """For addresses from a program. A send may wait, and must not fail then."""
        if peer.route is not None or self.smi is None or peer.sl or peer.pkey_index:
            self.device.check_address(address_vector(peer, self.number))
            check_range("pkey_index", peer.pkey_index, 0, self.device.attributes.max_pkeys - 1)

    def transmit(self, mad: Buffer, peer: MadAddress) -> None:
        if not is_smp(mad):
            self.gsi.send(mad, peer)
        elif self.smi is None:
            return
        elif not is_directed(mad) or starts_by_lid(mad):
            self.smi.send(mad, peer)
        else:
            step = advance(mad, 0)
            if step == self.number:
                self.smi.send(mad, self.next_hop)
            elif step == ARRIVED:
                self.local_smps.append(mad)
                self.scheduler.later(self)

    def run(self) -> None:
        smps = self.local_smps
        self.local_smps = []
        for smp in smps:
            self.handle(smp, self.next_hop)

    def receive_smp(self, mad: Buffer, peer: MadAddress) -> None:
        if is_smp(mad) and (not is_directed(mad) or advance(mad, self.number) == ARRIVED):
            self.handle(mad, peer)

    def receive_gmp(self, mad: Buffer, peer: MadAddress) -> None:
        if not is_smp(mad):
            self.handle(mad, peer)

    def handle(self, mad: Buffer, peer: MadAddress) -> None:
        if not is_for_firmware(mad):
            self.dispatcher.deliver(mad, peer)
            return
        response = self.device.process_mad(self.number, mad.read(0, MAD_SIZE), peer.lid)
        if response is not None:
            self.transmit(message_of(response), peer)
