"""A subnet: its switches, adapters and links."""

from dataclasses import dataclass, field

from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.link import Link
from softhca.fabric.node import FabricNode
from softhca.fabric.port import Port
from softhca.fabric.rates import Speed, Width
from softhca.fabric.switch import MAX_SWITCH_PORTS, Switch

# The locally administered bit is set, so these are no vendor's GUIDs. They must not begin with 0x02:
# SRP makes a service ID of a node's GUID, and the CM keeps the IDs that begin so for itself.
FIRST_ADAPTER_GUID = 0x0600_5348_0000_0000
FIRST_SWITCH_GUID = 0x0600_5348_8000_0000
GUIDS_PER_NODE = 0x10
USUAL_SWITCH_PORTS = 36


@dataclass
class Subnet:
    switches: list[Switch] = field(default_factory=list)
    adapters: list[ChannelAdapter] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)

    def add_switch(self, description: str, port_count: int) -> Switch:
        guid = FIRST_SWITCH_GUID + (len(self.switches) + 1) * GUIDS_PER_NODE
        self.switches.append(Switch(guid, description, port_count))
        return self.switches[-1]

    def add_adapter(self, description: str, port_count: int) -> ChannelAdapter:
        guid = FIRST_ADAPTER_GUID + (len(self.adapters) + 1) * GUIDS_PER_NODE
        self.adapters.append(ChannelAdapter(guid, description, port_count))
        return self.adapters[-1]

    def connect(self, near: Port, far: Port, width: Width = Width.X4, speed: Speed = Speed.EDR) -> Link:
        link = Link(near, far, width, speed)
        self.links.append(link)
        link.plug()
        return link

    def islands(self) -> list[list[Port]]:
        """The ports that take a LID, in groups that can reach each other. Adapters do not forward."""
        starts = [switch.ports[0] for switch in self.switches]
        starts += [port for adapter in self.adapters for port in adapter.ports.values() if port.peer()]
        seen: set[Port] = set()
        islands = []
        for start in starts:
            if start in seen:
                continue
            seen.add(start)
            island = [start]
            for member in island:
                for port in member.node.ports.values() if member.number == 0 else (member,):
                    if (peer := port.peer()) is not None and (found := peer.end_port()) not in seen:
                        seen.add(found)
                        island.append(found)
            islands.append(island)
        return islands

    @property
    def nodes(self) -> list[FabricNode]:
        return [*self.adapters, *self.switches]

    def connect_to_one_switch(self) -> None:
        """Cables every adapter port to a new switch."""
        ports = [port for adapter in self.adapters for port in adapter.ports.values()]
        if len(ports) > MAX_SWITCH_PORTS:
            raise ValueError(
                f"{len(ports)} adapter ports do not fit one switch, which has {MAX_SWITCH_PORTS}"
            )
        switch = self.add_switch("switch1", max(len(ports), USUAL_SWITCH_PORTS))
        for number, port in enumerate(ports, start=1):
            self.connect(port, switch.ports[number], Width.X4, port.top_speed)
