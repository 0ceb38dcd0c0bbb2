/* A user's compiled program, for the tools that need one. */
#include "connect.h"

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = ibv_open_device(devices[0]);
	struct loop loop = connect_to_self(context);

	strcpy(loop.memory, "arrived");
	write_first_half(&loop);
	puts(loop.memory + HALF);
	disconnect(&loop);
	ibv_close_device(context);
	ibv_free_device_list(devices);
	return 0;
}
