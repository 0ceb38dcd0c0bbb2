/* Gives each node its own TCP and UDP ports, by wrapping the calls that take or return a socket address.
 *
 * Every address of every node stands for a real loopback address (addresses.c). That includes each node's own 127.0.0.1
 * and ::1. So the machine's kernel keeps the nodes' ports apart, and carries their traffic, and no namespace is needed.
 * - A socket is bound to the real address of its node's address. One for the wildcard address is bound to the node
 *   address, and marked (binding.c).
 * - A client goes to the real address at which the server is. If a node has no server on localhost, the client goes to
 *   the machine's (routes.c, servers.c).
 * - A socket that talks to the real network becomes a socket of the machine (binding.c, replacement.c).
 * - Real addresses are turned back before a program sees them (routes.c).
 *
 * The shim keeps no table of sockets. It asks the kernel, so all this survives dup, fork and exec. The same calls serve
 * the netlink sockets of netlink.c. */
#include "addresses.h"

/* Linux refuses an address that is longer than this, except in a message header. */
enum { LONGEST_ADDRESS = sizeof(struct sockaddr_storage) };

/* In `bind` and in a datagram, Linux takes an IPv4 address whose family the program has left at zero. */
static bool read_lenient_endpoint(union ip_endpoint *endpoint, const struct sockaddr *address, socklen_t length, int fd)
{
	if (read_endpoint(endpoint, address, length))
		return true;
	if (!address || length < sizeof endpoint->ipv4 || endpoint->any.sa_family != AF_UNSPEC)
		return false;
	endpoint->any.sa_family = AF_INET;
	return option_of(fd, SOL_SOCKET, SO_DOMAIN) == AF_INET;
}

/* If the kernel is going to refuse the family of a peer, we must not bind the socket for it. */
static bool takes_family(const struct ip_socket *socket, const union ip_endpoint *peer)
{
	return peer->any.sa_family == socket->local.any.sa_family ||
	       (peer->any.sa_family == AF_INET && socket->type != SOCK_STREAM);
}

static int bind_on_node(struct ip_socket *socket, const union ip_endpoint *asked)
{
	const struct address_entry *node = own_entry(NODE_INTERFACE), *entry = NULL;
	const in_port_t port = asked->ipv4.sin_port;

	if (is_wildcard(asked))
		return bind_wildcard(socket, port);
	if (is_ipv6_localhost(asked))
		return bind_to_entry(socket, own_entry(IPV6_LOOPBACK), port, false);
	if (has_ipv4(asked))
		entry = ipv4_of(asked) == INADDR_LOOPBACK ? own_entry(IPV4_LOOPBACK) : entry_for(ipv4_of(asked));
	if (entry && entry->node == node->node) {
		/* If clients cannot look for servers, they expect every one at the node address. */
		const bool is_findable = entry == node || !find_server(socket, real_address_of(entry), port).is_unknown;

		return bind_to_entry(socket, is_findable ? entry : node, port, false);
	}
	if (entry || (has_ipv4(asked) && is_in_fabric_network(ipv4_of(asked))))
		return EADDRNOTAVAIL;
	return LIBC(bind)(socket->fd, &asked->any, size_of_endpoint(asked)) ? errno : 0;
}

WRAP(int, bind, int fd, const struct sockaddr *address, socklen_t length)
{
	struct ip_socket socket;
	union ip_endpoint asked;
	const bool is_ip = length <= LONGEST_ADDRESS && read_lenient_endpoint(&asked, address, length, fd) &&
			   (address->sa_family != AF_UNSPEC || is_wildcard(&asked));
	int error;

	if (is_netlink_address(fd, address, length))
		return 0;
	/* If a ulimit keeps us from the address book, a wildcard server must not end up open to the real network. */
	if (is_ip && has_own_host() && !address_book())
		return to_result(ENOBUFS, 0);
	if (!is_ip || !examine_socket(fd, &socket) || !socket.has_ports || !own_entry(NODE_INTERFACE) ||
	    asked.any.sa_family != socket.local.any.sa_family)
		return NEXT(bind)(fd, address, length);
	if ((error = bind_on_node(&socket, &asked)) == EADDRINUSE) {
		const struct server holder = find_server(&socket, own_entry(NODE_INTERFACE)->address, asked.ipv4.sin_port);

		if (holder.exists && !holder.is_at_address)
			print_warning("%s: port %d is in use on all addresses of the machine, so no node can have it",
				      node_name(), ntohs(asked.ipv4.sin_port));
	}
	return to_result(error, 0);
}

