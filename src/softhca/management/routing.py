"""Computes the switches' forwarding tables."""

from collections import Counter
from collections.abc import Iterable, Iterator

from softhca.fabric.nodes import NO_ROUTE, Switch
from softhca.fabric.port import Port


def neighbours(switch: Switch) -> Iterator[tuple[Switch, Port]]:
    """Each switch one hop away, with its port that leads back here."""
    for port in switch.ports.values():
        peer = port.peer()
        if peer is not None and isinstance(peer.node, Switch):
            yield peer.node, peer


def ways_to(goal: Switch) -> dict[Switch, list[Port]]:
    """For each switch that reaches `goal`, nearest first: its ports that lie on a shortest path."""
    ways: dict[Switch, list[Port]] = {goal: []}
    frontier = [goal]
    while frontier:
        found: dict[Switch, list[Port]] = {}
        for switch in frontier:
            for neighbour, port in neighbours(switch):
                if neighbour not in ways:
                    found.setdefault(neighbour, []).append(port)
        ways.update(found)
        frontier = list(found)
    return ways


def destinations(switch: Switch) -> Iterator[tuple[int, int]]:
    """The LIDs that end at this switch or at its adapters, each with the port that leads there."""
    yield switch.ports[0].lid, 0
    for port in switch.ports.values():
        peer = port.peer()
        if peer is not None and not isinstance(peer.node, Switch):
            for lid in range(peer.lid, peer.lid + (1 << peer.lmc)):
                yield lid, port.number


def route_unicast(switches: list[Switch], top_lid: int) -> None:
    """Minimum-hop routing. Among equal paths, a LID takes the port that has the fewest LIDs so far."""
    load: Counter[Port] = Counter()
    for switch in switches:
        switch.unicast_table = bytearray([NO_ROUTE]) * (top_lid + 1)
    for goal in switches:
        ways = ways_to(goal)
        del ways[goal]
        for lid, last_hop in destinations(goal):
            goal.unicast_table[lid] = last_hop
            for switch, ports in ways.items():
                port = min(ports, key=load.__getitem__)
                load[port] += 1
                switch.unicast_table[lid] = port.number


def route_multicast(switches: list[Switch], mlid: int, members: Iterable[Port]) -> None:
    """Builds a tree that reaches every member. All switches lead to it, since anyone may send to a group."""
    exits: dict[Switch, set[int]] = {}
    uplinks: dict[Switch, Port] = {}
    for member in members:
        edge = member.peer()
        if edge is None or not isinstance(edge.node, Switch):
            continue
        if edge.node not in exits:  # the first member on this island: its switch becomes the root
            tree = {switch: ports[0] for switch, ports in ways_to(edge.node).items() if ports}
            exits[edge.node] = set()
            exits.update((switch, {uplink.number}) for switch, uplink in tree.items())
            uplinks.update(tree)
        open_branch(edge, exits, uplinks)
    for switch in switches:
        switch.multicast_table.pop(mlid, None)
    for switch, numbers in exits.items():
        switch.multicast_table[mlid] = sorted(numbers)


def open_branch(edge: Port, exits: dict[Switch, set[int]], uplinks: dict[Switch, Port]) -> None:
    """Opens each port on the way down from the root to `edge`."""
    port: Port | None = edge
    while port is not None and isinstance(port.node, Switch):
        exits[port.node].add(port.number)
        port = uplinks[port.node].peer() if port.node in uplinks else None
