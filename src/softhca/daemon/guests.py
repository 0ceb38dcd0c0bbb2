"""Lends a node's cards to a virtual machine, until the process that asked for them exits.

Meanwhile softhca's own driver is unloaded, and each card is served on a vfio-user socket, so that the guest's
Linux driver can run it. On RoCE the guest gets Ethernet interfaces instead (see ethernet_loan.py).
"""

import os
import socket
from collections.abc import Callable, Container
from functools import partial
from ipaddress import IPv4Address
from typing import TYPE_CHECKING, Any

from softhca.adapters.kinds import KINDS, PROFILES
from softhca.daemon.cluster import Cluster, explain_for_device
from softhca.daemon.listener import Listener
from softhca.daemon.machines import Machine
from softhca.loop import Loop
from softhca.native import open_pidfd
from softhca.scheduler import SECOND, Timer
from softhca.support.errors import FabricError
from softhca.wire.burst import Burst
from softhca.wire.ipoib import parse_arp
from softhca.wire.mad import PortCapability

if TYPE_CHECKING:  # It is imported on first use, so that a fabric without guests starts sooner.
    from softhca.daemon.ethernet_loan import EthernetLoan

DEFAULT_CARD = "infinihost"
# Linux opens a port before it can answer subnet management packets (SMPs), and counts on the link taking a
# while to come up.
TRAINING_TIME = SECOND


class CardLoan:
    def __init__(self, loop: Loop, cluster: Cluster, machine: Machine, kind: str) -> None:
        # These are imported late, so that a fabric without guests starts sooner.
        from softhca.adapters.infinihost.card import Card
        from softhca.vm.server import CardServer

        self.loop = loop
        self.cluster = cluster
        self.machine = machine
        self.own_kind, machine.kind = machine.kind, kind
        self.ports = list(machine.cabled_ports.values())
        for port in self.ports:
            port.egress.watch(self.wake_arp_target, only_as_source=True)
        self.paths = [cluster.folder / f"{machine.name}-card{n}" for n in range(len(machine.adapters))]
        self.servers: list[CardServer] = []
        self.listeners: list[Listener] = []
        for path, (name, adapter) in zip(self.paths, machine.adapters.items(), strict=True):
            explain = explain_for_device(machine, name)
            for port in adapter.ports.values():
                port.power(False)
            KINDS[machine.kind].equip(adapter)
            card = Card(PROFILES[machine.kind], adapter, cluster.scheduler, explain)
            card.training_time = TRAINING_TIME
            self.servers.append(CardServer(loop, card, explain))
            self.listeners.append(Listener(loop, path, socket.SOCK_STREAM, self.servers[-1].admit))

    def wake_arp_target(self, burst: Burst) -> None:
        """A node joins the broadcast group only when it is needed, so it does not hear the first request.

        Linux repeats the request after a second.
        """
        if burst.is_multicast() and (arp := parse_arp(burst.payload.read(burst.offset, burst.length))):
            Timer(self.cluster.scheduler, partial(self.wake, IPv4Address(arp.target_ip))).start(0)

    def wake(self, address: IPv4Address) -> None:
        self.cluster.start_cm_at(address)

    def describe(self) -> dict[str, Any]:
        ports = (port for one in self.cluster.subnet.nodes for port in one.ports.values())
        is_managed = self.cluster.manager is not None or any(
            port.capabilities & PortCapability.IS_SM for port in ports
        )
        return {"sockets": list(map(str, self.paths)), "is_managed": is_managed, "ethernet": []}

    def end(self) -> None:
        for port in self.ports:
            port.egress.unwatch(self.wake_arp_target)
        for path, listener, server in zip(self.paths, self.listeners, self.servers, strict=True):
            listener.close()
            path.unlink()
            server.close()
        self.machine.kind = self.own_kind
        for adapter in self.machine.adapters.values():
            KINDS[self.own_kind].equip(adapter)
            for port in adapter.ports.values():
                port.power(True)


class Guests:
    def __init__(self, loop: Loop, cluster: Cluster) -> None:
        self.loop = loop
        self.cluster = cluster
        self.loans: dict[Machine, CardLoan | EthernetLoan] = {}

    def lend(self, node: str | None, adapter: str | None, borrower: int) -> dict[str, object]:
        machine = self.cluster.find(node)
        if machine.is_guest:
            raise FabricError(f"{machine.name} is a guest already: choose another with --node")
        if machine.host is not None and any(one.device for one in machine.host.open_devices):
            raise FabricError(f"programs use the adapter of {machine.name}: choose another node with --node")
        make_loan = (self.plan_ethernet if self.cluster.is_roce else self.plan_cards)(machine, adapter)
        pidfd = open_pidfd(borrower)
        self.cluster.unload_drivers(machine)
        self.loop.watch(pidfd, partial(self.take_back, machine, pidfd))
        machine.is_guest = True
        loan = self.loans[machine] = make_loan()
        address = self.cluster.addresses.port_address(machine.number, 0)
        return {"name": machine.name, "address": str(address)} | loan.describe()

    def plan_cards(self, machine: Machine, adapter: str | None) -> Callable[[], CardLoan]:
        kind = next(one for one in (adapter, machine.kind, DEFAULT_CARD) if one in PROFILES)
        if any(len(one.ports) > PROFILES[kind].limits.num_ports for one in machine.adapters.values()):
            raise FabricError(f"an adapter of {machine.name} has more ports than an InfiniHost")
        return partial(CardLoan, self.loop, self.cluster, machine, kind)

    def plan_ethernet(self, machine: Machine, adapter: str | None) -> Callable[[], "EthernetLoan"]:
        from softhca.daemon.ethernet_loan import EthernetLoan

        if adapter in PROFILES:
            raise FabricError(
                "an InfiniHost is InfiniBand only, and this fabric is RoCE: leave out --adapter"
            )
        if not machine.cabled_ports:
            raise FabricError(f"{machine.name} has no cable: choose another node with --node")
        if self.cluster.address_of(machine) in self.cluster.addresses.real_addresses:
            raise FabricError(
                f"--listen has put {machine.name} on the real network: choose another with --node"
            )
        return partial(EthernetLoan, self.loop, self.cluster, machine)

    def take_back(self, machine: Machine, pidfd: int) -> None:
        self.loop.unwatch(pidfd)
        os.close(pidfd)
        self.loans.pop(machine).end()
        machine.is_guest = False
        if machine.host is not None:
            self.cluster.load_drivers(machine, machine.host)

    def fail(self, machine: Machine, names: Container[str]) -> None:
        if not isinstance(loan := self.loans[machine], CardLoan):
            raise FabricError(f"{machine.name} is a guest with Soft-RoCE, which has no card that could fail")
        for name, server in zip(machine.adapters, loan.servers, strict=True):
            if name in names:
                server.card.fail("a fault says so")
