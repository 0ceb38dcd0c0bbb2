"""Directed routes: SMPs that carry their own list of ports, and so need no LIDs or tables (IBA 14.2.2).

A route may begin and end with a stretch that is routed by LID. `route_slid` and `route_dlid` are
permissive where it does not.
"""

from __future__ import annotations

from typing import Final

from softhca.native import Buffer
from softhca.wire.headers import PERMISSIVE_LID
from softhca.wire.mad import INITIAL_PATH, MAX_HOPS, RETURN_PATH, Hop, Smp

# What `advance` returns in place of a port's number
ARRIVED: Final = -1
GO_BY_LID: Final = -2
MALFORMED: Final = -3


def starts_by_lid(smp: Buffer) -> bool:
    """Whether its sender leaves the route alone, and addresses the switch where that begins."""
    if smp.get(0, Smp.is_returning):
        return smp.get(0, Smp.route_dlid) != PERMISSIVE_LID
    return smp.get(0, Smp.route_slid) != PERMISSIVE_LID


def final_lid(smp: Buffer) -> int:
    return smp.get(0, Smp.route_slid) if smp.get(0, Smp.is_returning) else smp.get(0, Smp.route_dlid)


def advance(smp: Buffer, entry: int) -> int:
    """Takes one node's step along the route, in place. Returns the port through which the SMP leaves."""
    pointer = smp.get(0, Smp.hop_pointer)
    count = smp.get(0, Smp.hop_count)
    if count > MAX_HOPS or pointer > count + 1:
        return MALFORMED
    if smp.get(0, Smp.is_returning):
        if pointer == 0:
            return ARRIVED
        smp.put(0, Smp.hop_pointer, pointer - 1)
        if pointer > 1:
            return smp.get(RETURN_PATH + pointer - 1, Hop.port)
    else:
        if pointer > count:
            return ARRIVED
        if pointer > 0:
            smp.put(RETURN_PATH + pointer, Hop.port, entry)
        smp.put(0, Smp.hop_pointer, pointer + 1)
        if pointer < count:
            return smp.get(INITIAL_PATH + pointer + 1, Hop.port)
    return ARRIVED if final_lid(smp) == PERMISSIVE_LID else GO_BY_LID
