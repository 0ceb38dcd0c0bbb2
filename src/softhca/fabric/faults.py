"""Reads faults as users write them, such as "drop=1%,delay=2ms". docs/faults.md lists the forms."""

import re
from dataclasses import dataclass
from enum import Enum

from softhca.fabric.rates import Speed, Width
from softhca.scheduler import MICROSECOND, MILLISECOND, SECOND
from softhca.wire.opcodes import OPCODES, Opcode

FORMS = (
    "drop|corrupt|duplicate|reorder=N% or =OPCODE:NTH, delay=2ms, rate=100Mb/s, down, up, flap=1s[:5s], "
    "clear, width=1X, speed=SDR, COUNTER=N, fatal=qp:NUMBER|cq:QP_NUMBER|device, after=5s, time=5s"
)
COUNTERS = (
    *("symbol_errors", "link_error_recovery", "link_downed", "rcv_errors", "rcv_remote_physical_errors"),
    *("rcv_switch_relay_errors", "xmit_discards", "xmit_constraint_errors", "rcv_constraint_errors"),
    *("local_link_integrity_errors", "excessive_buffer_overrun_errors", "vl15_dropped", "xmit_wait"),
    *("xmit_data", "rcv_data"),
)
AMOUNT = re.compile(r"(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12}) *(\D+)", re.ASCII)
WHOLE_NUMBER = re.compile(r"\d{1,18}|0x[\da-f]{1,15}", re.ASCII)
PERCENT = {"%": 0.01}
MINUTE, HOUR = 60 * SECOND, 3600 * SECOND
TIMES = {"us": MICROSECOND, "µs": MICROSECOND, "ms": MILLISECOND, "s": SECOND, "min": MINUTE, "h": HOUR}
RATES = {
    f"{prefix}{unit}": 1000.0**power
    for power, prefix in enumerate("kmg", 1)
    for unit in ("b/s", "bit/s", "bps")
}
LONGEST_DELAY = 60 * SECOND
SHORTEST_FLAP = 10 * MILLISECOND  # Each change of a link costs a sweep of the subnet manager.
LONGEST_TIME = 1000 * HOUR
LOWEST_RATE, HIGHEST_RATE = 1e3, 1e13
TIME_UNITS = "us, ms, s, min or h"
# The list of all forms does not show the limits on times, so these faults have their own messages.
ADVICE = {
    "flap": f"write flap=TIME or flap=DOWN:UP, with times of at least {SHORTEST_FLAP // MILLISECOND}ms, "
    f"in {TIME_UNITS}",
    **dict.fromkeys(("after", "time"), f"a time is at most {LONGEST_TIME // HOUR}h, in {TIME_UNITS}"),
}


class Damage(Enum):
    DROP = "drop"
    CORRUPT = "corrupt"
    DUPLICATE = "duplicate"
    REORDER = "reorder"


@dataclass(frozen=True)
class Chance:
    """Each packet is damaged with this probability."""

    damage: Damage
    probability: float


@dataclass(frozen=True)
class Nth:
    """Of the packets with this opcode, only the one with this number is damaged."""

    damage: Damage
    opcode: Opcode
    number: int


@dataclass(frozen=True)
class Delay:
    nanoseconds: int


@dataclass(frozen=True)
class Rate:
    bits_per_second: float


@dataclass(frozen=True)
class CounterValue:
    counter: str
    value: int


@dataclass(frozen=True)
class Fatal:
    """A QP, a QP's completion queue or a whole device fails."""

    kind: str
    qpn: int


@dataclass(frozen=True)
class Flap:
    """The link is down and up in turn, for these nanoseconds."""

    down_time: int
    up_time: int


@dataclass(frozen=True)
class Onset:
    """It is no fault itself, but says when the others of its specification take effect."""

    nanoseconds: int
    counts_from_start: bool
    """Otherwise it counts from now."""


class CableAction(Enum):
    DOWN = "down"
    UP = "up"
    CLEAR = "clear"


Fault = Chance | Nth | Delay | Rate | CounterValue | Fatal | Flap | CableAction | Width | Speed


def amount(text: str, units: dict[str, float] | dict[str, int], lowest: float, highest: float) -> float:
    found = AMOUNT.fullmatch(text)
    if found is None or not lowest <= (value := float(found[1]) * units[found[2]]) <= highest:
        raise ValueError(text)
    return value


def whole_number(text: str, lowest: int = 0) -> int:
    if not WHOLE_NUMBER.fullmatch(text) or (value := int(text, 16 if "x" in text else 10)) < lowest:
        raise ValueError(text)
    return value


def parse_flap(text: str) -> Flap:
    down, colon, up = text.partition(":")
    times = (down, up if colon else down)
    return Flap(*(round(amount(time.strip(), TIMES, SHORTEST_FLAP, LONGEST_TIME)) for time in times))


def parse_one(text: str) -> Fault | Onset:
    name, _, written = (part.strip() for part in text.partition("="))
    name, value = name.lower(), written.lower()
    subject, _, number = value.partition(":")
    match name:
        case _ if not value:
            return CableAction(name)
        case "delay":
            return Delay(round(amount(value, TIMES, 0, LONGEST_DELAY)))
        case "flap":
            return parse_flap(value)
        case "after" | "time":
            return Onset(round(amount(value, TIMES, 0, LONGEST_TIME)), counts_from_start=name == "time")
        case "rate" if not written.endswith(("B/s", "Bps")):  # A capital B would mean bytes.
            return Rate(amount(value, RATES, LOWEST_RATE, HIGHEST_RATE))
        case "width":
            return Width[f"X{value.removesuffix('x')}"]
        case "speed":
            return Speed[value.upper()]
        case "fatal" if value == "device" or subject in ("qp", "cq"):
            return Fatal(subject, 0 if value == "device" else whole_number(number))
        case _ if name in COUNTERS:
            return CounterValue(name, whole_number(value))
        case _ if number:
            opcodes = {opcode.name.lower(): opcode for opcode in OPCODES.values()}
            return Nth(Damage(name), opcodes[subject], whole_number(number, 1))
    return Chance(Damage(name), amount(value, PERCENT, 0, 1))


def parse(spec: str) -> list[Fault | Onset]:
    """Returns one item for each part between commas. Raises ValueError, with the valid forms."""
    faults = []
    for text in spec.split(","):
        try:
            faults.append(parse_one(text))
        except (ValueError, KeyError):
            advice = ADVICE.get(text.partition("=")[0].strip().lower(), f"the forms are {FORMS}")
            raise ValueError(f"{text.strip()!r} is no fault; {advice}") from None
    return faults
