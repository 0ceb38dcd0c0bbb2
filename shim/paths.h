/* Declarations for the files that show a node's folder in /sys and /dev. paths.c explains the scheme. */
#pragma once
#include "shim.h"

#include <dirent.h>

/* On the 64-bit systems that we support, each call and its "64" twin take the same structures. */
_Static_assert(sizeof(struct stat) == sizeof(struct stat64), "softhca needs a 64-bit system");
#define TWINS(DEFINE, name) DEFINE(name) DEFINE(name##64)

/* In the host's folder `parent`, the entries that match `name` are the node's. They behave as if the node's files or
 * folders of the same paths were mounted there. */
struct mount {
	const char *parent, *name;
	enum { WHOLE_NAME, PREFIX } match;
	bool (*condition)(void); /* If there is one, the mount exists only where it holds. */
};
enum { MOUNT_COUNT = 23 };

/* node.c. Both paths are empty until node_root has been called. */
extern char root[PATH_MAX], hostname_file[PATH_MAX];

/* paths.c */
extern const struct mount mounts[MOUNT_COUNT];
extern _Thread_local bool is_walking_real_folder;
bool is_active(const struct mount *mount);
bool is_node_entry(const char *parent, const char *name);
bool starts_with(const char *text, const char *prefix);
char *strip_root(char *path); /* Unlike hide_root, it also does so for the node's folders above the mount points. */
bool is_node_file(int fd);
bool leads_to_node(const char *path);

/* status.c */
int real_fstatat(int folder, const char *path, struct stat *status, int flags);
int node_stat(const char *path, struct stat *status);
int node_lstat(const char *path, struct stat *status);
bool is_stand_in(mode_t mode, dev_t file_system);
bool is_same_file(const struct stat *one, const struct stat *other);

/* listing.c */
typedef int entry_filter(const struct dirent *);
typedef int entry_order(const struct dirent **, const struct dirent **);
int scan_folder(int folder, const char *path, struct dirent ***entries, entry_filter *filter, entry_order *order);
void free_entries(struct dirent **entries, int count);
int is_not_dot(const struct dirent *entry);
