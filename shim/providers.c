/* Says why a program cannot use a device: it has no provider library, or has run into a ulimit. libibverbs
 * would only say "no devices", or give an errno. */
#include "shim.h"

#include <glob.h>
#include <link.h>
#include <stdarg.h>
#include <sys/resource.h>

/* To list the devices without netlink, libibverbs has a class's folder, a device's folder and a file open at once. */
enum { DESCRIPTORS_TO_LIST = 3 };

void print_warning(const char *format, ...)
{
	char line[PATH_MAX * 2];
	int saved = errno;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof line, format, arguments);
	va_end(arguments);
	dprintf(STDERR_FILENO, "softhca: %s\n", line);
	errno = saved;
}

/* Returns whether one of the program's own ulimits accounts for the error. A process is told of its limit on open files
 * only once, because libibverbs runs into it with netlink and then again with sysfs. */
bool explain_limit(int error)
{
	static _Atomic pid_t told;
	struct rlimit space;

	if (error == EMFILE) {
		if (atomic_exchange(&told, getpid()) != getpid())
			print_warning("in process %d, the limit on open files is too low: raise `ulimit -n`", getpid());
	} else if (error == ENOMEM && !getrlimit(RLIMIT_AS, &space) && space.rlim_cur != RLIM_INFINITY) {
		print_warning("in process %d, the limit on address space is too low: raise `ulimit -v`", getpid());
	} else {
		return false;
	}
	return true;
}

static int has_name(struct dl_phdr_info *library, size_t size, void *name)
{
	(void)size;
	return strstr(library->dlpi_name, name) != NULL;
}

static bool is_in(const char *folder, int length, const char *below, const char *name)
{
	char pattern[PATH_MAX];
	glob_t found;

	if (snprintf(pattern, sizeof pattern, "%.*s/%s%s*.so", length, folder, below, name) >= PATH_MAX ||
	    glob(pattern, GLOB_NOSORT, NULL, &found))
		return false;
	globfree(&found);
	return true;
}

/* A wheel renames its copy, as in libibverbs-1de1263b.so.1. A provider from elsewhere is of no use to that copy,
 * because the provider loads the system's library beside it, and registers with that one. */
static bool is_renamed(const char *libibverbs)
{
	return !strstr(libibverbs, "/libibverbs.so");
}

/* Returns whether the provider is in one of the places where libibverbs and the loader look. */
static bool is_available(const char *libibverbs, const char *provider)
{
	char name[NAME_MAX + sizeof "lib-rdmav"];
	int length = strrchr(libibverbs, '/') - libibverbs;

	snprintf(name, sizeof name, "lib%s-rdmav", provider);
	if (is_in(libibverbs, length, "libibverbs/", name) || is_in(libibverbs, length, "", name))
		return true;
	if (is_renamed(libibverbs))
		return false;
	for (const char *rest = getenv("LD_LIBRARY_PATH"); rest && *rest; rest += length + (rest[length] == ':')) {
		length = strcspn(rest, ":");
		if (is_in(rest, length, "", name))
			return true;
	}
	return dl_iterate_phdr(has_name, name) || getenv("RDMAV_DRIVERS");
}

static bool is_system_library(const char *library)
{
	return !strncmp(library, "/usr/lib", strlen("/usr/lib")) || !strncmp(library, "/lib", strlen("/lib"));
}

static void check(const char *libibverbs, const char *provider)
{
	if (is_available(libibverbs, provider))
		return;
	if (is_system_library(libibverbs) && !is_renamed(libibverbs))
		print_warning("libibverbs has no %s provider, so it finds no device: install the package "
			      "ibverbs-providers", provider);
	else
		print_warning("%s is a private libibverbs with no %s provider, so it finds no device: to use the "
			      "system's in its place, add libibverbs.so.1 to LD_PRELOAD", libibverbs, provider);
}

static bool can_open_more(int count)
{
	const int fd = LIBC(open)("/", O_PATH | O_CLOEXEC);
	const bool can = fd < 0 ? !explain_limit(errno) : count == 1 || can_open_more(count - 1);

	if (fd >= 0)
		LIBC(close)(fd);
	return can;
}

static atomic_bool has_rdma_netlink;

/* Once libibverbs has the devices from netlink, it lists the folder that names its providers. Where that folder is
 * depends on how the library was built, so from here on any folder may be the one. */
void expect_search_for_providers(void)
{
	has_rdma_netlink = true;
}

/* To be called for each folder that the program lists. It acts once, when libibverbs looks for devices. */
void check_providers(const char *folder, const void *caller)
{
	static atomic_bool checked;
	const bool lists_sysfs = may_be_ours(folder) && !strcmp(folder, "/sys/class/infiniband_verbs");
	char path[PATH_MAX], provider[NAME_MAX + 1];
	Dl_info library;
	FILE *needed;

	if (checked || !(lists_sysfs || has_rdma_netlink))
		return;
	if (!dladdr(caller, &library) || !strstr(library.dli_fname, "/libibverbs") || atomic_exchange(&checked, true))
		return;
	if (lists_sysfs && !can_open_more(DESCRIPTORS_TO_LIST))
		return;
	if (snprintf(path, sizeof path, "%s/providers", node_root()) >= PATH_MAX || !(needed = fopen(path, "re")))
		return;
	while (fscanf(needed, "%255s", provider) == 1)
		check(library.dli_fname, provider);
	fclose(needed);
}
