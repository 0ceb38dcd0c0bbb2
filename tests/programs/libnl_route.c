/* Prints each address in the caches of libnl, with its interface and the number of routes through that. */
#include <netlink/route/addr.h>
#include <netlink/route/link.h>
#include <netlink/route/neighbour.h>
#include <netlink/route/route.h>

static int count_routes(struct nl_cache *routes, int index)
{
	int count = 0;

	for (struct nl_object *one = nl_cache_get_first(routes); one; one = nl_cache_get_next(one)) {
		struct rtnl_route *route = (struct rtnl_route *)one;

		count += rtnl_route_get_table(route) == RT_TABLE_MAIN &&
			 rtnl_route_nh_get_ifindex(rtnl_route_nexthop_n(route, 0)) == index;
	}
	return count;
}

int main(void)
{
	struct nl_sock *socket = nl_socket_alloc();
	struct nl_cache *links, *addresses, *routes, *neighbours;
	char name[64], text[64];

	if (nl_connect(socket, NETLINK_ROUTE) || rtnl_link_alloc_cache(socket, AF_UNSPEC, &links) ||
	    rtnl_addr_alloc_cache(socket, &addresses) || rtnl_route_alloc_cache(socket, AF_UNSPEC, 0, &routes) ||
	    rtnl_neigh_alloc_cache(socket, &neighbours))
		return 1;
	for (struct nl_object *one = nl_cache_get_first(addresses); one; one = nl_cache_get_next(one)) {
		struct rtnl_addr *address = (struct rtnl_addr *)one;
		const int index = rtnl_addr_get_ifindex(address);

		printf("%s %s %d\n", rtnl_link_i2name(links, index, name, sizeof name),
		       nl_addr2str(rtnl_addr_get_local(address), text, sizeof text), count_routes(routes, index));
	}
	return 0;
}
