/* Hooks on the provider's functions that post work requests and that arm a completion queue. See hooks.h. */
#include "shim.h"
#include "doorbell.h"
#include "hooks.h"
#include "notes.h"

#include <time.h>

enum { WR_SET_INLINE_DATA = 13, WR_SET_INLINE_DATA_LIST, WR_BUILDERS = 17, QP_READY_TO_SEND = 3, SEND_INLINE = 8 };
struct ibv_qp_ex {
	struct ibv_qp qp;
	uint64_t comp_mask, wr_id;
	unsigned wr_flags;
	void *builders[WR_BUILDERS], *wr_start, *wr_complete;
};
struct ibv_srq {
	struct ibv_context *context;
	void *srq_context, *pd;
	uint32_t handle;
};
struct ibv_wr {
	uint64_t wr_id;
	struct ibv_wr *next;
	struct ibv_sge *sg_list;
	int num_sge, opcode;
	unsigned send_flags; /* Only a send has the last two. */
};
struct ibv_data_buf {
	void *addr;
	size_t length;
};
struct ibv_values_ex {
	uint32_t comp_mask;
	struct timespec raw_clock;
};

/* The extended operations lie in front of the context. */
enum { OP_QUERY_RT_VALUES = -16, VALUES_MASK_RAW_CLOCK = 1 };

/* For a longer list of requests, the provider rings twice, and its second store would overwrite the first. */
enum { MAX_LIST = 255 };
enum { MAX_SGES = 32, QP_TYPE_RC = 2, QP_TYPE_UC };

static int refuse(void *requests, void *bad)
{
	*(void **)bad = requests;
	return EIO;
}

void lock_uar(struct device *device)
{
	lock_shared(&device->locks->uar);
	collect_cq_doorbell(device);
}

/* Passes on the doorbells that the provider has stored to its user access region (UAR). Only a send or the arming of a
 * completion queue wakes the daemon. It fetches the other doorbells when it needs them. */
void ring_and_unlock_uar(struct device *device, bool wakes_daemon)
{
	collect_doorbells(device, wakes_daemon);
	pthread_mutex_unlock(&device->locks->uar);
}

static int post_in_parts(struct device *device, post_function *post, void *queue, struct ibv_wr *list, void *bad,
			 bool wakes_daemon)
{
	int error = 0;

	if (device->is_lost)
		return refuse(list, bad);
	lock_uar(device);
	while (list && !error) {
		struct ibv_wr *last = list, *rest;

		for (int count = 1; count < MAX_LIST && last->next; count++)
			last = last->next;
		if ((rest = last->next))
			last->next = NULL;
		error = post(queue, list, bad);
		if (rest) {
			last->next = rest;
			collect_doorbells(device, wakes_daemon);
		}
		list = rest;
	}
	ring_and_unlock_uar(device, wakes_daemon);
	return error;
}

/* Passes on the provider's result. Even a call that has failed may have posted a part of its list. */
static int after_posting(struct device *device, int error)
{
	ask_for_scan(device, GATE_SEND);
	return error;
}

/* A provider sets `bad` only if one of the requests is at fault, so we look for it in the list before we read it. */
static size_t refused_inline_length(const struct ibv_wr *list, const struct ibv_wr *bad)
{
	size_t length = 0;

	while (list && list != bad)
		list = list->next;
	for (int index = 0; list && list->send_flags & SEND_INLINE && index < list->num_sge && index < MAX_SGES; index++)
		length += list->sg_list[index].length;
	return length;
}

static int post_send(void *qp, void *requests, void *bad)
{
	struct device *device = device_of(qp);
	int error;

	if (!device || device->is_lost)
		return refuse(requests, bad);
	if (device->uar)
		error = post_in_parts(device, device->provider.post_send, qp, requests, bad, true);
	else
		error = after_posting(device, device->provider.post_send(qp, requests, bad));
	if (is_sanitizing)
		note_sends(device, qp, error && bad ? refused_inline_length(requests, *(struct ibv_wr **)bad) : 0);
	return error;
}

static int bind_mw(void *qp, void *window, void *binding)
{
	struct device *device = device_of(qp);

	return device ? after_posting(device, device->provider.bind_mw(qp, window, binding)) : EIO;
}

/* The most inline bytes that this thread has given to a request since wr_start. Only the sanitizer needs it. */
static _Thread_local size_t longest_inline;

static void note_inline(size_t length)
{
	longest_inline = length > longest_inline ? length : longest_inline;
}

/* The mlx5 provider has other functions for the types of QP whose requests name their destination. */
static struct inline_setters *inline_setters_of(struct ibv_qp_ex *qp, struct device *device)
{
	return &device->provider.inline_setters[qp->qp.qp_type != QP_TYPE_RC && qp->qp.qp_type != QP_TYPE_UC];
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *data, size_t length)
{
	struct device *device = device_of(qp);

	note_inline(length);
	if (device)
		inline_setters_of(qp, device)->one(qp, data, length);
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *buffers)
{
	struct device *device = device_of(qp);
	size_t length = 0;

	for (size_t index = 0; index < count; index++)
		length += buffers[index].length;
	note_inline(length);
	if (device)
		inline_setters_of(qp, device)->list(qp, count, buffers);
}

static void hook_inline_setters(struct device *device, struct ibv_qp_ex *qp)
{
	void **one = &qp->builders[WR_SET_INLINE_DATA], **list = &qp->builders[WR_SET_INLINE_DATA_LIST];

	longest_inline = 0;
	if (*one && *one != (void *)wr_set_inline_data) {
		*inline_setters_of(qp, device) = (struct inline_setters){ *one, *list };
		*one = wr_set_inline_data;
		*list = wr_set_inline_data_list;
	}
}

