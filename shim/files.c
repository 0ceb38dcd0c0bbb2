/* The libc calls that take a path. */
#include "shim.h"

#include <linux/netlink.h>
#include <stdarg.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>

/* An ordinary user cannot make device nodes. A file of this mode stands for one; its size is the number. */
#define STAND_IN_MODE (S_IFREG | S_ISVTX | 0666)
#define DEVICE_MODE (S_IFCHR | 0666)

static bool is_stand_in(mode_t mode, dev_t file_system)
{
	struct statx root;

	return mode == STAND_IN_MODE && node_root() && !LIBC(statx)(AT_FDCWD, node_root(), 0, 0, &root) &&
	       makedev(root.stx_dev_major, root.stx_dev_minor) == file_system;
}

/* An open device is a memfd or a socket. */
static bool is_nameless(mode_t mode, nlink_t links)
{
	return !links || S_ISSOCK(mode);
}

static int show_device(int result, struct stat *status)
{
	if (result)
		return result;
	if (is_stand_in(status->st_mode, status->st_dev))
		status->st_rdev = status->st_size;
	else if (!is_nameless(status->st_mode, status->st_nlink) || !is_device(status->st_dev, status->st_ino, &status->st_rdev))
		return 0;
	status->st_mode = DEVICE_MODE;
	status->st_size = 0;
	return 0;
}

/* On the 64-bit systems that we support, each call and its "64" twin take the same structures. */
_Static_assert(sizeof(struct stat) == sizeof(struct stat64), "softhca needs a 64-bit system");
#define TWINS(DEFINE, name) DEFINE(name) DEFINE(name##64)

#define STAT(name) \
	WRAP(int, name, const char *path, struct stat *status) \
	{ \
		return show_device(NEXT(name)(REDIRECT(AT_FDCWD, path), status), status); \
	}
TWINS(STAT, stat)
TWINS(STAT, lstat)

#define FSTAT(name) \
	WRAP(int, name, int fd, struct stat *status) \
	{ \
		return show_device(NEXT(name)(fd, status), status); \
	}
TWINS(FSTAT, fstat)

#define FSTATAT(name) \
	WRAP(int, name, int folder, const char *path, struct stat *status, int flags) \
	{ \
		return show_device(NEXT(name)(folder, REDIRECT(folder, path), status, flags), status); \
	}
TWINS(FSTATAT, fstatat)

