/* nftw and ftw. glibc's read folders in ways that we cannot wrap, so a tree with the node's files is walked here. */
#include "paths.h"

#include <ftw.h>
#include <search.h>

typedef int nftw_visitor(const char *path, const struct stat *status, int type, struct FTW *place);
typedef int ftw_visitor(const char *path, const struct stat *status, int type);

struct walk {
	nftw_visitor *visit;
	ftw_visitor *visit_ftw; /* Only one of the two visitors is set. */
	int flags;
	int start; /* With FTW_CHDIR, the folder to return to. */
	dev_t file_system;
	void *visited; /* If links are followed, a search tree of the folders that we have seen. */
	char path[PATH_MAX + NAME_MAX + 1];
};

static int compare_files(const void *first, const void *second)
{
	const struct stat *one = first, *other = second;

	return memcmp(&one->st_ino, &other->st_ino, sizeof one->st_ino) ?:
	       memcmp(&one->st_dev, &other->st_dev, sizeof one->st_dev);
}

/* Returns 1 if the folder is new, 0 if a link has led to it before, and -1 if memory has run out. */
static int mark_visited(struct walk *walk, const struct stat *folder)
{
	struct stat *copy;

	if (tfind(folder, &walk->visited, compare_files))
		return 0;
	if ((copy = malloc(sizeof *copy)) && tsearch(memcpy(copy, folder, sizeof *copy), &walk->visited, compare_files))
		return 1;
	free(copy);
	return -1;
}

static int examine(const struct walk *walk, struct stat *status)
{
	const bool follows_links = !(walk->flags & FTW_PHYS);

	if (!(follows_links ? node_stat : node_lstat)(walk->path, status))
		return S_ISDIR(status->st_mode) ? FTW_D : S_ISLNK(status->st_mode) ? FTW_SL : FTW_F;
	return follows_links && !node_lstat(walk->path, status) ? FTW_SLN : FTW_NS;
}

static int report(struct walk *walk, const struct stat *status, int type, struct FTW place)
{
	int answer;

	if (walk->visit_ftw)
		return walk->visit_ftw(walk->path, status, type == FTW_SLN ? FTW_NS : type);
	if (!(walk->flags & FTW_CHDIR) || !place.base)
		return walk->visit(walk->path, status, type, &place);
	if (chdir(strndupa(walk->path, place.base)))
		return -1;
	answer = walk->visit(walk->path, status, type, &place);
	return fchdir(walk->start) ? -1 : answer;
}

/* With FTW_ACTIONRETVAL, two of the visitor's answers skip a part of the tree, and do not end the walk. */
static int ignore_skip(const struct walk *walk, int answer, int skip)
{
	return walk->flags & FTW_ACTIONRETVAL && answer == skip ? 0 : answer;
}

static int visit(struct walk *walk, struct FTW place);

static int visit_entries(struct walk *walk, struct dirent **entries, int count, int level)
{
	char *const end = strchr(walk->path, 0), *const name = end + (end[-1] != '/');
	int answer = 0;

	for (int i = 0; i < count && !answer; i++) {
		name[-1] = '/';
		strcpy(name, entries[i]->d_name);
		answer = visit(walk, (struct FTW){ .base = name - walk->path, .level = level });
	}
	*end = 0;
	return ignore_skip(walk, answer, FTW_SKIP_SIBLINGS);
}

static int visit_folder(struct walk *walk, const struct stat *status, struct FTW place)
{
	struct dirent **entries;
	int count, answer = walk->flags & FTW_PHYS ? 1 : mark_visited(walk, status);

	if (answer <= 0)
		return answer;
	if ((count = scan_folder(AT_FDCWD, walk->path, &entries, is_not_dot, NULL)) < 0)
		return errno == EACCES ? report(walk, status, FTW_DNR, place) : -1;
	answer = walk->flags & FTW_DEPTH ? 0 : report(walk, status, FTW_D, place);
	if (!answer)
		answer = visit_entries(walk, entries, count, place.level + 1);
	free_entries(entries, count);
	return !answer && walk->flags & FTW_DEPTH ? report(walk, status, FTW_DP, place) : answer;
}

/* Visits the file at `walk->path`, and all below it. Returns 0 if the walk is to go on. */
static int visit(struct walk *walk, struct FTW place)
{
	struct stat status = { 0 };
	int type = examine(walk, &status), answer;

	if (type == FTW_NS && (!place.level || (errno != EACCES && errno != ENOENT)))
		return -1;
	if (!place.level)
		walk->file_system = status.st_dev;
	if (type != FTW_NS && walk->flags & FTW_MOUNT && status.st_dev != walk->file_system)
		return 0;
	answer = type == FTW_D ? visit_folder(walk, &status, place) : report(walk, &status, type, place);
	return ignore_skip(walk, answer, FTW_SKIP_SUBTREE);
}

static int walk_tree(struct walk *walk, const char *top)
{
	size_t length = strlen(top);
	const char *slash;
	int answer;

	while (length > 1 && top[length - 1] == '/')
		length--;
	memcpy(walk->path, top, length);
	slash = strrchr(walk->path, '/');
	if (walk->flags & FTW_CHDIR && (walk->start = LIBC(open)(".", O_PATH | O_CLOEXEC)) < 0)
		return -1;
	answer = visit(walk, (struct FTW){ .base = slash ? slash + 1 - walk->path : 0 });
	tdestroy(walk->visited, free);
	if (walk->flags & FTW_CHDIR)
		LIBC(close)(walk->start);
	return ignore_skip(walk, answer, FTW_SKIP_SIBLINGS);
}

/* On x86-64, glibc also has an older nftw, which ignores FTW_ACTIONRETVAL, and some loaders hand us that one. */
#ifdef __x86_64__
#define NEXT_NFTW(name) ((typeof(&shim_##name))dlvsym(RTLD_NEXT, #name, "GLIBC_2.3.3"))
#else
#define NEXT_NFTW NEXT
#endif

#define WALKS(suffix) \
	WRAP(int, nftw##suffix, const char *top, nftw_visitor *visitor, int descriptors, int flags) \
	{ \
		return leads_to_node(top) ? walk_tree(&(struct walk){ .visit = visitor, .flags = flags }, top) : \
					    NEXT_NFTW(nftw##suffix)(top, visitor, descriptors, flags); \
	} \
	WRAP(int, ftw##suffix, const char *top, ftw_visitor *visitor, int descriptors) \
	{ \
		return leads_to_node(top) ? walk_tree(&(struct walk){ .visit_ftw = visitor }, top) : \
					    NEXT(ftw##suffix)(top, visitor, descriptors); \
	}
WALKS()
WALKS(64)
