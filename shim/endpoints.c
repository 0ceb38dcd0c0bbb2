/* Reads and changes socket addresses. An IPv6 socket has an IPv4 address in the mapped form, ::ffff:a.b.c.d. */
#include "addresses.h"

#include <stddef.h>

enum { MAPPED_WORD = 2, IPV4_WORD = 3, MAPPED_MARK = 0xffff };

/* Returns false for any other family, and for an address that is cut short. */
bool read_endpoint(union ip_endpoint *endpoint, const struct sockaddr *address, socklen_t length)
{
	*endpoint = (union ip_endpoint){ .ipv6 = { 0 } };
	if (!address || length < sizeof endpoint->ipv4)
		return false;
	memcpy(endpoint, address, length < sizeof *endpoint ? length : sizeof *endpoint);
	/* Linux also takes the older form of an IPv6 address, which has no scope. */
	return endpoint->any.sa_family == AF_INET ||
	       (endpoint->any.sa_family == AF_INET6 && length >= offsetof(struct sockaddr_in6, sin6_scope_id));
}

socklen_t size_of_endpoint(const union ip_endpoint *endpoint)
{
	return endpoint->any.sa_family == AF_INET ? sizeof endpoint->ipv4 : sizeof endpoint->ipv6;
}

bool has_ipv4(const union ip_endpoint *endpoint)
{
	return endpoint->any.sa_family == AF_INET || IN6_IS_ADDR_V4MAPPED(&endpoint->ipv6.sin6_addr);
}

uint32_t ipv4_of(const union ip_endpoint *endpoint)
{
	const bool is_mapped = endpoint->any.sa_family == AF_INET6;

	return ntohl(is_mapped ? endpoint->ipv6.sin6_addr.s6_addr32[IPV4_WORD] : endpoint->ipv4.sin_addr.s_addr);
}

bool is_wildcard(const union ip_endpoint *endpoint)
{
	return has_ipv4(endpoint) ? ipv4_of(endpoint) == INADDR_ANY : IN6_IS_ADDR_UNSPECIFIED(&endpoint->ipv6.sin6_addr);
}

bool is_ipv6_localhost(const union ip_endpoint *endpoint)
{
	return endpoint->any.sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&endpoint->ipv6.sin6_addr);
}

union ip_endpoint with_ipv4(union ip_endpoint endpoint, uint32_t address)
{
	if (endpoint.any.sa_family == AF_INET) {
		endpoint.ipv4.sin_addr.s_addr = htonl(address);
	} else {
		endpoint.ipv6.sin6_addr = in6addr_any;
		endpoint.ipv6.sin6_addr.s6_addr32[MAPPED_WORD] = htonl(MAPPED_MARK);
		endpoint.ipv6.sin6_addr.s6_addr32[IPV4_WORD] = htonl(address);
	}
	return endpoint;
}

union ip_endpoint with_wildcard(union ip_endpoint endpoint)
{
	if (endpoint.any.sa_family == AF_INET)
		return with_ipv4(endpoint, INADDR_ANY);
	endpoint.ipv6.sin6_addr = in6addr_any;
	return endpoint;
}

/* Gives an endpoint the address of an entry, as programs know it. */
union ip_endpoint with_entry(union ip_endpoint endpoint, const struct address_entry *entry)
{
	if (strcmp(entry->interface, IPV6_LOOPBACK))
		return with_ipv4(endpoint, entry->address);
	if (endpoint.any.sa_family == AF_INET6)
		endpoint.ipv6.sin6_addr = in6addr_loopback;
	return endpoint;
}

/* Returns the entry for which a real address stands, or NULL. */
const struct address_entry *entry_of_endpoint(const union ip_endpoint *real)
{
	return has_ipv4(real) ? entry_at_real(ipv4_of(real)) : NULL;
}
