"""A node's rdma_cm. It owns the node's ids and interfaces, and takes the requests that reach them."""

from collections.abc import Callable, Iterable
from functools import partial
from random import getrandbits

from softhca.host.addresses import IpAddress, RdmaPeer
from softhca.host.ib_cm.base import BaseCmId, CmState
from softhca.host.ib_cm.manager import CommunicationManager, PassiveId
from softhca.host.ib_mad.port import MadPort
from softhca.host.network.interfaces import NodeInterfaces
from softhca.host.rdma_cm.abi import RdmaCmEventType
from softhca.host.rdma_cm.channel import RdmaEventChannel
from softhca.host.rdma_cm.cm_id import RdmaCmId, RdmaCmState
from softhca.host.rdma_cm.infiniband import InfinibandInterface
from softhca.host.rdma_cm.interface import NetworkInterface
from softhca.host.rdma_cm.listen import IncomingRequest
from softhca.host.rdma_cm.multicast import MembershipTable
from softhca.host.rdma_cm.network import NodeNetwork
from softhca.host.rdma_cm.port_table import PortTable
from softhca.host.rdma_cm.roce import RoceInterface
from softhca.scheduler import MILLISECOND, Scheduler, Timer
from softhca.trace import TRACE_CM
from softhca.verbs import Event
from softhca.verbs.device import Device
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import Resource
from softhca.wire.cm import CmMessage
from softhca.wire.opcodes import Service

MAX_HANDLES = 1 << 16  # librdmacm's table of ids has room for no more.
LISTEN_GRACE, LISTEN_INTERVAL = 200 * MILLISECOND, 10 * MILLISECOND


