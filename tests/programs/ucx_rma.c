/* UCX puts and gets, with every byte checked. Usage: ucx_rma origin|target FOLDER [sleep]
 *
 * The origin puts a block, a fence and then a flag. The target checks the block as soon as it sees the flag, and
 * answers with a block that the origin gets. The two exchange their addresses through files in FOLDER. */
#include "ucx_peers.h"

enum { ROUNDS = 21, LARGEST = 1 << (ROUNDS - 1) };

static struct window {
	volatile uint64_t flag;
	unsigned char block[LARGEST];
} window, *remote;

static void fill(size_t size, int seed)
{
	for (size_t i = 0; i < size; i++)
		window.block[i] = i % 251 + seed;
}

static void check(size_t size, int seed)
{
	for (size_t i = 0; i < size; i++)
		assert(window.block[i] == (unsigned char)(i % 251 + seed));
}

static void raise_flag(uint64_t round)
{
	CHECK(await(ucp_put_nbx(endpoint, &round, sizeof round, (uintptr_t)&remote->flag, key, &plain)));
}

static void await_flag(uint64_t round)
{
	while (window.flag != round)
		progress();
}

int main(int count, char **words)
{
	const int is_origin = !strcmp(words[1], "origin");
	size_t checked = 0;

	alarm(PATIENCE_SECONDS);
	assert(!chdir(words[2]));
	sleeps = count > 3;
	remote = share_window(UCP_FEATURE_RMA, is_origin, &window, sizeof window);
	for (size_t round = 1, size = 1; round <= ROUNDS; round++, checked += size, size *= 2) {
		if (is_origin) {
			ucs_status_ptr_t put;

			fill(size, round);
			put = ucp_put_nbx(endpoint, window.block, size, (uintptr_t)remote->block, key, &plain);
			CHECK(ucp_worker_fence(worker));
			raise_flag(round);
			CHECK(await(put));
			await_flag(round);
			CHECK(await(ucp_get_nbx(endpoint, window.block, size, (uintptr_t)remote->block, key, &plain)));
			check(size, -round);
		} else {
			await_flag(round);
			check(size, round);
			fill(size, -round);
			raise_flag(round);
		}
	}
	CHECK(await(ucp_worker_flush_nbx(worker, &plain)));
	exchange(is_origin ? "origin done" : "target done", is_origin ? "target done" : "origin done");
	printf("verified %zu bytes with UCX %s\n", checked, ucp_get_version_string());
	return 0;
}
