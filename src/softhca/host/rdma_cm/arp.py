"""The neighbour table: which GID an address has, and who waits to learn it."""

from collections.abc import Callable
from errno import ETIMEDOUT

from softhca.host.addresses import IpAddress
from softhca.host.rdma_cm.interface import Found
from softhca.scheduler import MILLISECOND, SECOND, Scheduler, Timer

FIRST_PAUSE = 5 * MILLISECOND  # the peer may be joining the broadcast group just now
LONGEST_PAUSE = SECOND
LIFETIME = 30 * SECOND


class Search:
    def __init__(self, table: "Neighbours", address: IpAddress, timeout: int, found: Found) -> None:
        self.table = table
        self.address = address
        self.found = found
        self.deadline = table.scheduler.now + timeout
        self.pause = FIRST_PAUSE
        self.timer = Timer(table.scheduler, self.expire)

    def ask(self) -> None:
        self.timer.start(min(self.pause, self.deadline - self.table.scheduler.now))
        self.pause = min(2 * self.pause, LONGEST_PAUSE)
        self.table.ask(self.address)

    def expire(self) -> None:
        if self.table.scheduler.now < self.deadline:
            self.ask()
        else:
            self.end(ETIMEDOUT)

    def end(self, outcome: bytes | int) -> None:
        self.timer.cancel()
        self.table.searches.remove(self)
        self.found(outcome)


class Neighbours:
    def __init__(self, scheduler: Scheduler, ask: Callable[[IpAddress], None]) -> None:
        self.scheduler = scheduler
        self.ask = ask
        self.known: dict[IpAddress, tuple[bytes, int]] = {}  # with the time until which it holds
        self.searches: list[Search] = []

    def close(self) -> None:
        for search in self.searches:
            search.timer.cancel()

    def resolve(self, address: IpAddress, timeout: int, found: Found) -> None:
        gid, expiry = self.known.get(address, (b"", 0))
        if self.scheduler.now < expiry:
            found(gid)
        else:
            self.searches.append(Search(self, address, timeout, found))
            self.searches[-1].ask()

    def ask_again(self) -> None:
        for address in {search.address for search in self.searches}:
            self.ask(address)

    def learn(self, address: IpAddress, gid: bytes) -> None:
        self.known[address] = gid, self.scheduler.now + LIFETIME
        for search in [search for search in self.searches if search.address == address]:
            search.end(gid)
