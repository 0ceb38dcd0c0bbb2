/* Netlink sockets, over which programs ask the kernel about RDMA devices, network interfaces and routes.
 *
 * On a node the daemon answers in the kernel's place (softhca/host/netlink/). The program's socket is one end of a pair of
 * Unix sockets, and the functions here make its addresses look like netlink's. The wrappers are in sockets.c. */
#include "addresses.h"

#include <linux/capability.h>
#include <linux/netlink.h>
#include <poll.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <sys/un.h>

/* The names of both ends begin with this, and go on with the program's port id. */
static const char NAME[] = "\0softhcaNL";
enum { NAME_LENGTH = sizeof NAME - 1, MARK_LENGTH = offsetof(struct sockaddr_un, sun_path) + NAME_LENGTH };
_Static_assert(MARK_LENGTH <= sizeof(struct sockaddr_nl), "the name must show even in a buffer for a netlink address");
enum { ANSWER_TIMEOUT_MS = 5000, WATCHED_DESCRIPTORS = 1024 };

/* A descriptor is noted here if it may be one of ours, so that sending on any other costs no extra system call. */
static _Atomic bool may_be_netlink[WATCHED_DESCRIPTORS];

static bool has_our_name(const void *address, socklen_t length)
{
	const struct sockaddr_un *name = address;

	return length >= MARK_LENGTH && name->sun_family == AF_UNIX && !memcmp(name->sun_path, NAME, NAME_LENGTH);
}

/* Returns -1 for any other descriptor. */
static long port_id_of(int fd)
{
	struct sockaddr_un name = { 0 };
	socklen_t length = sizeof name - 1;
	int saved = errno;
	const bool is_ours = node_root() && !LIBC(getsockname)(fd, &name, &length) && has_our_name(&name, length);

	errno = saved;
	return is_ours ? atol(name.sun_path + NAME_LENGTH) : -1;
}

bool is_our_netlink(int fd)
{
	return port_id_of(fd) >= 0;
}

bool is_netlink_address(int fd, const struct sockaddr *address, socklen_t length)
{
	return address && length >= sizeof(struct sockaddr_nl) && address->sa_family == AF_NETLINK && is_our_netlink(fd);
}

/* Replaces the name of either end by a netlink address. The kernel's has the port id 0. */
bool show_netlink_address(int fd, struct sockaddr *address, socklen_t room, socklen_t *length, bool is_own)
{
	struct sockaddr_nl shown = { .nl_family = AF_NETLINK };

	if (room < sizeof shown || !has_our_name(address, *length))
		return false;
	shown.nl_pid = is_own ? port_id_of(fd) : 0;
	memcpy(address, &shown, *length = sizeof shown);
	return true;
}

/* The kernel has queued its answer by the time that a send returns, and some programs read it without waiting. */
ssize_t await_netlink_answer(int fd, ssize_t sent)
{
	int saved = errno;

	if (sent > 0 && may_be_netlink[fd % WATCHED_DESCRIPTORS] && is_our_netlink(fd))
		poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, ANSWER_TIMEOUT_MS);
	errno = saved;
	return sent;
}

static int open_netlink(int type, int protocol)
{
	const int fd = ask_for_socket(AF_NETLINK, type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC), protocol);

	if (fd >= 0) {
		LIBC(fcntl)(fd, F_SETFD, type & SOCK_CLOEXEC ? FD_CLOEXEC : 0);
		LIBC(fcntl)(fd, F_SETFL, type & SOCK_NONBLOCK ? O_NONBLOCK : 0);
	}
	return fd;
}

/* Such a program sets up a network namespace of its own, as bubblewrap and `ip` under `unshare` do. Only the kernel can
 * do that for it. */
static bool administers_other_namespace(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];

	return !syscall(SYS_capget, &header, sets) && sets[0].effective & CAP_TO_MASK(CAP_NET_ADMIN) && address_book() &&
	       is_in_other_namespace();
}

static bool is_answered_by_daemon(int protocol)
{
	return protocol == NETLINK_RDMA || (protocol == NETLINK_ROUTE && has_own_host() && !administers_other_namespace());
}

WRAP(int, socket, int family, int type, int protocol)
{
	const bool is_ours = family == AF_NETLINK && node_root() && is_answered_by_daemon(protocol);
	const int fd = is_ours ? open_netlink(type, protocol) : NEXT(socket)(family, type, protocol);

	if (fd >= 0 && is_ours && protocol == NETLINK_RDMA)
		expect_search_for_providers();
	if (fd >= 0 && (is_ours || fd < WATCHED_DESCRIPTORS))
		may_be_netlink[fd % WATCHED_DESCRIPTORS] = is_ours;
	return fd;
}
