"""The layer that sends and receives the management datagrams (MADs) of one port of a host.

The port's agents register with its dispatcher, which hands their packets to `transmit`. Subnet management
packets (SMPs) leave through queue pair 0 (QP0), and all other MADs through QP1.

Once a driver has created those QPs, every MAD for the port arrives here, even one that the adapter's own
firmware must answer. This layer passes such a request to the device and sends the response, which is how the
driver sees what a subnet manager changes. Every other MAD goes to the dispatcher.
"""

from __future__ import annotations

from typing import final

from softhca.host.ib_mad.mad_qp import MadQp, address_vector
from softhca.mad.directed import ARRIVED, advance, starts_by_lid
from softhca.mad.dispatch import Dispatcher
from softhca.mad.messages import MadAddress, is_directed, is_for_firmware, is_smp, message_of
from softhca.mad.tracing import trace_received, trace_sent
from softhca.mad.unserved import UnservedRequests
from softhca.scheduler import Scheduler, Task
from softhca.trace import TRACE_MAD
from softhca.verbs.device import Device
from softhca.verbs.errors import check_range
from softhca.verbs.qp import SpecialQp
from softhca.wire.headers import GSI_QPN, PERMISSIVE_LID, SMI_QPN
from softhca.wire.mad import MAD_SIZE, Mad, Smp


@final
class MadPort(Task):
    """As a task, it handles the SMPs that the port has sent to itself, by a directed route of no hops."""

    def __init__(self, device: Device, number: int, scheduler: Scheduler, place: str) -> None:
        Task.__init__(self)
        self.device = device
        self.number = number
        self.scheduler = scheduler
        self.place = place
        self.dispatcher = Dispatcher(scheduler, self.transmit, place)
        self.dispatcher.on_unserved = self.on_unserved
        self.unserved = UnservedRequests(place)
        self.qp0: MadQp | None = None  # A RoCE port has none.
        if device.protocol(number).has_smi:
            self.qp0 = MadQp(device, SpecialQp(SMI_QPN, number), scheduler, self.receive_on_qp0)
        self.qp1 = MadQp(device, SpecialQp(GSI_QPN, number), scheduler, self.receive_on_qp1)
        self.qps: list[MadQp] = [self.qp1] if self.qp0 is None else [self.qp0, self.qp1]
        # This address reaches whichever port is at the other end of the cable.
        self.next_hop = MadAddress(PERMISSIVE_LID, SMI_QPN)
        self.local_smps: list[Smp] = []
        self.has_manager = False  # A program holds the issm device open.

    def close(self) -> None:
        self.scheduler.forget((self,))
        for qp in self.qps:
            qp.close()

    def check_address(self, peer: MadAddress) -> None:
        """Checks a program's address at once, since its MAD may wait in a backlog, where it must not fail."""
        if peer.route is not None or self.qp0 is None or peer.sl or peer.pkey_index:
            self.device.check_address(address_vector(peer, self.number))
            check_range("pkey_index", peer.pkey_index, 0, self.device.attributes.max_pkeys - 1)

    # Sending

    def transmit(self, mad: Mad, peer: MadAddress) -> None:
        if TRACE_MAD.is_on:
            trace_sent(self.place, f"port {self.number} sends", mad, peer)
        if not is_smp(mad):
            self.qp1.send(mad, peer)
        elif self.qp0 is not None:
            self.transmit_smp(self.qp0, Smp.at(mad), peer)

    def transmit_smp(self, qp0: MadQp, smp: Smp, peer: MadAddress) -> None:
        """Takes the first step of a directed route. One that starts at another port is dropped."""
        if not is_directed(smp) or starts_by_lid(smp):
            qp0.send(smp, peer)
            return
        step = advance(smp, 0)
        if step == self.number:
            qp0.send(smp, self.next_hop)
        elif step == ARRIVED:
            self.local_smps.append(smp)
            self.scheduler.later(self)

    # Receiving

    def run(self) -> None:
        smps = self.local_smps
        self.local_smps = []
        for smp in smps:
            self.handle(smp, self.next_hop)

    def receive_on_qp0(self, mad: Mad, peer: MadAddress) -> None:
        """An adapter forwards nothing, so a directed route must end here."""
        if is_smp(mad) and (not is_directed(mad) or advance(Smp.at(mad), self.number) == ARRIVED):
            self.handle(mad, peer)

    def receive_on_qp1(self, mad: Mad, peer: MadAddress) -> None:
        if not is_smp(mad):
            self.handle(mad, peer)

    def on_unserved(self, mad: Mad, peer: MadAddress) -> None:
        self.unserved.add(mad, peer, self.number, self.device.port_counters[self.number])

    def handle(self, mad: Mad, peer: MadAddress) -> None:
        if TRACE_MAD.is_on:
            trace_received(self.place, f"port {self.number} receives", mad, peer)
        if not is_for_firmware(mad):
            self.dispatcher.deliver(mad, peer)
            return
        response = self.device.process_mad(self.number, mad.read(0, MAD_SIZE), peer.lid)
        if response is not None:
            self.transmit(Mad.at(message_of(response)), peer)
