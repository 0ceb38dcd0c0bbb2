/* Calls the functions that the shim has and glibc 2.28 lacks, as a program that looks them up would. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <stdio.h>
#include <sys/stat.h>

#define DEVICE "/dev/infiniband/uverbs0"
#define LINK "/sys/class/infiniband/softhca0"
#define FIND(name) ((int (*)())dlsym(RTLD_DEFAULT, name))
#define SHOWS(is_type, call) (status.st_mode = 0, assert(!call && is_type(status.st_mode)))

int main(void)
{
	int device = open(DEVICE, O_RDWR);
	struct stat status;

	SHOWS(S_ISCHR, stat(DEVICE, &status));
	assert(!dlerror());
	SHOWS(S_ISDIR, FIND("stat")(LINK, &status));
	SHOWS(S_ISDIR, FIND("stat64")(LINK, &status));
	SHOWS(S_ISLNK, FIND("lstat")(LINK, &status));
	SHOWS(S_ISLNK, FIND("lstat64")(LINK, &status));
	SHOWS(S_ISCHR, FIND("fstat")(device, &status));
	SHOWS(S_ISCHR, FIND("fstat64")(device, &status));
	SHOWS(S_ISCHR, FIND("fstatat")(AT_FDCWD, DEVICE, &status, 0));
	SHOWS(S_ISCHR, FIND("fstatat64")(AT_FDCWD, DEVICE, &status, 0));
	assert(fcntl(device, F_DUPFD, 900) == 900);
	FIND("closefrom")(device);
	assert(fcntl(device, F_GETFD) < 0 && fcntl(900, F_GETFD) < 0);
	printf("glibc %s\n", gnu_get_libc_version());
	return 0;
}