/* The kernel would bind a socket that is not bound yet to the machine's wildcard address. */
WRAP(int, listen, int fd, int backlog)
{
	struct ip_socket socket;
	const bool must_bind = examine_socket(fd, &socket) && socket.type == SOCK_STREAM && is_unbound(&socket) &&
			       own_entry(NODE_INTERFACE);
	const int error = must_bind ? bind_wildcard(&socket, 0) : 0;

	return error ? to_result(error, 0) : NEXT(listen)(fd, backlog);
}

WRAP(int, connect, int fd, const struct sockaddr *address, socklen_t length)
{
	struct ip_socket socket;
	union ip_endpoint asked;
	struct route route;
	int error;

	if (is_netlink_address(fd, address, length))
		return 0;
	if (length > LONGEST_ADDRESS || !read_endpoint(&asked, address, length) || !examine_socket(fd, &socket) ||
	    !takes_family(&socket, &asked))
		return NEXT(connect)(fd, address, length);
	if ((error = find_route(&socket, &asked, true, &route)))
		return to_result(error, 0);
	return NEXT(connect)(fd, &route.destination.any, size_of_endpoint(&route.destination));
}

/* Sending */

static bool needs_route(int fd, const struct msghdr *message, int flags, struct ip_socket *socket,
			union ip_endpoint *asked)
{
	/* A TCP socket ignores the address, unless the call is to connect it too. */
	return read_lenient_endpoint(asked, message->msg_name, message->msg_namelen, fd) && examine_socket(fd, socket) &&
	       takes_family(socket, asked) && (socket->type != SOCK_STREAM || flags & MSG_FASTOPEN);
}

WRAP(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct in_pktinfo))] = { 0 };
	struct ip_socket socket;
	union ip_endpoint asked;
	struct msghdr changed;
	struct route route;
	int error;

	if (!message || !node_root())
		return NEXT(sendmsg)(fd, message, flags);
	changed = *message;
	if (is_netlink_address(fd, message->msg_name, message->msg_namelen)) {
		changed.msg_name = NULL;
		changed.msg_namelen = 0;
	} else if (needs_route(fd, message, flags, &socket, &asked)) {
		if ((error = find_route(&socket, &asked, socket.type == SOCK_STREAM, &route)))
			return to_result(error, 0);
		changed.msg_name = &route.destination;
		changed.msg_namelen = size_of_endpoint(&route.destination);
		if (route.source && !message->msg_controllen) {
			const struct in_pktinfo source = { .ipi_spec_dst.s_addr = htonl(real_address_of(route.source)) };
			struct cmsghdr *item = (struct cmsghdr *)control;

			*item = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof source),
						  .cmsg_level = IPPROTO_IP, .cmsg_type = IP_PKTINFO };
			memcpy(CMSG_DATA(item), &source, sizeof source);
			changed.msg_control = control;
			changed.msg_controllen = sizeof control;
		}
	}
	return await_netlink_answer(fd, NEXT(sendmsg)(fd, &changed, flags));
}

WRAP(ssize_t, sendto, int fd, const void *data, size_t size, int flags, const struct sockaddr *address, socklen_t length)
{
	struct iovec part = { (void *)data, size };
	const struct msghdr message = { .msg_name = (void *)address, .msg_namelen = length,
					.msg_iov = &part, .msg_iovlen = 1 };

	if (address && length <= LONGEST_ADDRESS && node_root())
		return shim_sendmsg(fd, &message, flags);
	return await_netlink_answer(fd, NEXT(sendto)(fd, data, size, flags, address, length));
}

WRAP(ssize_t, send, int fd, const void *data, size_t size, int flags)
{
	return await_netlink_answer(fd, NEXT(send)(fd, data, size, flags));
}

