"""The soft adapter with RoCE v2 ports.

RDMA over Converged Ethernet (RoCE) carries InfiniBand's transport packets in UDP. There is no subnet manager
and there are no local identifiers (LIDs). A port is addressed by a global identifier (GID), which holds its
IP address, so every address needs a global route. The fabric's switches still forward by LID: each port has a
hidden one, which plays the part of its MAC address, and this module resolves a GID to it.
"""

from collections.abc import Callable
from dataclasses import replace
from errno import ETIMEDOUT
from typing import Any

from softhca.adapters.soft.device import SoftDevice
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.ethernet import EVERY_GROUP, GATEWAY
from softhca.scheduler import Scheduler
from softhca.transport.attributes import AddressVector
from softhca.transport.path import Path
from softhca.verbs.attributes import CoreCapability, DeviceFlags, PortAttributes
from softhca.verbs.errors import VerbError, invalid
from softhca.wire.mad import PortCapability
from softhca.wire.roce import is_ipv4, is_multicast_gid, show_gid

PORT_CAPABILITIES = (
    PortCapability.COMMUNICATION_MANAGEMENT | PortCapability.IP_BASED_GIDS | PortCapability.SM_DISABLED
)
NO_SUBNET: dict[str, Any] = dict.fromkeys(("lid", "lmc", "sm_lid", "sm_sl", "subnet_timeout"), 0)


class RoceDevice(SoftDevice):
    def __init__(self, adapter: ChannelAdapter, scheduler: Scheduler, explain: Callable[[str], None]) -> None:
        super().__init__(adapter, scheduler, explain)
        flags = self.attributes.device_cap_flags & ~DeviceFlags.AUTO_PATH_MIG
        self.attributes = replace(self.attributes, device_cap_flags=flags, max_pkeys=1)

    def protocol(self, port: int) -> CoreCapability:
        return CoreCapability.ROCE_V2

    def link_address(self, av: AddressVector) -> int:
        port = self.adapter.ports[av.port]
        assert av.route is not None
        assert port.ethernet is not None
        sgid, dgid = port.gids[av.route.sgid_index], av.route.dgid
        if is_ipv4(sgid) != is_ipv4(dgid) and not is_multicast_gid(dgid):
            raise invalid(
                f"of GID {av.route.sgid_index}, {show_gid(sgid)}, and the destination, {show_gid(dgid)}, "
                "one is IPv4 and the other IPv6: give both ends the same kind of GID"
            )
        address = port.ethernet.resolve(sgid, dgid)
        if address is None:
            raise VerbError(ETIMEDOUT, f"GID {av.route.sgid_index} has no neighbour {show_gid(dgid)}")
        return address

    def check_address(self, av: AddressVector) -> None:
        super().check_address(av)
        self.link_address(av)

    def path_to(self, av: AddressVector) -> Path:
        path = Path(av)
        path.dlid = self.link_address(av)
        path.leaves_fabric = path.dlid == GATEWAY
        return path

    def listen_to_group(self, port: int, lid: int, is_attached: bool) -> None:
        super().listen_to_group(port, EVERY_GROUP, is_attached)

    def _query_port(self, port: int) -> PortAttributes:
        attributes = super()._query_port(port)
        return replace(
            attributes, port_cap_flags=PORT_CAPABILITIES, pkey_tbl_len=1, max_vl_num=1, **NO_SUBNET
        )
