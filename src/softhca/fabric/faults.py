"""Reads faults as users write them, such as "drop=1%,delay=2ms". docs/faults.md lists the forms."""

import re
from dataclasses import dataclass
from enum import Enum

from softhca.fabric.rates import Speed, Width
from softhca.scheduler import MICROSECOND, MILLISECOND, SECOND
from softhca.wire.opcodes import OPCODES, Opcode

FORMS = (
    "drop|corrupt|duplicate|reorder=N% or =OPCODE:NTH, delay=2ms, rate=100Mb/s, down, up, clear, width=1X, "
    "speed=SDR, COUNTER=N, fatal=qp:NUMBER|cq:QP_NUMBER|device"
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
TIMES = {"us": MICROSECOND, "µs": MICROSECOND, "ms": MILLISECOND, "s": SECOND}
RATES = {
    f"{prefix}{unit}": 1000.0**power
    for power, prefix in enumerate("kmg", 1)
    for unit in ("b/s", "bit/s", "bps")
}
LONGEST_DELAY = 60 * SECOND
LOWEST_RATE, HIGHEST_RATE = 1e3, 1e13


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


class CableAction(Enum):
    DOWN = "down"
    UP = "up"
    CLEAR = "clear"


Fault = Chance | Nth | Delay | Rate | CounterValue | Fatal | CableAction | Width | Speed


def amount(text: str, units: dict[str, float] | dict[str, int], lowest: float, highest: float) -> float:
    found = AMOUNT.fullmatch(text)
    if found is None or not lowest <= (value := float(found[1]) * units[found[2]]) <= highest:
        raise ValueError(text)
    return value


def whole_number(text: str, lowest: int = 0) -> int:
    if not WHOLE_NUMBER.fullmatch(text) or (value := int(text, 16 if "x" in text else 10)) < lowest:
        raise ValueError(text)
    return value


def parse_one(text: str) -> Fault:
    name, _, written = (part.strip() for part in text.partition("="))
    name, value = name.lower(), written.lower()
    subject, _, number = value.partition(":")
    match name:
        case _ if not value:
            return CableAction(name)
        case "delay":
            return Delay(round(amount(value, TIMES, 0, LONGEST_DELAY)))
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


def parse(spec: str) -> list[Fault]:
    """Raises ValueError, with the valid forms."""
    faults = []
    for text in spec.split(","):
        try:
            faults.append(parse_one(text))
        except (ValueError, KeyError):
            raise ValueError(f"{text.strip()!r} is no fault; the forms are {FORMS}") from None
    return faults
