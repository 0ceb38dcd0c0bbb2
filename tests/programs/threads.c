/* Two threads post on one device at once, each to its own QP, and check what they wrote. */
#include "connect.h"

#include <pthread.h>

enum { THREADS = 2, ROUNDS = 5000 };

static void *work(void *context)
{
	struct loop loop = connect_to_self(context);

	for (int round = 0; round < ROUNDS; round++) {
		snprintf(loop.memory, HALF, "%d", round);
		if (!write_first_half(&loop) || strcmp(loop.memory, loop.memory + HALF))
			exit(1);
	}
	disconnect(&loop);
	return NULL;
}

int main(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	pthread_t threads[THREADS];

	for (int index = 0; index < THREADS; index++)
		pthread_create(&threads[index], NULL, work, context);
	for (int index = 0; index < THREADS; index++)
		pthread_join(threads[index], NULL);
	printf("%d writes arrived\n", THREADS * ROUNDS);
	return 0;
}
