/* Threads post at once, each to its own QP, and check what they wrote. Half of them share one context. */
#include "connect.h"

#include <pthread.h>

enum { THREADS = 40, ROUNDS = 250 };

static struct ibv_device *device;

static void *work(void *shared)
{
	struct ibv_context *context = shared ? shared : ibv_open_device(device);
	struct loop loop = connect_to_self(context);

	for (int round = 0; round < ROUNDS; round++) {
		snprintf(loop.memory, HALF, "%d", round);
		if (!write_first_half(&loop) || strcmp(loop.memory, loop.memory + HALF))
			exit(1);
	}
	disconnect(&loop);
	if (!shared)
		ibv_close_device(context);
	return NULL;
}

int main(void)
{
	struct ibv_context *context = ibv_open_device(device = ibv_get_device_list(NULL)[0]);
	pthread_t threads[THREADS];

	for (int index = 0; index < THREADS; index++)
		pthread_create(&threads[index], NULL, work, index % 2 ? context : NULL);
	for (int index = 0; index < THREADS; index++)
		pthread_join(threads[index], NULL);
	printf("%d writes arrived\n", THREADS * ROUNDS);
	return 0;
}
