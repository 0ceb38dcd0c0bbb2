/* UCX's tagged messages, with every byte checked. Usage: ucx_tags ping|pong FOLDER ROUNDS [sleep]
 *
 * The two sides answer each other with messages of many sizes. With "sleep", they wait for events and do not poll. A side
 * that loses its peer says so, and exits with 3. */
#include "ucx_peers.h"

#include <stdlib.h>

enum { SIZES = 22, LARGEST = 1 << (SIZES - 1), LOST_PEER = 3 };

static unsigned char block[LARGEST];
static size_t checked;

static void give_up(void *unused, ucp_ep_h failed, ucs_status_t status)
{
	printf("verified %zu bytes, and then: %s\n", checked, ucs_status_string(status));
	exit(LOST_PEER);
}

static void finish(ucs_status_ptr_t request)
{
	const ucs_status_t status = await(request);

	if (status != UCS_OK)
		give_up(NULL, endpoint, status);
}

static void send_block(size_t size, int seed)
{
	for (size_t i = 0; i < size; i++)
		block[i] = i % 251 + seed;
	finish(ucp_tag_send_nbx(endpoint, block, size, seed, &plain));
}

static void receive_block(size_t size, int seed)
{
	finish(ucp_tag_recv_nbx(worker, block, size, seed, -1, &plain));
	for (size_t i = 0; i < size; i++)
		assert(block[i] == (unsigned char)(i % 251 + seed));
	checked += size;
}

int main(int count, char **words)
{
	const int is_ping = !strcmp(words[1], "ping"), rounds = atoi(words[3]);
	const ucp_ep_params_t peer = {
		.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
			      UCP_EP_PARAM_FIELD_ERR_HANDLER,
		.address = (void *)peers.address,
		.err_mode = UCP_ERR_HANDLING_MODE_PEER,
		.err_handler = { give_up },
	};

	sleeps = count > 4;
	alarm(PATIENCE_SECONDS);
	assert(!chdir(words[2]));
	create_worker(UCP_FEATURE_TAG);
	exchange(is_ping ? "ping" : "pong", is_ping ? "pong" : "ping");
	CHECK(ucp_ep_create(worker, &peer, &endpoint));
	for (int round = 0; round < rounds; round++) {
		(is_ping ? send_block : receive_block)(1 << round % SIZES, 2 * round);
		(is_ping ? receive_block : send_block)(1 << round % SIZES, 2 * round + 1);
	}
	finish(ucp_worker_flush_nbx(worker, &plain));
	exchange(is_ping ? "ping done" : "pong done", is_ping ? "pong done" : "ping done");
	printf("verified %zu bytes with UCX %s\n", checked, ucp_get_version_string());
	return 0;
}
