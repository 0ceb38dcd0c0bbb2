/* Looks addresses and names up in the fabric's address book. */
#include "addresses.h"

#include <strings.h>
#include <sys/mman.h>

#define FIRST_NODE_NETWORK 0x7f4d0000U /* 127.77.0.0 */
#define NODE_NETWORK_MASK 0xffff0000U
#define PORT_NETWORK 0xc6120000U /* 198.18.0.0 */
#define PORT_NETWORK_MASK 0xfffe0000U

#define STEM "node"
enum { DECIMAL = 10 };

#define FOR_EACH_ADDRESS(book, entry) \
	for (const struct address_entry *entry = (book)->entries; entry < (book)->entries + (book)->count; entry++)

/* The mapping has room for every entry that the daemon may add. It reaches past the end of the file, but `count` never
 * does. */
static struct address_book *map_book(void)
{
	struct address_book header, *book = MAP_FAILED;
	char path[PATH_MAX];
	int fd = -1;

	if (snprintf(path, sizeof path, "%s/addresses", fabric_folder()) < PATH_MAX)
		fd = LIBC(open)(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return NULL;
	if (LIBC(read)(fd, &header, sizeof header) == sizeof header)
		book = mmap(NULL, sizeof header + header.range_size * sizeof *header.entries, PROT_READ, MAP_SHARED, fd, 0);
	LIBC(close)(fd);
	return book == MAP_FAILED ? NULL : book;
}

/* Returns NULL if the process is on no node. Two threads may both map the book, which does no harm. */
const struct address_book *address_book(void)
{
	static const struct address_book *_Atomic book;
	int saved = errno;

	if (!book && node_root())
		book = map_book();
	errno = saved;
	return book;
}

bool has_node_address(const struct address_entry *entry)
{
	return !strcmp(entry->interface, NODE_INTERFACE);
}

bool is_loopback_entry(const struct address_entry *entry)
{
	return !strcmp(entry->interface, IPV4_LOOPBACK) || !strcmp(entry->interface, IPV6_LOOPBACK);
}

/* A node that `--listen` has put on the machine's network has an address of the machine, which needs no other. */
uint32_t real_address_of(const struct address_entry *entry)
{
	const struct address_book *book = address_book();
	const uint32_t node_address = book->entries[entry->node - 1].address;

	return entry->address == node_address ? node_address : book->range_start + (entry - book->entries) + 1;
}

const struct address_entry *entry_at_real(uint32_t real_address)
{
	const struct address_book *book = address_book();
	const uint32_t index = book ? real_address - book->range_start - 1 : 0;

	return book && index < book->count ? &book->entries[index] : NULL;
}

const struct address_entry *entry_of_node(uint32_t node, const char *interface)
{
	FOR_EACH_ADDRESS(address_book(), entry) {
		if (entry->node == node && !strcasecmp(entry->interface, interface))
			return entry;
	}
	return NULL;
}

static const struct address_entry *node_named(const char *name, size_t length, bool ignores_case)
{
	const struct address_book *book = address_book();

	for (uint32_t index = 0; book && length < NODE_NAME_SIZE && index < book->nodes; index++) {
		const char *known = book->entries[index].node_name;

		if (!(ignores_case ? strncasecmp : strncmp)(known, name, length) && !known[length])
			return &book->entries[index];
	}
	return NULL;
}

/* Returns NULL if the node has no such interface, or uses the machine's addresses and ports. */
const struct address_entry *own_entry(const char *interface)
{
	static const struct address_entry *_Atomic node;

	if (!node && has_own_host())
		node = node_named(node_name(), strlen(node_name()), false);
	return node ? entry_of_node(node->node, interface) : NULL;
}

/* Returns the entry of an address as programs know it. 127.0.0.1 has none, since every node has that address. */
const struct address_entry *entry_for(uint32_t address)
{
	const struct address_book *book = address_book();
	const uint32_t node = address & ~NODE_NETWORK_MASK;
	const uint32_t from_end = book ? book->range_start + book->range_size - address : 0;

	if (!book || address == INADDR_LOOPBACK || address == INADDR_ANY)
		return NULL;
	if (from_end && from_end <= book->nodes) /* See `localhost_of` in address_book.py. */
		return entry_of_node(from_end, IPV4_LOOPBACK);
	if ((address & NODE_NETWORK_MASK) == FIRST_NODE_NETWORK)
		return node && node <= book->nodes ? &book->entries[node - 1] : NULL;
	FOR_EACH_ADDRESS(book, entry) {
		if (entry->address == address)
			return entry;
	}
	return NULL;
}

/* Returns whether an address lies in a network of the nodes, even if no node has it. */
bool is_in_fabric_network(uint32_t address)
{
	const struct address_book *book = address_book();

	return address - book->range_start < book->range_size || (address & NODE_NETWORK_MASK) == FIRST_NODE_NETWORK ||
	       (address & PORT_NETWORK_MASK) == PORT_NETWORK;
}

/* Every node can also be named by its place, as `node2`. A topology file may have two names that differ only in case. */
static const struct address_entry *find_node(const char *name, size_t length)
{
	const struct address_entry *entry = node_named(name, length, false) ?: node_named(name, length, true);
	char *end;
	unsigned long place;

	if (entry || strncasecmp(name, STEM, strlen(STEM)) || !strspn(name + strlen(STEM), "123456789"))
		return entry;
	place = strtoul(name + strlen(STEM), &end, DECIMAL);
	return end == name + length && place <= address_book()->nodes ? &address_book()->entries[place - 1] : NULL;
}

/* A host name is a node's name, or that with a dash and the name of an interface, such as `node2-ib1`. */
const struct address_entry *entry_named(const char *name)
{
	const char *dash = strrchr(name, '-');
	const struct address_entry *entry;
	struct in_addr number;

	/* Some real hosts call themselves "localhost", and so do their nodes in a topology file. */
	if (!address_book() || !strcasecmp(name, "localhost") || inet_aton(name, &number))
		return NULL;
	if ((entry = find_node(name, strlen(name))) || !dash || !(entry = find_node(name, dash - name)))
		return entry;
	entry = entry_of_node(entry->node, dash + 1);
	return entry && !is_loopback_entry(entry) ? entry : NULL;
}
