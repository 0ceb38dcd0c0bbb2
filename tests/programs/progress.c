/* `progress PLUGIN...`: loads plugins as MPI libraries do, and prints for each what its call of ucp_worker_progress has
 * returned, and how often that has yielded the processor. */
#include "ends.h"

#include <dlfcn.h>

static int yields;

int sched_yield(void)
{
	yields++;
	return 0;
}

int main(int count, char **words)
{
	open_end(&near);
	for (int index = 1; index < count; index++) {
		void *plugin = dlopen(words[index], RTLD_LAZY | RTLD_LOCAL);
		unsigned (*progress)(unsigned *events);

		CHECK(plugin && (progress = dlsym(plugin, "plugin_progress")));
		make_qp(&near);
		for (unsigned events = 0; events < 2; events++) {
			yields = 0;
			printf("%u events, ", progress(&events));
			printf("%d yields\n", yields);
		}
	}
	return 0;
}
