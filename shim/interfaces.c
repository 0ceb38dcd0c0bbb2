/* Shows a node's network interfaces in place of the machine's, to getifaddrs, to if_nametoindex and its relatives, and
 * to the ioctl requests of netdevice(7). softhca/host/network/files.py writes the file that lists them.
 *
 * The machine's own must be hidden, because programs give their peers every address that they find. A node that
 * `--listen` has put on the machine's network keeps them, and getifaddrs adds its ports. */
#include "addresses.h"

#include <ifaddrs.h>
#include <linux/if_packet.h>
#include <linux/sockios.h>
#include <net/if_arp.h>
#include <stddef.h>

enum { LONGEST_HARDWARE_ADDRESS = 24, FIELDS_IN_A_LINE = 9 };

struct interface {
	char name[IF_NAMESIZE];
	unsigned index, flags, mtu, type, address, netmask;
	char hardware_address[2 * LONGEST_HARDWARE_ADDRESS + 1], broadcast_address[2 * LONGEST_HARDWARE_ADDRESS + 1];
};

static FILE *open_list(void)
{
	char path[PATH_MAX];

	return snprintf(path, sizeof path, "%s/interfaces", node_root()) < PATH_MAX ? LIBC(fopen)(path, "re") : NULL;
}

static bool read_next(FILE *list, struct interface *one)
{
	*one = (struct interface){ .name = "" };
	return list && fscanf(list, "%15s %u %u %u %u %u %u %48s %48s", one->name, &one->index, &one->flags, &one->mtu,
			      &one->type, &one->address, &one->netmask, one->hardware_address,
			      one->broadcast_address) == FIELDS_IN_A_LINE;
}

/* Returns the interfaces in memory that the caller must free. A fabric that has ended has none. */
static struct interface *read_all(size_t *count)
{
	struct interface *all = NULL, *longer, one;
	FILE *list = open_list();

	for (*count = 0; read_next(list, &one) && (longer = reallocarray(all, *count + 1, sizeof one)); all = longer)
		longer[(*count)++] = one;
	if (list)
		fclose(list);
	return all;
}

/* Looks an interface up by its name, or with NULL by its index. */
static bool find(const char *name, unsigned index, struct interface *found)
{
	FILE *list = open_list();
	bool is_found = false;

	while (!is_found && read_next(list, found))
		is_found = name ? !strncmp(found->name, name, IF_NAMESIZE) : found->index == index;
	if (list)
		fclose(list);
	return is_found;
}

static size_t read_hex(const char *text, unsigned char *bytes, size_t room)
{
	size_t count = 0;

	while (count < room && sscanf(text + 2 * count, "%2hhx", &bytes[count]) == 1)
		count++;
	return count;
}

static struct sockaddr ipv4_address(uint32_t address)
{
	return with_ipv4((union ip_endpoint){ .ipv4.sin_family = AF_INET }, address).any;
}

/* getifaddrs */

/* A struct sockaddr_ll has room for 8 bytes of address, and an IPoIB address has 20. libc's is longer too. */
union link_address {
	struct sockaddr_ll link;
	unsigned char bytes[offsetof(struct sockaddr_ll, sll_addr) + LONGEST_HARDWARE_ADDRESS];
};

/* An interface has an entry for its hardware address, and one for its IPv4 address. Only `lo` has the third, for ::1. */
struct listed_interface {
	struct ifaddrs link;
	char name[IF_NAMESIZE]; /* libc has an address in this place, which tells our entries from its own. */
	struct ifaddrs ipv4, ipv6;
	union link_address hardware_address, hardware_broadcast;
	struct sockaddr address, netmask, broadcast;
	struct sockaddr_in6 localhost, localhost_mask;
};

static struct sockaddr *fill_link_address(union link_address *address, const struct interface *one, const char *text)
{
	address->link = (struct sockaddr_ll){ .sll_family = AF_PACKET, .sll_ifindex = one->index, .sll_hatype = one->type };
	address->link.sll_halen =
		read_hex(text, address->bytes + offsetof(struct sockaddr_ll, sll_addr), LONGEST_HARDWARE_ADDRESS);
	return (struct sockaddr *)address;
}

/* Returns the place for the pointer to the next entry. */
static struct ifaddrs **list_interface(struct listed_interface *listed, const struct interface *one)
{
	strcpy(listed->name, one->name);
	listed->link = listed->ipv4 = listed->ipv6 = (struct ifaddrs){ .ifa_name = listed->name, .ifa_flags = one->flags };
	listed->link.ifa_addr = fill_link_address(&listed->hardware_address, one, one->hardware_address);
	listed->link.ifa_broadaddr = fill_link_address(&listed->hardware_broadcast, one, one->broadcast_address);
	listed->link.ifa_next = &listed->ipv4;
	listed->address = ipv4_address(one->address);
	listed->netmask = ipv4_address(one->netmask);
	listed->broadcast = ipv4_address(one->flags & IFF_LOOPBACK ? one->address : one->address | ~one->netmask);
	listed->ipv4.ifa_addr = &listed->address;
	listed->ipv4.ifa_netmask = &listed->netmask;
	listed->ipv4.ifa_broadaddr = &listed->broadcast;
	if (!(one->flags & IFF_LOOPBACK))
		return &listed->ipv4.ifa_next;
	listed->localhost = listed->localhost_mask =
		(struct sockaddr_in6){ .sin6_family = AF_INET6, .sin6_addr = in6addr_loopback };
	memset(&listed->localhost_mask.sin6_addr, UCHAR_MAX, sizeof(struct in6_addr));
	listed->ipv6.ifa_addr = (struct sockaddr *)&listed->localhost;
	listed->ipv6.ifa_netmask = (struct sockaddr *)&listed->localhost_mask;
	listed->ipv4.ifa_next = &listed->ipv6;
	return &listed->ipv6.ifa_next;
}