class RdmaCmStack:
    def __init__(
        self,
        node_name: str,
        interfaces: NodeInterfaces,
        scheduler: Scheduler,
        explain: Callable[[str], None],
        wake: Callable[[IpAddress], RdmaPeer],
        hides_races: bool,
    ) -> None:
        """`wake` starts the stack of the node that has an address.

        With `hides_races`, a request waits for its listener, and a destroyed id for the reader of its event.
        """
        self.hides_races = hides_races
        self.node_name = node_name
        self.scheduler = scheduler
        self.explain = explain
        self.network = NodeNetwork(interfaces, wake)
        self.ports: PortTable[RdmaCmId] = PortTable(self.network.is_wildcard, self.network.canonical)
        self.handles = NumberPool(0, MAX_HANDLES)
        self.ids: dict[int, RdmaCmId] = {}
        self.memberships = MembershipTable(self.handles)
        self.port_event_timer = Timer(scheduler, self.network.refresh)
        interfaces.listeners.append(partial(self.port_event_timer.start, 0))

    def ib_cm_ids(self) -> list[BaseCmId]:
        """The ids of the node's communication managers. They include connections that are still closing."""
        return [ib_id for one in self.network.ports for ib_id in one.manager.port.ids.values()]

    def describe(self) -> dict[str, object]:
        """The node's entry `rdma_cm` in the fabric's status."""
        listeners = [
            {"port": port, "pid": cm_id.channel.pid}
            for (_, port), bound in self.ports.bindings.items()
            for cm_id in bound
            if cm_id.state is RdmaCmState.LISTEN
        ]
        return {"ids": len(self.ids), "connections": len(self.ib_cm_ids()), "listeners": listeners}

    # Devices

    def add_device(self, device: Device, ports: Iterable[MadPort]) -> None:
        for port in ports:
            kind = InfinibandInterface if device.protocol(port.number).has_sa else RoceInterface
            guid, id_seed = device.attributes.node_guid, getrandbits(CmMessage.local_id.width)
            manager = CommunicationManager(port.dispatcher, guid, id_seed, partial(self.on_request, port))
            self.network.interfaces.append(kind(port, manager))
        device.listeners.append(partial(self.on_device_event, device))
        self.network.refresh()

    def remove_device(self, device: Device) -> None:
        for cm_id in list(self.ids.values()):
            if cm_id.interface is not None and cm_id.interface.device is device:
                self.report_device_removal(cm_id)
        for interface in self.interfaces_of(device):
            self.network.interfaces.remove(interface)
            interface.close()
        self.network.refresh()

    def interfaces_of(self, device: Device) -> list[NetworkInterface]:
        return [interface for interface in self.network.interfaces if interface.device is device]

    def resources(self, device: Device) -> list[Resource]:
        """The verbs objects that rdma_cm itself has created on a device."""
        return [resource for interface in self.interfaces_of(device) for resource in interface.resources()]

    def on_device_event(self, device: Device, event: Event, port: int) -> None:
        """Refreshing the interfaces calls verbs, so it waits until the driver has finished its work."""
        for interface in self.interfaces_of(device):
            if interface.number == port:
                interface.on_port_event(event)
        self.port_event_timer.start(0)

    # Ids

    def create_id(self, channel: RdmaEventChannel[RdmaCmId], space: int, service: Service) -> RdmaCmId:
        cm_id = RdmaCmId(self.handles.take(), channel, space, service, self.network, self.ports, self.explain)
        self.ids[cm_id.handle] = cm_id
        channel.ids.add(cm_id)
        return cm_id

    def on_request(self, port: MadPort, ib_id: PassiveId) -> None:
        """The communication manager of a port has received a new request."""
        request = IncomingRequest([one for one in self.network.interfaces if one.mad_port is port], ib_id)
        self.offer(request, LISTEN_GRACE // LISTEN_INTERVAL if self.hides_races else 0)

    def offer_again(self, request: IncomingRequest, tries_left: int) -> None:
        if request.ib_id.state is CmState.REQ_RCVD:  # Otherwise the client has withdrawn it.
            self.offer(request, tries_left)

    def offer(self, request: IncomingRequest, tries_left: int) -> None:
        """Gives a request to its listener. While a program here has an id, it may wait for one.

        Servers such as perftest's tell their client to connect just before they listen. On a cluster they win
        that race, since the client must first ask for a path. Here they may be waiting for a processor.
        """
        ib_id = request.ib_id
        if (listener := request.find_listener(self.ports)) is None:
            if tries_left and self.ids and ib_id.state is CmState.REQ_RCVD:
                Timer(self.scheduler, partial(self.offer_again, request, tries_left - 1)).start(
                    LISTEN_INTERVAL
                )
            else:
                request.reject()
            return
        if not listener.backlog or self.handles.is_empty():
            if TRACE_CM.is_on:
                ib_id.trace(f"dropped, because rdma_cm id {listener.handle} has no room for another request")
            ib_id.release()  # The client gets no reject, so it will retransmit the request.
            return
        listener.backlog -= 1
        request.announce(listener, self.create_id(listener.channel, listener.space, listener.service))

    def destroy_id(self, cm_id: RdmaCmId) -> None:
        """Its unread events are withdrawn, and the new ids that they announce are destroyed too."""
        cm_id.release(RdmaCmState.DESTROYING)
        for membership in self.memberships.owned_by(cm_id):
            self.memberships.destroy(membership)
        for event in cm_id.channel.withdraw(lambda event: cm_id in (event.owner, event.new_id)):
            if event.new_id is cm_id:
                event.owner.backlog += 1
            elif event.new_id is not None:
                self.destroy_id(event.new_id)
        cm_id.channel.ids.remove(cm_id)
        del self.ids[cm_id.handle]
        self.handles.give_back(cm_id.handle)

    def report_device_removal(self, cm_id: RdmaCmId) -> None:
        """The program must destroy the id itself, unless it has not even read the event that announces it."""
        if any(event.new_id is cm_id for event in cm_id.channel.events):
            self.destroy_id(cm_id)
            return
        cm_id.release(RdmaCmState.DEVICE_REMOVAL)
        for membership in self.memberships.owned_by(cm_id):
            membership.leave()
        cm_id.post(RdmaCmEventType.DEVICE_REMOVAL)

    def migrate_id(self, cm_id: RdmaCmId, channel: RdmaEventChannel[RdmaCmId]) -> None:
        """Moves an id to another channel, with its unread events and the new ids that they announce."""
        events = cm_id.channel.withdraw(lambda event: event.owner is cm_id)
        for moved in (cm_id, *(event.new_id for event in events if event.new_id is not None)):
            moved.channel.ids.remove(moved)
            moved.channel = channel
            channel.ids.add(moved)
        for event in events:
            channel.post(event)
