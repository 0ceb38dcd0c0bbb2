"""The two states that a port has, with the values that PortInfo gives them (IBA 14.2.5.6).

The physical state says whether the cable carries a signal. The logical state says what may cross it: in INIT
only subnet management packets do, in ARMED the port also receives data, and in ACTIVE it also sends data.
"""

from enum import IntEnum


class PortState(IntEnum):
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4


class PhysicalState(IntEnum):
    POLLING = 2
    DISABLED = 3
    LINK_UP = 5
