/* What the UCX programs share. Two processes find each other through files in their working folder. With `sleeps`, a
 * program waits for events and does not poll. */
#include <assert.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(call) assert((call) == UCS_OK)
enum { PATIENCE_SECONDS = 90 };

static struct introduction {
	void *window;
	char address[4096], key[1024];
} own, peers;

static const ucp_request_param_t plain;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static ucp_rkey_h key;
static int sleeps;

static void progress(void)
{
	if (!ucp_worker_progress(worker))
		sched_yield();
}

static ucs_status_t await(ucs_status_ptr_t request)
{
	ucs_status_t status = UCS_PTR_STATUS(request);

	while (status == UCS_INPROGRESS) {
		if (!sleeps)
			progress();
		else if (!ucp_worker_progress(worker) && ucp_request_check_status(request) == UCS_INPROGRESS)
			CHECK(ucp_worker_wait(worker));
		status = ucp_request_check_status(request);
	}
	if (UCS_PTR_IS_PTR(request))
		ucp_request_free(request);
	return status;
}

static void create_worker(uint64_t features)
{
	ucp_address_t *address;
	size_t size;

	features |= sleeps ? UCP_FEATURE_WAKEUP : 0;
	CHECK(ucp_init(&(ucp_params_t){ .field_mask = UCP_PARAM_FIELD_FEATURES, .features = features }, NULL, &context));
	CHECK(ucp_worker_create(context, &(ucp_worker_params_t){ 0 }, &worker));
	CHECK(ucp_worker_get_address(worker, &address, &size));
	assert(size <= sizeof own.address && memcpy(own.address, address, size));
}

/* Publishes our address and key under one name, and waits for the peer's under the other. */
static void exchange(const char *ours, const char *theirs)
{
	char draft[64];
	FILE *file;

	snprintf(draft, sizeof draft, "%s.draft", ours);
	file = fopen(draft, "w");
	assert(fwrite(&own, sizeof own, 1, file) && !fclose(file) && !rename(draft, ours));
	while (!(file = fopen(theirs, "r")))
		progress();
	assert(fread(&peers, sizeof peers, 1, file) && !fclose(file));
}

/* Connects to the peer, and lets it reach a window of our memory. Returns the address of the peer's window. */
static inline void *share_window(uint64_t features, int is_origin, void *window, size_t length)
{
	ucp_mem_map_params_t memory = { .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
					.address = window, .length = length };
	ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)peers.address };
	ucp_mem_h region;
	void *packed;
	size_t size;

	create_worker(features);
	own.window = window;
	CHECK(ucp_mem_map(context, &memory, &region));
	CHECK(ucp_rkey_pack(context, region, &packed, &size));
	assert(size <= sizeof own.key && memcpy(own.key, packed, size));
	exchange(is_origin ? "origin" : "target", is_origin ? "target" : "origin");
	CHECK(ucp_ep_create(worker, &peer, &endpoint));
	CHECK(ucp_ep_rkey_unpack(endpoint, peers.key, &key));
	return peers.window;
}
