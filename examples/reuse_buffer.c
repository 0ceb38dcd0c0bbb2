/* Fills its buffer with the next message while the adapter may still need the last. On hardware the adapter is nearly
 * always quicker. `softhca run --sanitize` finds it. With an argument, the program waits for the completion first. */
#include "loopback.h"

#include <unistd.h>

enum { SIZE = 64, PREPARATION_US = 1000 };

int main(int count, char **words __attribute__((unused)))
{
	const bool is_mended = count > 1;
	static char message[SIZE] = "first", arrived[SIZE];
	struct ibv_mr *from, *to;

	create_qps();
	connect_qp(sender, receiver, IBV_MTU_1024);
	connect_qp(receiver, sender, IBV_MTU_1024);
	from = register_memory(message, SIZE);
	to = register_memory(arrived, SIZE);

	post_write(from, to);
	if (is_mended)
		await_completion();
	usleep(PREPARATION_US);
	strcpy(message, "second");
	if (!is_mended)
		await_completion();

	printf("the receiver got \"%s\"\n", arrived);
	return ibv_dereg_mr(from) || ibv_dereg_mr(to);
}
