/* Doorbells, by which a program tells its adapter that it has posted work.
 *
 * On hardware, a doorbell is a store to a page of the card's registers, the user access region (UAR). Here it is an
 * entry in a ring that the program shares with the daemon. It costs a system call only if the daemon is asleep.
 *
 * The soft adapter's provider (rxe) rings by writing a command, which we catch. The InfiniHost's provider (mthca)
 * stores to its UAR, which here is ordinary memory that we read afterwards. */
#include "shim.h"
#include "doorbell.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

/* A POST_SEND command that carries no requests, which is how a provider rings through write(). */
enum { COMMAND_POST_SEND = 28 };
struct post_send {
	uint32_t command, words;
	uint64_t response;
	uint32_t qp_handle, wr_count, sge_count, wqe_size;
};

/* The doorbells of a UAR page, as indexes of 64-bit words. The last is the one for completion queues (CQs). */
enum { FIRST_UAR_WORD = 2, CQ_UAR_WORD = 4 };

/* The locks are robust, because a process can be killed while it holds one. The data that they guard is consistent at
 * every moment, so the other processes can simply go on. */
static bool share_locks(struct device *device)
{
	struct shared_locks *locks = mmap(NULL, sizeof *locks, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_mutexattr_t attributes;

	if (locks == MAP_FAILED)
		return false;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(&locks->ring, &attributes);
	pthread_mutex_init(&locks->uar, &attributes);
	device->locks = locks;
	return true;
}

void lock_shared(pthread_mutex_t *mutex)
{
	if (pthread_mutex_lock(mutex) == EOWNERDEAD)
		pthread_mutex_consistent(mutex);
}

bool map_doorbells(struct device *device, int fd, off_t offset)
{
	void *area = mmap(NULL, sizeof(struct doorbells), PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);

	if (area == MAP_FAILED)
		return false;
	device->doorbells = area;
	return share_locks(device);
}

void unmap_doorbells(struct device *device)
{
	if (device->doorbells)
		munmap(device->doorbells, sizeof(struct doorbells));
	if (device->locks)
		munmap(device->locks, sizeof *device->locks);
	if (device->uar)
		munmap((void *)device->uar, getpagesize());
	unmap_slots(device);
}

static bool ring(struct device *device, uint64_t target, uint64_t value, bool wakes_daemon)
{
	struct doorbells *doorbells = device->doorbells;
	uint32_t produced;
	bool has_room;

	lock_shared(&device->locks->ring);
	produced = doorbells->produced;
	has_room = produced - doorbells->consumed < RING_ENTRIES || !call_daemon(device, REQUEST_DRAIN, NULL, 0);
	if (has_room) {
		doorbells->ring[produced % RING_ENTRIES].target = target;
		doorbells->ring[produced % RING_ENTRIES].value = value;
		doorbells->produced = produced + 1;
	}
	pthread_mutex_unlock(&device->locks->ring);
	if (wakes_daemon && doorbells->wants_kick && atomic_exchange(&doorbells->wants_kick, 0))
		eventfd_write(device->kick, 1);
	return has_room;
}

static bool is_gate_open(struct device *device, uint32_t qp_handle, uint8_t gate)
{
	return device->state == DEVICE_OPEN && !device->is_lost && qp_handle < GATES &&
	       device->doorbells->gates[qp_handle] & gate;
}

/* Rings if the command that the program writes is only a doorbell, and returns whether it did. If the daemon has closed
 * the queue pair's gate, the command goes to the daemon as usual, which can then refuse it. */
bool ring_for_send(struct device *device, const void *command, size_t size)
{
	struct post_send post;

	if (size != sizeof post)
		return false;
	memcpy(&post, command, sizeof post);
	return post.command == COMMAND_POST_SEND && !post.wr_count && is_gate_open(device, post.qp_handle, GATE_SEND) &&
	       ring(device, post.qp_handle, GATE_SEND, true);
}

/* A provider does not ring when it posts a receive. But a receive that is posted in the error state must be flushed, so
 * the daemon opens this gate in that state. */
void ring_for_receive(struct device *device, uint32_t qp_handle)
{
	atomic_thread_fence(memory_order_seq_cst);
	if (is_gate_open(device, qp_handle, GATE_RECEIVE))
		ring(device, qp_handle, GATE_RECEIVE, true);
}

/* The rxe provider would arm a completion queue with a command, and wait for the reply. The daemon sees a doorbell only
 * later, so we tell it how far the program had polled by then. Returns whether it has rung. */
bool ring_for_arming(struct device *device, uint32_t cq_handle, uint32_t consumer, bool solicited_only)
{
	return device->state == DEVICE_OPEN && !device->is_lost &&
	       ring(device, cq_handle, (uint64_t)solicited_only << SOLICITED_ONLY_SHIFT | consumer, true);
}

/* We cannot trap a store to the UAR. So we map the page too, and read it after each call that may ring. */
bool watch_uar(struct device *device, bool rings_on_poll)
{
	void *page = mmap(NULL, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED, device->fd, 0);

	if (page == MAP_FAILED)
		return false;
	device->uar = page;
	device->rings_on_poll = rings_on_poll;
	return true;
}

static void collect(struct device *device, int word, bool wakes_daemon)
{
	uint64_t value;

	if (device->state == DEVICE_OPEN && device->uar[word] && (value = atomic_exchange(&device->uar[word], 0)))
		ring(device, word * sizeof value, be64toh(value), wakes_daemon);
}

void collect_doorbells(struct device *device, bool wakes_daemon)
{
	for (int word = FIRST_UAR_WORD; word <= CQ_UAR_WORD; word++)
		collect(device, word, wakes_daemon);
}

/* When the provider resets or destroys a queue pair, it removes its completions from the CQs, and rings their doorbell
 * outside the calls that we can hook. */
void collect_cq_doorbell(struct device *device)
{
	if (device->rings_on_poll)
		collect(device, CQ_UAR_WORD, false);
}
