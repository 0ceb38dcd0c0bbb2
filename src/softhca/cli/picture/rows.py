"""Sorts the switches of a fabric into the rows of its picture, so that cables join neighbouring rows.

A tree has its leaf switches, which hold the adapters, in the lowest row. A wide tree has half of them above
its top level instead. Any other fabric, such as a ring, is sorted by the distance from one switch.
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from statistics import fmean

Neighbours = Mapping[str, Set[str]]
Rows = list[list[str]]
MAX_LEAVES_IN_ONE_ROW = 8


def distances(starts: Iterable[str], neighbours: Neighbours) -> dict[str, int]:
    """Returns how many hops each switch is from the nearest of `starts`."""
    found = dict.fromkeys(starts, 0)
    for guid in (queue := list(found)):
        for other in neighbours[guid]:
            if other not in found:
                found[other] = found[guid] + 1
                queue.append(other)
    return found


def connected_parts(guids: list[str], neighbours: Neighbours) -> Iterator[list[str]]:
    """Yields the groups that are connected through `guids` alone. Each keeps the order of `guids`."""
    order = {guid: index for index, guid in enumerate(guids)}
    inside = {guid: {other for other in neighbours[guid] if other in order} for guid in guids}
    seen: set[str] = set()
    for guid in guids:
        if guid not in seen:
            part = sorted(distances([guid], inside), key=order.__getitem__)
            seen.update(part)
            yield part


def by_level(guids: list[str], levels: dict[str, int]) -> Rows:
    """Returns a row for each level that has any of `guids`, the lowest level first."""
    rows: dict[int, list[str]] = {}
    for guid in guids:
        rows.setdefault(levels[guid], []).append(guid)
    return [rows[level] for level in sorted(rows)]


def tree_rows(island: list[str], levels: dict[str, int], neighbours: Neighbours) -> Rows:
    leaves, *_, top = by_level(island, levels)
    pods = list(connected_parts([guid for guid in island if levels[guid] < levels[top[0]]], neighbours))
    half = len(pods) // 2 if len(leaves) > MAX_LEAVES_IN_ONE_ROW else 0
    above, below = ([guid for pod in part for guid in pod] for part in (pods[:half], pods[half:]))
    return [*by_level(above, levels), top, *reversed(by_level(below, levels))]


def mesh_rows(island: list[str], levels: dict[str, int], neighbours: Neighbours) -> Rows:
    """Each switch is put near its neighbours in the row above, so that few cables cross."""
    rows = by_level(island, levels)
    for number in range(1, len(rows)):
        above = {guid: index for index, guid in enumerate(rows[number - 1])}
        rows[number].sort(key=lambda guid: fmean(above[one] for one in neighbours[guid] if one in above))
    return rows


def rows_of(island: list[str], leaves: Set[str], neighbours: Neighbours) -> Rows:
    """Returns the rows from top to bottom. `island` is connected, and sorted by name."""

    def cables_within_rows(levels: dict[str, int]) -> int:
        return sum(levels[guid] == levels[other] for guid in island for other in neighbours[guid])

    from_leaves = distances((guid for guid in island if guid in leaves), neighbours)
    from_one = distances([max(island, key=lambda guid: len(neighbours[guid]))], neighbours)
    if any(from_leaves.values()) and cables_within_rows(from_leaves) <= cables_within_rows(from_one):
        return tree_rows(island, from_leaves, neighbours)
    return mesh_rows(island, from_one, neighbours)
