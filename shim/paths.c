/* Maps the paths of a node's devices and of its identity into the node's own folder, and back.
 *
 * The daemon writes each node's sysfs and device files into an ordinary folder. Without privilege we cannot mount that,
 * so our wrappers rewrite every path that enters one of the mount points below. "The host" is the real machine. */
#include "paths.h"

#define PCI_DOMAIN "1b00" /* host/pci_bus.py puts the node's adapters there. */

static bool lacks_pci(void);

/* Where one mount lies inside another, the outer one comes first. */
const struct mount mounts[] = {
	{ "/sys/class", "infiniband", PREFIX, NULL },
	{ "/sys/class/misc", "rdma_cm", WHOLE_NAME, NULL },
	{ "/dev", "infiniband", WHOLE_NAME, NULL },
	/* If a device file cannot be opened, libraries try its number here, which may be that of a real device. */
	{ "/dev/char", "231:", PREFIX, NULL },
	{ "/dev/char", "10:58", WHOLE_NAME, NULL },
	{ "/etc", "hosts", WHOLE_NAME, NULL },
	{ "/etc", "softhca", WHOLE_NAME, NULL },
	{ "/sys/bus", "pci", WHOLE_NAME, lacks_pci },
	{ "/sys/class", "pci_bus", WHOLE_NAME, lacks_pci },
	{ "/sys/devices", "pci" PCI_DOMAIN ":", PREFIX, NULL },
	{ "/sys/class/pci_bus", PCI_DOMAIN ":", PREFIX, NULL },
	{ "/sys/bus/pci/devices", PCI_DOMAIN ":", PREFIX, NULL },
	{ "/sys/bus/pci/drivers", "softhca", WHOLE_NAME, NULL },
	{ "/sys/bus/pci/drivers", "ib_mthca", WHOLE_NAME, NULL },
	{ "/sys/bus/pci/drivers", "mlx5_core", WHOLE_NAME, NULL },
	{ "/sys/class", "net", WHOLE_NAME, has_own_host },
	{ "/sys/devices/virtual", "net", WHOLE_NAME, has_own_host },
	{ "/etc", "hostname", WHOLE_NAME, has_own_host },
	{ "/proc/net", "dev", WHOLE_NAME, has_own_host },
	{ "/proc/net", "if_inet6", WHOLE_NAME, has_own_host },
	{ "/proc/net", "route", WHOLE_NAME, has_own_host },
	{ "/proc/sys/kernel", "hostname", WHOLE_NAME, has_own_host },
	{ "/proc/sys/kernel/random", "boot_id", WHOLE_NAME, has_own_host },
};

/* A program such as find climbs back through "..", and checks that it arrives where it came from. That is the
 * host's folder, unless the program is walking the node's real folder, as `du /tmp` does. See listing.c. */
_Thread_local bool is_walking_real_folder;

bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

enum existence { NOT_ASKED, PRESENT, ABSENT };

/* Asks the kernel only once, and keeps its answer in `known`. */
static bool exists(const char *real_path, _Atomic enum existence *known)
{
	if (*known == NOT_ASKED) {
		struct stat status;
		int saved = errno;

		*known = real_fstatat(AT_FDCWD, real_path, &status, 0) ? ABSENT : PRESENT;
		errno = saved;
	}
	return *known == PRESENT;
}

bool has_own_host(void)
{
	static _Atomic enum existence known;

	return node_root() && exists(hostname_file, &known);
}

/* Some virtual machines and sandboxes have no PCI bus, and so no folders in which our adapters could be listed. */
static bool lacks_pci(void)
{
	static _Atomic enum existence known;

	return !exists("/sys/bus/pci/devices", &known);
}

bool is_active(const struct mount *mount)
{
	return !mount->condition || mount->condition();
}

/* The name ends at a slash, or at the end of the string. */
static bool is_named(const char *name, const char *expected)
{
	return starts_with(name, expected) && (name[strlen(expected)] == '/' || !name[strlen(expected)]);
}

static bool matches(const struct mount *mount, const char *name)
{
	return *name == *mount->name && (mount->match == PREFIX ? starts_with : is_named)(name, mount->name);
}

bool is_node_entry(const char *parent, const char *name)
{
	for (size_t i = 0; i < COUNT(mounts); i++)
		if (matches(&mounts[i], name) && !strcmp(parent, mounts[i].parent) && is_active(&mounts[i]))
			return true;
	return false;
}

/* `previous` is the name that comes before a mount's name in a path. At the start of the path, and after "." or "..",
 * the path does not show which folder that is. */
static bool may_be_parent(const struct mount *mount, const char *previous)
{
	return !previous || is_named(previous, ".") || is_named(previous, "..") ||
	       is_named(previous, strrchr(mount->parent, '/') + 1);
}

/* Many paths have a name such as "net", so a mount's name counts only where it may follow the mount's parent. */
static bool may_enter(const char *path)
{
	for (const char *name = path, *previous = NULL; *name; previous = name, name = strchrnul(name, '/')) {
		while (*name == '/')
			name++;
#pragma GCC unroll MOUNT_COUNT /* The table's first letters then become constants, which rule out most names. */
		for (size_t i = 0; i < COUNT(mounts); i++)
			if (*name == *mounts[i].name && matches(&mounts[i], name) && may_be_parent(&mounts[i], previous))
				return true;
	}
	return false;
}

