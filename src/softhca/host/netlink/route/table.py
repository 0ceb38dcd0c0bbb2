"""Which functions answer each request of route netlink."""

from errno import ENOENT, EOPNOTSUPP, EPERM

from softhca.host.netlink.dispatch import NetlinkOperation, NetlinkRequest
from softhca.host.netlink.messages import NetlinkMessage
from softhca.host.netlink.route import abi, links, routes
from softhca.verbs.errors import RoutineRefusal, VerbError


def refuse_get(request: NetlinkRequest) -> NetlinkMessage:
    raise VerbError(EOPNOTSUPP, "objects of this kind can only be dumped")


def get_neighbour(request: NetlinkRequest) -> NetlinkMessage:
    """A neighbour is a peer whose hardware address the IP stack has learned, and a node lists none."""
    raise VerbError(ENOENT, "there is no such neighbour")


def dump_nothing(request: NetlinkRequest) -> list[NetlinkMessage]:
    return []


OPERATIONS = {
    abi.RTM_GETLINK: NetlinkOperation(links.get_link, links.dump_links),
    abi.RTM_GETADDR: NetlinkOperation(refuse_get, links.dump_addresses),
    abi.RTM_GETROUTE: NetlinkOperation(routes.get_route, routes.dump_routes),
    abi.RTM_GETNEIGH: NetlinkOperation(get_neighbour, dump_nothing),
    abi.RTM_GETRULE: NetlinkOperation(refuse_get, routes.dump_rules),
}
OTHER_OBJECTS = NetlinkOperation(refuse_get, dump_nothing)
"""For the kinds of object of which a node has none, such as queueing disciplines."""


def find_route_operation(request: NetlinkRequest) -> NetlinkOperation:
    kind = request.kind
    if kind > abi.RTM_MAX:
        raise VerbError(EOPNOTSUPP, f"route netlink has no request of the kind {kind}")
    if kind % abi.ACTIONS != abi.GET:
        # A request that names nothing only asks whether the kernel knows its kind, as `ip link show` does.
        refusal = VerbError if any(request.payload) else RoutineRefusal
        raise refusal(EPERM, "a node's interfaces, addresses and routes cannot be changed")
    return OPERATIONS.get(kind, OTHER_OBJECTS)
