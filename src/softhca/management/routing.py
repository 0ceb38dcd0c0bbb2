"""Computes the switches' forwarding tables."""

from __future__ import annotations

from typing import Final

from softhca.fabric.port import Port
from softhca.fabric.switch import NO_ROUTE, Switch

UNREACHED: Final = -1


class Vertex:
    """A switch, in the graph of the links that are up."""

    def __init__(self, switch: Switch) -> None:
        self.switch = switch
        self.edges: list[Edge] = []
        self.distance: int = UNREACHED


class Edge:
    def __init__(self, port: Port, far: Vertex) -> None:
        self.port = port
        self.far = far


def build_graph(switches: list[Switch]) -> dict[Switch, Vertex]:
    graph = {switch: Vertex(switch) for switch in switches}
    for switch, vertex in graph.items():
        for port in switch.by_number:
            peer = port.peer()
            if peer is not None and isinstance(peer.node, Switch):
                vertex.edges.append(Edge(port, graph[peer.node]))
    return graph


def measure_from(goal: Vertex) -> list[Vertex]:
    """Notes each switch's distance from `goal`. Returns those that reach it, nearest first."""
    vertex: Vertex
    edge: Edge
    goal.distance = 0
    reached = [goal]
    for vertex in reached:
        for edge in vertex.edges:
            if edge.far.distance == UNREACHED:
                edge.far.distance = vertex.distance + 1
                reached.append(edge.far)
    return reached


def ways_nearer(vertex: Vertex) -> list[Edge]:
    edge: Edge
    ways = []
    for edge in vertex.edges:
        if edge.far.distance < vertex.distance:
            ways.append(edge)
    return ways


def destinations(switch: Switch, lids: dict[Port, range]) -> dict[int, int]:
    """The LIDs that end at this switch or at its adapters, each with the port that leads there."""
    found = {}
    for port in switch.by_number:
        end = port if port.number == 0 else port.peer()
        if end is not None and end in lids:
            found.update(dict.fromkeys(lids[end], port.number))
    return found


def spread(vertex: Vertex, lids: list[int], first_turn: int) -> None:
    """Deals LIDs out to the shortest paths.

    The deal shifts with the distance. Otherwise all LIDs that took one way up a tree would again take
    one and the same way at the next level.
    """
    lid: int
    table: bytearray = vertex.switch.lft
    ways = ways_nearer(vertex)
    count: int = len(ways)
    turn: int = first_turn
    for lid in lids:
        edge: Edge = ways[(turn + turn // count * vertex.distance) % count]
        table[lid] = edge.port.number
        turn += 1


def route_unicast(switches: list[Switch], lids: dict[Port, range]) -> None:
    """Minimum-hop routing to the LIDs of each end port."""
    vertex: Vertex
    top = max([block[-1] for block in lids.values()])
    for switch in switches:
        switch.lft = bytearray([NO_ROUTE]) * (top + 1)
        switch.unicast_top = top
    turn = 0
    for switch, goal in build_graph(switches).items():
        last_hops = destinations(switch, lids)
        for lid, number in last_hops.items():
            switch.lft[lid] = number
        reached = measure_from(goal)
        own_lids = list(last_hops)
        for vertex in reached[1:]:
            spread(vertex, own_lids, turn)
        for vertex in reached:
            vertex.distance = UNREACHED
        turn += len(own_lids) - 1  # the switch's own LID carries no load


def route_multicast(switches: list[Switch], mlid: int, members: list[Port]) -> None:
    """Builds a tree that reaches every member. All switches lead to it, since anyone may send to a group."""
    graph = build_graph(switches)
    exits: dict[Switch, set[int]] = {}
    uplinks: dict[Switch, Port] = {}
    for member in members:
        edge = member.peer()
        if edge is None or not isinstance(edge.node, Switch):
            continue
        if edge.node not in exits:  # the first member on this island: its switch becomes the root
            exits[edge.node] = set()
            for vertex in measure_from(graph[edge.node])[1:]:
                uplinks[vertex.switch] = ways_nearer(vertex)[0].port
                exits[vertex.switch] = {uplinks[vertex.switch].number}
        open_branch(edge, exits, uplinks)
    for switch in switches:
        switch.mft.pop(mlid, None)
    for switch, numbers in exits.items():
        switch.mft[mlid] = sorted(numbers)


def open_branch(edge: Port, exits: dict[Switch, set[int]], uplinks: dict[Switch, Port]) -> None:
    """Opens each port on the way down from the root to `edge`."""
    port: Port | None = edge
    while port is not None and isinstance(port.node, Switch):
        exits[port.node].add(port.number)
        port = uplinks[port.node].peer() if port.node in uplinks else None


def trace(source: Port, lid: int) -> list[Port] | None:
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
