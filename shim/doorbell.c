/* The data path. A doorbell is an entry in a shared ring, and costs a system call only if the daemon sleeps. */
#include "shim.h"
#include "protocol.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

/* The beginnings of libibverbs' structures. Programs inline their layout, so it cannot change. */
enum { OP_POLL_CQ = 11, OP_POST_RECV = 26, OPS = 32 };
struct ibv_context {
	void *device, *ops[OPS];
	int cmd_fd;
};
struct ibv_qp {
	struct ibv_context *context;
	void *qp_context, *pd, *send_cq, *recv_cq, *srq;
	uint32_t handle;
};
struct ibv_cq_ex {
	struct ibv_context *context;
	void *channel, *cq_context;
	uint32_t handle, cqe;
	pthread_mutex_t mutex;
	pthread_cond_t cond;
	uint32_t comp_events_completed, async_events_completed, comp_mask, status;
	uint64_t wr_id;
	void *start_poll;
};

/* A POST_SEND command that carries no requests, which is how a provider rings through write(). */
enum { COMMAND_POST_SEND = 28 };
struct post_send {
	uint32_t command, words;
	uint64_t response;
	uint32_t qp_handle, wr_count, sge_count, wqe_size;
};

bool map_doorbells(struct device *device, int fd, off_t offset)
{
	void *area = mmap(NULL, sizeof(struct doorbells), PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);

	if (area == MAP_FAILED)
		return false;
	madvise(area, sizeof(struct doorbells), MADV_DONTFORK);
	device->doorbells = area;
	return true;
}

void unmap_doorbells(struct device *device)
{
	if (device->doorbells)
		munmap(device->doorbells, sizeof(struct doorbells));
}

static bool ring(struct device *device, uint64_t target, uint64_t value)
{
	struct doorbells *doorbells = device->doorbells;
	uint32_t produced;
	bool has_room;

	pthread_mutex_lock(&device->ring_lock);
	produced = doorbells->produced;
	has_room = produced - doorbells->consumed < RING_ENTRIES || !drain_doorbells(device);
	if (has_room) {
		doorbells->ring[produced % RING_ENTRIES].target = target;
		doorbells->ring[produced % RING_ENTRIES].value = value;
		doorbells->produced = produced + 1;
	}
	pthread_mutex_unlock(&device->ring_lock);
	if (doorbells->wants_kick && atomic_exchange(&doorbells->wants_kick, 0))
		eventfd_write(device->kick, 1);
	return has_room;
}

static bool is_open(struct device *device, uint32_t qp_handle, uint8_t gate)
{
	return device->state == DEVICE_OPEN && qp_handle < GATES && device->doorbells->gates[qp_handle] & gate;
}

/* While the gate is shut the command goes to the daemon as usual, which can then refuse it. */
bool ring_instead_of(struct device *device, const void *command, size_t size)
{
	struct post_send post;

	if (size != sizeof post)
		return false;
	memcpy(&post, command, sizeof post);
	return post.command == COMMAND_POST_SEND && !post.wr_count && is_open(device, post.qp_handle, GATE_SEND) &&
	       ring(device, post.qp_handle, GATE_SEND);
}

/* The adapter is a process too, and needs a core: a poll that finds nothing gives way. */
static int poll_cq(struct ibv_cq_ex *cq, int count, void *completions)
{
	int found = device_at(cq->context->cmd_fd)->provider.poll_cq(cq, count, completions);

	if (!found)
		sched_yield();
	return found;
}

static int start_poll(struct ibv_cq_ex *cq, void *attributes)
{
	int error = device_at(cq->context->cmd_fd)->provider.start_poll(cq, attributes);

	if (error == ENOENT)
		sched_yield();
	return error;
}

/* Providers ring for no receive, but one that is posted in the error state must be flushed. */
static int post_recv(struct ibv_qp *qp, void *requests, void **bad)
{
	struct device *device = device_at(qp->context->cmd_fd);
	int error = device->provider.post_recv(qp, requests, bad);

	atomic_thread_fence(memory_order_seq_cst);
	if (is_open(device, qp->handle, GATE_RECEIVE))
		ring(device, qp->handle, GATE_RECEIVE);
	return error;
}

#define HOOK(slot, name) \
	if ((slot) && (slot) != (void *)name) { \
		device->provider.name = (slot); \
		atomic_thread_fence(memory_order_release); \
		(slot) = name; \
	}

void hook_context(struct device *device, void *cq)
{
	void **ops = ((struct ibv_cq_ex *)cq)->context->ops;

	HOOK(ops[OP_POLL_CQ], poll_cq)
	HOOK(ops[OP_POST_RECV], post_recv)
}

void hook_extended_cq(struct device *device, void *cq)
{
	HOOK(((struct ibv_cq_ex *)cq)->start_poll, start_poll)
}
