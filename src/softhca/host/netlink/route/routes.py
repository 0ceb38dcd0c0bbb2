"""The answers about routes, and about the rules that say in which order Linux searches its tables of routes.

The table `main` has a route to the network of each interface, and a default route for all other destinations.
The table `local` has the node's own addresses.
"""

from collections.abc import Iterator
from errno import ENETUNREACH, EOPNOTSUPP
from ipaddress import IPv4Address, IPv4Network
from socket import AF_INET, AF_INET6

from softhca.host.addresses import EVERYWHERE
from softhca.host.netlink.dispatch import NetlinkRequest
from softhca.host.netlink.messages import NetlinkMessage, ReceivedAttributes
from softhca.host.netlink.route import abi
from softhca.host.netlink.route.links import find_interface
from softhca.host.network.interfaces import LOOPBACK, Interface
from softhca.host.node import Host
from softhca.verbs.errors import VerbError
from softhca.wire.ipoib import IP_ADDRESS_SIZE

RULES = {0: abi.RT_TABLE_LOCAL, 32766: abi.RT_TABLE_MAIN, 32767: abi.RT_TABLE_DEFAULT}
"""The tables, by the priority of the rule that searches each. These are the rules with which Linux starts."""


def describe_route(
    info: abi.RouteInfo, network: IPv4Network, interface: Interface, source: IPv4Address | None
) -> NetlinkMessage:
    info.family, info.prefix_length = AF_INET, network.prefixlen
    parts = [bytes(info), abi.RTA_TABLE(info.table)]
    if network.prefixlen:
        parts.append(abi.RTA_DST(network.network_address.packed))
    if info.protocol == abi.RTPROT_KERNEL and info.kind == abi.RTN_UNICAST:
        # All ports are in one network, and libnl keeps only one of the routes that have the same priority.
        parts.append(abi.RTA_PRIORITY(interface.index))
    if source is not None:
        parts.append(abi.RTA_PREFSRC(source.packed))
    return NetlinkMessage(abi.RTM_NEWROUTE, b"".join([*parts, abi.RTA_OIF(interface.index)]))


def main_table(host: Host) -> Iterator[NetlinkMessage]:
    info = abi.RouteInfo(table=abi.RT_TABLE_MAIN, scope=abi.RT_SCOPE_LINK, kind=abi.RTN_UNICAST)
    info.protocol = abi.RTPROT_BOOT
    yield describe_route(info, EVERYWHERE, host.interfaces.default, None)
    info.protocol = abi.RTPROT_KERNEL
    for interface in host.interfaces.all():
        if interface is not LOOPBACK:
            info.flags = 0 if interface.has_carrier else abi.RTNH_F_LINKDOWN
            yield describe_route(info, interface.address.network, interface, interface.address.ip)


def local_table(host: Host) -> Iterator[NetlinkMessage]:
    info = abi.RouteInfo(table=abi.RT_TABLE_LOCAL, scope=abi.RT_SCOPE_HOST, kind=abi.RTN_LOCAL)
    info.protocol = abi.RTPROT_KERNEL
    for interface in host.interfaces.all():
        address = interface.address
        if interface is LOOPBACK:
            yield describe_route(info, address.network, interface, address.ip)
        yield describe_route(info, IPv4Network(address.ip), interface, address.ip)


def dump_routes(request: NetlinkRequest) -> list[NetlinkMessage]:
    """Programs pick the table that they want from the dump, as they must under Linux before 4.20."""
    return (
        [*main_table(request.host), *local_table(request.host)] if abi.asks_for_ipv4(request.payload) else []
    )


def get_route(request: NetlinkRequest) -> NetlinkMessage:
    """Says how a packet to one destination would leave. The request may prescribe its interface or source."""
    interfaces, family = request.host.interfaces, abi.parse_head(abi.RouteInfo, request.payload).family
    if family != AF_INET:
        raise VerbError(ENETUNREACH if family == AF_INET6 else EOPNOTSUPP, "a node has only IPv4 routes")
    attributes = ReceivedAttributes(request.payload[abi.RouteInfo.SIZE :])
    destination = IPv4Address(attributes.raw(abi.RTA_DST, IP_ADDRESS_SIZE) or 0)
    index = attributes.number(abi.RTA_OIF)
    interface = find_interface(request.host, index) if index else interfaces.route_to(destination)
    own = {one.address.ip for one in interfaces.all()}
    info = abi.RouteInfo(table=abi.RT_TABLE_MAIN, kind=abi.RTN_UNICAST, flags=abi.RTM_F_CLONED)
    source = interface.address.ip
    if destination in own or interface is LOOPBACK:
        info.kind, interface = abi.RTN_LOCAL, LOOPBACK
        source = destination if destination in own else source
    if (given := attributes.raw(abi.RTA_SRC, IP_ADDRESS_SIZE)) is not None and any(given):
        source = IPv4Address(given)
        if source not in own:
            raise VerbError(ENETUNREACH, f"{source} is not an address of this node")
    return describe_route(info, IPv4Network(destination), interface, source)


def dump_rules(request: NetlinkRequest) -> Iterator[NetlinkMessage]:
    for priority, table in RULES.items() if abi.asks_for_ipv4(request.payload) else ():
        info = abi.RouteInfo(family=AF_INET, table=table, kind=abi.FR_ACT_TO_TBL)
        yield NetlinkMessage(abi.RTM_NEWRULE, bytes(info) + abi.FRA_TABLE(table) + abi.FRA_PRIORITY(priority))
