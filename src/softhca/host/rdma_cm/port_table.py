"""Which ids are bound to each port number of a node. These are ports as in TCP, not those of an adapter.

The rules are those of sockets: two ids may have the same port if their addresses do not overlap, or if both
have asked to reuse the address.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from errno import EACCES, EADDRINUSE, EADDRNOTAVAIL
from random import randrange
from typing import Generic, Protocol, TypeVar

from softhca.host.addresses import IpAddress
from softhca.host.capabilities import Capability, require_capability
from softhca.host.rdma_cm.endpoints import Endpoint
from softhca.verbs.errors import VerbError

PRIVILEGED_PORTS = range(1, 1024)
EPHEMERAL_PORTS = range(32768, 61000)


class Bindable(Protocol):
    """What the table needs to know of an id."""

    space: int
    source: Endpoint | None
    reuses_address: bool
    is_af_only: bool | None


BoundId = TypeVar("BoundId", bound=Bindable)


class PortTable(Generic[BoundId]):
    def __init__(
        self, is_wildcard: Callable[[IpAddress], bool], canonical: Callable[[IpAddress], IpAddress]
    ) -> None:
        """`canonical` gives the same result for the two forms of a node address."""
        self.is_wildcard = is_wildcard
        self.canonical = canonical
        self.bindings: dict[tuple[int, int], list[BoundId]] = {}
        """By port space and port."""

    def ids_at(self, space: int, port: int) -> Sequence[BoundId]:
        return self.bindings.get((space, port), ())

    def bind(self, cm_id: BoundId, endpoint: Endpoint, pid: int) -> int:
        """Binds an id for a process, and returns the port. Port 0 asks for any free one."""
        port = endpoint.port or self.find_free_port(cm_id.space)
        if port in PRIVILEGED_PORTS:
            require_capability(pid, Capability.NET_BIND_SERVICE, EACCES, f"port {port}")
        self.check_conflicts(cm_id, replace(endpoint, port=port), cm_id.reuses_address)
        self.bindings.setdefault((cm_id.space, port), []).append(cm_id)
        return port

    def unbind(self, cm_id: BoundId) -> None:
        if cm_id.source is not None and cm_id in self.ids_at(cm_id.space, cm_id.source.port):
            key = cm_id.space, cm_id.source.port
            self.bindings[key].remove(cm_id)
            if not self.bindings[key]:
                del self.bindings[key]

    def find_free_port(self, space: int) -> int:
        start = randrange(len(EPHEMERAL_PORTS))
        for step in range(len(EPHEMERAL_PORTS)):
            if (space, port := EPHEMERAL_PORTS[start - step]) not in self.bindings:
                return port
        raise VerbError(EADDRNOTAVAIL, "every ephemeral port of this node is in use")

    def check_conflicts(self, cm_id: BoundId, endpoint: Endpoint, may_share: bool) -> None:
        for other in self.ids_at(cm_id.space, endpoint.port):
            assert other.source is not None
            if other is cm_id or (may_share and other.reuses_address):
                continue
            is_same_family = other.source.family == endpoint.family
            if not is_same_family and cm_id.is_af_only and other.is_af_only:
                continue
            reason = f"port {endpoint.port} is in use on this node"
            if self.is_wildcard(endpoint.host) or self.is_wildcard(other.source.host):
                raise VerbError(EADDRNOTAVAIL, reason)
            if is_same_family and self.canonical(endpoint.host) == self.canonical(other.source.host):
                raise VerbError(EADDRINUSE, reason)
