"""Directed routes: how a subnet management packet (SMP) travels before there are addresses (IBA 14.2.2).

Switches forward ordinary packets by their destination's local identifier (LID), through tables that a subnet
manager has written. To reach the nodes in the first place, the manager sends SMPs that list the port to leave
through at each node. That list is the initial path, and the hop pointer says how far along it the SMP is.
Each node notes the port of arrival in a second list, the return path, and the response follows that one back.

A route may also begin or end with a part that is routed by LID. `dr_slid` and `dr_dlid` hold the LIDs of its
two ends then. Otherwise they hold the permissive LID, which every port accepts.
"""

from __future__ import annotations

from typing import Final

from softhca.native import Field
from softhca.wire.headers import PERMISSIVE_LID
from softhca.wire.mad import INITIAL_PATH, MAX_HOPS, RETURN_PATH, Smp

# `advance` returns one of these if the SMP leaves through no port of the path.
ARRIVED: Final = -1
CONTINUES_BY_LID: Final = -2
MALFORMED: Final = -3


def starts_by_lid(smp: Smp) -> bool:
    """Whether the SMP's sender addresses it by LID, to the switch where the directed part begins."""
    return (smp.dr_dlid if smp.is_returning else smp.dr_slid) != PERMISSIVE_LID


def final_lid(smp: Smp) -> int:
    """Where the SMP goes by LID after the directed part."""
    return smp.dr_slid if smp.is_returning else smp.dr_dlid


def advance(smp: Smp, entry: int) -> int:
    """Takes one node's step along the route, and changes the SMP to show it.

    `entry` is the number of the port of arrival, or 0 at the sender. Returns the number of the exit port.
    """
    hop: Field
    pointer: int = smp.hop_pointer
    count: int = smp.hop_count
    if count > MAX_HOPS or pointer > count + 1:
        return MALFORMED
    if smp.is_returning:
        if pointer == 0:
            return ARRIVED
        smp.hop_pointer = pointer - 1
        if pointer > 1:
            hop = RETURN_PATH[pointer - 1]
            return hop.read(smp)
    else:
        if pointer > count:
            return ARRIVED
        if pointer > 0:
            hop = RETURN_PATH[pointer]
            hop.write(smp, entry)
        smp.hop_pointer = pointer + 1
        if pointer < count:
            hop = INITIAL_PATH[pointer + 1]
            return hop.read(smp)
    return ARRIVED if final_lid(smp) == PERMISSIVE_LID else CONTINUES_BY_LID
