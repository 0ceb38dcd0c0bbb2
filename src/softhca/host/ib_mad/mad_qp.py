"""One of a port's two special queue pairs (QPs), which carry its management datagrams (MADs).

QP0 is the subnet management interface (SMI), and QP1 is the general services interface (GSI). Both are
unreliable datagram QPs with a fixed number, so that a peer can address them without asking. This module uses
only verbs, as the kernel does, so on an emulated card each MAD passes through the card.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Final, final

from softhca.host.datagram_qp import SENDS, DatagramQp
from softhca.mad.messages import MadAddress, copy_packet
from softhca.native import Buffer
from softhca.scheduler import Scheduler
from softhca.verbs import (
    AddressVector,
    Completion,
    CompletionFlags,
    QpAttributes,
    QpState,
    Status,
    WorkOpcode,
)
from softhca.verbs.device import Device
from softhca.verbs.errors import VerbError
from softhca.verbs.objects import AddressHandle, Resource
from softhca.verbs.qp import SpecialQp
from softhca.verbs.requests import SendRequest
from softhca.wire.headers import GSI_QKEY, GSI_QPN, Grh
from softhca.wire.mad import MAD_SIZE, Mad
from softhca.wire.roce import route_of
from softhca.wire.route import GlobalRoute

RECEIVES: Final = 128  # Several peers may each send a whole window of a long message at once.
SLOT_SIZE: Final = 512  # A slot holds a global route header (GRH) and a MAD, and never crosses a page.
MAX_BACKLOG: Final = 65536
MAX_DESTINATIONS: Final = 64


@final
class Destination:
    """An address handle, and the work requests that use it. Both are kept, as most MADs go to a few peers."""

    def __init__(self, ah: AddressHandle) -> None:
        self.ah = ah
        self.requests: dict[int, SendRequest] = {}  # By slot.
        self.sends_in_flight = 0


@final
class MadQp(DatagramQp):
    def __init__(
        self,
        device: Device,
        special: SpecialQp,
        scheduler: Scheduler,
        deliver: Callable[[Mad, MadAddress], None],
    ) -> None:
        DatagramQp.__init__(self, device, special, scheduler, RECEIVES, SLOT_SIZE)
        self.port: int = special.port
        self.qkey: int = GSI_QKEY if special.number == GSI_QPN else 0
        self.deliver = deliver
        self.destinations: dict[tuple[object, ...], Destination] = {}
        self.free_slots: list[int] = list(range(SENDS))
        self.sending: dict[int, Destination] = {}
        self.backlog: deque[tuple[Buffer, MadAddress]] = deque()
        self.start(self.port, self.qkey)

    def address_handles(self) -> list[Resource]:
        return [destination.ah for destination in self.destinations.values()]

    def send(self, mad: Buffer, peer: MadAddress) -> None:
        if not self.free_slots:
            if len(self.backlog) < MAX_BACKLOG:
                self.backlog.append((mad, peer))
            return
        try:
            destination = self.find_destination(peer)
        except VerbError:  # A request may have come from an address that cannot be answered.
            return
        slot: int = self.free_slots[-1]
        request = destination.requests.get(slot)
        if request is None:
            request = destination.requests[slot] = SendRequest(
                WorkOpcode.SEND,
                [self.segment(slot, MAD_SIZE)],
                slot,
                ah=destination.ah,
                remote_qpn=peer.qpn,
                qkey=peer.qkey,
                pkey_index=peer.pkey_index,
            )
        self.memory.copy(slot * SLOT_SIZE, mad, 0, MAD_SIZE)
        self.qp.post_send(request)
        self.sending[self.free_slots.pop()] = destination
        destination.sends_in_flight += 1

    def find_destination(self, peer: MadAddress) -> Destination:
        key = (peer.lid, peer.qpn, peer.qkey, peer.sl, peer.path_bits, peer.pkey_index, peer.route)
        destination: Destination | None = self.destinations.get(key)
        if destination is None:
            if len(self.destinations) >= MAX_DESTINATIONS:
                self.evict_destination()
            destination = Destination(self.device.create_ah(self.pd, address_vector(peer, self.port)))
            self.destinations[key] = destination
        return destination

    def evict_destination(self) -> None:
        """Destroys the oldest idle one. There always is one, as destinations outnumber sends."""
        for key, destination in self.destinations.items():
            if not destination.sends_in_flight:
                self.destinations.pop(key).ah.destroy()
                return

    def run(self) -> None:
        """Handles the completions. MADs are delivered last, so that their responses find free slots."""
        completion: Completion
        self.cq.request_notification()
        arrivals = []
        emptied = []
        for completion in self.cq.poll(self.slots):
            slot: int = completion.wr_id
            if slot < SENDS:
                destination: Destination = self.sending.pop(slot)
                destination.sends_in_flight -= 1
                self.free_slots.append(slot)
            elif completion.status is not Status.WR_FLUSH_ERR:
                emptied.append(self.receives[slot - SENDS])
                if completion.status is Status.SUCCESS and completion.byte_len == Grh.SIZE + MAD_SIZE:
                    mad = copy_packet(self.memory, slot * SLOT_SIZE + Grh.SIZE, MAD_SIZE)
                    arrivals.append((mad, self.sender_of(completion)))
            if completion.status is not Status.SUCCESS:
                self.restart()
                emptied = []
                break
        if emptied:
            self.qp.post_receive(*emptied)
        while self.free_slots and self.backlog:
            self.send(*self.backlog.popleft())
        for mad, peer in arrivals:
            self.deliver(mad, peer)

    def restart(self) -> None:
        """A failed work request stops the QP. It is reset, because the port must go on receiving MADs."""
        self.qp.modify(QpAttributes(state=QpState.RESET))
        self.cq.poll(self.slots)
        for destination in self.destinations.values():
            destination.sends_in_flight = 0
        self.sending = {}
        self.free_slots = list(range(SENDS))
        self.start(self.port, self.qkey)

    def sender_of(self, completion: Completion) -> MadAddress:
        peer = MadAddress(completion.slid, completion.source_qp)
        peer.sl = completion.sl
        peer.path_bits = completion.dlid_path_bits
        peer.pkey_index = completion.pkey_index
        if completion.flags & CompletionFlags.GRH:
            grh = route_of(Grh.at(self.memory, completion.wr_id * SLOT_SIZE))
            index = self.device.find_gid(self.port, grh.dgid) or 0
            peer.route = GlobalRoute(grh.sgid, index, grh.flow_label, grh.hop_limit, grh.traffic_class)
        return peer


def address_vector(peer: MadAddress, port: int) -> AddressVector:
    return AddressVector(peer.lid, port, peer.sl, peer.path_bits, route=peer.route)
