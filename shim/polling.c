/* Hooks on the provider's polling of a completion queue (CQ): ibv_poll_cq, and the functions of an extended CQ. */
#include "shim.h"
#include "doorbell.h"
#include "hooks.h"
#include "notes.h"

#include <sched.h>
#include <sys/syscall.h>
#include <time.h>

struct ibv_wc {
	uint64_t wr_id;
	uint32_t status, opcode, vendor_err, byte_len, imm_data, qp_num, src_qp, wc_flags;
	uint16_t pkey_index, slid;
	uint8_t sl, dlid_path_bits;
};
struct ibv_cq_ex {
	struct ibv_context *context;
	void *channel, *cq_context;
	uint32_t handle, cqe;
	pthread_mutex_t mutex;
	pthread_cond_t cond;
	uint32_t comp_events_completed, async_events_completed;
	union { /* This is comp_mask, which libibverbs does not use. */
		_Atomic uint32_t polling_thread; /* The thread that holds the provider's lock, or 0. */
		_Atomic uint32_t variant;	 /* An index into `start_variants`. */
	};
	uint32_t status;
	uint64_t wr_id;
	void *start_poll, *next_poll, *end_poll, *read_opcode, *read_vendor_err;
	void *read_byte_len, *read_imm_data, *read_qp_num, *read_src_qp, *read_wc_flags;
};

enum { LONG_YIELD_NS = 200 * 1000, PAUSE_NS = 10 * 1000 * 1000 };

/* After a poll that found nothing, we yield the processor, because the daemon may need it to do the work that the
 * program waits for. But the kernel gives the daemon no more time than it gives each of many polling programs, and links
 * that have a capacity would fall behind. So there, a long yield is the sign to leave the processor for a while. */
void yield_processor(bool is_time_critical)
{
	const long began = is_time_critical ? monotonic_ns() : 0;

	sched_yield();
	if (is_time_critical && monotonic_ns() - began > LONG_YIELD_NS) {
		const int saved = errno;

		/* Unlike nanosleep, this is no cancellation point, as ibv_poll_cq is none. */
		syscall(SYS_nanosleep, &(struct timespec){ .tv_nsec = PAUSE_NS }, NULL);
		errno = saved;
	}
}

/* The yield comes before the next poll, and not at the end of the empty one. A program would otherwise act on an answer
 * that is milliseconds old. For example, it would take a send for lost because the peer has disconnected since. */
_Thread_local bool yields_before_polling;

/* Returns false if the device is lost. */
static bool after_empty_poll(struct device *device)
{
	if (is_sanitizing)
		note_empty_poll(device);
	yields_before_polling = true;
	return !is_lost(device);
}

/* Returns the CQ's device, or NULL. An ordinary CQ begins as an extended one does. */
static struct device *begin_polling(struct ibv_cq_ex *cq)
{
	struct device *device = device_of(cq);

	if (yields_before_polling && device)
		yield_processor(device->doorbells && device->doorbells->is_time_critical);
	yields_before_polling = false;
	if (is_sanitizing && device)
		note_poll(device, 1U << cq->handle % CQ_BITS);
	return device;
}

/* Returns the completions without their receipts (see slots.h), and drops those of a queue pair that was reset or
 * destroyed. */
static int poll_and_free_slots(struct device *device, void *cq, int count, struct ibv_wc *completions)
{
	int kept = 0, asked, found;

	do {
		struct ibv_wc *first = completions + kept;

		asked = count - kept;
		found = device->provider.poll_cq(cq, asked, first);
		for (struct ibv_wc *wc = first; wc < first + found; wc++) {
			const struct receipt receipt = { .vendor_err = wc->vendor_err, .wc_flags = wc->wc_flags };

			if (!free_slots(device, receipt))
				continue;
			wc->vendor_err = 0;
			wc->wc_flags = receipt.flags;
			if (wc != completions + kept)
				completions[kept] = *wc;
			kept++;
		}
	} while (found == asked && kept < count);
	return kept;
}

static int poll_cq(void *cq, int count, void *completions)
{
	struct device *device = begin_polling(cq);
	int found;

	if (!device)
		return -EIO;
	if (device->rings_on_poll)
		lock_uar(device);
	found = device->slots ? poll_and_free_slots(device, cq, count, completions) :
				device->provider.poll_cq(cq, count, completions);
	if (device->rings_on_poll)
		ring_and_unlock_uar(device, false);
	return found || after_empty_poll(device) ? found : -EIO;
}

