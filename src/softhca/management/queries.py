"""A query to the subnet administrator (SA), and which records it selects (IBA 15.4.4).

A query is a record that serves as a template, and a mask that says which of its components are given. Most
given components must be equal in a matching record. The maximum transfer unit (MTU), the rate and the packet
lifetime each come with a selector, which can also ask for more, for less, or for the best that there is.
"""

import operator
from collections.abc import Callable
from typing import Generic, TypeVar

from softhca.fabric.port import Port
from softhca.fabric.rates import signalling_rate
from softhca.wire.headers import PKEY_PARTITION
from softhca.wire.mad import Refused
from softhca.wire.sa import GIGABITS_BY_CODE, RATE_CODES, SaRecord, SaStatus, Selector

R = TypeVar("R", bound=SaRecord)
ASCENDING_RATES = [RATE_CODES[gigabits] for gigabits in sorted(RATE_CODES)]
WITH_SELECTOR = ("mtu", "rate", "lifetime")
COMPARISONS: dict[int, Callable[[float, float], bool]] = {
    Selector.GREATER: operator.gt,
    Selector.LESS: operator.lt,
    Selector.EXACTLY: operator.eq,
    Selector.BEST: lambda value, asked: True,
}


def magnitude(name: str, code: int) -> float:
    """A value that can be compared. A higher code is not a higher rate, since new rates got the next code."""
    return GIGABITS_BY_CODE.get(code, 0) if name == "rate" else code


def rate_of(ports: list[Port]) -> int:
    """The code of the slowest of their links. The widest XDR links are faster than any code."""
    rates = [signalling_rate(port.link.width, port.link.speed) for port in ports if port.link is not None]
    return RATE_CODES[min(*rates, max(RATE_CODES)) if rates else min(RATE_CODES)]


class SaQuery(Generic[R]):
    def __init__(self, template: R, mask: int) -> None:
        self.template = template
        names = template.COMPONENTS
        self.given = {name for bit, name in enumerate(names) if mask >> bit & 1 and name}
        if mask >> len(names):
            raise Refused(SaStatus.REQUEST_INVALID)

    def accepts(self, name: str, value: int) -> bool:
        """Whether an MTU, a rate or a lifetime satisfies the query's value and selector."""
        if name not in self.given:
            return True
        selector = f"{name}_selector"
        compare = COMPARISONS[
            getattr(self.template, selector) if selector in self.given else Selector.EXACTLY
        ]
        return compare(magnitude(name, value), magnitude(name, getattr(self.template, name)))

    def best(self, name: str, limit: int) -> int | None:
        """The highest value that the query accepts and that is not above `limit`."""
        if self.accepts(name, limit):
            return limit
        codes = ASCENDING_RATES if name == "rate" else list(range(1, limit + 1))
        return next(
            (code for code in reversed(codes[: codes.index(limit)]) if self.accepts(name, code)), None
        )

    def matches(self, record: R, *ignored: str) -> bool:
        return all(self.matches_in(record, name) for name in self.given if name not in ignored)

    def matches_in(self, record: R, name: str) -> bool:
        read = operator.attrgetter(name)
        value, asked = read(record), read(self.template)
        if name in WITH_SELECTOR:
            return self.accepts(name, value)
        if name == "pkey":  # Full and limited members of a partition match alike.
            return not (value ^ asked) & PKEY_PARTITION
        if name in ("info.capabilities", "join_state"):
            # The record must have all the bits that are asked for.
            return bool(value & asked == asked)
        return name.endswith("_selector") or value == asked
