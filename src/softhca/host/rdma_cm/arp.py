"""The neighbour table of the address resolution protocol (ARP): which GID each IP address has.

If an address is not in the table, a request is broadcast, and repeated at growing intervals until the owner
replies or the caller's timeout has passed. infiniband.py sends and receives the packets.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from errno import ETIMEDOUT
from functools import partial
from typing import NamedTuple

from softhca.host.addresses import IpAddress
from softhca.host.rdma_cm.interface import GidCallback
from softhca.scheduler import MILLISECOND, SECOND, Scheduler, Timer

FIRST_INTERVAL = 5 * MILLISECOND  # It is short because the peer may still be joining the broadcast group.
LONGEST_INTERVAL = 200 * MILLISECOND  # A peer that joins late must still get several requests.
ENTRY_LIFETIME = 30 * SECOND


class Neighbour(NamedTuple):
    gid: bytes
    expiry: int


@dataclass(eq=False)
class ArpQuery:
    """One caller's wait for an address."""

    address: IpAddress
    done: GidCallback
    deadline: int
    interval: int = FIRST_INTERVAL
    timer: Timer = field(init=False)


class NeighbourTable:
    def __init__(self, scheduler: Scheduler, send_request: Callable[[IpAddress], None]) -> None:
        self.scheduler = scheduler
        self.send_request = send_request
        self.entries: dict[IpAddress, Neighbour] = {}
        self.queries: list[ArpQuery] = []

    def close(self) -> None:
        for query in self.queries:
            query.timer.cancel()

    def resolve(self, address: IpAddress, timeout: int, done: GidCallback) -> None:
        entry = self.entries.get(address)
        if entry is not None and self.scheduler.now < entry.expiry:
            done(entry.gid)
            return
        query = ArpQuery(address, done, self.scheduler.now + timeout)
        query.timer = Timer(self.scheduler, partial(self.on_timeout, query))
        self.queries.append(query)
        self.transmit(query)

    def transmit(self, query: ArpQuery) -> None:
        query.timer.start(min(query.interval, query.deadline - self.scheduler.now))
        query.interval = min(2 * query.interval, LONGEST_INTERVAL)
        self.send_request(query.address)

    def on_timeout(self, query: ArpQuery) -> None:
        if self.scheduler.now < query.deadline:
            self.transmit(query)
        else:
            self.finish(query, ETIMEDOUT)

    def finish(self, query: ArpQuery, outcome: bytes | int) -> None:
        query.timer.close()
        self.queries.remove(query)
        query.done(outcome)

    def retransmit_all(self) -> None:
        for address in {query.address for query in self.queries}:
            self.send_request(address)

    def learn(self, address: IpAddress, gid: bytes) -> None:
        self.entries[address] = Neighbour(gid, self.scheduler.now + ENTRY_LIFETIME)
        for query in [query for query in self.queries if query.address == address]:
            self.finish(query, gid)
