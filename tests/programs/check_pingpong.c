/* A library to preload into rdma-core's ibv_*_pingpong programs. It checks every byte of their message.
 *
 * Their own option -c looks at one byte of each page, and exits with 0 whatever it finds.
 *
 * A pingpong program has one buffer, which it both sends from and receives into. This library fills the client's buffer
 * with a pattern, and compares each side's buffer with that pattern at the end. The server can hold the pattern only if
 * it has arrived, and a byte that is damaged in any round travels back and forth until the end. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* A datagram's payload follows the room for its global route header (GRH). */
enum { GRH_SIZE = 40 };

static unsigned char *buffer;
static size_t buffer_size, payload_offset;

/* It is never 0, and its period is a prime, so that a byte from another packet of the message does not match. */
static unsigned char pattern(size_t offset)
{
	return 1 + offset % 251;
}

void *ibv_reg_mr_iova2(void *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
	typeof(ibv_reg_mr_iova2) *real = dlsym(RTLD_NEXT, "ibv_reg_mr_iova2");

	buffer = address;
	buffer_size = length;
	return real(pd, address, length, iova, access);
}

void *ibv_reg_mr(void *pd, void *address, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

/* Newer versions of ibv_rc_pingpong register their buffer with this call. */
void *ibv_reg_buf_mr(void *pd, void *handle, void *address, size_t length, int access)
{
	typeof(ibv_reg_buf_mr) *real = dlsym(RTLD_NEXT, "ibv_reg_buf_mr");

	buffer = address;
	buffer_size = length;
	return real(pd, handle, address, length, access);
}

/* Only ibv_ud_pingpong makes an address handle. */
void *ibv_create_ah(void *pd, void *attributes)
{
	typeof(ibv_create_ah) *real = dlvsym(RTLD_NEXT, "ibv_create_ah", "IBVERBS_1.1");

	payload_offset = GRH_SIZE;
	return real(pd, attributes);
}

/* Only the client looks up a host. It does so after it has registered its buffer, and before it sends. */
int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints, struct addrinfo **result)
{
	typeof(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");

	for (size_t offset = 0; host && offset < buffer_size; offset++)
		buffer[offset] = pattern(offset);
	return real(host, service, hints, result);
}

int ibv_dereg_mr(void *mr)
{
	typeof(ibv_dereg_mr) *real = dlvsym(RTLD_NEXT, "ibv_dereg_mr", "IBVERBS_1.1");

	for (size_t offset = payload_offset; offset < buffer_size; offset++) {
		if (buffer[offset] != pattern(offset)) {
			fprintf(stderr, "byte %zu of the message differs\n", offset - payload_offset);
			exit(1);
		}
	}
	printf("verified %zu bytes\n", buffer_size - payload_offset);
	return real(mr);
}
