"""Computes the switches' forwarding tables.

An InfiniBand switch learns nothing by itself. For each destination's local identifier (LID), the subnet
manager writes the exit port into the switch's linear forwarding table (LFT). This module routes by minimum
hops: it searches breadth-first from each switch, and sends that switch's LIDs along the shortest paths to it.

A multicast LID (MLID) has a set of ports in each switch's multicast forwarding table (MFT), and a packet is
copied to all of them but the one that it came through. The sets must form a tree, or copies would circle.
"""

from __future__ import annotations

from typing import Final, final

from softhca.fabric.port import Port
from softhca.fabric.switch import NO_ROUTE, Switch

UNREACHED: Final = -1


@final
class SwitchVertex:
    """A switch, in the graph of the links that are up."""

    def __init__(self, switch: Switch) -> None:
        self.switch = switch
        self.edges: list[SwitchEdge] = []
        self.distance: int = UNREACHED


@final
class SwitchEdge:
    def __init__(self, port: Port, far: SwitchVertex) -> None:
        self.port = port
        self.far = far


def build_graph(switches: list[Switch]) -> dict[Switch, SwitchVertex]:
    graph = {switch: SwitchVertex(switch) for switch in switches}
    for switch, vertex in graph.items():
        for port in switch.by_number:
            peer = port.peer()
            if peer is not None and isinstance(peer.node, Switch):
                vertex.edges.append(SwitchEdge(port, graph[peer.node]))
    return graph


def measure_from(goal: SwitchVertex) -> list[SwitchVertex]:
    """Notes each switch's distance from `goal`. Returns those that reach it, nearest first."""
    vertex: SwitchVertex
    edge: SwitchEdge
    goal.distance = 0
    reached = [goal]
    for vertex in reached:
        for edge in vertex.edges:
            if edge.far.distance == UNREACHED:
                edge.far.distance = vertex.distance + 1
                reached.append(edge.far)
    return reached


def edges_towards_goal(vertex: SwitchVertex) -> list[SwitchEdge]:
    edge: SwitchEdge
    edges = []
    for edge in vertex.edges:
        if edge.far.distance < vertex.distance:
            edges.append(edge)
    return edges


def destinations(switch: Switch, lids: dict[Port, range]) -> dict[int, int]:
    """The LIDs that end at this switch or at its adapters, each with the port that leads there."""
    found = {}
    for port in switch.by_number:
        end = port if port.number == 0 else port.peer()
        if end is not None and end in lids:
            found.update(dict.fromkeys(lids[end], port.number))
    return found


def spread_lids(vertex: SwitchVertex, lids: list[int], first_index: int) -> None:
    """Routes LIDs over the shortest paths in rotation, so that those share the load.

    The rotation shifts with the distance from the goal. Otherwise all the LIDs that share one link at one
    level of a tree would again share one link at the next level.
    """
    lid: int
    table: bytearray = vertex.switch.lft
    edges = edges_towards_goal(vertex)
    count: int = len(edges)
    index: int = first_index
    for lid in lids:
        edge: SwitchEdge = edges[(index + index // count * vertex.distance) % count]
        table[lid] = edge.port.number
        index += 1


def route_unicast(switches: list[Switch], lids: dict[Port, range]) -> None:
    """Minimum-hop routing to the LIDs of each end port."""
    vertex: SwitchVertex
    top = max([block[-1] for block in lids.values()])
    for switch in switches:
        switch.lft = bytearray([NO_ROUTE]) * (top + 1)
        switch.lft_top = top
    index = 0
    for switch, goal in build_graph(switches).items():
        last_hops = destinations(switch, lids)
        for lid, number in last_hops.items():
            switch.lft[lid] = number
        reached = measure_from(goal)
        own_lids = list(last_hops)
        for vertex in reached[1:]:
            spread_lids(vertex, own_lids, index)
        for vertex in reached:
            vertex.distance = UNREACHED
        index += len(own_lids) - 1  # The switch's own LID carries no load, so it does not count.


def route_multicast(switches: list[Switch], mlid: int, members: list[Port]) -> None:
    """Builds a tree that reaches every member. All switches lead to it, since anyone may send to a group."""
    graph = build_graph(switches)
    exits: dict[Switch, set[int]] = {}
    uplinks: dict[Switch, Port] = {}
    for member in members:
        leaf = member.peer()
        if leaf is None or not isinstance(leaf.node, Switch):
            continue
        if leaf.node not in exits:  # The switch of an island's first member becomes the root.
            exits[leaf.node] = set()
            for vertex in measure_from(graph[leaf.node])[1:]:
                uplinks[vertex.switch] = edges_towards_goal(vertex)[0].port
                exits[vertex.switch] = {uplinks[vertex.switch].number}
        add_branch(leaf, exits, uplinks)
    for switch in switches:
        switch.mft.pop(mlid, None)
    for switch, numbers in exits.items():
        switch.mft[mlid] = sorted(numbers)


def add_branch(leaf: Port, exits: dict[Switch, set[int]], uplinks: dict[Switch, Port]) -> None:
    """Adds to the tree each port on the way down from the root to `leaf`."""
    port: Port | None = leaf
    while port is not None and isinstance(port.node, Switch):
        exits[port.node].add(port.number)
        port = uplinks[port.node].peer() if port.node in uplinks else None


def follow_tables(source: Port, lid: int) -> list[Port] | None:
    """The ports through which the tables send a packet from an end port to a LID, or None if it is lost."""
    exits: list[Port] = []
    port: Port | None = source
    while port is not None and port not in exits:
        node = port.node
        if isinstance(node, Switch):
            number = node.route(lid)
            if number == 0:
                return exits
            port = node.ports.get(number)
            if port is None or port in exits:
                return None
        elif exits or port.has_lid(lid):
            return exits
        exits.append(port)
        port = port.peer()
    return None
