/* Prints each network interface with its IPv4 address, as three ways of listing them give it. */
#include <arpa/inet.h>
#include <assert.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

static void show(const char *way, const char *name, const struct sockaddr *address)
{
	if (address->sa_family == AF_INET)
		printf("%s %s %s\n", way, name, inet_ntoa(((const struct sockaddr_in *)address)->sin_addr));
}

int main(void)
{
	const int asker = socket(AF_INET, SOCK_DGRAM, 0);
	struct if_nameindex *names = if_nameindex();
	struct ifreq requests[16];
	struct ifconf list = { sizeof requests, { .ifcu_req = requests } };
	struct ifaddrs *all;

	assert(!getifaddrs(&all));
	for (struct ifaddrs *one = all; one; one = one->ifa_next)
		show("getifaddrs", one->ifa_name, one->ifa_addr);
	freeifaddrs(all);

	assert(!ioctl(asker, SIOCGIFCONF, &list));
	for (size_t index = 0; index < list.ifc_len / sizeof *requests; index++)
		show("SIOCGIFCONF", requests[index].ifr_name, &requests[index].ifr_addr);

	for (struct if_nameindex *one = names; one->if_index; one++) {
		struct ifreq request;

		assert(if_nametoindex(if_indextoname(one->if_index, request.ifr_name)) == one->if_index);
		assert(!ioctl(asker, SIOCGIFINDEX, &request) && request.ifr_ifindex == (int)one->if_index);
		assert(!ioctl(asker, SIOCGIFFLAGS, &request) && request.ifr_flags & IFF_RUNNING);
		assert(!ioctl(asker, SIOCGIFADDR, &request));
		show("if_nameindex", one->if_name, &request.ifr_addr);
	}
	if_freenameindex(names);
	return 0;
}
