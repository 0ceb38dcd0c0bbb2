/* UCX puts and gets, with every byte checked. Usage: ucx_rma origin|target FOLDER
 *
 * The origin puts a block, a fence and then a flag. The target checks the block as soon as it sees the flag, and
 * answers with a block that the origin gets. The two exchange their addresses through files in FOLDER. */
#include "ucx_peers.h"

enum { ROUNDS = 21, LARGEST = 1 << (ROUNDS - 1) };

static struct window {
	volatile uint64_t flag;
	unsigned char block[LARGEST];
} window, *remote;
static ucp_rkey_h key;

static void finish(ucs_status_ptr_t request)
{
	assert(!UCS_PTR_IS_ERR(request));
	if (!request)
		return;
	while (ucp_request_check_status(request) == UCS_INPROGRESS)
		progress();
	CHECK(ucp_request_check_status(request));
	ucp_request_free(request);
}

static void connect_to_peer(int is_origin)
{
	ucp_mem_map_params_t memory = { .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
					.address = &window, .length = sizeof window };
	ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)peers.address };
	ucp_mem_h region;
	void *packed;
	size_t size;

	create_worker(UCP_FEATURE_RMA);
	own.window = &window;
	CHECK(ucp_mem_map(context, &memory, &region));
	CHECK(ucp_rkey_pack(context, region, &packed, &size));
	assert(size <= sizeof own.key && memcpy(own.key, packed, size));
	exchange(is_origin ? "origin" : "target", is_origin ? "target" : "origin");
	CHECK(ucp_ep_create(worker, &peer, &endpoint));
	CHECK(ucp_ep_rkey_unpack(endpoint, peers.key, &key));
	remote = peers.window;
}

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
	finish(ucp_put_nbx(endpoint, &round, sizeof round, (uintptr_t)&remote->flag, key, &plain));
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
	connect_to_peer(is_origin);
	for (size_t round = 1, size = 1; round <= ROUNDS; round++, checked += size, size *= 2) {
		if (is_origin) {
			ucs_status_ptr_t put;

			fill(size, round);
			put = ucp_put_nbx(endpoint, window.block, size, (uintptr_t)remote->block, key, &plain);
			CHECK(ucp_worker_fence(worker));
			raise_flag(round);
			finish(put);
			await_flag(round);
			finish(ucp_get_nbx(endpoint, window.block, size, (uintptr_t)remote->block, key, &plain));
			check(size, -round);
		} else {
			await_flag(round);
			check(size, round);
			fill(size, -round);
			raise_flag(round);
		}
	}
	finish(ucp_worker_flush_nbx(worker, &plain));
	exchange(is_origin ? "origin done" : "target done", is_origin ? "target done" : "origin done");
	printf("verified %zu bytes with UCX %s\n", checked, ucp_get_version_string());
	return 0;
}
