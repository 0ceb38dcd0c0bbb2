/* Wakes the daemon for a provider whose work it finds by looking at doorbell records, as it does for mlx5.
 * softhca/host/provider_queues/__init__.py explains the ways in which the daemon learns of such work. */
#include "shim.h"
#include "doorbell.h"
#include "hooks.h"
#include "notes.h"

#include <sys/eventfd.h>

/* A thread that keeps polling in vain wakes the daemon after 1, 2, 4 and so on polls, and in the end this often. */
enum { POLLS_BETWEEN_KICKS = 4096 };

/* Called after the program has changed a record. `kind` is GATE_SEND or GATE_RECEIVE. */
void ask_for_scan(struct device *device, uint32_t kind)
{
	struct doorbells *doorbells = device->doorbells;

	atomic_thread_fence(memory_order_seq_cst);
	if (device->state == DEVICE_OPEN && doorbells->wants_scan & kind && atomic_exchange(&doorbells->wants_scan, 0))
		eventfd_write(device->kick, 1);
}

static _Atomic bool is_time_critical; /* UCX's polling loop names no device, so this is that of the last one seen. */

static void ask_for_scan_of_sends(struct device *device)
{
	if (!has_records(device) || is_lost(device))
		return;
	ask_for_scan(device, GATE_SEND);
	if (is_time_critical != device->doorbells->is_time_critical)
		is_time_critical = device->doorbells->is_time_critical;
}

static void note_poll_of_all(struct device *device)
{
	note_poll(device, ALL_CQS);
}

static unsigned progress_and_yield(void *worker);
static struct import_hook progress_hook = { NULL, "ucp_worker_progress", progress_and_yield, NULL };

/* UCX writes its own work requests and reads its own completions, so it passes none of our hooks on the provider. This
 * function is its polling loop. Like an empty ibv_poll_cq, it must give the processor to the daemon. We cannot see
 * whether UCX has posted work, but that is most likely when it has just begun to wait. */
static unsigned progress_and_yield(void *worker)
{
	static _Thread_local unsigned empty_polls;
	unsigned events;

	if (empty_polls)
		yield_processor(is_time_critical);
	if (is_sanitizing)
		for_each_verbs_device(note_poll_of_all);
	events = ((typeof(&progress_and_yield))progress_hook.original)(worker);
	empty_polls = events ? 0 : empty_polls + 1;
	if (events)
		return events;
	if (!(empty_polls & (empty_polls - 1)) || empty_polls % POLLS_BETWEEN_KICKS == 0)
		for_each_verbs_device(ask_for_scan_of_sends);
	if (is_sanitizing)
		for_each_verbs_device(note_empty_poll);
	return 0;
}

/* This must run with no lock held, since it takes the loader's lock, under which a library's constructor may use
 * verbs. For the same reason it never waits for another thread. */
void hook_libraries(struct device *device)
{
	static atomic_flag is_busy = ATOMIC_FLAG_INIT;
	static unsigned long long loads_for_records, loads_for_sanitizer;
	unsigned long long loads;

	if (atomic_flag_test_and_set(&is_busy))
		return;
	loads = count_loads();
	if (has_records(device)) {
		hook_provider_allocations(device->provider_library);
		if (loads != loads_for_records)
			hook_import(&progress_hook);
		loads_for_records = loads;
	}
	if (is_sanitizing && loads != loads_for_sanitizer)
		hook_for_sanitizer();
	loads_for_sanitizer = loads;
	atomic_flag_clear(&is_busy);
}
