/* Gives the two ends of a connection different maximum transfer units (MTUs). That works until a message is longer than
 * the smaller one. `softhca run --sanitize` finds it with a short message. With an argument, the two ends agree. */
#include "loopback.h"

enum { SIZE = 64 };

int main(int count, char **words __attribute__((unused)))
{
	const bool is_mended = count > 1;
	static char message[SIZE] = "hello", arrived[SIZE];
	struct ibv_mr *from, *to;

	create_qps();
	connect_qp(sender, receiver, is_mended ? IBV_MTU_1024 : IBV_MTU_2048);
	connect_qp(receiver, sender, IBV_MTU_1024);
	from = register_memory(message, SIZE);
	to = register_memory(arrived, SIZE);

	post_write(from, to);
	await_completion();

	printf("the receiver got \"%s\"\n", arrived);
	return ibv_dereg_mr(from) || ibv_dereg_mr(to);
}