WRAP(int, sendmmsg, int fd, struct mmsghdr *messages, unsigned count, int flags)
{
	if (!node_root() || !count || !messages || !messages->msg_hdr.msg_name)
		return NEXT(sendmmsg)(fd, messages, count, flags);
	for (unsigned index = 0; index < count; index++) {
		const ssize_t sent = shim_sendmsg(fd, &messages[index].msg_hdr, flags);

		if (sent < 0)
			return index ? (int)index : -1;
		messages[index].msg_len = sent;
	}
	return count;
}

/* Receiving */

static void show_peer(int fd, struct sockaddr *address, socklen_t room, socklen_t *length)
{
	if (address && length && node_root() && !show_netlink_address(fd, address, room, length, false))
		show_peer_address(fd, address, room, *length);
}

/* Makes a call that stores the address of a peer. `holder` is the socket that has that peer. */
#define WITH_PEER(holder, call) ({ \
	const socklen_t room = address && length ? *length : 0; \
	const ssize_t result = call; \
	if (result >= 0) \
		show_peer(holder, address, room, length); \
	result; \
})

WRAP(int, accept, int fd, struct sockaddr *address, socklen_t *length)
{
	return WITH_PEER(result, NEXT(accept)(fd, address, length));
}

WRAP(int, accept4, int fd, struct sockaddr *address, socklen_t *length, int flags)
{
	return WITH_PEER(result, NEXT(accept4)(fd, address, length, flags));
}

WRAP(int, getpeername, int fd, struct sockaddr *address, socklen_t *length)
{
	return WITH_PEER(fd, NEXT(getpeername)(fd, address, length));
}

WRAP(ssize_t, recvfrom, int fd, void *data, size_t size, int flags, struct sockaddr *address, socklen_t *length)
{
	return WITH_PEER(fd, NEXT(recvfrom)(fd, data, size, flags, address, length));
}

WRAP(ssize_t, __recvfrom_chk, int fd, void *data, size_t size, size_t limit, int flags, struct sockaddr *address,
     socklen_t *length)
{
	return WITH_PEER(fd, NEXT(__recvfrom_chk)(fd, data, size, limit, flags, address, length));
}

WRAP(ssize_t, recvmsg, int fd, struct msghdr *message, int flags)
{
	struct sockaddr *address = message ? message->msg_name : NULL;
	socklen_t *length = message ? &message->msg_namelen : NULL;

	return WITH_PEER(fd, NEXT(recvmsg)(fd, message, flags));
}

WRAP(int, recvmmsg, int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout)
{
	socklen_t rooms[IOV_MAX];
	int received;

	for (unsigned index = 0; messages && index < count && index < COUNT(rooms); index++)
		rooms[index] = messages[index].msg_hdr.msg_namelen;
	received = NEXT(recvmmsg)(fd, messages, count < COUNT(rooms) ? count : COUNT(rooms), flags, timeout);
	for (int index = 0; index < received; index++)
		show_peer(fd, messages[index].msg_hdr.msg_name, rooms[index], &messages[index].msg_hdr.msg_namelen);
	return received;
}

WRAP(int, getsockname, int fd, struct sockaddr *address, socklen_t *length)
{
	const socklen_t room = length ? *length : 0;
	const int failed = NEXT(getsockname)(fd, address, length);

	if (!failed && node_root() && !show_netlink_address(fd, address, room, length, true))
		show_local_address(fd, address, room, *length);
	return failed;
}

/* The kernel knows neither our netlink sockets as such, nor the node's interfaces. The traffic of all of those is on
 * `lo`, so binding a socket to one of them has nothing to change. */
WRAP(int, setsockopt, int fd, int level, int name, const void *value, socklen_t size)
{
	char interface[IF_NAMESIZE] = "";

	if (level == SOL_NETLINK && is_our_netlink(fd))
		return 0;
	if (level == SOL_SOCKET && name == SO_BINDTODEVICE && value && has_own_host()) {
		memcpy(interface, value, size < sizeof interface ? size : sizeof interface - 1);
		if (*interface)
			return to_result(own_entry(interface) ? 0 : ENODEV, 0);
	}
	return NEXT(setsockopt)(fd, level, name, value, size);
}
