/* Keeps a registration in a cache, by its address, and uses it for new memory at that address. The adapter then sends
 * the old pages, with no error. `softhca run --sanitize` finds it. With an argument, the program registers anew. */
#include "loopback.h"

#include <sys/mman.h>

enum { SIZE = 4096 };

static char *new_buffer(void *address, const char *text)
{
	char *buffer = mmap(address, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(buffer != MAP_FAILED);
	return strcpy(buffer, text);
}

int main(int count, char **words __attribute__((unused)))
{
	const bool is_mended = count > 1;
	static char arrived[SIZE];
	char *buffer = new_buffer(NULL, "first");
	struct ibv_mr *cached, *to;

	create_qps();
	connect_qp(sender, receiver, IBV_MTU_1024);
	connect_qp(receiver, sender, IBV_MTU_1024);
	cached = register_memory(buffer, SIZE);
	to = register_memory(arrived, SIZE);

	if (is_mended)
		CHECK(!ibv_dereg_mr(cached));
	munmap(buffer, SIZE);
	buffer = new_buffer(buffer, "second");
	if (is_mended || cached->addr != buffer)
		cached = register_memory(buffer, SIZE);
	post_write(cached, to);
	await_completion();

	printf("the receiver got \"%s\"\n", arrived);
	return ibv_dereg_mr(cached) || ibv_dereg_mr(to);
}