static bool may_leave(const char *path)
{
	return strstr(path, "..");
}

/* A quick test that rules out most paths, so that they need not be followed name by name. */
bool may_be_ours(const char *path)
{
	return path && (may_enter(path) || (path[0] != '/' && may_leave(path))) && node_root();
}

/* Returns what follows the mount point in a path as the program sees it, or NULL if the path is the host's. */
static const char *below_mount_point(const char *path)
{
	for (size_t i = 0; i < COUNT(mounts); i++) {
		const char *slash = starts_with(path, mounts[i].parent) ? path + strlen(mounts[i].parent) : "";

		if (*slash == '/' && matches(&mounts[i], slash + 1) && is_active(&mounts[i]))
			return strchrnul(slash + 1, '/');
	}
	return NULL;
}

static bool is_mount_point(const char *path)
{
	const char *below = below_mount_point(path);

	return below && !*below;
}

static bool is_mounted(const char *real_path)
{
	return starts_with(real_path, root) && below_mount_point(real_path + strlen(root));
}

char *strip_root(char *path)
{
	if (path && starts_with(path, root) && path[strlen(root)] == '/')
		memmove(path, path + strlen(root), strlen(path) - strlen(root) + 1);
	return path;
}

char *hide_root(char *path)
{
	return path && node_root() && is_mounted(path) ? strip_root(path) : path;
}

/* Finds the real path of an open folder. The top folder is the empty string, so that "/name" can follow any.
 * We ask about the thread, because /proc/self/fd is empty once the main thread has exited. */
static bool locate(int folder, char *buffer)
{
	char link[sizeof "/proc/thread-self/fd/-2147483648"];
	ssize_t length;

	if (folder == AT_FDCWD) {
		length = LIBC(getcwd)(buffer, PATH_MAX) ? strlen(buffer) : 0;
	} else {
		snprintf(link, sizeof link, "/proc/thread-self/fd/%d", folder);
		length = LIBC(readlink)(link, buffer, PATH_MAX - 1);
	}
	if (length <= 0)
		return false;
	buffer[length > 1 ? length : 0] = 0;
	return true;
}

/* It is never inlined, so that only the rare call takes this much of the stack. */
__attribute__((noinline)) bool is_node_file(int fd)
{
	char real[PATH_MAX];

	return locate(fd, real) && is_mounted(real);
}

/* Follows the links in a folder's path. We cannot use realpath, because a signal handler may call open. */
static bool resolve(char *path)
{
	int folder = LIBC(open)(*path ? path : "/", O_PATH | O_DIRECTORY | O_CLOEXEC);
	bool is_known = folder >= 0 && locate(folder, path);

	if (folder >= 0)
		LIBC(close)(folder);
	return is_known;
}

/* Follows a path one name at a time, for as long as it may still cross a mount point, and leaves the rest to
 * the kernel. `real` holds the real path so far. Returns whether the path has crossed a mount point. */
static bool walk(const char *rest, char *real)
{
	const size_t root_length = strlen(root);
	bool is_inside = is_mounted(real) && !is_walking_real_folder, has_crossed = false;

	while (is_inside ? may_leave(rest) : may_enter(rest)) {
		const char *name = rest + strspn(rest, "/"), *end = strchrnul(name, '/');
		const size_t size = end - name, length = strlen(real);

		if (root_length + length + strlen(rest) + sizeof "/" > PATH_MAX)
			return false;
		if (size == strlen("..") && starts_with(name, "..")) {
			if (!resolve(real))
				break;
			/* A link such as `subsystem` may have led out of the mounts already. */
			if (is_inside && (!is_mounted(real) || is_mount_point(real + root_length))) {
				strip_root(real);
				is_inside = false;
				has_crossed = true;
			}
			if (*real)
				*strrchr(real, '/') = 0;
		} else if (size != strlen(".") || *name != '.') {
			strncat(strcat(real, "/"), name, size);
			if (is_mount_point(real)) {
				memmove(real + root_length, real, strlen(real) + 1);
				memcpy(real, root, root_length);
				is_inside = has_crossed = true;
			}
		}
		rest = end;
	}
	if (!has_crossed || strlen(real) + strlen(rest) + sizeof "/" > PATH_MAX)
		return false;
	if (*rest != '/' && (*rest || !*real))
		strcat(real, "/");
	strcat(real, rest);
	return true;
}

/* Returns the real path in `buffer`, or `path` itself if the kernel will understand that as it is. */
const char *redirect(int folder, const char *path, char *buffer)
{
	int saved = errno;
	bool has_crossed;

	buffer[0] = 0;
	has_crossed = (path[0] == '/' || locate(folder, buffer)) && walk(path, buffer);
	errno = saved;
	return has_crossed ? buffer : path;
}

/* Returns whether a walk of the tree at this path would reach the node's files. */
bool leads_to_node(const char *path)
{
	char real[PATH_MAX];
	int saved = errno;
	bool is_known;

	if (!path || !node_root() || strlen(path) >= sizeof real)
		return false;
	if (REDIRECT(AT_FDCWD, path) != path)
		return true;
	is_known = *path && resolve(strcpy(real, path));
	errno = saved;
	for (size_t i = 0; is_known && i < COUNT(mounts); i++)
		if (is_named(mounts[i].parent, real) && is_active(&mounts[i]))
			return true;
	return false;
}
