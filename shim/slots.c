/* Frees a work request's slot in its queue when the program polls its completion, for the rxe provider, which does not
 * do so itself. Several threads and processes may do this at the same time, and none takes a lock. */
#include "shim.h"
#include "hooks.h"

#include <sys/mman.h>

enum { LOG_FIRST_WINDOW = 22 };

static void *map_device(struct device *device, size_t size, off_t offset)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, device->fd, offset);

	return memory == MAP_FAILED ? NULL : memory;
}

/* A process may have only so many mappings, so we reach all rings through a few windows that double in size. */
static uint64_t window_start(int window)
{
	return ((1ULL << window) - 1) << LOG_FIRST_WINDOW;
}

static size_t window_size(int window)
{
	return 1ULL << (window + LOG_FIRST_WINDOW);
}

static char *map_window(struct device *device, int window)
{
	static atomic_flag has_warned = ATOMIC_FLAG_INIT;
	char *mine = map_device(device, window_size(window), window_start(window)), *first = NULL;

	if (!mine && !atomic_flag_test_and_set(&has_warned))
		print_warning("process %d cannot map its send queues, so they will stay full: %s", getpid(),
			      strerror(errno));
	if (mine && !atomic_compare_exchange_strong(&device->windows[window], &first, mine))
		munmap(mine, window_size(window));
	return device->windows[window];
}

static struct ring *ring_at(struct device *device, uint64_t offset)
{
	const int highest_bit = 63, window = highest_bit - __builtin_clzll((offset >> LOG_FIRST_WINDOW) + 1);
	char *memory;

	if (window >= WINDOWS || !((memory = device->windows[window]) || (memory = map_window(device, window))))
		return NULL;
	return (struct ring *)(memory + (offset - window_start(window)));
}

bool map_slots(struct device *device, off_t offset)
{
	return (device->slots = map_device(device, sizeof *device->slots, offset));
}

void unmap_slots(struct device *device)
{
	if (device->slots)
		munmap(device->slots, sizeof *device->slots);
	for (int window = 0; window < WINDOWS; window++)
		if (device->windows[window])
			munmap(device->windows[window], window_size(window));
}

/* The limit only moves forward, since another thread may already have polled a later completion. */
static void free_sends(struct device *device, const struct qp_slots *qp, struct receipt receipt)
{
	struct ring *ring = ring_at(device, qp->send_ring);
	struct send_limit old, new = { .sends_finished = receipt.sends_finished, .generation = receipt.generation };

	if (!ring)
		return;
	new.index = (new.sends_finished + qp->send_depth + 1) & ring->index_mask;
	old = ring->limit;
	do {
		const uint16_t freed = new.sends_finished - old.sends_finished;
		const uint32_t in_use = (ring->producer - old.sends_finished) & ring->index_mask;

		if (old.generation != new.generation || freed > in_use)
			return;
	} while (!atomic_compare_exchange_weak(&ring->limit, &old, new));
}

bool free_slots(struct device *device, struct receipt receipt)
{
	struct slot_table *table = device->slots;
	struct qp_slots *qp = &table->qps[receipt.qp_handle];

	if (qp->generation != receipt.generation)
		return false;
	if (receipt.is_send) {
		free_sends(device, qp, receipt);
	} else {
		qp->receives_polled++;
		table->receive_queues[qp->receive_queue % COUNT(table->receive_queues)].taken--;
	}
	return true;
}

/* Returns how far the program has polled a completion queue, or -1 if that is unknown. */
int64_t consumer_index(struct device *device, uint32_t cq_handle)
{
	const struct ring *ring = ring_at(device, device->slots->completion_rings[cq_handle % QUEUE_HANDLES]);

	return ring ? (int64_t)ring->consumer : -1;
}

static bool take_slot(struct receive_slots *slots)
{
	uint32_t taken = slots->taken;

	while ((int32_t)(slots->allowed - taken) > 0)
		if (atomic_compare_exchange_weak(&slots->taken, &taken, taken + 1))
			return true;
	return false;
}

int post_counted_receives(struct receive_slots *slots, post_function *post, void *queue, struct ibv_recv_wr *list,
			  struct ibv_recv_wr **bad)
{
	if (!list || !bad)
		return post(queue, list, bad);
	for (; list; list = list->next) {
		struct ibv_recv_wr one = *list;
		int error = ENOMEM;

		one.next = NULL;
		if (take_slot(slots) && (error = post(queue, &one, bad)))
			slots->taken--;
		if (error) {
			*bad = list;
			return error;
		}
	}
	return 0;
}