static uint32_t this_thread(void)
{
	static _Atomic uint32_t threads;
	static _Thread_local uint32_t number;

	return number ? number : (number = ++threads);
}

static bool free_slots_of_current(struct device *device, struct ibv_cq_ex *cq)
{
	return free_slots(device, (struct receipt){ .vendor_err = device->provider.read_vendor_err(cq),
						    .wc_flags = device->provider.read_wc_flags(cq) });
}

/* Makes the oldest completion the current one. Its slots are free from now on, before the batch ends. */
static int take_completion(struct device *device, struct ibv_cq_ex *cq, void *attributes)
{
	int error;

	while (!(error = device->provider.start_poll(cq, attributes)) && !free_slots_of_current(device, cq))
		device->provider.end_poll(cq);
	if (!error)
		atomic_store_explicit(&cq->polling_thread, this_thread(), memory_order_relaxed);
	return error;
}

static int start_poll(struct ibv_cq_ex *cq, void *attributes)
{
	struct device *device = begin_polling(cq);
	int error = device ? take_completion(device, cq, attributes) : EIO;

	return error != ENOENT || after_empty_poll(device) ? error : EIO;
}

/* The number of this thread's batches in which next_poll has found nothing. We have ended those with the provider
 * already, so the program's end_poll must not end them again. */
static _Thread_local unsigned drained_batches;

static void end_poll(struct ibv_cq_ex *cq)
{
	struct device *device = device_of(cq);

	if (!device)
		return;
	if (cq->polling_thread == this_thread()) {
		atomic_store_explicit(&cq->polling_thread, 0, memory_order_relaxed);
		device->provider.end_poll(cq);
	} else if (drained_batches) {
		drained_batches--;
	} else { /* The thread was inside the provider's start_poll when we hooked the CQ. */
		free_slots_of_current(device, cq);
		device->provider.end_poll(cq);
	}
}

/* We end the batch and start another, and never call the provider's next_poll. Before rdma-core 59, ending a batch
 * after that has found nothing unlocks the CQ twice, and before 55 it also skips an entry. */
static int next_poll(struct ibv_cq_ex *cq)
{
	struct device *device = device_of(cq);
	uint32_t no_attributes = 0;
	int error;

	end_poll(cq);
	error = device ? take_completion(device, cq, &no_attributes) : EIO;
	drained_batches += error != 0;
	return error;
}

static uint32_t read_vendor_err(struct ibv_cq_ex *cq)
{
	(void)cq;
	return 0;
}

static uint32_t read_wc_flags(struct ibv_cq_ex *cq)
{
	struct device *device = device_of(cq);

	return device ? (struct receipt){ .wc_flags = device->provider.read_wc_flags(cq) }.flags : 0;
}

/* The mlx5 provider chooses among several functions to start a batch, according to the CQ's options. */
enum { MAX_VARIANTS = 64 };
static void *_Atomic start_variants[MAX_VARIANTS];

static int start_poll_of_variant(struct ibv_cq_ex *cq, void *attributes)
{
	struct device *device = begin_polling(cq);
	const int error = device ? ((typeof(&start_poll))start_variants[cq->variant])(cq, attributes) : EIO;

	return error != ENOENT || after_empty_poll(device) ? error : EIO;
}

static void hook_variant(struct ibv_cq_ex *cq)
{
	for (uint32_t index = 0; index < MAX_VARIANTS && cq->start_poll != start_poll_of_variant; index++) {
		void *known = NULL;

		if (atomic_compare_exchange_strong(&start_variants[index], &known, cq->start_poll) ||
		    known == cq->start_poll) {
			cq->variant = index;
			cq->start_poll = start_poll_of_variant;
		}
	}
}

void hook_polling(struct device *device, struct ibv_context *context)
{
	HOOK(context->ops[OP_POLL_CQ], poll_cq)
}

void hook_extended_cq(struct device *device, void *object)
{
	struct ibv_cq_ex *cq = object;

	if (has_records(device) && cq->start_poll)
		hook_variant(cq);
	if (!device->slots || !cq->start_poll)
		return;
	HOOK(cq->read_vendor_err, read_vendor_err)
	HOOK(cq->read_wc_flags, read_wc_flags)
	HOOK(cq->end_poll, end_poll)
	cq->next_poll = next_poll;
	HOOK(cq->start_poll, start_poll)
}
