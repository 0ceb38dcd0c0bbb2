"""The daemon's end of a program's netlink socket."""

import select
import socket
from collections.abc import Iterator
from errno import EPROTONOSUPPORT

from softhca.host.netlink.dispatch import FindOperation, NetlinkClient, answer_datagram
from softhca.host.node import Host
from softhca.loop import Loop
from softhca.verbs.errors import VerbError

NETLINK_ROUTE = 0
NETLINK_RDMA = 20
MAX_REQUEST_SIZE = 1 << 16
DATAGRAMS_IN_A_TURN = 4  # Other programs are served between the parts of a long dump.


def load_protocol(protocol: int) -> FindOperation:
    """A protocol is imported on first use, since most programs need only one of them."""
    if protocol == NETLINK_RDMA:
        from softhca.host.netlink.rdma.table import find_rdma_operation

        return find_rdma_operation
    if protocol == NETLINK_ROUTE:
        from softhca.host.netlink.route.table import find_route_operation

        return find_route_operation
    raise VerbError(EPROTONOSUPPORT, f"a node has no netlink protocol {protocol}")


class NetlinkConnection:
    """It reads a datagram only when it has sent all answers to the one before.

    So a program that does not read fills its own socket, and not the daemon's memory. The connection closes
    itself when the program hangs up.
    """

    def __init__(
        self, loop: Loop, daemon_end: socket.socket, host: Host, protocol: int, port_id: int, pid: int
    ) -> None:
        """`daemon_end` must not block. `port_id` is the address that the program sees for its end."""
        self.loop = loop
        self.socket = daemon_end
        self.client = NetlinkClient(host, port_id, pid)
        self.find_operation = load_protocol(protocol)
        self.answers: Iterator[bytes] = iter(())
        self.unsent: bytes | None = None
        """The next answer, which waits for room in the socket or for the next turn."""
        self.is_open = True
        loop.watch(daemon_end.fileno(), self.wake)

    def wake(self) -> None:
        was_sending = self.unsent is not None
        try:
            if not was_sending:
                self.receive()
            self.send()
        except BlockingIOError:
            pass
        except OSError:  # The program has closed its end.
            self.close()
        except Exception:
            self.close()  # After a bug of ours, the program would otherwise wait for its answer for ever.
            raise
        if self.is_open and was_sending != (self.unsent is not None):
            self.loop.watch(
                self.socket.fileno(), self.wake, select.EPOLLIN if was_sending else select.EPOLLOUT
            )
        self.loop.expect_requests()

    def receive(self) -> None:
        datagram = self.socket.recv(MAX_REQUEST_SIZE)
        if not datagram and self.has_hung_up():
            self.close()
            return
        self.answers = answer_datagram(self.client, self.find_operation, datagram)
        self.unsent = next(self.answers, None)

    def has_hung_up(self) -> bool:
        """`recv` cannot tell this from an empty datagram."""
        probe = select.poll()
        probe.register(self.socket, select.POLLRDHUP)
        return bool(probe.poll(0))

    def send(self) -> None:
        for _ in range(DATAGRAMS_IN_A_TURN):
            if self.unsent is None:
                return
            self.socket.send(self.unsent, socket.MSG_NOSIGNAL)
            self.unsent = next(self.answers, None)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.answers, self.unsent = iter(()), None
            self.loop.unwatch(self.socket.fileno())
            self.socket.close()
