"""The answers about network interfaces and their addresses."""

from errno import ENODEV
from socket import AF_BRIDGE, AF_INET

from softhca.host.netlink.dispatch import NetlinkRequest
from softhca.host.netlink.messages import NetlinkMessage, ReceivedAttributes
from softhca.host.netlink.route import abi
from softhca.host.network.interfaces import LOOPBACK, Interface
from softhca.host.node import Host
from softhca.verbs.errors import VerbError, invalid

QUEUE_LENGTH = 1000  # Linux's default. Without this attribute, `ip` would ask the machine's kernel for it.


def find_interface(host: Host, index: int) -> Interface:
    for interface in host.interfaces.all():
        if interface.index == index:
            return interface
    raise VerbError(ENODEV, f"no interface has the index {index}")


def describe_link(interface: Interface) -> NetlinkMessage:
    info = abi.InterfaceInfo(
        hardware_type=interface.hardware_type, index=interface.index, flags=interface.flags
    )
    state = abi.IF_OPER_UP if interface.has_carrier else abi.IF_OPER_DOWN
    parts = [
        bytes(info),
        abi.IFLA_IFNAME(interface.name),
        abi.IFLA_TXQLEN(QUEUE_LENGTH),
        abi.IFLA_OPERSTATE(abi.IF_OPER_UNKNOWN if interface is LOOPBACK else state),
        abi.IFLA_LINKMODE(0),
        abi.IFLA_MTU(interface.mtu),
        abi.IFLA_GROUP(0),
        abi.IFLA_CARRIER(interface.has_carrier),
        abi.IFLA_ADDRESS(interface.hardware_address),
        abi.IFLA_BROADCAST(interface.broadcast_address),
    ]
    if interface.parent is not None:
        parts.append(abi.IFLA_LINK(interface.parent.index))
    if interface.pkey is not None:
        details = abi.IFLA_INFO_DATA(
            abi.IFLA_IPOIB_PKEY(interface.pkey), abi.IFLA_IPOIB_MODE(abi.IPOIB_MODE_DATAGRAM)
        )
        parts.append(abi.IFLA_LINKINFO(abi.IFLA_INFO_KIND("ipoib"), details))
    return NetlinkMessage(abi.RTM_NEWLINK, b"".join(parts))


def get_link(request: NetlinkRequest) -> NetlinkMessage:
    if index := abi.parse_head(abi.InterfaceInfo, request.payload).index:
        return describe_link(find_interface(request.host, index))
    attributes = ReceivedAttributes(request.payload[abi.InterfaceInfo.SIZE :])
    if (name := attributes.text(abi.IFLA_IFNAME) or attributes.text(abi.IFLA_ALT_IFNAME)) is None:
        raise invalid("the request names no interface")
    for interface in request.host.interfaces.all():
        if interface.name == name:
            return describe_link(interface)
    raise VerbError(ENODEV, "no interface has that name")


def dump_links(request: NetlinkRequest) -> list[NetlinkMessage]:
    """The family AF_BRIDGE asks for the ports of bridges, and a node has none."""
    if request.payload.startswith(bytes([AF_BRIDGE])):
        return []
    return [describe_link(interface) for interface in request.host.interfaces.all()]


def describe_address(interface: Interface) -> NetlinkMessage:
    address = interface.address
    info = abi.AddressInfo(family=AF_INET, prefix_length=address.network.prefixlen, index=interface.index)
    info.flags = abi.IFA_F_PERMANENT
    info.scope = abi.RT_SCOPE_HOST if interface is LOOPBACK else abi.RT_SCOPE_UNIVERSE
    lifetimes = abi.AddressLifetimes(preferred=abi.INFINITY_LIFE_TIME, valid=abi.INFINITY_LIFE_TIME)
    parts = [bytes(info), abi.IFA_ADDRESS(address.packed), abi.IFA_LOCAL(address.packed)]
    if interface is not LOOPBACK:
        parts.append(abi.IFA_BROADCAST(address.network.broadcast_address.packed))
    parts += [abi.IFA_LABEL(interface.name), abi.IFA_FLAGS(info.flags), abi.IFA_CACHEINFO(bytes(lifetimes))]
    return NetlinkMessage(abi.RTM_NEWADDR, b"".join(parts))


def dump_addresses(request: NetlinkRequest) -> list[NetlinkMessage]:
    interfaces = request.host.interfaces.all() if abi.asks_for_ipv4(request.payload) else []
    return [describe_address(interface) for interface in interfaces]
