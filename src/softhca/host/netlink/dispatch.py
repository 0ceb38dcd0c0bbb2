"""Turns a datagram of requests into the datagrams that answer it.

A request for one object gets one message, and then an acknowledgement if it has asked for one. A failure is
always acknowledged, with its errno. A dump gets any number of messages, and then the message DONE, which
holds the errno if the dump has failed.
"""

from collections.abc import Callable, Iterable, Iterator
from errno import EPERM
from typing import NamedTuple

from softhca.host.netlink.messages import (
    FIRST_PROTOCOL_KIND,
    NLM_F_ACK,
    NLM_F_CAPPED,
    NLM_F_DUMP,
    NLM_F_MULTI,
    NLM_F_REQUEST,
    NLMSG_DONE,
    NLMSG_ERROR,
    STATUS,
    NetlinkHeader,
    NetlinkMessage,
    padded,
    split_messages,
)
from softhca.host.node import Host
from softhca.verbs.errors import RoutineRefusal, VerbError, invalid

DATAGRAM_SIZE = 4096  # Libraries read a dump into a buffer of one page, and would lose what is beyond it.


class NetlinkClient(NamedTuple):
    host: Host
    port_id: int
    pid: int


class NetlinkRequest(NamedTuple):
    host: Host
    pid: int
    """The process that has made the socket."""
    kind: int
    payload: bytes


class NetlinkOperation(NamedTuple):
    """The functions that answer one kind of request. They fail by raising VerbError."""

    get: Callable[[NetlinkRequest], NetlinkMessage]
    dump: Callable[[NetlinkRequest], Iterable[NetlinkMessage]] | None = None


FindOperation = Callable[[NetlinkRequest], NetlinkOperation]
"""A protocol's table. It raises VerbError for a request of a kind that it refuses."""


class NetlinkExchange:
    """One request and its answers."""

    def __init__(self, client: NetlinkClient, header: NetlinkHeader, payload: bytes) -> None:
        self.header = header
        self.port_id = header.port_id or client.port_id
        self.request = NetlinkRequest(client.host, client.pid, header.kind, payload)

    def encode(self, message: NetlinkMessage, flags: int = 0) -> bytes:
        payload = padded(message.payload)
        header = NetlinkHeader(length=NetlinkHeader.SIZE + len(payload), kind=message.kind, flags=flags)
        header.sequence, header.port_id = self.header.sequence, self.port_id
        return bytes(header) + payload

    def acknowledge(self, errno: int) -> bytes:
        repeated = bytes(self.header) + (self.request.payload if errno else b"")
        message = NetlinkMessage(NLMSG_ERROR, STATUS.pack(-errno) + repeated)
        return self.encode(message, 0 if errno else NLM_F_CAPPED)

    def answers(self, find_operation: FindOperation) -> Iterator[bytes]:
        header = self.header
        try:
            if header.flags & NLM_F_REQUEST and header.kind >= FIRST_PROTOCOL_KIND:
                operation = find_operation(self.request)
                if not header.flags & NLM_F_DUMP:
                    yield self.encode(operation.get(self.request))
                elif operation.dump is None:
                    raise invalid("this kind of request has no dump")
                else:
                    yield from self.dump(operation.dump)
                    return
        except VerbError as error:
            # Libraries try requests to learn what the kernel can do, so the other failures are routine.
            if error.errno == EPERM and not isinstance(error, RoutineRefusal):
                self.request.host.explain(f"process {self.request.pid}: netlink: EPERM: {error}")
            yield self.acknowledge(error.errno)
        else:
            if header.flags & NLM_F_ACK:
                yield self.acknowledge(0)

    def dump(self, function: Callable[[NetlinkRequest], Iterable[NetlinkMessage]]) -> Iterator[bytes]:
        datagram, errno = b"", 0
        try:
            for message in function(self.request):
                encoded = self.encode(message, NLM_F_MULTI)
                if datagram and len(datagram) + len(encoded) > DATAGRAM_SIZE:
                    yield datagram
                    datagram = b""
                datagram += encoded
                if message.ends_datagram:
                    yield datagram
                    datagram = b""
        except VerbError as error:
            errno = error.errno
        if datagram:
            yield datagram
        # DONE has a datagram of its own, because some programs look for it only at the start of one.
        yield self.encode(NetlinkMessage(NLMSG_DONE, STATUS.pack(-errno)), NLM_F_MULTI)


def answer_datagram(client: NetlinkClient, find_operation: FindOperation, datagram: bytes) -> Iterator[bytes]:
    """Each answer is made only when it is taken, so a long dump is never held in memory."""
    for header, payload in split_messages(datagram):
        yield from NetlinkExchange(client, header, payload).answers(find_operation)
