/* Maps the kernel's InfiniBand paths into the node's own folder, and back. */
#include "shim.h"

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

/* Early, since a program may clear its environment. */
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

bool may_be_ours(const char *path)
{
	return path && (strstr(path, "infiniband") || strstr(path, "rdma_cm")) && node_root();
}

static bool is_mount_point(const char *path)
{
	static const char family[] = "/sys/class/infiniband";

	return !strncmp(path, family, sizeof family - 1) || !strcmp(path, "/dev/infiniband") ||
	       !strcmp(path, "/sys/class/misc/rdma_cm");
}

static bool locate(int folder, char *buffer)
{
	char link[sizeof "/proc/self/fd/2147483647"];
	ssize_t length;

	if (folder == AT_FDCWD)
		return LIBC(getcwd)(buffer, PATH_MAX);
	snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
	length = LIBC(readlink)(link, buffer, PATH_MAX - 1);
	buffer[length > 0 ? length : 0] = 0;
	return length > 0;
}

/* Walks the path until it enters one of our folders. The kernel resolves the rest. */
const char *redirect(int folder, const char *path, char *buffer)
{
	size_t length = 0, prefix = strlen(root);

	if (path[0] != '/') {
		int saved = errno;
		bool known = locate(folder, buffer);

		errno = saved;
		if (!known)
			return path;
		length = strcmp(buffer, "/") ? strlen(buffer) : 0;
	}
	for (const char *rest = path + strspn(path, "/"); *rest; rest += strspn(rest, "/")) {
		size_t size = strcspn(rest, "/");

		if (prefix + length + strlen(rest) + 2 > PATH_MAX)
			return path;
		if (size == 2 && !strncmp(rest, "..", size)) {
			while (length && buffer[--length] != '/')
				continue;
		} else if (size != 1 || rest[0] != '.') {
			buffer[length++] = '/';
			length = (char *)mempcpy(buffer + length, rest, size) - buffer;
		}
		buffer[length] = 0;
		rest += size;
		if (is_mount_point(buffer)) {
			memmove(buffer + prefix, buffer, length);
			memcpy(buffer, root, prefix);
			strcpy(buffer + prefix + length, rest);
			return buffer;
		}
	}
	return path;
}

char *hide_root(char *path)
{
	size_t prefix = node_root() ? strlen(root) : 0;

	if (path && prefix && !strncmp(path, root, prefix) && may_be_ours(path + prefix) && path[prefix] == '/')
		memmove(path, path + prefix, strlen(path + prefix) + 1);
	return path;
}
