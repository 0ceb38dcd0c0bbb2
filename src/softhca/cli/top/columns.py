"""The columns of `softhca top`, and the plain table that a pipe gets."""

from collections.abc import Callable

from softhca.cli.links import Json, width_and_speed
from softhca.cli.table import table
from softhca.cli.top.readings import Reading
from softhca.support.text import printable


def described_port(end: Json) -> str:
    return f"{end['node']}:{end['port']}"


COLUMNS: dict[str, Callable[[Reading], str]] = {
    "FROM": lambda one: described_port(one.sender),
    "TO": lambda one: described_port(one.receiver),
    "STATE": lambda one: one.sender["state"],
    "MB/S": lambda one: f"{one.megabytes_per_second:.2f}",
    "PACKETS/S": lambda one: f"{one.packets_per_second:.0f}",
    "RETRIES": lambda one: str(one.sender["counters"]["retries"]),
    "DISCARDS": lambda one: str(one.sender["counters"]["xmit_discards"]),
    "ERRORS": lambda one: str(one.receiver["counters"]["rcv_errors"]),
    "LINK": lambda one: width_and_speed(one.link),
    "LOAD": lambda one: "-" if one.load is None else f"{one.load:.0%}",
    "WAIT": lambda one: f"{one.waiting:.0%}",
    "TROUBLE": lambda one: printable(one.trouble()),
}


def plain_table(readings: list[Reading]) -> str:
    return table([list(COLUMNS), *([column(one) for column in COLUMNS.values()] for one in readings)])