/* Our entries are one allocation, as libc's are, and on a node that keeps the machine's interfaces, libc's list
 * follows ours. */
WRAP(int, getifaddrs, struct ifaddrs **list)
{
	struct ifaddrs *of_machine = NULL, **end = list;
	struct listed_interface *listed;
	struct interface *all;
	size_t count;

	if (!node_root())
		return NEXT(getifaddrs)(list);
	if (!has_own_host() && NEXT(getifaddrs)(&of_machine))
		return -1;
	all = read_all(&count);
	listed = count ? calloc(count, sizeof *listed) : NULL;
	for (size_t index = 0; listed && index < count; index++) {
		*end = &listed[index].link;
		end = list_interface(&listed[index], &all[index]);
	}
	*end = of_machine;
	free(all);
	return 0;
}

static bool is_ours(const struct ifaddrs *entry)
{
	return entry && entry->ifa_name == ((const struct listed_interface *)entry)->name;
}

WRAP(void, freeifaddrs, struct ifaddrs *list)
{
	struct ifaddrs *of_machine = list;

	while (is_ours(of_machine)) {
		const struct listed_interface *listed = (struct listed_interface *)of_machine;

		of_machine = listed->ipv4.ifa_next == &listed->ipv6 ? listed->ipv6.ifa_next : listed->ipv4.ifa_next;
	}
	if (of_machine != list)
		free(list);
	NEXT(freeifaddrs)(of_machine);
}

/* Names and indexes */

WRAP(unsigned, if_nametoindex, const char *name)
{
	struct interface found;

	if (!has_own_host())
		return NEXT(if_nametoindex)(name);
	if (find(name, 0, &found))
		return found.index;
	errno = ENODEV;
	return 0;
}

WRAP(char *, if_indextoname, unsigned index, char *name)
{
	struct interface found;

	if (!has_own_host())
		return NEXT(if_indextoname)(index, name);
	if (find(NULL, index, &found))
		return strcpy(name, found.name);
	errno = ENXIO;
	return NULL;
}

/* if_freenameindex frees each name, and then the array. */
WRAP(struct if_nameindex *, if_nameindex, void)
{
	struct if_nameindex *names;
	struct interface *all;
	size_t count;

	if (!has_own_host())
		return NEXT(if_nameindex)();
	all = read_all(&count);
	names = calloc(count + 1, sizeof *names);
	for (size_t index = 0; names && index < count; index++)
		names[index] = (struct if_nameindex){ all[index].index, strdup(all[index].name) };
	free(all);
	return names;
}

/* ioctl */

static int list_addresses(struct ifconf *list)
{
	size_t count, fitting = list->ifc_len / sizeof(struct ifreq);
	struct interface *all = read_all(&count);

	count = list->ifc_req && fitting < count ? fitting : count;
	for (size_t index = 0; list->ifc_req && index < count; index++) {
		list->ifc_req[index] = (struct ifreq){ .ifr_addr = ipv4_address(all[index].address) };
		strcpy(list->ifc_req[index].ifr_name, all[index].name);
	}
	list->ifc_len = count * sizeof(struct ifreq);
	free(all);
	return 0;
}

bool is_interface_request(unsigned long request)
{
	return request >= SIOCGIFNAME && request <= SIOCETHTOOL && has_own_host();
}

/* Returns an errno. */
int answer_interface_request(unsigned long request, void *argument)
{
	struct ifreq *asked = argument;
	struct interface one;

	if (!argument)
		return EFAULT;
	if (request == SIOCGIFCONF)
		return list_addresses(argument);
	if (!find(request == SIOCGIFNAME ? NULL : asked->ifr_name, asked->ifr_ifindex, &one))
		return ENODEV;
	switch (request) {
	case SIOCGIFNAME:
		strcpy(asked->ifr_name, one.name);
		return 0;
	case SIOCGIFINDEX:
		asked->ifr_ifindex = one.index;
		return 0;
	case SIOCGIFFLAGS:
		asked->ifr_flags = one.flags;
		return 0;
	case SIOCGIFMTU:
		asked->ifr_mtu = one.mtu;
		return 0;
	case SIOCGIFMETRIC:
	case SIOCGIFTXQLEN:
		asked->ifr_metric = 0;
		return 0;
	case SIOCGIFADDR:
	case SIOCGIFDSTADDR:
		asked->ifr_addr = ipv4_address(one.address);
		return 0;
	case SIOCGIFNETMASK:
		asked->ifr_netmask = ipv4_address(one.netmask);
		return 0;
	case SIOCGIFBRDADDR:
		asked->ifr_broadaddr = ipv4_address(one.flags & IFF_LOOPBACK ? 0 : one.address | ~one.netmask);
		return 0;
	case SIOCGIFHWADDR:
		asked->ifr_hwaddr = (struct sockaddr){ one.type, "" };
		read_hex(one.hardware_address, (unsigned char *)asked->ifr_hwaddr.sa_data, sizeof asked->ifr_hwaddr.sa_data);
		return 0;
	default:
		return EOPNOTSUPP;
	}
}
