/* A node's host name, and the names of all nodes in libc's resolver. Every other name goes to the real resolver. */
#include "addresses.h"

#include <netdb.h>
#include <sys/utsname.h>

enum { HOST_NAME_SIZE = NODE_NAME_SIZE + IF_NAMESIZE };

WRAP(int, gethostname, char *name, size_t room)
{
	if (!has_own_host())
		return NEXT(gethostname)(name, room);
	memcpy(name, node_name(), strlen(node_name()) < room ? strlen(node_name()) + 1 : room);
	return to_result(strlen(node_name()) < room ? 0 : ENAMETOOLONG, 0);
}

WRAP(int, __gethostname_chk, char *name, size_t room, size_t limit)
{
	return room > limit ? NEXT(__gethostname_chk)(name, room, limit) : shim_gethostname(name, room);
}

WRAP(int, uname, struct utsname *system)
{
	const int failed = NEXT(uname)(system);

	if (!failed && has_own_host())
		snprintf(system->nodename, sizeof system->nodename, "%s", node_name());
	return failed;
}

static void name_entry(const struct address_entry *entry, char name[HOST_NAME_SIZE])
{
	const bool is_node = has_node_address(entry);

	snprintf(name, HOST_NAME_SIZE, "%s%s%s", entry->node_name, is_node ? "" : "-", is_node ? "" : entry->interface);
}

static const struct address_entry *entry_with_name(const union ip_endpoint *endpoint)
{
	return has_ipv4(endpoint) ? entry_for(ipv4_of(endpoint)) : NULL;
}

/* libc builds the answer from the address in its numeric form, so every hint has its usual effect. */
WRAP(int, getaddrinfo, const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found)
{
	const struct address_entry *entry = name && !(hints && hints->ai_flags & AI_NUMERICHOST) ? entry_named(name) : NULL;
	char text[HOST_NAME_SIZE], *canonical;
	struct addrinfo numeric = { 0 };
	int error;

	if (!entry)
		return NEXT(getaddrinfo)(name, service, hints, found);
	if (hints)
		numeric = *hints;
	/* AI_ADDRCONFIG would look at the machine's interfaces, which may have no IPv4 address. */
	numeric.ai_flags = (numeric.ai_flags | AI_NUMERICHOST) & ~AI_ADDRCONFIG;
	inet_ntop(AF_INET, &(uint32_t){ htonl(entry->address) }, text, sizeof text);
	if ((error = NEXT(getaddrinfo)(text, service, &numeric, found)))
		return error == EAI_ADDRFAMILY ? EAI_NONAME : error;
	name_entry(entry, text);
	if ((*found)->ai_canonname && (canonical = strdup(text))) {
		free((*found)->ai_canonname);
		(*found)->ai_canonname = canonical;
	}
	return 0;
}

WRAP(int, getnameinfo, const struct sockaddr *address, socklen_t length, char *name, socklen_t room, char *service,
     socklen_t service_room, int flags)
{
	const struct address_entry *entry = NULL;
	union ip_endpoint endpoint;
	char text[HOST_NAME_SIZE];

	if (name && room && !(flags & NI_NUMERICHOST) && read_endpoint(&endpoint, address, length))
		entry = entry_with_name(&endpoint);
	if (!entry)
		return NEXT(getnameinfo)(address, length, name, room, service, service_room, flags);
	name_entry(entry, text);
	if (strlen(text) >= room)
		return EAI_OVERFLOW;
	strcpy(name, text);
	if (!service || !service_room)
		return 0;
	return NEXT(getnameinfo)(address, length, NULL, 0, service, service_room, flags & ~NI_NAMEREQD);
}

/* The older functions return a struct hostent, whose pointers lead into this. */
struct host_storage {
	char *addresses[2], *aliases[1];
	uint32_t address;
	char name[HOST_NAME_SIZE];
};

static int fill_host(const struct address_entry *entry, int family, struct hostent *host, char *buffer, size_t room,
		     struct hostent **found, int *reason)
{
	const size_t padding = -(uintptr_t)buffer % _Alignof(struct host_storage);
	struct host_storage *storage = (struct host_storage *)(buffer + padding);

	*found = NULL;
	if (family != AF_INET) {
		*reason = NO_DATA;
		return 0;
	}
	if (room < padding + sizeof *storage) {
		*reason = NETDB_INTERNAL;
		return errno = ERANGE;
	}
	*storage = (struct host_storage){ .addresses = { (char *)&storage->address }, .address = htonl(entry->address) };
	name_entry(entry, storage->name);
	*host = (struct hostent){ storage->name, storage->aliases, AF_INET, sizeof storage->address, storage->addresses };
	*found = host;
	*reason = NETDB_SUCCESS;
	return 0;
}

static struct hostent *static_host(const struct address_entry *entry, int family)
{
	static struct host_storage storage;
	static struct hostent host;
	struct hostent *found;

	fill_host(entry, family, &host, (char *)&storage, sizeof storage, &found, &h_errno);
	return found;
}

static const struct address_entry *entry_at_bytes(const void *address, socklen_t length, int family)
{
	uint32_t number;

	if (family != AF_INET || length != sizeof number)
		return NULL;
	memcpy(&number, address, sizeof number);
	return entry_for(ntohl(number));
}

#define HOST_LOOKUP(name, find, family, parameters, arguments) \
	WRAP(struct hostent *, name, LIST parameters) \
	{ \
		const struct address_entry *entry = find; \
		return entry ? static_host(entry, family) : NEXT(name)(LIST arguments); \
	} \
	WRAP(int, name##_r, LIST parameters, struct hostent *host, char *buffer, size_t room, struct hostent **found, \
	     int *reason) \
	{ \
		const struct address_entry *entry = find; \
		return entry ? fill_host(entry, family, host, buffer, room, found, reason) : \
			       NEXT(name##_r)(LIST arguments, host, buffer, room, found, reason); \
	}
HOST_LOOKUP(gethostbyname, entry_named(name), AF_INET, (const char *name), (name))
HOST_LOOKUP(gethostbyname2, entry_named(name), family, (const char *name, int family), (name, family))
HOST_LOOKUP(gethostbyaddr, entry_at_bytes(address, length, family), family,
	    (const void *address, socklen_t length, int family), (address, length, family))
