/* A library to preload. It refuses the rdma_cm commands that came with AF_IB, so librdmacm sends the older ones,
 * as it otherwise does only in a thread that races with its start. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

ssize_t write(int fd, const void *data, size_t size)
{
	ssize_t (*next)(int, const void *, size_t) = dlsym(RTLD_NEXT, "write");
	const struct rdma_ucm_cmd_hdr *header = data;

	if (size > sizeof *header && size == sizeof *header + header->in &&
	    header->cmd >= RDMA_USER_CM_CMD_QUERY && header->cmd <= RDMA_USER_CM_CMD_JOIN_MCAST) {
		errno = EINVAL;
		return -1;
	}
	return next(fd, data, size);
}
