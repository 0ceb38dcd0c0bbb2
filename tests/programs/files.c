/* Reaches a node's files through the less common calls of libc.
 *
 * `files calls` checks each of them. `files nftw TOP...` and `files fts TOP...` print all that walks in several
 * modes report, so that a test can compare the walk on a node with glibc's own. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/wait.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define DEVICE "/sys/class/infiniband/softhca0"

static int nftw_flags, matches;
static volatile size_t unknown_size = 64; /* so that the compiler must use the fortified calls */

static int print_visit(const char *path, const struct stat *status, int type, struct FTW *place)
{
	const char *name = path + place->base;
	struct stat here;

	printf("%s %s type %d level %d mode %o\n", path, name, type, place->level, status->st_mode);
	if (nftw_flags & FTW_CHDIR)
		assert(!lstat(name, &here) && here.st_ino == status->st_ino);
	if (nftw_flags & FTW_ACTIONRETVAL)
		return !strcmp(name, "gids") ? FTW_SKIP_SUBTREE : !strcmp(name, "link_downed") ? FTW_SKIP_SIBLINGS : 0;
	return nftw_flags & FTW_MOUNT && !strcmp(name, "rate") ? 7 : 0;
}

static int print_simply(const char *path, const struct stat *status, int type)
{
	printf("%s type %d mode %o\n", path, type, status->st_mode);
	return 0;
}

static void walk_with_nftw(char **tops)
{
	static const int modes[] = { 0, FTW_PHYS, FTW_DEPTH, FTW_PHYS | FTW_CHDIR, FTW_MOUNT, FTW_ACTIONRETVAL,
				     FTW_PHYS | FTW_DEPTH | FTW_ACTIONRETVAL };

	for (; *tops; tops++) {
		for (size_t i = 0; i < COUNT(modes); i++)
			printf("ends with %d\n", nftw(*tops, print_visit, 4, nftw_flags = modes[i]));
		printf("ends with %d\n", ftw(*tops, print_simply, 4));
	}
}

static int by_name(const FTSENT **one, const FTSENT **other)
{
	return strcmp((*one)->fts_name, (*other)->fts_name);
}

static void steer(FTS *walk, FTSENT *entry)
{
	if (entry->fts_info == FTS_D && !strcmp(entry->fts_name, "gids"))
		fts_set(walk, entry, FTS_SKIP);
	if (entry->fts_info == FTS_SL && !entry->fts_level)
		fts_set(walk, entry, FTS_FOLLOW);
	if (!strcmp(entry->fts_name, "lid") && !entry->fts_number++)
		fts_set(walk, entry, FTS_AGAIN);
	if (!strcmp(entry->fts_name, "ports"))
		for (FTSENT *child = fts_children(walk, 0); child; child = child->fts_link)
			printf("child %s\n", child->fts_name);
}

static void walk_with_fts(char **tops)
{
	static const int modes[] = { FTS_PHYSICAL, FTS_LOGICAL, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR,
				     FTS_PHYSICAL | FTS_SEEDOT | FTS_XDEV };

	for (size_t i = 0; i < 2 * COUNT(modes); i++) {
		const bool is_steered = i % 2;
		FTS *walk = fts_open(tops, modes[i / 2], is_steered ? by_name : NULL);
		FTSENT *entry;

		while ((entry = fts_read(walk))) {
			assert(entry->fts_pathlen == strlen(entry->fts_path));
			printf("%s %s info %d level %d errno %d reachable %d\n", entry->fts_path, entry->fts_name,
			       entry->fts_info, entry->fts_level, entry->fts_errno, !access(entry->fts_accpath, F_OK));
			if (is_steered)
				steer(walk, entry);
		}
		assert(!errno && !fts_close(walk));
	}
}

static int is_infiniband(const struct dirent *entry)
{
	return !strncmp(entry->d_name, "infiniband", strlen("infiniband"));
}

static int count_match(const char *path, const struct stat *status, int type, struct FTW *place)
{
	matches += !strcmp(path, DEVICE) && type == FTW_SL;
	return 0;
}

static void check_walks_from_above(void)
{
	FTS *walk = fts_open((char *[]){ "/dev", NULL }, FTS_PHYSICAL, NULL);
	FTSENT *entry;

	while ((entry = fts_read(walk)) && strcmp(entry->fts_path, "/dev/infiniband/uverbs0"))
		continue;
	assert(entry && S_ISCHR(entry->fts_statp->st_mode) && !fts_close(walk));
	assert(!nftw("/sys/class", count_match, 4, FTW_PHYS) && matches == 1);
}

static void check_listings(void)
{
	DIR *classes = opendir("/sys/class");
	struct dirent **names, copy, *entry;
	glob_t found;
	long position;

	assert(scandir("/sys/class", &names, is_infiniband, alphasort) == 3);
	assert(!strcmp(names[2]->d_name, "infiniband_verbs"));
	assert(scandirat(dirfd(classes), "infiniband", &names, NULL, alphasort) > 2);
	assert(!strcmp(names[2]->d_name, "softhca0"));
	while (!readdir_r(classes, &copy, &entry) && entry && !is_infiniband(entry))
		continue;
	position = telldir(classes);
	assert(entry && !readdir_r(classes, &copy, &entry) && is_infiniband(entry));
	seekdir(classes, position);
	assert(!strcmp(readdir(classes)->d_name, copy.d_name));
	assert(!chdir("/sys") && !glob("class/infini*/umad0", 0, NULL, &found) && found.gl_pathc == 1);
}

static void check_single_files(void)
{
	char text[PATH_MAX], *command[] = { "grep", "-q", "CA", NULL };
	posix_spawn_file_actions_t actions;
	int status;
	pid_t child;

	assert(freopen(DEVICE "/node_type", "r", stdin) && !strcmp(fgets(text, sizeof text, stdin), "1: CA\n"));
	assert(freopen(DEVICE "/ports/1/gid_attrs/ndevs/0", "r", stdin) && getchar() == EOF && errno == EINVAL);
	assert(readlinkat(AT_FDCWD, DEVICE "/device", text, unknown_size) == strlen("../../../1b00:01:00.0"));
	assert(inotify_add_watch(inotify_init(), "/dev/infiniband", IN_CREATE) >= 0);
	assert(pathconf(DEVICE, _PC_NAME_MAX) > 0);
	assert(!chdir("/dev/infiniband") && !strcmp(get_current_dir_name(), "/dev/infiniband"));
	assert(!strcmp(getcwd(text, unknown_size / 4), "/dev/infiniband"));
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, DEVICE "/node_type", O_RDONLY, 0);
	assert(!posix_spawnp(&child, command[0], &actions, NULL, command, environ));
	assert(waitpid(child, &status, 0) == child && !status);
}

int main(int count, char **words)
{
	if (!strcmp(words[1], "nftw")) {
		walk_with_nftw(words + 2);
	} else if (!strcmp(words[1], "fts")) {
		walk_with_fts(words + 2);
	} else {
		check_walks_from_above();
		check_listings();
		check_single_files();
		puts("all calls agree");
	}
	return 0;
}
