/* Listings of /sys/class and /dev, which show the node's InfiniBand entries in place of the host's. */
#include "shim.h"

#include <dirent.h>
#include <glob.h>

enum { MAX_LISTINGS = 32 };
static const char *const parents[] = { "/sys/class", "/dev" };

/* A parent that is being listed, and the node's folder of the same name, which follows it. */
static struct listing {
	DIR *_Atomic host;
	DIR *node;
} listings[MAX_LISTINGS];
static atomic_int listings_open;

static bool is_ours(const struct dirent *entry)
{
	return !strncmp(entry->d_name, "infiniband", strlen("infiniband"));
}

static struct listing *find(DIR *host)
{
	for (size_t i = 0; listings_open && host && i < COUNT(listings); i++)
		if (listings[i].host == host)
			return &listings[i];
	return NULL;
}

static void follow_with_node(DIR *host, const char *parent)
{
	char path[PATH_MAX];
	DIR *node;

	if (snprintf(path, sizeof path, "%s%s", node_root(), parent) >= PATH_MAX || !(node = LIBC(opendir)(path)))
		return;
	for (size_t i = 0; i < COUNT(listings); i++) {
		DIR *vacant = NULL;

		if (atomic_compare_exchange_strong(&listings[i].host, &vacant, host)) {
			listings[i].node = node;
			listings_open++;
			return;
		}
	}
	LIBC(closedir)(node);
}

static DIR *watch(DIR *host)
{
	static struct stat known[COUNT(parents)];
	struct stat status;
	int saved = errno;

	if (!host || !node_root() || LIBC(fstat)(dirfd(host), &status))
		return host;
	for (size_t i = 0; i < COUNT(parents); i++) {
		if (!known[i].st_ino)
			LIBC(stat)(parents[i], &known[i]);
		if (status.st_ino == known[i].st_ino && status.st_dev == known[i].st_dev)
			follow_with_node(host, parents[i]);
	}
	errno = saved;
	return host;
}

WRAP(DIR *, opendir, const char *path)
{
	if (may_be_ours(path) && !strcmp(path, "/sys/class/infiniband_verbs"))
		check_providers(__builtin_return_address(0));
	return watch(NEXT(opendir)(REDIRECT(AT_FDCWD, path)));
}

WRAP(DIR *, fdopendir, int fd)
{
	return watch(NEXT(fdopendir)(fd));
}

static struct dirent *next_entry(DIR *host, struct dirent *(*read_next)(DIR *))
{
	struct listing *listing = find(host);
	struct dirent *entry;

	while ((entry = read_next(host)) && listing && is_ours(entry))
		continue;
	if (!entry && listing)
		while ((entry = read_next(listing->node)) && !is_ours(entry))
			continue;
	return entry;
}

WRAP(struct dirent *, readdir, DIR *host)
{
	return next_entry(host, NEXT(readdir));
}

WRAP(struct dirent *, readdir64, DIR *host)
{
	return next_entry(host, NEXT(readdir64));
}

WRAP(void, rewinddir, DIR *host)
{
	struct listing *listing = find(host);

	if (listing)
		NEXT(rewinddir)(listing->node);
	NEXT(rewinddir)(host);
}

WRAP(int, closedir, DIR *host)
{
	struct listing *listing = find(host);

	if (listing) {
		NEXT(closedir)(listing->node);
		listing->host = NULL;
		listings_open--;
	}
	return NEXT(closedir)(host);
}

/* glob() calls libc's own functions from inside, unless it is given others. */
#define GLOB(name) \
	WRAP(int, name, const char *pattern, int flags, void *on_error, glob_t *found) \
	{ \
		if (node_root() && !(flags & GLOB_ALTDIRFUNC) && \
		    (!strncmp(pattern, "/sys/", strlen("/sys/")) || !strncmp(pattern, "/dev/", strlen("/dev/")))) { \
			found->gl_opendir = (void *)shim_opendir; \
			found->gl_readdir = (void *)shim_readdir; \
			found->gl_closedir = (void *)shim_closedir; \
			found->gl_stat = stat; \
			found->gl_lstat = lstat; \
			flags |= GLOB_ALTDIRFUNC; \
		} \
		return NEXT(name)(pattern, flags, on_error, found); \
	}
GLOB(glob)
GLOB(glob64)
