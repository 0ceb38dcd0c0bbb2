/* What the UCX programs share. Two processes find each other through files in their working folder. */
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

static void progress(void)
{
	if (!ucp_worker_progress(worker))
		sched_yield();
}

static void create_worker(uint64_t features)
{
	ucp_address_t *address;
	size_t size;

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
