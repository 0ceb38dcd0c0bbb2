"""The server's side of a request: which listener it is for, and the new id that the listener gets.

A request names a port space and a port number in its service ID. Unless the client uses the address family
AF_IB, its private data begins with the two IP addresses. As with `accept` on a socket, the listener stays as
it is, and each request gets an id of its own, which the event CONNECT_REQUEST announces.
"""

from collections.abc import Sequence
from dataclasses import replace
from socket import AF_INET6

from softhca.host.ib_cm.connection import IbCmId
from softhca.host.ib_cm.manager import PassiveId
from softhca.host.ib_cm.paths import reverse_path
from softhca.host.ib_cm.sidr import SidrRequest
from softhca.host.rdma_cm.abi import DatagramParameters, RdmaCmEventType
from softhca.host.rdma_cm.channel import RdmaCmEvent
from softhca.host.rdma_cm.cm_id import RdmaCmId, RdmaCmState
from softhca.host.rdma_cm.endpoints import AF_IB, PORT_BITS, PORT_MASK, Endpoint, read_ip_header
from softhca.host.rdma_cm.handshake import RdmaCmHandler, peer_parameters
from softhca.host.rdma_cm.interface import NetworkInterface
from softhca.host.rdma_cm.port_table import PortTable
from softhca.wire.cm import IpCmHeader, RejectReason, Req, SidrRep, SidrReq, SidrStatus, TransportType
from softhca.wire.headers import PKEY_FULL_MEMBER
from softhca.wire.opcodes import Service


class IncomingRequest:
    """A connection request (REQ) or a service ID resolution request (SIDR_REQ) that has reached a node."""

    def __init__(self, interfaces: Sequence[NetworkInterface], ib_id: PassiveId) -> None:
        """`interfaces` are those of the port that has received it. The port's own comes first."""
        self.ib_id = ib_id
        self.message: Req | SidrReq = ib_id.request
        self.space = self.message.service_id >> PORT_BITS
        self.port = self.message.service_id & PORT_MASK
        self.client: Endpoint | None = None
        self.server: Endpoint | None = None
        if (ends := read_ip_header(self.message.private_data, self.port)) is not None:
            self.client, self.server = ends
        # An address in one partition is out of reach for a request in another.
        reachable = (one for one in interfaces if one.pkey == self.message.pkey | PKEY_FULL_MEMBER)
        self.addressed = next((one for one in reachable if ends and one.address == ends[1].host), None)
        """The interface that has the server's address, if that is an address of this port."""
        self.interface = self.addressed or interfaces[0]

    def has_right_gid(self) -> bool:
        if not isinstance(self.ib_id, IbCmId):
            return True
        return self.interface.gid_index(self.ib_id.request.path.remote_gid) is not None

    def find_listener(self, ports: PortTable[RdmaCmId]) -> RdmaCmId | None:
        listeners = (one for one in ports.ids_at(self.space, self.port) if one.state is RdmaCmState.LISTEN)
        candidates = filter(self.is_for, listeners) if self.has_right_gid() else ()
        return max(candidates, key=self.is_exactly_for, default=None)

    def reject(self) -> None:
        if not isinstance(self.ib_id, IbCmId):
            self.ib_id.send_sidr_rep(SidrRep(outcome=SidrStatus.UNSUPPORTED))
        elif self.has_right_gid():
            self.ib_id.send_rej(RejectReason.INVALID_SERVICE_ID)
        else:
            self.ib_id.send_rej(RejectReason.INVALID_GID)

    def is_for(self, listener: RdmaCmId) -> bool:
        network, bound = listener.network, listener.source
        assert bound is not None
        if isinstance(self.ib_id, SidrRequest) != (listener.service is Service.UD):
            return False
        is_xrc = isinstance(self.message, Req) and self.message.transport == TransportType.XRC
        if is_xrc != (listener.service is Service.XRC):
            return False
        # A program that listens on a loopback address does not expect requests from the real network.
        if network.node.is_machine and network.is_loopback(bound.host):
            route = self.ib_id.peer.route
            if route is None or self.interface.gid_index(route.dgid) is None:
                return False
        if bound.family == AF_IB:
            return listener.interface is None or listener.interface.mad_port is self.interface.mad_port
        if self.server is None or not self.has_address_of(listener, self.server):
            return False
        is_dual_stack = bound.family == AF_INET6 and bound.host.is_unspecified and not listener.is_af_only
        return self.server.family == bound.family or is_dual_stack

    def is_exactly_for(self, listener: RdmaCmId) -> bool:
        """The node address and the address of its port may each have a listener."""
        assert listener.source is not None
        canonical = listener.network.canonical
        return self.server is not None and canonical(self.server.host) == canonical(listener.source.host)

    def has_address_of(self, listener: RdmaCmId, server: Endpoint) -> bool:
        network, bound = listener.network, listener.source
        assert bound is not None
        is_for_node = network.means_primary(server.host)
        if self.addressed is None and not is_for_node:
            return False
        if network.is_wildcard(bound.host) or listener.interface is self.interface:
            return True
        return is_for_node and network.means_primary(bound.host)

    def announce(self, listener: RdmaCmId, new_id: RdmaCmId) -> None:
        """Sets up a fresh id for the request, and gives the listener the event CONNECT_REQUEST."""
        assert listener.source is not None
        new_id.tos, new_id.ack_timeout, new_id.state = listener.tos, listener.ack_timeout, RdmaCmState.CONNECT
        new_id.attach(self.interface, listener.source)
        if isinstance(self.message, Req):
            own_lid = self.interface.device.query_port(self.interface.number).lid
            path = reverse_path(self.message, self.ib_id.peer, own_lid)
            new_id.path, new_id.sgid, new_id.dgid = path, path.sgid, path.dgid
            new_id.service = Service[TransportType(self.message.transport).name]
        private_data = self.message.private_data
        if self.client is None or self.server is None or listener.source.family == AF_IB:
            new_id.source = Endpoint.from_gid(new_id.sgid, self.message.service_id)
            new_id.destination = Endpoint.from_gid(new_id.dgid)
        else:
            # The node address and a port's address may name the same interface. The program sees its own.
            bound = listener.source.host
            is_specific = not listener.network.is_wildcard(bound)
            new_id.source = replace(self.server, host=bound) if is_specific else self.server
            new_id.destination = self.client
            private_data = private_data[IpCmHeader.SIZE :]
        new_id.ib_id = self.ib_id
        self.ib_id.handler = RdmaCmHandler(new_id)
        parameters = self.event_parameters(private_data)
        listener.channel.post(RdmaCmEvent(listener, RdmaCmEventType.CONNECT_REQUEST, 0, parameters, new_id))

    def event_parameters(self, private_data: bytes) -> bytes:
        if isinstance(self.message, SidrReq):
            return bytes(DatagramParameters(private_data=private_data, private_data_size=len(private_data)))
        parameters = peer_parameters(self.message, private_data)
        parameters.retry_count = self.message.retry_count
        return bytes(parameters)
