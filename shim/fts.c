/* The fts calls. glibc's read folders in ways that we cannot wrap, so a tree with the node's files is walked here.
 *
 * This walk never changes the working folder, and it examines every file even under FTS_NOSTAT, both of which
 * the interface allows. glibc's fts_set only writes to the entry, so it serves our walks too. */
#include "paths.h"

#include <fts.h>
#include <stddef.h>

typedef int fts_order(const FTSENT **, const FTSENT **);

/* The `fts_array` of our walks points here, which distinguishes them from glibc's. */
static FTSENT *our_tag;

static bool is_ours(const FTS *walk)
{
	return walk->fts_array == &our_tag;
}

/* One allocation holds the entry with its name, and after those its path. */
static FTSENT *new_entry(FTSENT *parent, const char *name)
{
	const char *above = parent ? parent->fts_path : "";
	const char *slash = *above && above[strlen(above) - 1] != '/' ? "/" : "";
	const size_t name_size = strlen(name) + 1, path_size = strlen(above) + strlen(slash) + name_size;
	struct {
		struct stat status;
		FTSENT entry;
	} *block = calloc(1, sizeof *block + name_size + path_size);
	FTSENT *entry;

	if (!block)
		return NULL;
	entry = &block->entry;
	entry->fts_statp = &block->status;
	entry->fts_parent = parent;
	entry->fts_level = parent ? parent->fts_level + 1 : FTS_ROOTPARENTLEVEL;
	entry->fts_instr = FTS_NOINSTR;
	entry->fts_namelen = name_size - 1;
	entry->fts_pathlen = path_size - 1;
	entry->fts_path = entry->fts_accpath = mempcpy((char *)entry + offsetof(FTSENT, fts_name), name, name_size);
	stpcpy(stpcpy(stpcpy(entry->fts_path, above), slash), name);
	return entry;
}

/* Returns the entry's next sibling. */
static FTSENT *free_entry(FTSENT *entry)
{
	FTSENT *sibling = entry->fts_link;

	free(entry->fts_statp);
	return sibling;
}

static void free_siblings(FTSENT *entry)
{
	while (entry)
		entry = free_entry(entry);
}

static int folder_type(FTSENT *entry)
{
	if (entry->fts_level > FTS_ROOTLEVEL && (!strcmp(entry->fts_name, ".") || !strcmp(entry->fts_name, "..")))
		return FTS_DOT;
	for (FTSENT *above = entry->fts_parent; above->fts_level >= FTS_ROOTLEVEL; above = above->fts_parent) {
		if (is_same_file(above->fts_statp, entry->fts_statp)) {
			entry->fts_cycle = above;
			return FTS_DC;
		}
	}
	return FTS_D;
}

static FTSENT *examine(const FTS *walk, FTSENT *entry, bool must_follow)
{
	const int following = entry->fts_level == FTS_ROOTLEVEL ? FTS_LOGICAL | FTS_COMFOLLOW : FTS_LOGICAL;
	const bool follows = must_follow || walk->fts_options & following;
	struct stat *status = entry->fts_statp;

	if (!(follows ? node_stat : node_lstat)(entry->fts_path, status)) {
		entry->fts_info = S_ISDIR(status->st_mode) ? folder_type(entry) :
				  S_ISLNK(status->st_mode) ? FTS_SL :
				  S_ISREG(status->st_mode) ? FTS_F : FTS_DEFAULT;
	} else if (follows && !node_lstat(entry->fts_path, status)) {
		entry->fts_info = FTS_SLNONE;
	} else {
		entry->fts_info = FTS_NS;
		entry->fts_errno = errno;
	}
	entry->fts_dev = status->st_dev;
	entry->fts_ino = status->st_ino;
	entry->fts_nlink = status->st_nlink;
	return entry;
}

/* Adds a file to a list of siblings, in the program's order if it has one, and else at the front. */
static bool add_entry(const FTS *walk, FTSENT **list, FTSENT *parent, const char *name)
{
	FTSENT *entry = new_entry(parent, name);

	if (!entry)
		return false;
	examine(walk, entry, false);
	while (*list && walk->fts_compar && walk->fts_compar(list, &entry) < 0)
		list = &(*list)->fts_link;
	entry->fts_link = *list;
	*list = entry;
	return true;
}

static void forget_children(FTS *walk)
{
	free_siblings(walk->fts_child);
	walk->fts_child = NULL;
}

/* Lists the current folder into `fts_child`. Returns an errno. */
static int read_children(FTS *walk)
{
	entry_filter *filter = walk->fts_options & FTS_SEEDOT ? NULL : is_not_dot;
	struct dirent **names;
	int count = scan_folder(AT_FDCWD, walk->fts_cur->fts_path, &names, filter, NULL), left = count;

	if (count < 0)
		return errno;
	while (left && add_entry(walk, &walk->fts_child, walk->fts_cur, names[left - 1]->d_name))
		left--;
	free_entries(names, count);
	if (left)
		forget_children(walk);
	return left ? ENOMEM : 0;
}

