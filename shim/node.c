/* Which node a process is on.
 *
 * The environment names the fabric and the node. But MPI launchers copy their own environment to the processes that they
 * start on other nodes, so a process normally stays on its parent's node, whatever the environment says. It moves only if
 * SOFTHCA_ENTER is set too. We remove that variable, so it is never part of what a launcher copies.
 *
 * A child learns its parent's node from a tag in the soft limit on file locks. Linux has not enforced that limit since
 * version 2.4, and it is inherited however the child is started, even by a program that bypasses libc. */
#include "addresses.h"
#include "memory.h"
#include "paths.h"

#include <sys/resource.h>

#define NODE_VARIABLE "SOFTHCA_NODE="
enum { HASH_BITS = 31 }; /* A tag has two hashes, and must not look like a limit of "unlimited". */
static const uint32_t HASH_MASK = (1U << HASH_BITS) - 1, FNV_BASIS = 2166136261, FNV_PRIME = 16777619;

char root[PATH_MAX], hostname_file[PATH_MAX];
static char fabric[PATH_MAX];
static char node_variable[sizeof NODE_VARIABLE + NODE_NAME_SIZE] = NODE_VARIABLE;
static char *const node = node_variable + sizeof NODE_VARIABLE - 1;

/* We use `environ` itself, because shells have their own getenv and setenv, which hide libc's. */
static char **find_variable(const char *start)
{
	for (char **variable = environ; variable && *variable; variable++)
		if (!strncmp(*variable, start, strlen(start)))
			return variable;
	return NULL;
}

static void remove_variable(char **variable)
{
	for (; *variable; variable++)
		variable[0] = variable[1];
}

static uint64_t hash_of(const char *text)
{
	uint32_t hash = FNV_BASIS;

	while (*text)
		hash = (hash ^ (unsigned char)*text++) * FNV_PRIME;
	return hash & HASH_MASK;
}

static uint64_t tag_of(const char *name)
{
	return hash_of(fabric) << HASH_BITS | hash_of(name);
}

static void set_node(const char *name)
{
	strcpy(node, name);
	stpcpy(stpcpy(stpcpy(root, fabric), "/nodes/"), name);
	stpcpy(stpcpy(hostname_file, root), "/etc/hostname");
}

static void stay_on_node_of(uint64_t tag)
{
	const struct address_book *book = tag >> HASH_BITS == hash_of(fabric) ? address_book() : NULL;

	for (uint32_t index = 0; book && index < book->nodes; index++)
		if (tag_of(book->entries[index].node_name) == tag)
			set_node(book->entries[index].node_name);
}

static void read_environment(void)
{
	char **folder = find_variable("SOFTHCA_FABRIC="), **name = find_variable(NODE_VARIABLE), **enter;
	struct rlimit tag = { 0 };

	if (!folder || !name || strlen(*name) >= sizeof node_variable - 1 ||
	    strlen(*folder) + sizeof "/nodes//etc/hostname" + NODE_NAME_SIZE > PATH_MAX)
		return;
	strcpy(fabric, strchr(*folder, '=') + 1);
	set_node(*name + strlen(NODE_VARIABLE));
	raw_syscall(CALL(SYS_prlimit64, 0, RLIMIT_LOCKS, 0, (uintptr_t)&tag));
	enter = find_variable("SOFTHCA_ENTER=");
	if (!enter && tag.rlim_cur != tag_of(node)) {
		stay_on_node_of(tag.rlim_cur);
		*name = node_variable;
	}
	if (enter)
		remove_variable(enter);
	tag.rlim_cur = tag_of(node);
	raw_syscall(CALL(SYS_prlimit64, 0, RLIMIT_LOCKS, (uintptr_t)&tag, 0));
}

/* We read the environment early, since a program may clear it. */
__attribute__((constructor)) static void remember_node(void)
{
	node_root();
}

const char *node_root(void)
{
	if (!root[0])
		read_environment();
	return root[0] ? root : NULL;
}

const char *fabric_folder(void)
{
	return fabric;
}

const char *node_name(void)
{
	return node;
}
