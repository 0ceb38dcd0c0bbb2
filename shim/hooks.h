/* Declarations that the hooks on a provider's data path share.
 *
 * A program posts work and polls completions without any system call. It calls the provider through function pointers
 * in libibverbs' public structures, so we hook those calls by replacing the pointers. */
#pragma once
#include "shim.h"
#include "slots.h"

/* The first members of libibverbs' structures. Programs have their layout compiled in, so it cannot change. */
enum { OP_BIND_MW = 8, OP_POLL_CQ = 11, OP_REQ_NOTIFY_CQ };
enum { OP_POST_SRQ_RECV = 20, OP_POST_SEND = 25, OP_POST_RECV, OPS = 32 };
struct ibv_context {
	void *device, *ops[OPS];
	int cmd_fd;
};
struct ibv_qp {
	struct ibv_context *context;
	void *qp_context, *pd, *send_cq, *recv_cq, *srq;
	uint32_t handle, qp_num, state, qp_type;
	pthread_mutex_t mutex;
	pthread_cond_t cond;
	uint32_t events_completed;
};
struct ibv_cq {
	struct ibv_context *context;
	void *channel, *cq_context;
	uint32_t handle;
};
struct ibv_sge {
	uint64_t addr;
	uint32_t length, lkey;
};
struct ibv_recv_wr {
	uint64_t wr_id;
	struct ibv_recv_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
};

#define HOOK(slot, name) \
	if ((slot) && (slot) != (void *)name) { \
		device->provider.name = (slot); \
		atomic_thread_fence(memory_order_release); \
		(slot) = name; \
	}

/* Returns the device of a queue pair (QP), completion queue (CQ) or shared receive queue (SRQ), which all begin with
 * their context. Returns NULL if the program has closed the device's descriptor. */
static inline struct device *device_of(void *object)
{
	struct ibv_context *context = *(struct ibv_context **)object;
	struct device *device = device_at(context->cmd_fd);

	return device && device->state == DEVICE_OPEN && device->context == context ? device : NULL;
}

/* hooks.c */
void lock_uar(struct device *device);
void ring_and_unlock_uar(struct device *device, bool wakes_daemon);

/* polling.c */
extern _Thread_local bool yields_before_polling;
void yield_processor(bool is_time_critical);
void hook_polling(struct device *device, struct ibv_context *context);

/* slots.c */
typedef int post_function(void *queue, void *requests, void *bad);
/* Returns false if the completion's QP has been reset or destroyed. The program must then not see it. */
bool free_slots(struct device *device, struct receipt receipt);
int64_t consumer_index(struct device *device, uint32_t cq_handle);
int post_counted_receives(struct receive_slots *slots, post_function *post, void *queue, struct ibv_recv_wr *list,
			  struct ibv_recv_wr **bad);
