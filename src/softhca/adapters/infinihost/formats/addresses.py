"""Converts address vectors to and from the card's two forms: a connection's path, and a datagram's."""

from collections.abc import Callable
from dataclasses import dataclass

from softhca.adapters.infinihost.formats.contexts import QpPath
from softhca.adapters.infinihost.formats.entries import AddressVectorEntry
from softhca.transport.attributes import AddressVector
from softhca.wire.route import GlobalRoute
from softhca.wire.sa import GIGABITS_BY_CODE, RATE_CODES

LOCAL_FIELDS = ("dlid", "port", "sl", "source_path_bits")
GLOBAL_FIELDS = ("dgid", "flow_label", "hop_limit", "traffic_class")
PATH_BITS_MASK = (1 << QpPath.source_path_bits.width) - 1
# The card's codes for a static rate. Arbel divides the port's rate, and Tavor names a rate in Gb/s.
FULL_RATE = 0
ARBEL_DIVISORS = {1: 4, 2: 8, 3: 2}
TAVOR_GIGABITS = {1: 2.5, 2: 10, 3: 5}


@dataclass(frozen=True)
class AddressFormat:
    is_memfree: bool
    gids: int
    """The card numbers the GIDs of all ports in one sequence, and each port has so many."""
    gigabits_of: Callable[[int], float]
    """Gives the signalling rate of the port that has this number."""

    def read(self, source: QpPath | AddressVectorEntry, port: int) -> AddressVector:
        route = {name: getattr(source, name) for name in GLOBAL_FIELDS}
        gigabits = self.static_rates(port).get(source.static_rate, 0) if source.static_rate else 0
        return AddressVector(
            **{name: getattr(source, name) for name in LOCAL_FIELDS},
            static_rate=RATE_CODES.get(gigabits, 0),
            route=GlobalRoute(**route, sgid_index=source.gid_index % self.gids) if source.has_grh else None,
        )

    def write(self, target: QpPath | AddressVectorEntry, av: AddressVector) -> None:
        target.dlid, target.port, target.sl = av.dlid, av.port, av.sl
        target.source_path_bits = av.source_path_bits & PATH_BITS_MASK
        target.static_rate = self.rate_code(av)
        target.has_grh = av.route is not None
        if av.route is not None:
            target.gid_index = av.route.sgid_index
            for name in GLOBAL_FIELDS:
                setattr(target, name, getattr(av.route, name))

    def static_rates(self, port: int) -> dict[int, float]:
        """The Gb/s that each code stands for."""
        if not self.is_memfree:
            return TAVOR_GIGABITS
        full = self.gigabits_of(port)
        return {code: max(full / divisor, min(RATE_CODES)) for code, divisor in ARBEL_DIVISORS.items()}

    def rate_code(self, av: AddressVector) -> int:
        """The code of the fastest rate that does not exceed the one asked for."""
        limit = GIGABITS_BY_CODE.get(av.static_rate)
        if limit is None or limit >= self.gigabits_of(av.port):
            return FULL_RATE
        rates = {code: rate for code, rate in self.static_rates(av.port).items() if rate <= limit}
        return max(rates, key=rates.__getitem__, default=FULL_RATE)
