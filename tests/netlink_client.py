"""A program's end of a netlink socket, for a daemon that runs in this process."""

import socket
from contextlib import suppress

from fuzz.lab import dma_target

from softhca.host.netlink.connection import NetlinkConnection
from softhca.host.netlink.messages import NLM_F_REQUEST, NetlinkHeader, padded, split_messages

PORT_ID = 4242
MOST_TURNS = 10_000


def request(kind, *parts, flags=0, **fields):
    payload = b"".join(map(bytes, parts))
    length = NetlinkHeader.SIZE + len(payload)
    header = NetlinkHeader(length=length, kind=kind, flags=NLM_F_REQUEST | flags, **fields)
    return padded(bytes(header) + payload)


class NetlinkProgram:
    def __init__(self, lab, protocol, node="node1"):
        self.loop = lab.loop
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self.connection = NetlinkConnection(
            lab.loop, theirs, lab.host(node), protocol, PORT_ID, dma_target()[0]
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()
        self.serve()
        assert not self.connection.is_open

    def serve(self):
        """Runs the daemon's loop until no descriptor is ready."""
        assert not all(self.loop.poll(0) for _ in range(MOST_TURNS)), "the daemon spins"

    def read_datagrams(self):
        """All that the daemon has to say."""
        datagrams = []
        for _ in range(MOST_TURNS):
            self.serve()
            count = len(datagrams)
            with suppress(BlockingIOError):
                datagrams.append(self.socket.recv(1 << 17))
            if len(datagrams) == count:
                return datagrams
        raise AssertionError("the answers do not end")

    def read(self):
        """The header and the payload of each answer."""
        return [message for datagram in self.read_datagrams() for message in split_messages(datagram)]

    def ask(self, kind, *parts, **options):
        self.socket.send(request(kind, *parts, **options))
        return self.read()
