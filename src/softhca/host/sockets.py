"""Makes the sockets that the shim cannot make itself.

A netlink socket, over which programs ask the kernel about devices and addresses, is here one end of a pair of
Unix sockets, and the daemon answers at the other end. A program in a network namespace of its own also gets
its TCP and UDP sockets here, because the loopback addresses of the nodes are those of the daemon's namespace.
"""

import os
import socket
from contextlib import ExitStack
from errno import EPROTO, EPROTONOSUPPORT

from softhca.host.connection import Session
from softhca.host.node import Host
from softhca.host.protocol import ShimReply, ShimRequest, SocketRequest
from softhca.loop import Loop
from softhca.verbs.errors import VerbError

NETLINK_SOCK_DIAG = 4
# shim/netlink.c knows both ends by the start of their names, which fits into a netlink address.
NETLINK_NAME = b"\0softhcaNL"
UNIQUE_BYTES = 8
PLAIN_SOCKETS = {
    (socket.AF_INET, socket.SOCK_STREAM, 0),
    (socket.AF_INET, socket.SOCK_DGRAM, 0),
    (socket.AF_INET6, socket.SOCK_STREAM, 0),
    (socket.AF_INET6, socket.SOCK_DGRAM, 0),
    (socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG),
}


class SocketSession(Session):
    """Its first request is its only one."""

    def __init__(self, loop: Loop, host: Host, pid: int, request: SocketRequest, reply: ShimReply) -> None:
        arguments = (request.family, request.kind, request.protocol)
        if arguments in PLAIN_SOCKETS:
            reply.hand_over(socket.socket(*arguments).detach())
        elif request.family == socket.AF_NETLINK:
            reply.hand_over(open_netlink(loop, host, pid, request))
        else:
            raise VerbError(EPROTONOSUPPORT, "the daemon makes no such socket")

    def serve(self, request: ShimRequest, reply: ShimReply) -> None:
        raise VerbError(EPROTO, "the socket has been handed over")

    def take_steps(self) -> bytes:
        return b""

    def close(self) -> None:
        pass


def open_netlink(loop: Loop, host: Host, pid: int, request: SocketRequest) -> int:
    """Returns the program's end. Its name holds its netlink port id, which is the pid, as in Linux."""
    from softhca.host.netlink.connection import NetlinkConnection

    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        for end in (ours, theirs):
            end.bind(NETLINK_NAME + f"{request.pid} {os.urandom(UNIQUE_BYTES).hex()}".encode())
        ours.setblocking(False)
        NetlinkConnection(loop, ours, host, request.protocol, request.pid, pid)
        stack.pop_all()
    return theirs.detach()
