"""Link widths and speeds, with the codes that verbs report.

A link's width is its number of physical lanes, and its speed is the rate of each. So "4X EDR" is four lanes
of 25 Gb/s. When a link trains, it takes the best width and speed that both ends and the cable allow.
"""

from enum import IntEnum
from functools import cache

from softhca.wire.sa import RATE_CODES

GIGABIT = 1e9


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
# Up to QDR, a lane sends 10 bits for each 8 of data. FDR sends 66 for each 64, at 14.0625 Gb/s.
_DATA_GIGABITS = _GIGABITS | {Speed.SDR: 2, Speed.DDR: 4, Speed.QDR: 8, Speed.FDR: 14.0625 * 64 / 66}


def signalling_rate(width: Width, speed: Speed) -> float:
    """The Gb/s by which a link is known."""
    return width.lanes * speed.gigabits


def data_rate(width: Width, speed: Speed) -> float:
    """The bits a second that a link has for packets."""
    return width.lanes * _DATA_GIGABITS[speed] * GIGABIT


def static_data_rate(code: int) -> float | None:
    """The data rate of the slowest kind of link that has this `enum ibv_rate`. Code 0 sets no limit."""
    links = ((width, speed) for speed in Speed for width in Width)
    return next((data_rate(*one) for one in links if RATE_CODES.get(signalling_rate(*one)) == code), None)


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
    return f"{signalling_rate(width, speed):g} Gb/sec ({width.lanes}X {speed.name})"
