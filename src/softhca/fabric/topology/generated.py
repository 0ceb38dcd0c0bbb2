"""Topologies that need no file."""

from softhca.fabric.subnet import USUAL_SWITCH_PORTS
from softhca.fabric.switch import MAX_SWITCH_PORTS
from softhca.fabric.topology.plan import NodePlan, TopologyError, TopologyPlan


def one_switch(adapters: list[NodePlan]) -> TopologyPlan:
    """Cables every port of every adapter to a single switch."""
    ends = [(adapter, number) for adapter in adapters for number in range(1, adapter.port_count + 1)]
    if len(ends) > MAX_SWITCH_PORTS:
        raise TopologyError(
            0, f"{len(ends)} adapter ports do not fit one switch, which has {MAX_SWITCH_PORTS}"
        )
    plan = TopologyPlan()
    switch = add_switch(plan, "switch1", max(len(ends), USUAL_SWITCH_PORTS))
    for adapter in adapters:
        plan.add(adapter)
    for number, end in enumerate(ends, start=1):
        plan.connect(end, (switch, number))
    return plan


def add_switch(plan: TopologyPlan, name: str, port_count: int) -> NodePlan:
    return plan.add(NodePlan(name, True, name, port_count))


def fat_tree_size(radix: int) -> int:
    """Returns how many adapters a fat tree has whose switches have `radix` ports."""
    return radix**3 // 4


def fat_tree(radix: int, adapters: list[NodePlan]) -> TopologyPlan:
    """Plans a fat tree of three levels, from switches with `radix` ports.

    The tree has `radix` pods. In a pod, each leaf switch has a cable to each spine switch, and core switches
    connect the spines of all pods. On a leaf or a spine, the lower half of the ports lead toward the
    adapters.
    """
    plan, half, waiting = TopologyPlan(), radix // 2, iter(adapters)
    cores = [add_switch(plan, f"core{number + 1}", radix) for number in range(half * half)]
    for pod in range(1, radix + 1):
        spines = [add_switch(plan, f"pod{pod}-spine{number + 1}", radix) for number in range(half)]
        for number, core in enumerate(cores):
            plan.connect((spines[number // half], half + 1 + number % half), (core, pod))
        for number in range(1, half + 1):
            leaf = add_switch(plan, f"pod{pod}-leaf{number}", radix)
            for port, spine in enumerate(spines, start=1):
                plan.connect((plan.add(next(waiting)), 1), (leaf, port))
                plan.connect((leaf, half + port), (spine, number))
    return plan