static int close_walk(FTS *walk)
{
	for (FTSENT *entry = walk->fts_cur, *parent; entry; entry = parent) {
		parent = entry->fts_parent;
		free_siblings(entry);
	}
	forget_children(walk);
	free(walk);
	return 0;
}

/* The walk begins at an entry above the roots, which has them as its children. */
static FTS *open_walk(char *const *roots, int options, fts_order *order)
{
	FTS *walk = calloc(1, sizeof *walk);
	size_t left = 0;

	if (!walk)
		return NULL;
	*walk = (FTS){ .fts_array = &our_tag, .fts_options = options | FTS_NOCHDIR, .fts_compar = (void *)order,
		       .fts_cur = new_entry(NULL, "") };
	while (roots[left])
		left++;
	while (left && walk->fts_cur && add_entry(walk, &walk->fts_child, walk->fts_cur, roots[left - 1]))
		left--;
	if (!left)
		return walk;
	close_walk(walk);
	return NULL;
}

/* As in glibc, a root's name becomes the last part of its path once the walk reaches it. */
static void begin_root(FTS *walk, FTSENT *root)
{
	const char *slash = strrchr(root->fts_path, '/');

	if (slash && root->fts_pathlen > 1) {
		root->fts_namelen = strlen(slash + 1);
		memcpy((char *)root + offsetof(FTSENT, fts_name), slash + 1, root->fts_namelen + 1);
	}
	walk->fts_dev = root->fts_dev;
}

/* Moves to the first of these siblings that the program has not ruled out, or else back to their parent. */
static FTSENT *advance(FTS *walk, FTSENT *entry, FTSENT *parent)
{
	while (entry && entry->fts_instr == FTS_SKIP)
		entry = free_entry(entry);
	walk->fts_cur = entry ?: parent;
	if (!entry) {
		parent->fts_info = FTS_DP;
		errno = 0;
		return parent->fts_level == FTS_ROOTPARENTLEVEL ? NULL : parent;
	}
	if (entry->fts_instr == FTS_FOLLOW)
		examine(walk, entry, true)->fts_instr = FTS_NOINSTR;
	if (entry->fts_level == FTS_ROOTLEVEL)
		begin_root(walk, entry);
	return entry;
}

static FTSENT *descend(FTS *walk)
{
	FTSENT *children = walk->fts_child;

	walk->fts_child = NULL;
	return advance(walk, children, walk->fts_cur);
}

static FTSENT *read_next(FTS *walk)
{
	FTSENT *entry = walk->fts_cur, *parent = entry->fts_parent;
	const int instruction = entry->fts_instr;
	const bool is_link = entry->fts_info == FTS_SL || entry->fts_info == FTS_SLNONE;

	if (!parent)
		return descend(walk);
	entry->fts_instr = FTS_NOINSTR;
	if (instruction == FTS_AGAIN || (instruction == FTS_FOLLOW && is_link)) {
		forget_children(walk);
		return examine(walk, entry, instruction == FTS_FOLLOW);
	}
	if (entry->fts_info != FTS_D)
		return advance(walk, free_entry(entry), parent);
	if (instruction == FTS_SKIP || (walk->fts_options & FTS_XDEV && entry->fts_dev != walk->fts_dev)) {
		forget_children(walk);
	} else if (!walk->fts_child && (entry->fts_errno = read_children(walk))) {
		entry->fts_info = FTS_DNR;
		return entry;
	}
	return descend(walk);
}

static FTSENT *list_children(FTS *walk)
{
	errno = walk->fts_cur->fts_info == FTS_D && !walk->fts_child ? read_children(walk) : 0;
	return walk->fts_child;
}

static bool any_leads_to_node(char *const *roots)
{
	while (*roots && !leads_to_node(*roots))
		roots++;
	return *roots != NULL;
}

#define FTS_CALLS(fts) \
	WRAP(FTS *, fts##_open, char *const *roots, int options, fts_order *order) \
	{ \
		return any_leads_to_node(roots) ? open_walk(roots, options, order) : \
						  NEXT(fts##_open)(roots, options, order); \
	} \
	WRAP(FTSENT *, fts##_read, FTS *walk) \
	{ \
		return is_ours(walk) ? read_next(walk) : NEXT(fts##_read)(walk); \
	} \
	WRAP(FTSENT *, fts##_children, FTS *walk, int options) \
	{ \
		return is_ours(walk) ? list_children(walk) : NEXT(fts##_children)(walk, options); \
	} \
	WRAP(int, fts##_close, FTS *walk) \
	{ \
		return is_ours(walk) ? close_walk(walk) : NEXT(fts##_close)(walk); \
	}
TWINS(FTS_CALLS, fts)
