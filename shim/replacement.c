/* Puts a fresh socket in the place of one that cannot get the address that it needs.
 *
 * A socket can never change its network namespace, nor its address once it has a port of the program's choice. The
 * fresh one gets the descriptor's number, its flags, the usual options, and its places in epoll sets. */
#include "addresses.h"

#include <dirent.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>

enum { LONGEST_OPTION = 16, LONGEST_LINE = 128 };

static const struct {
	int level, name;
} OPTIONS[] = {
	{ SOL_SOCKET, SO_REUSEADDR },	{ SOL_SOCKET, SO_REUSEPORT },	{ SOL_SOCKET, SO_KEEPALIVE },
	{ SOL_SOCKET, SO_BROADCAST },	{ SOL_SOCKET, SO_LINGER },	{ SOL_SOCKET, SO_TIMESTAMP },
	{ SOL_SOCKET, SO_RCVTIMEO },	{ SOL_SOCKET, SO_SNDTIMEO },	{ SOL_SOCKET, SO_RCVBUF },
	{ SOL_SOCKET, SO_SNDBUF },	{ IPPROTO_IP, IP_TOS },		{ IPPROTO_IP, IP_TTL },
	{ IPPROTO_IP, IP_PKTINFO },	{ IPPROTO_IP, IP_MTU_DISCOVER }, { IPPROTO_IPV6, IPV6_V6ONLY },
	{ IPPROTO_IPV6, IPV6_RECVPKTINFO }, { IPPROTO_TCP, TCP_NODELAY }, { IPPROTO_TCP, TCP_KEEPIDLE },
	{ IPPROTO_TCP, TCP_KEEPINTVL }, { IPPROTO_TCP, TCP_KEEPCNT },	{ IPPROTO_TCP, TCP_USER_TIMEOUT },
};

/* Only what differs is set, because setting the size of a buffer ends its automatic tuning. */
static void copy_options(int old, int fresh)
{
	for (size_t index = 0; index < COUNT(OPTIONS); index++) {
		const int level = OPTIONS[index].level, name = OPTIONS[index].name;
		int value[LONGEST_OPTION / sizeof(int)] = { 0 }, usual[COUNT(value)] = { 0 };
		socklen_t size = sizeof value;

		if (getsockopt(old, level, name, value, &size) || getsockopt(fresh, level, name, usual, &size) ||
		    !memcmp(value, usual, size))
			continue;
		if (level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF))
			value[0] /= 2; /* The kernel has doubled what the program asked for. */
		LIBC(setsockopt)(fresh, level, name, value, size);
	}
}

/* The information about an epoll descriptor has a line for each file that it watches. */
static void watch_again(int poller, int fd)
{
	char line[LONGEST_LINE];
	FILE *information;

	snprintf(line, sizeof line, "/proc/thread-self/fdinfo/%d", poller);
	if (!(information = LIBC(fopen)(line, "re")))
		return;
	while (fgets(line, sizeof line, information)) {
		unsigned long long data;
		unsigned events;
		int watched;

		if (sscanf(line, "tfd: %d events: %x data: %llx", &watched, &events, &data) == 3 && watched == fd)
			epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){ events, { .u64 = data } });
	}
	fclose(information);
}

static void copy_epoll_entries(int fd)
{
	static const char EPOLL[] = "anon_inode:[eventpoll]";
	DIR *descriptors = LIBC(opendir)("/proc/thread-self/fd");
	char target[sizeof EPOLL];

	if (!descriptors)
		return;
	for (struct dirent *entry; (entry = LIBC(readdir)(descriptors));) {
		const ssize_t length = LIBC(readlinkat)(dirfd(descriptors), entry->d_name, target, sizeof target);

		if (length == sizeof EPOLL - 1 && !memcmp(target, EPOLL, length))
			watch_again(atoi(entry->d_name), fd);
	}
	LIBC(closedir)(descriptors);
}

/* `fresh` is a descriptor that we take over, or -1 with errno set. Returns an errno. */
int replace_socket(int fd, int fresh)
{
	/* epoll forgets a socket when its last descriptor is closed, so we keep one until we have read its entries. */
	const int old = fresh < 0 ? -1 : LIBC(fcntl)(fd, F_DUPFD_CLOEXEC, 0);
	int error = old < 0 ? errno : 0;

	if (!error) {
		copy_options(old, fresh);
		LIBC(fcntl)(fresh, F_SETFL, LIBC(fcntl)(old, F_GETFL));
		if (LIBC(dup3)(fresh, fd, LIBC(fcntl)(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0) < 0)
			error = errno;
		else
			copy_epoll_entries(fd);
	}
	LIBC(close)(old);
	LIBC(close)(fresh);
	return error;
}
