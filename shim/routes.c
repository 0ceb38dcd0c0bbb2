/* Turns the address of a peer into the real one, chooses the source address, and turns real addresses back into those
 * that the program expects to see. */
#include "addresses.h"

static bool is_real_loopback(const union ip_endpoint *endpoint)
{
	return has_ipv4(endpoint) && ipv4_of(endpoint) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

/* Returns the entry that a destination names. As in Linux, the wildcard address means localhost. */
static const struct address_entry *entry_of_destination(const union ip_endpoint *asked)
{
	if (!has_ipv4(asked))
		return is_ipv6_localhost(asked) || is_wildcard(asked) ? own_entry(IPV6_LOOPBACK) : NULL;
	if (ipv4_of(asked) == INADDR_LOOPBACK || is_wildcard(asked))
		return own_entry(IPV4_LOOPBACK);
	return entry_for(ipv4_of(asked));
}

/* Returns the node's own address in the same network as a destination, and on the same rail if it has that. */
static const struct address_entry *source_for(const struct address_entry *target)
{
	return own_entry(target->interface) ?: own_entry(NODE_INTERFACE);
}

/* Returns the entry at whose real address the server for a target is, or NULL if it is a server of the machine itself.
 * A server for the wildcard address is at the node address. */
static const struct address_entry *locate_server(const struct ip_socket *client, const struct address_entry *target,
						 in_port_t port, struct server *server)
{
	const struct address_entry *node = entry_of_node(target->node, NODE_INTERFACE);
	const bool is_ipv6 = !strcmp(target->interface, IPV6_LOOPBACK);

	*server = (struct server){ 0 };
	if (target == node)
		return node;
	if ((*server = find_server(client, real_address_of(target), port)).is_at_address)
		return target;
	if (server->is_unknown)
		return is_ipv6 ? target : node;
	*server = find_server(client, real_address_of(node), port);
	if (server->is_at_address && server->may_be_wildcard && (server->is_dual_stack || !is_ipv6))
		return node;
	/* Nobody is there yet. A UDP socket keeps its peer, so we expect the likeliest server to come. That is one for
	 * the wildcard address, unless a server for the node address alone has taken its place. */
	if (!is_loopback_entry(target))
		return client->type == SOCK_DGRAM && !server->is_at_address ? node : target;
	if (client->type == SOCK_DGRAM && !is_ipv6 && !find_server(client, INADDR_LOOPBACK, port).exists)
		return target;
	return NULL;
}

/* The functions that find a route return an errno. */
static int route_to_machine(struct ip_socket *socket, const union ip_endpoint *asked, struct route *route)
{
	const bool is_local = is_real_loopback(asked) || (has_ipv4(asked) && is_wildcard(asked));

	route->destination = is_local && is_wildcard(asked) ? with_ipv4(*asked, INADDR_LOOPBACK) : *asked;
	if (is_local || !own_entry(NODE_INTERFACE))
		return 0;
	/* As in Linux, a socket that the program has bound to 127.0.0.1 cannot reach the network. */
	if (socket->entry && !strcmp(socket->entry->interface, IPV4_LOOPBACK) && !stands_for_wildcard(socket->fd))
		return 0;
	return move_to_machine(socket);
}

int find_route(struct ip_socket *socket, const union ip_endpoint *asked, bool is_connecting, struct route *route)
{
	const struct address_entry *target = entry_of_destination(asked), *found, *source;
	struct server server;
	int error;

	route->source = NULL;
	if (!target && has_ipv4(asked) && is_in_fabric_network(ipv4_of(asked)))
		return EHOSTUNREACH;
	if (!socket->has_ports) { /* ping has such a socket. The machine's kernel answers it for every node. */
		const bool is_on_node = target && !is_loopback_entry(target);

		route->destination = is_on_node ? with_ipv4(*asked, real_address_of(target)) : *asked;
		return 0;
	}
	if (!target || !(found = locate_server(socket, target, asked->ipv4.sin_port, &server)))
		return route_to_machine(socket, asked, route);
	route->destination = with_ipv4(*asked, real_address_of(found));
	if (!is_real_loopback(&route->destination)) /* `--listen` has put that node on the real network. */
		return route_to_machine(socket, &route->destination, route);
	if (!(source = source_for(target)))
		return 0;
	if (is_unbound(socket) && (error = is_connecting ? bind_source(socket, source) : bind_wildcard(socket, 0)))
		return error;
	/* A receiver that is connected to us expects the address to which we are really bound. */
	if (!is_connecting && source != socket->entry && !server.is_connected && stands_for_wildcard(socket->fd))
		route->source = source;
	return 0;
}

static void show(struct sockaddr *address, socklen_t length, union ip_endpoint shown)
{
	memcpy(address, &shown, length < sizeof shown ? length : sizeof shown);
}

static bool peer_of(int fd, union ip_endpoint *peer)
{
	int saved = errno;
	const bool is_connected = !LIBC(getpeername)(fd, &peer->any, &(socklen_t){ sizeof *peer });

	errno = saved;
	return is_connected;
}

/* A server for the wildcard address is really at its node address. The other end of the connection tells which of the
 * node's addresses the client has asked for, since the client's own address is on the same interface. */
static const struct address_entry *as_asked_for(const struct address_entry *server, const struct address_entry *client)
{
	if (!client || !has_node_address(server) || (is_loopback_entry(client) && client->node != server->node))
		return server;
	return entry_of_node(server->node, client->interface) ?: server;
}

/* These two take what the kernel has written to the program's buffer. `room` is the size of that buffer. */
void show_local_address(int fd, struct sockaddr *address, socklen_t room, socklen_t length)
{
	const struct address_entry *entry;
	union ip_endpoint real, peer;

	if (length > room || !read_endpoint(&real, address, length) || !own_entry(NODE_INTERFACE))
		return;
	entry = entry_of_endpoint(&real);
	if (!stands_for_wildcard(fd)) {
		if (entry)
			show(address, length, with_entry(real, entry));
	} else if (!peer_of(fd, &peer)) {
		show(address, length, with_wildcard(real));
	} else if (!entry) {
		/* Programs learn their own address from a socket that leads to the internet, and give it to other nodes. */
		if (has_ipv4(&real) && !is_real_loopback(&real))
			show(address, length, with_entry(real, own_entry(NODE_INTERFACE)));
	} else if (has_ipv4(&peer) && ipv4_of(&peer) == INADDR_LOOPBACK && !has_node_address(entry)) {
		show(address, length, with_ipv4(real, INADDR_LOOPBACK));
	} else {
		show(address, length, with_entry(real, as_asked_for(entry, entry_of_endpoint(&peer))));
	}
}

void show_peer_address(int fd, struct sockaddr *address, socklen_t room, socklen_t length)
{
	const struct address_entry *entry;
	struct ip_socket socket;
	union ip_endpoint real, peer;

	if (length > room || !read_endpoint(&real, address, length) || !is_real_loopback(&real) ||
	    !(entry = entry_of_endpoint(&real)))
		return;
	if (has_node_address(entry) && examine_socket(fd, &socket) && socket.entry && !has_node_address(socket.entry) &&
	    (stands_for_wildcard(fd) || is_loopback_entry(socket.entry)) && peer_of(fd, &peer))
		entry = as_asked_for(entry, socket.entry);
	show(address, length, with_entry(real, entry));
}
