"""What differs on a port that runs RDMA over Converged Ethernet (RoCE).

RoCE carries InfiniBand's transport packets over Ethernet. There is no subnet manager and there are no local
identifiers (LIDs). A port is addressed by a global identifier (GID), which holds its IP address, so every
address needs a global route. The fabric's switches still forward by LID: each port has a hidden one, which
plays the part of its MAC address, and this module resolves a GID to it.
"""

from dataclasses import replace
from errno import ETIMEDOUT
from typing import Any

from softhca.fabric.ethernet import GATEWAY
from softhca.fabric.port import Port
from softhca.transport.attributes import AddressVector
from softhca.transport.path import Path
from softhca.verbs.attributes import DeviceAttributes, DeviceFlags, PortAttributes
from softhca.verbs.errors import VerbError, invalid
from softhca.wire.mad import PortCapability
from softhca.wire.roce import GidType, is_ipv4, is_multicast_gid, show_gid

PORT_CAPABILITIES = (
    PortCapability.COMMUNICATION_MANAGEMENT | PortCapability.IP_BASED_GIDS | PortCapability.SM_DISABLED
)
NO_SUBNET: dict[str, Any] = dict.fromkeys(("lid", "lmc", "sm_lid", "sm_sl", "subnet_timeout"), 0)


def roce_device(attributes: DeviceAttributes) -> DeviceAttributes:
    flags = attributes.device_cap_flags & ~DeviceFlags.AUTO_PATH_MIG
    return replace(attributes, device_cap_flags=flags, max_pkeys=1)


def roce_port(attributes: PortAttributes) -> PortAttributes:
    return replace(
        attributes,
        port_cap_flags=PORT_CAPABILITIES,
        port_cap_flags2=0,
        pkey_tbl_len=1,
        max_vl_num=1,
        **NO_SUBNET,
    )


def roce_path(port: Port, av: AddressVector) -> Path:
    assert av.route is not None
    assert port.ethernet is not None
    sgid, dgid = port.gids[av.route.sgid_index], av.route.dgid
    if is_ipv4(sgid) != is_ipv4(dgid) and not is_multicast_gid(dgid):
        raise invalid(
            f"of GID {av.route.sgid_index}, {show_gid(sgid)}, and the destination, {show_gid(dgid)}, "
            "one is IPv4 and the other IPv6: give both ends the same kind of GID"
        )
    link_address = port.ethernet.resolve(sgid, dgid)
    if link_address is None:
        raise VerbError(ETIMEDOUT, f"GID {av.route.sgid_index} has no neighbour {show_gid(dgid)}")
    if link_address == GATEWAY and port.gid_type(av.route.sgid_index) is GidType.ROCE_V1:
        raise VerbError(ETIMEDOUT, f"GID {av.route.sgid_index} is for RoCE v1, and only v2 leaves the fabric")
    path = Path(av)
    path.dlid = link_address
    path.leaves_fabric = link_address == GATEWAY
    return path
