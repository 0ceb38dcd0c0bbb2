/* Adds the node's IP address to the list of getifaddrs.
 *
 * The address is in the loopback range, but no interface lists it. Libraries that look for RDMA addresses skip loopback
 * interfaces, so we add an interface without that flag. Its name is an alias, which the kernel takes as "lo". */
#include "shim.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

static struct sockaddr_in address = { .sin_family = AF_INET }, netmask = { .sin_family = AF_INET };
static struct ifaddrs alias = { .ifa_name = "lo:rdma", .ifa_flags = IFF_UP | IFF_RUNNING,
				.ifa_netmask = (struct sockaddr *)&netmask };

static void read_address(void)
{
	char path[PATH_MAX], text[INET_ADDRSTRLEN] = "";
	int fd = -1;

	if (snprintf(path, sizeof path, "%s/address", node_root()) < PATH_MAX)
		fd = LIBC(open)(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return;
	if (LIBC(read)(fd, text, sizeof text - 1) > 0 && inet_pton(AF_INET, text, &address.sin_addr) == 1)
		alias.ifa_addr = (struct sockaddr *)&address;
	netmask.sin_addr.s_addr = htonl(IN_CLASSA_NET);
	LIBC(close)(fd);
}

/* glibc's list is one allocation, so freeifaddrs leaves a static last entry alone. */
WRAP(int, getifaddrs, struct ifaddrs **list)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int failed = NEXT(getifaddrs)(list);

	if (failed || !*list || !node_root())
		return failed;
	pthread_once(&once, read_address);
	while (*list)
		list = &(*list)->ifa_next;
	if (alias.ifa_addr)
		*list = &alias;
	return 0;
}
