/* Binds a socket to the real address that stands for one of its node's, and frees it from that address again. */
#include "addresses.h"

/* A socket that stands for a wildcard has this option set. The kernel keeps the mark for us, through dup, fork, exec and
 * accept, and shows it to other processes (servers.c). The option itself only adds detail to reports of ICMP errors. */
enum { WILDCARD_MARK = 26 }; /* IP_RECVERR_RFC4884 */
#ifndef IP_BIND_ADDRESS_NO_PORT
#define IP_BIND_ADDRESS_NO_PORT 24
#endif

int option_of(int fd, int level, int name)
{
	int value = 0, saved = errno;

	getsockopt(fd, level, name, &value, &(socklen_t){ sizeof value });
	errno = saved;
	return value;
}

static void set_option(int fd, int level, int name, int value)
{
	int saved = errno;

	LIBC(setsockopt)(fd, level, name, &value, sizeof value);
	errno = saved;
}

bool stands_for_wildcard(int fd)
{
	return option_of(fd, IPPROTO_IP, WILDCARD_MARK);
}

/* Returns false unless this is an IP socket of a process on a node. */
bool examine_socket(int fd, struct ip_socket *socket)
{
	socklen_t length = sizeof socket->local;
	int saved = errno, protocol;

	*socket = (struct ip_socket){ .fd = fd };
	if (!node_root() || LIBC(getsockname)(fd, &socket->local.any, &length)) {
		errno = saved;
		return false;
	}
	if (socket->local.any.sa_family != AF_INET && socket->local.any.sa_family != AF_INET6)
		return false;
	socket->type = option_of(fd, SOL_SOCKET, SO_TYPE);
	protocol = option_of(fd, SOL_SOCKET, SO_PROTOCOL);
	socket->entry = entry_of_endpoint(&socket->local);
	socket->has_ports = socket->type == SOCK_STREAM || (socket->type == SOCK_DGRAM && protocol == IPPROTO_UDP);
	return address_book();
}

bool is_unbound(const struct ip_socket *socket)
{
	return is_wildcard(&socket->local) && !socket->local.ipv4.sin_port;
}

bool is_in_other_namespace(void)
{
	struct stat namespace;
	int saved = errno;
	const bool is_known = !stat("/proc/thread-self/ns/net", &namespace);

	errno = saved;
	return is_known && address_book()->network_namespace && namespace.st_ino != address_book()->network_namespace;
}

static int socket_on_machine(int family, int type, int protocol)
{
	return LIBC(socket)(family, type | SOCK_CLOEXEC, protocol);
}

/* Makes a socket in the network namespace that has the nodes' addresses. */
int socket_in_fabric(int family, int type, int protocol)
{
	return is_in_other_namespace() ? ask_for_socket(family, type, protocol) : socket_on_machine(family, type, protocol);
}

static int bind_real(struct ip_socket *socket, union ip_endpoint real)
{
	return LIBC(bind)(socket->fd, &real.any, size_of_endpoint(&real)) ? errno : 0;
}

static bool is_for_ipv6_only(const struct ip_socket *socket)
{
	return socket->local.any.sa_family == AF_INET6 && option_of(socket->fd, IPPROTO_IPV6, IPV6_V6ONLY);
}

/* The functions from here on return an errno. */
int bind_to_entry(struct ip_socket *socket, const struct address_entry *entry, in_port_t port, bool is_wildcard)
{
	const int family = socket->local.any.sa_family;
	const bool is_ipv6_only = is_for_ipv6_only(socket);
	const bool stands_for_ipv6 = !strcmp(entry->interface, IPV6_LOOPBACK);
	union ip_endpoint real = with_ipv4(socket->local, real_address_of(entry));
	int error;

	if (!is_unbound(socket))
		return EINVAL;
	if (is_in_other_namespace() && (error = replace_socket(socket->fd, ask_for_socket(family, socket->type, 0))))
		return error;
	if (stands_for_ipv6)
		set_option(socket->fd, IPPROTO_IPV6, IPV6_V6ONLY, false);
	real.ipv4.sin_port = port;
	if ((error = bind_real(socket, real))) {
		if (stands_for_ipv6)
			set_option(socket->fd, IPPROTO_IPV6, IPV6_V6ONLY, is_ipv6_only);
		return error;
	}
	set_option(socket->fd, IPPROTO_IP, WILDCARD_MARK, is_wildcard);
	examine_socket(socket->fd, socket);
	return 0;
}

/* The only IPv6 address of a node is ::1. So that is all that a socket for IPv6 alone can be reached at. */
int bind_wildcard(struct ip_socket *socket, in_port_t port)
{
	return bind_to_entry(socket, own_entry(is_for_ipv6_only(socket) ? IPV6_LOOPBACK : NODE_INTERFACE), port, true);
}

/* Gives a socket its source address before it connects. As usual, the kernel chooses the port only at `connect`, when it
 * can share one port among connections to different peers. */
int bind_source(struct ip_socket *socket, const struct address_entry *entry)
{
	set_option(socket->fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, true);
	return bind_to_entry(socket, entry, 0, true);
}

static int bind_machine_wildcard(struct ip_socket *socket, in_port_t port)
{
	union ip_endpoint wildcard = with_wildcard(socket->local);

	wildcard.ipv4.sin_port = port;
	return bind_real(socket, wildcard);
}

/* A UDP socket whose port the kernel has chosen gives that up when it disconnects, and can then be bound again. That is
 * better than replacing it, since another thread may be waiting on it. */
static bool has_moved_in_place(struct ip_socket *socket)
{
	const struct sockaddr nobody = { AF_UNSPEC, "" };

	return socket->type == SOCK_DGRAM && !is_in_other_namespace() &&
	       !LIBC(connect)(socket->fd, &nobody, sizeof nobody) &&
	       (!bind_machine_wildcard(socket, socket->local.ipv4.sin_port) || !bind_machine_wildcard(socket, 0));
}

/* Prepares a socket for a peer on the real network, which no packet from a loopback address can reach. From then on it
 * is a socket of the machine, with the same port if that is free there. */
int move_to_machine(struct ip_socket *socket)
{
	const struct ip_socket old = *socket;
	const in_port_t port = old.local.ipv4.sin_port;
	const bool was_wildcard = stands_for_wildcard(old.fd);
	int error = 0;

	if (old.entry && !has_moved_in_place(socket)) {
		if ((error = replace_socket(old.fd, socket_on_machine(old.local.any.sa_family, old.type, 0))))
			return error;
		/* A TCP client can do with any port. A UDP socket may be a server too, so it must keep its own. */
		if (port && (error = bind_machine_wildcard(socket, port)) && old.type == SOCK_DGRAM) {
			print_warning("%s: UDP port %d cannot send to the real network, because other nodes or the machine "
				      "itself have that port too", node_name(), ntohs(port));
			examine_socket(old.fd, socket);
			bind_to_entry(socket, old.entry, port, was_wildcard);
			return error;
		}
	}
	if (old.entry || is_unbound(&old))
		set_option(old.fd, IPPROTO_IP, WILDCARD_MARK, true);
	return 0;
}
