/* Maps the kernel's InfiniBand paths into the node's own folder, and back.
 *
 * The daemon writes each node's sysfs and device files into an ordinary folder. Without privilege we cannot mount that,
 * so our wrappers rewrite every path that enters one of the mount points below. "The host" is the real machine. */
#include "paths.h"

const struct mount mounts[] = {
	{ "/sys/class", "infiniband" },
	{ "/sys/class/misc", "rdma_cm" },
	{ "/sys/devices", "softhca" },
	{ "/dev", "infiniband" },
};

/* A program such as find climbs back through "..", and checks that it arrives where it came from. That is the
 * host's folder, unless the program is walking the node's real folder, as `du /tmp` does. See listing.c. */
_Thread_local bool is_walking_real_folder;

static char fabric[PATH_MAX], node[NAME_MAX + 1], root[PATH_MAX];

static void read_environment(void)
{
	const char *folder = getenv("SOFTHCA_FABRIC"), *name = getenv("SOFTHCA_NODE");

	if (!folder || !name || strlen(folder) + strlen(name) + sizeof "/nodes/" > PATH_MAX ||
	    strlen(name) > NAME_MAX)
		return;
	strcpy(fabric, folder);
	strcpy(node, name);
	stpcpy(stpcpy(stpcpy(root, folder), "/nodes/"), name);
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

bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

static bool may_enter(const char *path)
{
	for (size_t i = 0; i < COUNT(mounts); i++)
		if (strstr(path, mounts[i].prefix))
			return true;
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

		if (*slash == '/' && starts_with(slash + 1, mounts[i].prefix))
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

char *hide_root(char *path)
{
	if (path && node_root() && is_mounted(path))
		memmove(path, path + strlen(root), strlen(path) - strlen(root) + 1);
	return path;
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
			if (is_inside && is_mounted(real) && is_mount_point(real + root_length)) {
				hide_root(real);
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
	for (size_t i = 0; is_known && i < COUNT(mounts); i++) {
		const char *parent = mounts[i].parent;

		if (starts_with(parent, real) && (parent[strlen(real)] == '/' || !parent[strlen(real)]))
			return true;
	}
	return false;
}
