"""`random_sockets.py SEED COUNT OTHER_NODE`: makes COUNT random sequences of socket calls on a node.

A model says which calls must work, which socket gets each connection or datagram, and which addresses both
ends see. For a malformed address, the kernel itself says what the error is.

A client that finds no server on its node's localhost goes to the machine's. So this program holds its ports
there too, and its sockets may use no router. No packet can then reach a socket of anyone else.
"""

import ctypes
import errno
import random
import select
import socket
import struct
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from socket import AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, AF_UNSPEC, SOCK_DGRAM, SOCK_STREAM, SOL_SOCKET

from harness import PATIENCE
from netlink_client import request

from softhca.host.netlink.connection import NETLINK_RDMA, NETLINK_ROUTE
from softhca.host.netlink.messages import NLM_F_DUMP, NLMSG_DONE, NLMSG_ERROR, split_messages
from softhca.host.netlink.rdma import abi as nldev
from softhca.host.netlink.route import abi as rtnetlink

STEPS, MOST_SOCKETS, ROOM = 60, 8, 1 << 16
FIXED_PORTS = range(20000, 30000)  # The kernel chooses higher ones.
ANY, LOCALHOST, MAPPED, FILLER = "0.0.0.0", "127.0.0.1", "::ffff:", b"\xa5"
NODE, OTHER = socket.gethostbyname(socket.gethostname()), socket.gethostbyname(sys.argv[3])
OWN = [LOCALHOST, NODE, socket.gethostbyname(f"{socket.gethostname()}-ib0"), "::1"]
RESOURCES = [command for command in nldev.NldevCommand if command.name.startswith("RES_")]
DUMPS = [(NETLINK_RDMA, command, nldev.DEV_INDEX(0)) for command in RESOURCES]
DUMPS += [
    (NETLINK_ROUTE, kind, rtnetlink.InterfaceInfo())
    for kind in (rtnetlink.RTM_GETLINK, rtnetlink.RTM_GETADDR)
]

wrapped, plain = ctypes.CDLL(None, use_errno=True), ctypes.CDLL("libc.so.6", use_errno=True)
wrapped.malloc.restype = ctypes.c_void_p
calls = []


def expect(found, *allowed):
    if found not in allowed:
        sys.exit("\n".join([*calls, f"{found} differs from the model's {allowed}"]))


def outcome(function, *arguments):
    return ctypes.get_errno() if function(*arguments) < 0 else 0


def encode(family, host, port):
    if family == AF_INET:
        return struct.pack("H", family) + port.to_bytes(2) + socket.inet_aton(host) + bytes(8)
    address = socket.inet_pton(family, host if ":" in host else MAPPED + host)
    return struct.pack("H", family) + port.to_bytes(2) + bytes(4) + address + bytes(4)


def shown(address):
    return address[0].removeprefix(MAPPED), address[1]


def call(library, name, one, address, payload=b"?"):
    """The address is in a block of exactly its size, so that AddressSanitizer sees any read beyond it."""
    block = ctypes.c_void_p(wrapped.malloc(len(address)))
    ctypes.memmove(block, address, len(address))
    data = (payload, len(payload), socket.MSG_NOSIGNAL) if name == "sendto" else ()
    error = outcome(getattr(library, name), one.fileno(), *data, block, len(address))
    wrapped.free(block)
    return error


def hold_ports(chance, stack):
    ports = []
    for port in chance.sample(FIXED_PORTS, 100):
        holders = [
            (socket.socket(family, kind), encode(family, host, port))
            for family, host in ((AF_INET, LOCALHOST), (AF_INET6, "::1"))
            for kind in (SOCK_STREAM, SOCK_DGRAM)
        ]
        for holder, _ in holders:
            stack.enter_context(holder)
        if not any(call(plain, "bind", *holder) for holder in holders):
            ports.append(port)
        if len(ports) == 2:
            return ports
    sys.exit("no ports are free")


@dataclass(eq=False)
class Model:
    socket: socket.socket
    is_ipv6_only: bool
    host: str | None = None
    port: int = 0
    is_listening: bool = False

    def __str__(self):
        version = "IPv6 alone" if self.is_ipv6_only else self.socket.family.name
        return f"[{version} {self.socket.type.name} {self.host} {self.port} {self.is_listening}]"

    @property
    def wildcard(self):
        return ANY if self.socket.family == AF_INET else "::"

    def hosts(self):
        """The node's addresses at which it is reached, and from which it can send."""
        if self.host not in (None, self.wildcard):
            return [self.host]
        if self.socket.family == AF_INET or self.is_ipv6_only:
            return [host for host in OWN if (":" in host) == self.is_ipv6_only]
        return OWN


def make_socket(family, kind, is_ipv6_only):
    made = socket.socket(family, kind)
    made.setsockopt(SOL_SOCKET, socket.SO_DONTROUTE, True)
    made.setsockopt(
        SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", True, 0)
    )  # Closing frees the port at once.
    if family == AF_INET6:
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, is_ipv6_only)
    return made


