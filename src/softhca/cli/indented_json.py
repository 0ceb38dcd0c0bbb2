"""Writes JSON exactly as `json.dumps(value, indent=2)` does, but faster.

In Python 3.11, an indent makes the json module give up its encoder in C. That encoder can still write a
dictionary of plain values, such as a port's counters, if the separator between items holds the indentation.
"""

from collections.abc import Callable
from functools import cache
from json import JSONEncoder

INDENT = "  "
CONTAINERS = frozenset((dict, list))


@cache
def encoder_at(margin: str) -> Callable[[object], str]:
    return JSONEncoder(separators=(f",{margin}", ": "), check_circular=False).encode


def indented_json(value: object, margin: str = "\n") -> str:
    """`value` is what `json.loads` returns. `margin` begins each line of it."""
    inner = margin + INDENT
    encode = encoder_at(inner)
    if not value or not isinstance(value, dict | list):
        return str(value) if type(value) is int else encode(value)
    if isinstance(value, list):
        return f"[{inner}{f',{inner}'.join([indented_json(item, inner) for item in value])}{margin}]"
    if CONTAINERS.isdisjoint(map(type, value.values())):
        items = encode(value)[1:-1]
    else:
        items = f",{inner}".join(
            [f"{encode(key)}: {indented_json(one, inner)}" for key, one in value.items()]
        )
    return f"{{{inner}{items}{margin}}}"
