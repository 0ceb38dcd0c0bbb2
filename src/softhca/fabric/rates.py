"""Link widths and speeds, with the codes that verbs report.

A link's width is its number of physical lanes, and its speed is the rate of each. So "4X EDR" is four lanes
of 25 Gb/s. When a link trains, it takes the best width and speed that both ends and the cable allow.
"""

from enum import IntEnum
from functools import cache


class Width(IntEnum):
    X1 = 1
    X4 = 2
    X8 = 4
    X12 = 8
    X2 = 16

    @property
    def lanes(self) -> int:
        return int(self.name[1:])


class Speed(IntEnum):
    SDR = 1
    DDR = 2
    QDR = 4
    FDR10 = 8
    FDR = 16
    EDR = 32
    HDR = 64
    NDR = 128
    XDR = 256

    @property
    def gigabits(self) -> float:
        """The nominal rate of one lane."""
        return _GIGABITS[self]


_GIGABITS = dict(zip(Speed, (2.5, 5, 10, 10, 14, 25, 50, 100, 200), strict=True))


def narrower(one: Width, other: Width) -> Width:
    return one if one.lanes <= other.lanes else other


@cache
def widths_up_to(top: Width) -> int:
    """The widths that a cable can fall back to, as a mask."""
    return top | Width.X1 | (Width.X4 if top.lanes > Width.X4.lanes else 0)


@cache
def speeds_up_to(top: Speed) -> int:
    return top * 2 - 1


@cache
def widest(mask: int) -> Width:
    return max((width for width in Width if width & mask), key=lambda width: width.lanes)


@cache
def fastest(mask: int) -> Speed:
    return Speed(1 << mask.bit_length() - 1)


def describe_rate(width: Width, speed: Speed) -> str:
    """As sysfs has it: "100 Gb/sec (4X EDR)"."""
    return f"{width.lanes * speed.gigabits:g} Gb/sec ({width.lanes}X {speed.name})"
