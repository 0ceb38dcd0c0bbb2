/* Wrappers of stat and its variants. They show the node's files, and show its devices as character devices. */
#include "paths.h"

#include <sys/syscall.h>
#include <sys/sysmacros.h>

/* An ordinary user cannot make device nodes. So a regular file with this mode stands in for one, and the file's size is
 * the device number. */
#define STAND_IN_MODE (S_IFREG | S_ISVTX | 0666)
#define DEVICE_MODE (S_IFCHR | 0666)

int real_fstatat(int folder, const char *path, struct stat *status, int flags)
{
	return syscall(SYS_newfstatat, folder, path, status, flags);
}

static int real_stat(const char *path, struct stat *status)
{
	return real_fstatat(AT_FDCWD, path, status, 0);
}

static int real_lstat(const char *path, struct stat *status)
{
	return real_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

bool is_same_file(const struct stat *one, const struct stat *other)
{
	return one->st_ino == other->st_ino && one->st_dev == other->st_dev;
}

/* We compare with a stand-in that every node has, and not with its folder, because an overlay may report
 * one file system for its folders and another for its files. */
bool is_stand_in(mode_t mode, dev_t file_system)
{
	struct stat known;
	char *path;

	if (mode != STAND_IN_MODE || !node_root())
		return false;
	path = alloca(PATH_MAX);
	return snprintf(path, PATH_MAX, "%s/dev/infiniband/rdma_cm", node_root()) < PATH_MAX &&
	       !real_stat(path, &known) && known.st_dev == file_system;
}

static int show_device(int result, struct stat *status)
{
	if (result)
		return result;
	if (is_stand_in(status->st_mode, status->st_dev))
		status->st_rdev = status->st_size;
	else if (!is_device(status->st_dev, status->st_ino, &status->st_rdev))
		return 0;
	status->st_mode = DEVICE_MODE;
	status->st_size = 0;
	return 0;
}

/* Before version 2.33, glibc has none of stat, lstat, fstat and fstatat as symbols, so there we ask the kernel.
 * The call of dlerror takes away the message of the failed look-up, which the program must not find. */
#define NEXT_OR(name, fallback) ({ \
	static void *_Atomic next; \
	if (!next) \
		next = dlsym(RTLD_NEXT, #name) ?: (dlerror(), (void *)fallback); \
	(typeof(&fallback))next; \
})

#define STAT(name, fallback) \
	WRAP(int, name, const char *path, struct stat *status) \
	{ \
		return show_device(NEXT_OR(name, fallback)(REDIRECT(AT_FDCWD, path), status), status); \
	}
STAT(stat, real_stat)
STAT(stat64, real_stat)
STAT(lstat, real_lstat)
STAT(lstat64, real_lstat)

int node_stat(const char *path, struct stat *status)
{
	return shim_stat(path, status);
}

int node_lstat(const char *path, struct stat *status)
{
	return shim_lstat(path, status);
}

#define FSTAT(name) \
	WRAP(int, name, int fd, struct stat *status) \
	{ \
		return show_device(NEXT_OR(name, real_fstat)(fd, status), status); \
	}
TWINS(FSTAT, fstat)

#define FSTATAT(name) \
	WRAP(int, name, int folder, const char *path, struct stat *status, int flags) \
	{ \
		return show_device(NEXT_OR(name, real_fstatat)(folder, REDIRECT(folder, path), status, flags), status); \
	}
TWINS(FSTATAT, fstatat)

/* Programs that were built before glibc 2.33 call these in place of stat and its variants. */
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
	else if (!is_device(file_system, status->stx_ino, &number))
		return 0;
	status->stx_mode = DEVICE_MODE;
	status->stx_size = 0;
	status->stx_rdev_major = major(number);
	status->stx_rdev_minor = minor(number);
	return 0;
}
