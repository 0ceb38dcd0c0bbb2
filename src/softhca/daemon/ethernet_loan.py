"""Lends the ports of a RoCE node to a guest, which gets an Ethernet interface for each."""

import socket
from functools import partial
from ipaddress import IPv4Address
from typing import Any

from softhca import trace
from softhca.daemon.cluster import Cluster
from softhca.daemon.listener import Listener
from softhca.daemon.machines import Machine
from softhca.fabric.ethernet import EVERY_GROUP
from softhca.fabric.inbox import Inbox
from softhca.fabric.port import Port
from softhca.host.network.interfaces import ROCE_MTU
from softhca.loop import Loop
from softhca.scheduler import Timer
from softhca.vm.carrier import CarrierServer
from softhca.vm.netdev import NetdevServer
from softhca.vm.nic import Nic
from softhca.vm.qemu import CARRIER_SUFFIX
from softhca.wire.burst import Burst
from softhca.wire.ethernet import ArpFrame, arp_reply, parse_arp_request, plain_frame
from softhca.wire.opcodes import PLAIN_FRAME
from softhca.wire.roce import gid_of, mac_of


class LentPort:
    def __init__(self, loop: Loop, cluster: Cluster, machine: Machine, rail: int) -> None:
        self.cluster = cluster
        (device, _), self.port = list(machine.cabled_ports.items())[rail]
        self.adapter = machine.adapters[device]
        self.name = cluster.addresses.port_name(rail)
        self.address = cluster.addresses.port_address(machine.number, rail)
        self.path = cluster.folder / f"{machine.name}-{self.name}"
        explain = partial(trace.explain, f"{machine.name}: {self.name}")
        self.netdev = NetdevServer(loop, Nic(self.adapter, self.port, explain))
        self.carrier = CarrierServer(loop, self.port, self.name)
        servers: dict[str, NetdevServer | CarrierServer] = {"": self.netdev, CARRIER_SUFFIX: self.carrier}
        paths = {self.path.with_name(self.path.name + suffix): server for suffix, server in servers.items()}
        self.listeners = {
            path: Listener(loop, path, socket.SOCK_STREAM, server.admit) for path, server in paths.items()
        }
        # This runs only after a fault has changed all the cables that it names.
        self.after_change = Timer(cluster.scheduler, self.follow_cable)
        self.adapter.listen_to_multicast(self.port, EVERY_GROUP, True)
        self.port.egress.watch(self.notice_arp, only_as_source=True)
        # The guest is far slower than other nodes, and nothing stops them from overflowing its queue.
        senders = (port for adapter in cluster.subnet.adapters for port in adapter.ports.values())
        self.pacers = [port.egress.pace(self.port.lid, cluster.scheduler) for port in senders]

    def follow_cable(self) -> None:
        """The routes for broadcasts leave out a port whose cable was out, so it joins their group anew."""
        self.carrier.report()
        for is_listening in (False, True):
            self.adapter.listen_to_multicast(self.port, EVERY_GROUP, is_listening)

    def notice_arp(self, burst: Burst) -> None:
        if burst.head is PLAIN_FRAME and burst.frame and (request := parse_arp_request(burst.frame)):
            Timer(self.cluster.scheduler, partial(self.answer_arp, request)).start(0)

    def answer_arp(self, request: ArpFrame) -> None:
        """A node that is not a guest has no IP stack, so this sends the reply from its port."""
        address = IPv4Address(request.target_ip)
        if (owner := self.cluster.addresses.owner(address)) is None or owner.rail is None:
            return
        machine = self.cluster.in_order[owner.node - 1]
        ports = list(machine.cabled_ports.values())[owner.rail :]
        if ports and gid_of(address) in ports[0].gids and not machine.is_guest:
            self.cluster.start_cm_at(address)
            reply = plain_frame(arp_reply(request, mac_of(gid_of(address))))
            reply.slid, reply.dlid = ports[0].lid, self.port.lid
            ports[0].send(reply, 0)

    def describe(self) -> dict[str, object]:
        mac = mac_of(gid_of(self.address)).hex(":")
        return {"name": self.name, "address": str(self.address), "mac": mac, "mtu": ROCE_MTU}

    def end(self) -> None:
        self.after_change.cancel()
        for pacer in self.pacers:
            pacer.lids.discard(self.port.lid)
        self.port.egress.unwatch(self.notice_arp)
        self.adapter.listen_to_multicast(self.port, EVERY_GROUP, False)
        for path, listener in self.listeners.items():
            listener.close()
            path.unlink()
        self.netdev.close()
        self.carrier.close()


class EthernetLoan(Inbox):
    """It takes the place of the transport layer in each of the node's adapters."""

    def __init__(self, loop: Loop, cluster: Cluster, machine: Machine) -> None:
        super().__init__(cluster.scheduler)
        self.machine = machine
        lent = (LentPort(loop, cluster, machine, rail) for rail in range(len(machine.cabled_ports)))
        self.lent = {one.port: one for one in lent}
        for adapter in machine.adapters.values():
            adapter.inbox = self
            adapter.report_ports_to(lambda port, is_active: self.lent[port].after_change.start(0))

    def process(self, burst: Burst, port: Port) -> None:
        self.lent[port].netdev.deliver(burst)

    def describe(self) -> dict[str, Any]:
        sockets = [str(one.path) for one in self.lent.values()]
        return {
            "sockets": sockets,
            "is_managed": False,
            "ethernet": [one.describe() for one in self.lent.values()],
        }

    def end(self) -> None:
        for one in self.lent.values():
            one.end()
        for adapter in self.machine.adapters.values():
            adapter.inbox = adapter.on_active = None
