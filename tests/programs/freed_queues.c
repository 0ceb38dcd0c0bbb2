/* `freed_queues SCENARIO`: gives queues up in some way, and then checks that a forked child cannot write to its parent's
 * memory through the pages that they had. */
#include "ends.h"

enum { BLOCKS = 1000, BLOCK = 1000 };

static void check_that_the_heap_is_private(void)
{
	static char *blocks[BLOCKS];
	pid_t child;

	for (int index = 0; index < BLOCKS; index++)
		blocks[index] = memset(malloc(BLOCK), 'p', BLOCK);
	if (!(child = fork())) {
		for (int index = 0; index < BLOCKS; index++)
			memset(blocks[index], 'c', BLOCK);
		_exit(0);
	}
	await_success(child);
	for (int index = 0; index < BLOCKS; index++)
		CHECK(is_all(blocks[index], BLOCK, 'p'));
}

/* The shim keeps the pages of live queues from a child in any case. So the mappings must tell the rest. */
static void check_that_no_mapping_lies_in_the_heap(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	extern char end;
	uintptr_t start;
	char sharing;

	while (fscanf(maps, "%lx-%*x %*3c%c%*[^\n]", &start, &sharing) == 2)
		CHECK(sharing == 'p' || start < (uintptr_t)&end || start >= (uintptr_t)sbrk(0));
	fclose(maps);
}

static void destroy(void)
{
	struct end *ends[] = { &near, &far };

	for (size_t index = 0; index < COUNT(ends); index++)
		CHECK(!ibv_destroy_qp(ends[index]->qp) && !ibv_destroy_cq(ends[index]->cq));
}

static void destroy_an_srq(void)
{
	struct ibv_srq *srq = ibv_create_srq(near.pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } });

	CHECK(srq && !ibv_destroy_srq(srq));
	destroy();
}

/* The provider moves the completion from the old buffer, after the adapter has finished with that. */
static void resize(void)
{
	struct ibv_mr *mr = expose(&near, new_pages(PAGE), PAGE);

	post_receive(expose(&far, new_pages(PAGE), PAGE), 0, PAGE);
	CHECK(!perform(IBV_WR_SEND, mr, 0, NULL, 0, PAGE));
	CHECK(!ibv_resize_cq(far.cq, 4 * DEPTH) && !completion(&far));
	destroy();
}

static void fail_to_create(void)
{
	CHECK(!ibv_create_cq(near.context, DEPTH, NULL, NULL, near.context->num_comp_vectors));
	destroy();
}

static void close_with_objects_left(void)
{
	CHECK(!ibv_close_device(near.context) && !ibv_close_device(far.context));
}

static void destroy_in_a_child(void)
{
	const pid_t child = fork();

	if (child) {
		await_success(child);
		_exit(0);
	}
	destroy();
}

static const struct scenario scenarios[] = {
	SCENARIO(destroy),	  SCENARIO(destroy_an_srq),	     SCENARIO(resize),
	SCENARIO(fail_to_create), SCENARIO(close_with_objects_left), SCENARIO(destroy_in_a_child),
};

int main(int count, char **words)
{
	open_ends();
	CHECK(!run_scenario(scenarios, COUNT(scenarios), words[count - 1]));
	check_that_the_heap_is_private();
	check_that_no_mapping_lies_in_the_heap();
	return 0;
}