class Sequence:
    def __init__(self, seed, ports):
        self.chance, self.ports = random.Random(seed), ports
        self.kind = self.chance.choice([SOCK_STREAM, SOCK_DGRAM])
        self.models, self.verified = [], 0

    def new(self):
        family = self.chance.choice([AF_INET, AF_INET6])
        is_ipv6_only = family == AF_INET6 and self.chance.random() < 0.3
        self.models.append(Model(make_socket(family, self.kind, is_ipv6_only), is_ipv6_only))
        return self.models[-1]

    def call(self, name, one, host, port, *payload):
        calls.append(f"{name} {one} {host} {port}")
        address = encode(one.socket.family, host, port)
        if self.is_unspecified(name, one, host):
            address = struct.pack("H", AF_UNSPEC) + address[2:]
            calls[-1] += " AF_UNSPEC"
        return call(wrapped, name, one.socket, address + bytes(self.chance.choice([0, 0, 1, 100])), *payload)

    def is_unspecified(self, name, one, host):
        """In two places, Linux takes a family that is left at zero as IPv4."""
        is_allowed = (name == "sendto" and host != OWN[2]) or (name == "bind" and host == ANY)
        return is_allowed and one.socket.family == AF_INET and self.chance.random() < 0.2

    def close(self, one):
        one.socket.close()
        self.models.remove(one)

    def duplicate(self, one):
        with one.socket:
            one.socket = one.socket.dup()

    def bind(self, one):
        fresh = Model(one.socket, one.is_ipv6_only)
        hosts = [one.wildcard, one.wildcard, *fresh.hosts(), *[OTHER] * (not one.is_ipv6_only)]
        fresh.host, fresh.port = self.chance.choice(hosts), self.chance.choice(self.ports)
        errors = [errno.EINVAL] * (one.host is not None) + [errno.EADDRNOTAVAIL] * (fresh.host == OTHER)
        rivals = [old for old in self.at(fresh.port) if set(old.hosts()) & set(fresh.hosts())]
        # A wildcard server and a server for one address may have the same port, which Linux refuses.
        if not errors and not any(old.hosts() == fresh.hosts() for old in rivals):
            errors.append(0)
        error = self.call("bind", one, fresh.host, fresh.port)
        expect(error, *errors, *[errno.EADDRINUSE] * bool(rivals))
        if not error:
            one.host, one.port = fresh.host, fresh.port

    def listen(self, one):
        if self.kind == SOCK_STREAM:
            one.socket.listen()
            one.host, one.port = one.host or one.wildcard, one.port or one.socket.getsockname()[1]
            one.is_listening = True

    def at(self, port):
        return [one for one in self.models if one.port == port]

    def servers(self, host, port):
        is_udp = self.kind == SOCK_DGRAM
        return [one for one in self.at(port) if host in one.hosts() and (is_udp or one.is_listening)]

    def receiver(self, servers):
        ready = select.select([one.socket for one in servers], [], [], PATIENCE / 10)[0]
        expect(len(ready), 1)
        return next(one for one in servers if one.socket in ready)

    def destination(self, one):
        hosts = [host for host in OWN if any((":" in host) == (":" in own) for own in one.hosts())]
        served = [(host, port) for host in hosts for port in (other.port for other in self.models) if port]
        served = [place for place in served if self.servers(*place)]
        # A datagram for the machine's ::1 would make its socket one of the machine, so none goes there.
        hosts = [host for host in hosts if host != "::1" or self.kind == SOCK_STREAM]
        if served and (not hosts or self.chance.random() < 0.8):
            return self.chance.choice(served)
        return (self.chance.choice(hosts), self.chance.choice(self.ports)) if hosts else None

    def connect(self, one):
        host, port = self.destination(one) or (None, one.port)
        if one.is_listening or port == one.port:
            return
        servers, payload = self.servers(host, port), self.chance.randbytes(8)
        is_refused = self.kind == SOCK_STREAM and not servers
        expect(self.call("connect", one, host, port), errno.ECONNREFUSED * is_refused)
        if servers and self.kind == SOCK_STREAM:
            accepted, peer = self.receiver(servers).socket.accept()
            with accepted:
                self.check_ends(one, host, port, shown(peer), shown(accepted.getsockname()))
                one.socket.send(payload)
                expect(accepted.recv(ROOM), payload)
        elif servers:
            one.socket.send(payload)
            expect(self.receiver(servers).socket.recv(ROOM), payload)
        self.verified += len(payload) * bool(servers)
        self.close(one)

    def check_ends(self, client, host, port, seen_client, seen_server):
        """Only a client that the shim has bound tells a wildcard server which of its addresses was called."""
        hosts = [host] if client.host is None else OWN
        for server in (seen_server, shown(client.socket.getpeername())):
            expect(server, *((one, port) for one in hosts))
        own = shown(client.socket.getsockname())
        for end in (own, seen_client):
            expect(end, *((one, own[1]) for one in (hosts if client.host is None else OWN)))

    def send(self, one):
        """A datagram must arrive, and so must the answer to the address from which it seems to come."""
        if self.kind == SOCK_STREAM or not (destination := self.destination(one)):
            return
        sender, (host, port) = one, destination
        for _ in range(2):
            servers, payload = self.servers(host, port), self.chance.randbytes(8)
            expect(self.call("sendto", sender, host, port, payload), 0)
            if sender.host is None and host == LOCALHOST and not servers:
                self.close(sender)  # It has become a socket of the machine, which the model leaves out.
            elif sender.host is None:
                sender.host, sender.port = sender.wildcard, sender.socket.getsockname()[1]
            if not servers:
                return
            receiver = self.receiver(servers)
            data, source = receiver.socket.recvfrom(ROOM)
            expect((data, shown(source)), *((payload, (own, sender.port)) for own in sender.hosts()))
            self.verified += len(data)
            sender, (host, port) = receiver, shown(source)

    def misuse(self, one):
        """A malformed address must fail as it does on a socket that the shim has never seen."""
        chance, name = self.chance, self.chance.choice(["bind", "connect", "sendto"])
        address = encode(one.socket.family, "::1" if one.is_ipv6_only else LOCALHOST, self.ports[0])
        wrong = [address[: chance.choice([1, 2, 8, 15])], address + bytes(200)]
        wrong += [struct.pack("H", family) + address[2:] for family in (AF_UNIX, AF_NETLINK, 0xFFFF)]
        wrong.append(encode(AF_INET6, LOCALHOST, self.ports[0]) if len(address) < 24 else address[:23])
        address = chance.choice(wrong)
        if not one.is_listening:
            calls.append(f"{name} {one} {address.hex()}")
            with make_socket(one.socket.family, self.kind, one.is_ipv6_only) as twin:
                expect(call(wrapped, name, one.socket, address), call(plain, name, twin, address))
            # Linux gives a UDP socket a port before it looks at the address. So does it for any program.
            if self.kind == SOCK_DGRAM and one.host is None and name != "bind":
                self.close(one)

    def look(self, one):
        """A buffer that is too short gets the start of an address, and nothing behind the buffer changes."""
        whole, room = encode(one.socket.family, one.host or one.wildcard, one.port), self.chance.randrange(40)
        buffer, length = ctypes.create_string_buffer(FILLER * 64, 64), ctypes.c_uint(room)
        calls.append(f"getsockname {one} {room}")
        expect(outcome(wrapped.getsockname, one.socket.fileno(), buffer, ctypes.byref(length)), 0)
        # The shim cannot turn back a part of a real address, so only the family and the port are sure then.
        sure = len(whole) if room >= len(whole) else min(room, 4)
        expect((length.value, buffer.raw[:sure]), (len(whole), whole[:sure]))
        expect(set(buffer.raw[min(room, len(whole)) :]), set(FILLER))

    def dump(self, _):
        """Other programs may make and destroy objects meanwhile. Some dumps are never read to their end."""
        protocol, kind, argument = self.chance.choice(DUMPS)
        calls.append(f"netlink {protocol} {kind}")
        with socket.socket(AF_NETLINK, socket.SOCK_RAW, protocol) as netlink:
            netlink.settimeout(PATIENCE)
            netlink.bind((0, 0))
            netlink.sendto(request(kind, argument, flags=NLM_F_DUMP), (0, 0))
            is_over = self.chance.random() < 0.2
            while not is_over:
                data, source = netlink.recvfrom(ROOM)
                headers = [header for header, _ in split_messages(data)]
                expect((source, sum(header.length for header in headers)), ((0, 0), len(data)))
                is_over = headers[-1].kind in (NLMSG_DONE, NLMSG_ERROR)

    def run(self):
        actions = [
            self.bind,
            self.bind,
            self.bind,
            self.listen,
            self.connect,
            self.connect,
            self.send,
            self.send,
        ] * 2
        actions += [self.close, self.duplicate, self.misuse, self.misuse, self.look, self.dump]
        for _ in range(STEPS):
            index = self.chance.randrange(MOST_SOCKETS)
            one = self.models[index] if index < len(self.models) else self.new()
            self.chance.choice(actions)(one)
            if one in self.models:
                self.look(one)
                calls.pop()
        while self.models:
            self.close(self.models[0])
        return self.verified


def main():
    first, count = map(int, sys.argv[1:3])
    verified = 0
    with ExitStack() as stack:
        ports = hold_ports(random.Random(), stack)
        for seed in range(first, first + count):
            calls[:] = [f"seed {seed}"]
            verified += Sequence(seed, ports).run()
    print(f"verified {verified} bytes")


main()
