/* Lists the folders that hold mount points (see paths.h), with the node's entries in place of the host's. */
#include "paths.h"

#include <glob.h>
#include <stddef.h>

enum { MAX_LISTINGS = 32 };

/* A host's folder that the program is listing, and the node's folder of the same name, whose entries come after it. */
static struct listing {
	DIR *_Atomic host;
	DIR *node;
	const char *path; /* As the program sees it. */
	long node_entries; /* How many of the node's entries the program has read. */
} listings[MAX_LISTINGS];
static atomic_int listings_open;

static struct listing *find(DIR *host)
{
	for (size_t i = 0; listings_open && host && i < COUNT(listings); i++)
		if (listings[i].host == host)
			return &listings[i];
	return NULL;
}

static bool join(char *path, const char *top, const char *parent)
{
	return snprintf(path, PATH_MAX, "%s%s", top, parent) < PATH_MAX;
}

static void append_node_listing(DIR *host, const char *parent)
{
	char path[PATH_MAX];
	DIR *node;

	if (!join(path, node_root(), parent) || !(node = LIBC(opendir)(path)))
		return;
	for (size_t i = 0; i < COUNT(listings); i++) {
		DIR *vacant = NULL;

		if (atomic_compare_exchange_strong(&listings[i].host, &vacant, host)) {
			listings[i].node = node;
			listings[i].path = parent;
			listings[i].node_entries = 0;
			listings_open++;
			return;
		}
	}
	LIBC(closedir)(node);
}

/* If this folder is a mount's parent below `top`, returns its path there. `known` keeps the parents for the next call. */
static const char *as_parent(const struct stat *folder, const char *top, struct stat *known)
{
	char path[PATH_MAX];

	for (size_t i = 0; i < COUNT(mounts); i++) {
		if (!is_active(&mounts[i]))
			continue;
		if (!known[i].st_ino && join(path, top, mounts[i].parent))
			real_fstatat(AT_FDCWD, path, &known[i], 0);
		if (is_same_file(folder, &known[i]))
			return mounts[i].parent;
	}
	return NULL;
}

static DIR *watch(DIR *folder)
{
	static struct stat host_parents[COUNT(mounts)], node_parents[COUNT(mounts)];
	const char *parent;
	struct stat status;
	int saved = errno;

	if (!folder || !node_root() || real_fstat(dirfd(folder), &status))
		return folder;
	if ((parent = as_parent(&status, "", host_parents))) {
		append_node_listing(folder, parent);
		is_walking_real_folder = false;
	} else if (as_parent(&status, node_root(), node_parents)) {
		is_walking_real_folder = true;
	}
	errno = saved;
	return folder;
}

WRAP(DIR *, opendir, const char *path)
{
	check_providers(path, __builtin_return_address(0));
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

	while ((entry = read_next(host)) && listing && is_node_entry(listing->path, entry->d_name))
		continue;
	if (entry || !listing)
		return entry;
	while ((entry = read_next(listing->node)) && !is_node_entry(listing->path, entry->d_name))
		continue;
	listing->node_entries += entry != NULL;
	return entry;
}

#define READDIR(name) \
	WRAP(struct dirent *, name, DIR *host) \
	{ \
		return next_entry(host, NEXT(name)); \
	} \
	WRAP(int, name##_r, DIR *host, struct dirent *copy, struct dirent **entry) \
	{ \
		if (!find(host)) \
			return NEXT(name##_r)(host, copy, entry); \
		if ((*entry = shim_##name(host))) \
			*entry = memcpy(copy, *entry, offsetof(struct dirent, d_name) + strlen((*entry)->d_name) + 1); \
		return 0; \
	}
TWINS(READDIR, readdir)

static void rewind_node(struct listing *listing)
{
	if (listing) {
		LIBC(rewinddir)(listing->node);
		listing->node_entries = 0;
	}
}

WRAP(void, rewinddir, DIR *host)
{
	rewind_node(find(host));
	NEXT(rewinddir)(host);
}

/* The kernel's positions are never negative, and -1 means failure. So we use the numbers below -1 for positions among
 * the node's entries. */
WRAP(long, telldir, DIR *host)
{
	struct listing *listing = find(host);

	return listing && listing->node_entries ? -1 - listing->node_entries : NEXT(telldir)(host);
}

WRAP(void, seekdir, DIR *host, long position)
{
	struct listing *listing = find(host);

	rewind_node(listing);
	if (!listing || position >= 0)
		NEXT(seekdir)(host, position);
	else
		while (listing->node_entries < -1 - position && shim_readdir(host))
			continue;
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

int is_not_dot(const struct dirent *entry)
{
	return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

void free_entries(struct dirent **entries, int count)
{
	for (int i = 0; i < count; i++)
		free(entries[i]);
	free(entries);
}

/* glibc's scandir reads a folder without calling readdir, so it would not find the node's entries. */
int scan_folder(int folder, const char *path, struct dirent ***entries, entry_filter *filter, entry_order *order)
{
	int fd = LIBC(openat)(folder, REDIRECT(folder, path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *stream = fd < 0 ? NULL : shim_fdopendir(fd);
	struct dirent *entry, **found = NULL, **longer;
	int count = 0, saved = errno, error;

	if (!stream) {
		if (fd >= 0)
			LIBC(close)(fd);
		return -1;
	}
	for (errno = 0; (entry = shim_readdir(stream)); errno = 0) {
		if (filter && !filter(entry))
			continue;
		if (!(longer = reallocarray(found, count + 1, sizeof *found)))
			break;
		found = longer;
		if (!(found[count] = malloc(entry->d_reclen)))
			break;
		memcpy(found[count++], entry, entry->d_reclen);
	}
	error = errno;
	shim_closedir(stream);
	errno = error ?: saved;
	if (error) {
		free_entries(found, count);
		return -1;
	}
	if (order && count)
		qsort(found, count, sizeof *found, (comparison_fn_t)order);
	*entries = found;
	return count;
}

#define SCANDIR(suffix) \
	WRAP(int, scandirat##suffix, int folder, const char *path, void *entries, void *filter, void *order) \
	{ \
		return node_root() ? scan_folder(folder, path, entries, filter, order) : \
				     NEXT(scandirat##suffix)(folder, path, entries, filter, order); \
	} \
	WRAP(int, scandir##suffix, const char *path, void *entries, void *filter, void *order) \
	{ \
		return shim_scandirat##suffix(AT_FDCWD, path, entries, filter, order); \
	}
SCANDIR()
SCANDIR(64)

static bool may_match_ours(const char *pattern)
{
	if (pattern[0] != '/')
		return may_be_ours(pattern) || leads_to_node(".");
	return starts_with(pattern, "/sys/") || starts_with(pattern, "/dev/");
}

/* glob calls libc's own functions directly, and so bypasses our wrappers, unless we pass it ours. */
#define GLOB(name) \
	WRAP(int, name, const char *pattern, int flags, void *on_error, glob_t *found) \
	{ \
		if (node_root() && pattern && found && !(flags & GLOB_ALTDIRFUNC) && may_match_ours(pattern)) { \
			found->gl_opendir = (void *)shim_opendir; \
			found->gl_readdir = (void *)shim_readdir; \
			found->gl_closedir = (void *)shim_closedir; \
			found->gl_stat = node_stat; \
			found->gl_lstat = node_lstat; \
			flags |= GLOB_ALTDIRFUNC; \
		} \
		return NEXT(name)(pattern, flags, on_error, found); \
	}
TWINS(GLOB, glob)