static int wr_complete(void *qp)
{
	struct device *device = device_of(qp);
	const int error = device ? after_posting(device, device->provider.wr_complete(qp)) : EIO;

	if (device && is_sanitizing)
		note_sends(device, qp, error ? longest_inline : 0);
	return error;
}

/* The provider sets a queue pair's wr_complete again after the command that makes it ready to send, so we can hook that
 * only here. In earlier states it has a function that always fails. */
static void wr_start(struct ibv_qp_ex *qp)
{
	struct device *device = device_of(qp);

	if (!device)
		return;
	device->provider.wr_start(qp);
	if (qp->qp.state == QP_READY_TO_SEND)
		HOOK(qp->wr_complete, wr_complete)
	if (is_sanitizing)
		hook_inline_setters(device, qp);
}

static int post_srq_recv(struct ibv_srq *srq, void *requests, void *bad)
{
	struct device *device = device_of(srq);
	int error;

	if (!device)
		return refuse(requests, bad);
	if (device->rings_on_poll)
		error = post_in_parts(device, device->provider.post_srq_recv, srq, requests, bad, false);
	else if (device->slots)
		error = post_counted_receives(&device->slots->receive_queues[QUEUE_HANDLES + srq->handle % QUEUE_HANDLES],
					      device->provider.post_srq_recv, srq, requests, bad);
	else
		error = device->provider.post_srq_recv(srq, requests, bad);
	if (is_sanitizing && !error)
		note_receives(device, requests);
	return error;
}

static int post_recv(struct ibv_qp *qp, void *requests, void *bad)
{
	struct device *device = device_of(qp);
	int error;

	if (!device)
		return refuse(requests, bad);
	if (device->rings_on_poll)
		error = post_in_parts(device, device->provider.post_recv, qp, requests, bad, false);
	else if (device->slots && !qp->srq)
		error = post_counted_receives(&device->slots->receive_queues[qp->handle % QUEUE_HANDLES],
					      device->provider.post_recv, qp, requests, bad);
	else
		error = device->provider.post_recv(qp, requests, bad);
	if (has_records(device))
		ask_for_scan(device, GATE_RECEIVE);
	else if (!device->rings_on_poll)
		ring_for_receive(device, qp->handle);
	if (is_sanitizing && !error)
		note_receives(device, requests);
	return error;
}

static int req_notify_cq(void *cq, int solicited_only)
{
	struct device *device = device_of(cq);
	int error;

	if (!device)
		return EIO;
	yields_before_polling = false; /* The program is about to sleep, which frees the processor too. */
	if (has_records(device))
		return after_posting(device, device->provider.req_notify_cq(cq, solicited_only));
	if (device->slots) {
		const uint32_t handle = ((struct ibv_cq *)cq)->handle;
		const int64_t consumer = consumer_index(device, handle);

		if (consumer >= 0 && ring_for_arming(device, handle, consumer, solicited_only))
			return 0;
		return device->provider.req_notify_cq(cq, solicited_only);
	}
	lock_uar(device);
	error = device->provider.req_notify_cq(cq, solicited_only);
	ring_and_unlock_uar(device, true);
	return error;
}

/* Like the provider's function, this gives the whole count in tv_nsec. */
static int query_rt_values(struct ibv_context *context __attribute__((unused)), struct ibv_values_ex *values)
{
	if (values->comp_mask & ~VALUES_MASK_RAW_CLOCK)
		return EINVAL;
	if (values->comp_mask)
		values->raw_clock = (struct timespec){ .tv_nsec = monotonic_ns() };
	return 0;
}

/* The provider would read the clock from a register, and no page of a file can keep counting by itself. */
void hook_clock(void *cq)
{
	(*(void ***)cq)[OP_QUERY_RT_VALUES] = query_rt_values;
}

void hook_context(struct device *device, void *object)
{
	struct ibv_context *context = *(struct ibv_context **)object;
	void **ops = context->ops;

	device->context = context;
	hook_polling(device, context);
	HOOK(ops[OP_POST_RECV], post_recv)
	if (has_records(device))
		HOOK(ops[OP_BIND_MW], bind_mw)
	HOOK(ops[OP_REQ_NOTIFY_CQ], req_notify_cq)
	if (device->uar || has_records(device) || is_sanitizing)
		HOOK(ops[OP_POST_SEND], post_send)
	if (device->rings_on_poll || device->slots || is_sanitizing)
		HOOK(ops[OP_POST_SRQ_RECV], post_srq_recv)
}

/* Before rdma-core 64, the rxe provider loses the length of a list of inline buffers, and sends no bytes. So we give it
 * one buffer. It refuses a length that the QP was not granted before it reads any of that. */
static void join_inline_data(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *buffers)
{
	enum { SOFT_MAX_INLINE = 1024 }; /* This is MAX_INLINE of softhca/adapters/soft/qp.py. */
	char joined[SOFT_MAX_INLINE];
	size_t length = 0;

	for (size_t index = 0; index < count; length += buffers[index++].length)
		if (length <= sizeof joined && buffers[index].length <= sizeof joined - length)
			memcpy(joined + length, buffers[index].addr, buffers[index].length);
	((typeof(&wr_set_inline_data))qp->builders[WR_SET_INLINE_DATA])(qp, joined, length);
}

void hook_extended_qp(struct device *device, void *qp)
{
	void **set_inline_list = &((struct ibv_qp_ex *)qp)->builders[WR_SET_INLINE_DATA_LIST];

	if (device->slots && *set_inline_list)
		*set_inline_list = join_inline_data;
	if (has_records(device) || is_sanitizing)
		HOOK(((struct ibv_qp_ex *)qp)->wr_start, wr_start)
}
