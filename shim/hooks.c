/* Hooks on a provider's data path. A program calls it through pointers in public structures. */
#include "shim.h"

#include <sched.h>

/* The beginnings of libibverbs' structures. Programs inline their layout, so it cannot change. */
enum { OP_POLL_CQ = 11, OP_REQ_NOTIFY_CQ, OP_POST_SRQ_RECV = 20, OP_POST_SEND = 25, OP_POST_RECV, OPS = 32 };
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
struct ibv_wr {
	uint64_t wr_id;
	struct ibv_wr *next;
};

/* For a longer list a provider rings twice, and the second store would overwrite the first. */
enum { MAX_LIST = 255 };

/* QPs, CQs and SRQs all begin with their context. There is none if the program has closed its descriptor. */
static struct device *device_of(void *object)
{
	struct ibv_context *context = *(struct ibv_context **)object;
	struct device *device = device_at(context->cmd_fd);

	return device && device->context == context ? device : NULL;
}

static int refuse(void *requests, void *bad)
{
	*(void **)bad = requests;
	return EIO;
}

static void begin_ringing(struct device *device)
{
	pthread_mutex_lock(&device->uar_lock);
	collect_stray_doorbell(device);
}

/* Only sends and arming wake the daemon. It fetches the other doorbells when it needs them. */
static void end_ringing(struct device *device, bool is_urgent)
{
	collect_doorbells(device, is_urgent);
	pthread_mutex_unlock(&device->uar_lock);
}

static int post_in_parts(struct device *device, int (*post)(void *, void *, void *), void *queue,
			 struct ibv_wr *list, void *bad, bool is_urgent)
{
	int error = 0;

	if (device->is_lost)
		return refuse(list, bad);
	begin_ringing(device);
	while (list && !error) {
		struct ibv_wr *last = list, *rest;

		for (int count = 1; count < MAX_LIST && last->next; count++)
			last = last->next;
		if ((rest = last->next))
			last->next = NULL;
		error = post(queue, list, bad);
		if (rest) {
			last->next = rest;
			collect_doorbells(device, is_urgent);
		}
		list = rest;
	}
	end_ringing(device, is_urgent);
	return error;
}

static int post_send(void *qp, void *requests, void *bad)
{
	struct device *device = device_of(qp);

	return device ? post_in_parts(device, device->provider.post_send, qp, requests, bad, true) :
			refuse(requests, bad);
}

static int post_srq_recv(void *srq, void *requests, void *bad)
{
	struct device *device = device_of(srq);

	return device ? post_in_parts(device, device->provider.post_srq_recv, srq, requests, bad, false) :
			refuse(requests, bad);
}

static int post_recv(struct ibv_qp *qp, void *requests, void *bad)
{
	struct device *device = device_of(qp);
	int error;

	if (!device)
		return refuse(requests, bad);
	if (device->rings_on_poll)
		return post_in_parts(device, device->provider.post_recv, qp, requests, bad, false);
	error = device->provider.post_recv(qp, requests, bad);
	ring_for_receive(device, qp->handle);
	return error;
}

static int req_notify_cq(void *cq, int solicited_only)
{
	struct device *device = device_of(cq);
	int error;

	if (!device)
		return EIO;
	begin_ringing(device);
	error = device->provider.req_notify_cq(cq, solicited_only);
	end_ringing(device, true);
	return error;
}

/* The adapter is a process too, and needs a core: a poll that finds nothing gives way. */
static bool await_adapter(struct device *device)
{
	sched_yield();
	return !is_lost(device);
}

static int poll_cq(void *cq, int count, void *completions)
{
	struct device *device = device_of(cq);
	int found;

	if (!device)
		return -EIO;
	if (device->rings_on_poll)
		begin_ringing(device);
	found = device->provider.poll_cq(cq, count, completions);
	if (device->rings_on_poll)
		end_ringing(device, false);
	return found || await_adapter(device) ? found : -EIO;
}

static int start_poll(void *cq, void *attributes)
{
	struct device *device = device_of(cq);
	int error = device ? device->provider.start_poll(cq, attributes) : EIO;

	return error != ENOENT || await_adapter(device) ? error : EIO;
}

#define HOOK(slot, name) \
	if ((slot) && (slot) != (void *)name) { \
		device->provider.name = (slot); \
		atomic_thread_fence(memory_order_release); \
		(slot) = name; \
	}

void hook_context(struct device *device, void *object)
{
	struct ibv_context *context = *(struct ibv_context **)object;
	void **ops = context->ops;

	device->context = context;
	HOOK(ops[OP_POLL_CQ], poll_cq)
	HOOK(ops[OP_POST_RECV], post_recv)
	if (device->uar) {
		HOOK(ops[OP_POST_SEND], post_send)
		HOOK(ops[OP_REQ_NOTIFY_CQ], req_notify_cq)
	}
	if (device->rings_on_poll)
		HOOK(ops[OP_POST_SRQ_RECV], post_srq_recv)
}

void hook_extended_cq(struct device *device, void *cq)
{
	HOOK(((struct ibv_cq_ex *)cq)->start_poll, start_poll)
}
