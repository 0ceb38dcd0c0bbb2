/* The libc calls that take a path, apart from stat and those that list folders. */
#include "paths.h"

#include <stdarg.h>
#include <sys/epoll.h>

static bool ends_in_number(const char *path)
{
	const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;

	return *name && !name[strspn(name, "0123456789")];
}

/* Linux lets a program open the file for an empty entry of a table, such as gid_attrs/types/7, and then fails its read
 * with EINVAL. The daemon leaves such a file empty. We put an epoll descriptor in its place, because the kernel refuses
 * to read from one with that same error, even where stdio reads without our wrappers. */
static int refuse_reads_if_empty(int fd, const char *path)
{
	struct stat status;
	int saved = errno, unreadable;

	if (fd >= 0 && path && ends_in_number(path) && node_root() && !real_fstat(fd, &status) &&
	    S_ISREG(status.st_mode) && !status.st_size && is_node_file(fd) &&
	    (unreadable = epoll_create1(EPOLL_CLOEXEC)) >= 0) {
		LIBC(dup3)(unreadable, fd, LIBC(fcntl)(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
		LIBC(close)(unreadable);
	}
	errno = saved;
	return fd;
}

static int open_ours(const char *path, int flags, mode_t mode)
{
	struct stat status;

	if (!(flags & (O_PATH | O_DIRECTORY)) && !real_fstatat(AT_FDCWD, path, &status, 0) &&
	    is_stand_in(status.st_mode, status.st_dev))
		return open_device(strrchr(path, '/') + 1, status.st_size, flags);
	return LIBC(open)(path, flags, mode);
}

/* The optional `mode` argument of open, which exists only if the flags ask for a new file. */
#define MODE_AFTER(flags) ({ \
	va_list rest; \
	va_start(rest, flags); \
	mode_t given = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
	va_end(rest); \
	given; \
})
#define OPEN_OR(folder, mode, otherwise) \
	const char *ours = REDIRECT(folder, path); \
	const int fd = ours != path ? open_ours(ours, flags, mode) : otherwise; \
	return flags & (O_PATH | O_DIRECTORY | O_CREAT) ? fd : refuse_reads_if_empty(fd, path)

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
BY_PATH(long, pathconf, (, int name), (, name))
BY_FOLDER(int, faccessat, (, int mode, int flags), (, mode, flags))
BY_FOLDER(ssize_t, readlinkat, (, char *text, size_t size), (, text, size))
BY_FOLDER(ssize_t, __readlinkat_chk, (, char *text, size_t size, size_t room), (, text, size, room))

#define STREAM(name, parameters, arguments) \
	WRAP(FILE *, name, const char *path, const char *mode LIST parameters) \
	{ \
		FILE *opened = NEXT(name)(REDIRECT(AT_FDCWD, path), mode LIST arguments); \
\
		if (opened) \
			refuse_reads_if_empty(fileno(opened), path); \
		return opened; \
	}
STREAM(fopen, (), ())
STREAM(fopen64, (), ())
STREAM(freopen, (, FILE *stream), (, stream))
STREAM(freopen64, (, FILE *stream), (, stream))

WRAP(int, inotify_add_watch, int watcher, const char *path, uint32_t events)
{
	return NEXT(inotify_add_watch)(watcher, REDIRECT(AT_FDCWD, path), events);
}

/* A relative path is left alone, because the new process may have moved to another folder before it opens it. */
WRAP(int, posix_spawn_file_actions_addopen, void *actions, int fd, const char *path, int flags, mode_t mode)
{
	const char *ours = path[0] == '/' ? REDIRECT(AT_FDCWD, path) : path;

	return NEXT(posix_spawn_file_actions_addopen)(actions, fd, ours, flags, mode);
}

/* The real path is longer than the one that we show, so a buffer may fit ours although the real one does not fit. */
WRAP(char *, getcwd, char *buffer, size_t size)
{
	char *path = hide_root(NEXT(getcwd)(buffer, size));

	if (path || errno != ERANGE || !buffer || !node_root())
		return path;
	path = hide_root(NEXT(getcwd)(alloca(PATH_MAX), PATH_MAX));
	return path && strlen(path) < size ? strcpy(buffer, path) : NULL;
}

WRAP(char *, __getcwd_chk, char *buffer, size_t size, size_t room)
{
	return room < size ? NEXT(__getcwd_chk)(buffer, size, room) : shim_getcwd(buffer, size);
}

WRAP(char *, get_current_dir_name, void)
{
	return hide_root(NEXT(get_current_dir_name)());
}

/* We never pass NULL on as the buffer, because some loaders give us the old version of realpath, which refuses it. */
WRAP(char *, realpath, const char *path, char *resolved)
{
	char buffer[PATH_MAX];
	const char *ours = REDIRECT(AT_FDCWD, path);
	char *result = NEXT(realpath)(ours, resolved ? resolved : buffer);

	if (ours != path)
		strip_root(result);
	else if (path && path[0] != '/')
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