/* What programs built before glibc 2.33 call. */
#define OLD_STATS(suffix) \
	WRAP(int, __xstat##suffix, int version, const char *path, struct stat *status) \
	{ \
		(void)version; \
		return shim_stat(path, status); \
	} \
	WRAP(int, __lxstat##suffix, int version, const char *path, struct stat *status) \
	{ \
		(void)version; \
		return shim_lstat(path, status); \
	} \
	WRAP(int, __fxstat##suffix, int version, int fd, struct stat *status) \
	{ \
		(void)version; \
		return shim_fstat(fd, status); \
	} \
	WRAP(int, __fxstatat##suffix, int version, int folder, const char *path, struct stat *status, int flags) \
	{ \
		(void)version; \
		return shim_fstatat(folder, path, status, flags); \
	}
OLD_STATS()
OLD_STATS(64)

WRAP(int, statx, int folder, const char *path, int flags, unsigned mask, struct statx *status)
{
	int result = NEXT(statx)(folder, REDIRECT(folder, path), flags, mask, status);
	dev_t number, file_system;

	if (result)
		return result;
	file_system = makedev(status->stx_dev_major, status->stx_dev_minor);
	if (is_stand_in(status->stx_mode, file_system))
		number = status->stx_size;
	else if (!is_nameless(status->stx_mode, status->stx_nlink) || !is_device(file_system, status->stx_ino, &number))
		return 0;
	status->stx_mode = DEVICE_MODE;
	status->stx_size = 0;
	status->stx_rdev_major = major(number);
	status->stx_rdev_minor = minor(number);
	return 0;
}

static int open_ours(const char *path, int flags, mode_t mode)
{
	struct stat status;

	if (!(flags & (O_PATH | O_DIRECTORY)) && !LIBC(stat)(path, &status) &&
	    is_stand_in(status.st_mode, status.st_dev))
		return open_device(strrchr(path, '/') + 1, status.st_size, flags);
	return LIBC(open)(path, flags, mode);
}

#define MODE_AFTER(flags) ({ \
	va_list rest; \
	va_start(rest, flags); \
	mode_t given = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
	va_end(rest); \
	given; \
})
#define OPEN_OR(folder, mode, otherwise) \
	const char *ours = REDIRECT(folder, path); \
	return ours != path ? open_ours(ours, flags, mode) : otherwise

#define OPENS(suffix) \
	WRAP(int, open##suffix, const char *path, int flags, ...) \
	{ \
		mode_t mode = MODE_AFTER(flags); \
		OPEN_OR(AT_FDCWD, mode, NEXT(open##suffix)(path, flags, mode)); \
	} \
	WRAP(int, openat##suffix, int folder, const char *path, int flags, ...) \
	{ \
		mode_t mode = MODE_AFTER(flags); \
		OPEN_OR(folder, mode, NEXT(openat##suffix)(folder, path, flags, mode)); \
	} \
	WRAP(int, __open##suffix##_2, const char *path, int flags) \
	{ \
		OPEN_OR(AT_FDCWD, 0, NEXT(__open##suffix##_2)(path, flags)); \
	} \
	WRAP(int, __openat##suffix##_2, int folder, const char *path, int flags) \
	{ \
		OPEN_OR(folder, 0, NEXT(__openat##suffix##_2)(folder, path, flags)); \
	}
OPENS()
OPENS(64)

#define LIST(...) __VA_ARGS__
#define BY_PATH(type, name, parameters, arguments) \
	WRAP(type, name, const char *path LIST parameters) \
	{ \
		return NEXT(name)(REDIRECT(AT_FDCWD, path) LIST arguments); \
	}
#define BY_FOLDER(type, name, parameters, arguments) \
	WRAP(type, name, int folder, const char *path LIST parameters) \
	{ \
		return NEXT(name)(folder, REDIRECT(folder, path) LIST arguments); \
	}

BY_PATH(int, chdir, (), ())
BY_PATH(FILE *, fopen, (, const char *mode), (, mode))
BY_PATH(FILE *, fopen64, (, const char *mode), (, mode))
BY_PATH(int, access, (, int mode), (, mode))
BY_PATH(int, eaccess, (, int mode), (, mode))
BY_PATH(int, euidaccess, (, int mode), (, mode))
BY_PATH(int, statfs, (, void *status), (, status))
BY_PATH(int, statfs64, (, void *status), (, status))
BY_PATH(int, statvfs, (, void *status), (, status))
BY_PATH(int, statvfs64, (, void *status), (, status))
BY_PATH(ssize_t, readlink, (, char *text, size_t size), (, text, size))
BY_PATH(ssize_t, __readlink_chk, (, char *text, size_t size, size_t room), (, text, size, room))
BY_PATH(ssize_t, getxattr, (, const char *key, void *value, size_t size), (, key, value, size))
BY_PATH(ssize_t, lgetxattr, (, const char *key, void *value, size_t size), (, key, value, size))
BY_PATH(ssize_t, listxattr, (, char *keys, size_t size), (, keys, size))
BY_PATH(ssize_t, llistxattr, (, char *keys, size_t size), (, keys, size))
BY_PATH(int, scandir, (, void *names, void *filter, void *order), (, names, filter, order))
BY_PATH(int, scandir64, (, void *names, void *filter, void *order), (, names, filter, order))
BY_FOLDER(int, faccessat, (, int mode, int flags), (, mode, flags))
BY_FOLDER(ssize_t, readlinkat, (, char *text, size_t size), (, text, size))

WRAP(char *, getcwd, char *buffer, size_t size)
{
	return hide_root(NEXT(getcwd)(buffer, size));
}

/* Never passes NULL on: some loaders hand us the old version of realpath, which refuses it. */
WRAP(char *, realpath, const char *path, char *resolved)
{
	char buffer[PATH_MAX];
	const char *ours = REDIRECT(AT_FDCWD, path);
	char *result = NEXT(realpath)(ours, resolved ? resolved : buffer);

	if (path && (ours != path || path[0] != '/'))
		hide_root(result);
	return result && !resolved ? strdup(result) : result;
}

WRAP(char *, __realpath_chk, const char *path, char *resolved, size_t room)
{
	return room < PATH_MAX ? NEXT(__realpath_chk)(path, resolved, room) : shim_realpath(path, resolved);
}

WRAP(char *, canonicalize_file_name, const char *path)
{
	return shim_realpath(path, NULL);
}

/* Without netlink, rdma-core reads sysfs, and so finds our devices and none of the host's. */
WRAP(int, socket, int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA && node_root()) {
		errno = EPROTONOSUPPORT;
		return -1;
	}
	return NEXT(socket)(domain, type, protocol);
}
