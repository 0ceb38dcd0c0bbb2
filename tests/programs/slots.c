/* When the slots of work queues are free: slots CASE classic|extended. "extended" posts with ibv_wr_* and polls
 * an extended CQ. Every QP is connected to itself. */
#include "connect.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))

enum { DEPTH = 16, CQ_SIZE = 255, PATIENCE_SECONDS = 30, UNSIGNALLED = 0 };
enum { THREADS = 3, WRITES = 20000, BATCH = 4, ARMINGS = 200 };

static int is_extended;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq, *other_cq;
static struct ibv_comp_channel *channel;
static struct {
	uint64_t source;
	_Atomic uint64_t target;
} memory;
static time_t deadline;

static void wait_a_little(void)
{
	CHECK(time(NULL) < deadline);
	sched_yield();
}

static struct ibv_cq *create_cq(void)
{
	struct ibv_cq_init_attr_ex init = { .cqe = CQ_SIZE, .channel = channel, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN };

	return is_extended ? ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &init)) :
			     ibv_create_cq(context, CQ_SIZE, NULL, channel, 0);
}

static void move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE));
}

static struct ibv_qp *create_qp(struct ibv_cq *receive_cq, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = receive_cq, .srq = srq, .cap = { DEPTH, DEPTH, 1, 1 }, .qp_type = IBV_QPT_RC,
		.pd = pd, .comp_mask = IBV_QP_INIT_ATTR_PD | (is_extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_SEND,
	};
	struct ibv_qp *qp = ibv_create_qp_ex(context, &init);

	CHECK(qp && init.cap.max_send_wr == DEPTH && (srq || init.cap.max_recv_wr == DEPTH));
	connect_qp_to_itself(qp);
	return qp;
}

/* Returns whether the queue accepted the request. */
static int post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint64_t wr_id, int flags)
{
	struct ibv_sge sge = { (uintptr_t)&memory.source, sizeof memory.source, mr->lkey };
	struct ibv_send_wr *bad = NULL, wr = { wr_id, NULL, &sge, 1, opcode, flags,
					       .wr.rdma = { (uintptr_t)&memory.target, mr->rkey } };
	struct ibv_qp_ex *ex;

	if (!is_extended)
		return !ibv_post_send(qp, &wr, &bad) || (CHECK(bad == &wr), 0);
	ibv_wr_start(ex = ibv_qp_to_qp_ex(qp));
	ex->wr_id = wr_id;
	ex->wr_flags = flags;
	if (opcode == IBV_WR_SEND)
		ibv_wr_send(ex);
	else
		ibv_wr_rdma_write(ex, mr->rkey, wr.wr.rdma.remote_addr);
	ibv_wr_set_sge_list(ex, 1, &sge);
	return !ibv_wr_complete(ex);
}

/* Posts until the queue refuses, and returns how many it took. Their wr_ids count from 0. */
static int fill_sends(struct ibv_qp *qp, int flags)
{
	int count = 0;

	while (count < CQ_SIZE && post(qp, IBV_WR_RDMA_WRITE, count, flags))
		count++;
	return count;
}

/* Posts one list of receives, and returns how many of them the queue accepted. */
static int fill_receives(struct ibv_qp *qp)
{
	struct ibv_sge sge = { (uintptr_t)&memory.target, sizeof memory.target, mr->lkey };
	struct ibv_recv_wr list[CQ_SIZE], *bad = NULL;

	for (int i = 0; i < CQ_SIZE; i++)
		list[i] = (struct ibv_recv_wr){ i, i + 1 < CQ_SIZE ? &list[i + 1] : NULL, &sge, 1 };
	CHECK(qp->srq ? ibv_post_srq_recv(qp->srq, list, &bad) : ibv_post_recv(qp, list, &bad));
	return bad - list;
}

static int poll_some(struct ibv_cq *from, int most, struct ibv_wc *wc)
{
	struct ibv_cq_ex *ex = (struct ibv_cq_ex *)from;
	int count = 0;

	if (!is_extended)
		return ibv_poll_cq(from, most, wc);
	if (ibv_start_poll(ex, &(struct ibv_poll_cq_attr){ 0 }))
		return 0;
	do
		wc[count++] = (struct ibv_wc){ ex->wr_id, ex->status, ibv_wc_read_opcode(ex), ibv_wc_read_vendor_err(ex),
					       ibv_wc_read_byte_len(ex), .wc_flags = ibv_wc_read_wc_flags(ex) };
	while (count < most && !ibv_next_poll(ex));
	ibv_end_poll(ex);
	return count;
}

static struct ibv_wc take(struct ibv_cq *from)
{
	struct ibv_wc wc = { 0 };

	while (!poll_some(from, 1, &wc))
		wait_a_little();
	CHECK(wc.status || (!wc.vendor_err && !wc.wc_flags));
	return wc;
}

static void take_many(struct ibv_cq *from, int count, enum ibv_wc_status status)
{
	while (count--)
		CHECK(take(from).status == status);
}

/* Waits until a CQ holds an entry that no event has covered, without polling it. */
static void await_entry(struct ibv_cq *of)
{
	struct ibv_cq *notified;
	void *unused;

	CHECK(!ibv_req_notify_cq(of, 0));
	CHECK(poll(&(struct pollfd){ channel->fd, POLLIN }, 1, PATIENCE_SECONDS * 1000) == 1);
	CHECK(!ibv_get_cq_event(channel, &notified, &unused) && notified == of);
	ibv_ack_cq_events(of, 1);
}

/* Fills the send queue, and waits until the adapter has executed all of it. Every `period`th is signalled. */
static void execute_a_full_queue(struct ibv_qp *qp, int period)
{
	for (int i = 1; i <= DEPTH; i++) {
		memory.source++;
		CHECK(post(qp, IBV_WR_RDMA_WRITE, i, i % period ? UNSIGNALLED : IBV_SEND_SIGNALED));
		while (memory.target != memory.source)
			wait_a_little();
	}
}

static void unsignalled(void)
{
	struct ibv_qp *qp = create_qp(cq, NULL);

	execute_a_full_queue(qp, DEPTH + 1);
	CHECK(!poll_some(cq, 1, &(struct ibv_wc){ 0 }) && fill_sends(qp, IBV_SEND_SIGNALED) == 0);
}

static void shared_cq(void)
{
	struct ibv_qp *first = create_qp(cq, NULL), *second = create_qp(cq, NULL);

	execute_a_full_queue(first, BATCH);
	execute_a_full_queue(second, 1);
	CHECK(fill_sends(first, UNSIGNALLED) == 0);
	for (int polled = BATCH; polled <= DEPTH; polled += BATCH) {
		CHECK(take(cq).wr_id == (uint64_t)polled);
		CHECK(fill_sends(first, UNSIGNALLED) == BATCH && fill_sends(second, UNSIGNALLED) == 0);
	}
	take(cq);
	CHECK(fill_sends(first, UNSIGNALLED) == 0 && fill_sends(second, UNSIGNALLED) == 1);
}

static void resized_cq(void)
{
	struct ibv_qp *qp = create_qp(cq, NULL);

	execute_a_full_queue(qp, BATCH);
	for (int size = 4 * CQ_SIZE; size > DEPTH; size /= 4) {
		CHECK(!ibv_resize_cq(cq, size) && fill_sends(qp, UNSIGNALLED) == 0);
		take(cq);
		CHECK(fill_sends(qp, UNSIGNALLED) == BATCH);
	}
}

static void flushed(void)
{
	struct ibv_qp *qp = create_qp(other_cq, NULL);

	move_to(qp, IBV_QPS_ERR);
	for (int round = 0; round < 3; round++) {
		CHECK(fill_sends(qp, UNSIGNALLED) == DEPTH && fill_receives(qp) == DEPTH);
		take_many(cq, DEPTH, IBV_WC_WR_FLUSH_ERR);
		take_many(other_cq, DEPTH, IBV_WC_WR_FLUSH_ERR);
	}
}

/* The QP's old completions are gone, and free no slots. The completions of another QP stay in the CQ. */
static void start_again(int destroys)
{
	struct ibv_qp *qp = create_qp(cq, NULL), *bystander = create_qp(cq, NULL);
	struct ibv_wc wc[DEPTH];

	for (int round = 0; round < 3; round++) {
		CHECK(fill_receives(qp) == DEPTH);
		execute_a_full_queue(qp, 1);
		execute_a_full_queue(bystander, DEPTH / 2);
		move_to(qp, IBV_QPS_ERR);
		if (destroys) {
			CHECK(!ibv_destroy_qp(qp));
			qp = create_qp(cq, NULL);
		} else {
			move_to(qp, IBV_QPS_RESET);
			connect_qp_to_itself(qp);
		}
		CHECK(poll_some(cq, BATCH, wc) == 2 && wc[0].wr_id == DEPTH / 2 && wc[1].wr_id == DEPTH);
	}
	CHECK(fill_sends(qp, UNSIGNALLED) == DEPTH && fill_receives(qp) == DEPTH);
}

static void reset(void)
{
	start_again(0);
}

static void destroyed(void)
{
	start_again(1);
}

static void send_messages(struct ibv_qp *qp, int count)
{
	while (count--) {
		CHECK(post(qp, IBV_WR_SEND, 0, IBV_SEND_SIGNALED));
		take_many(cq, 1, IBV_WC_SUCCESS);
	}
}

static void check_receives(struct ibv_qp *qp, int depth)
{
	CHECK(fill_receives(qp) == depth);
	send_messages(qp, BATCH);
	CHECK(fill_receives(qp) == 0);
	take_many(other_cq, BATCH - 1, IBV_WC_SUCCESS);
	CHECK(fill_receives(qp) == BATCH - 1);
}

static void receives(void)
{
	check_receives(create_qp(other_cq, NULL), DEPTH);
}

static void shared_receives(void)
{
	struct ibv_srq_init_attr init = { .attr = { DEPTH - 1, 1 } };
	struct ibv_srq *srq = ibv_create_srq(pd, &init);
	struct ibv_qp *first = create_qp(other_cq, srq), *second = create_qp(other_cq, srq);
	struct ibv_device_attr device;

	check_receives(first, DEPTH - 1);
	send_messages(second, 2);
	CHECK(!ibv_destroy_qp(first) && fill_receives(second) == 1);
	take_many(other_cq, 1, IBV_WC_SUCCESS);
	CHECK(fill_receives(second) == 1 && !ibv_query_device(context, &device));
	if (device.device_cap_flags & IBV_DEVICE_SRQ_RESIZE) {
		CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ 2 * DEPTH - 1 }, IBV_SRQ_MAX_WR));
		CHECK(fill_receives(second) == DEPTH);
	}
	take_many(other_cq, 1, IBV_WC_SUCCESS);
	CHECK(fill_receives(second) == 1);
}

/* Each thread posts a request for every one that it has polled, so the queue is always full. */
static void *keep_full(void *qp)
{
	static _Atomic int polled;
	struct ibv_wc wc[BATCH];

	while (polled < WRITES) {
		int count = poll_some(cq, BATCH, wc);

		for (int i = 0; i < count; i++, polled++)
			CHECK(!wc[i].status && post(qp, IBV_WR_RDMA_WRITE, 0, IBV_SEND_SIGNALED));
		CHECK(time(NULL) < deadline);
	}
	return NULL;
}

static void threads(void)
{
	struct ibv_qp *qp = create_qp(cq, NULL);
	pthread_t all[THREADS];

	CHECK(fill_sends(qp, IBV_SEND_SIGNALED) == DEPTH);
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&all[i], NULL, keep_full, qp));
	for (int i = 0; i < THREADS; i++)
		pthread_join(all[i], NULL);
	CHECK(fill_sends(qp, IBV_SEND_SIGNALED) == 0);
}

static void inside_a_batch(void)
{
	struct ibv_cq_ex *ex = (struct ibv_cq_ex *)cq;
	struct ibv_qp *qp = create_qp(cq, NULL);

	execute_a_full_queue(qp, DEPTH / 2);
	CHECK(!ibv_query_qp(qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	CHECK(!ibv_start_poll(ex, &(struct ibv_poll_cq_attr){ 0 }) && fill_sends(qp, UNSIGNALLED) == DEPTH / 2);
	CHECK(!ibv_next_poll(ex) && fill_sends(qp, UNSIGNALLED) == DEPTH / 2);
	CHECK(ibv_next_poll(ex) == ENOENT);
	ibv_end_poll(ex);
	CHECK(ibv_start_poll(ex, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT);
}

/* The queue lies far into the device's memory, behind large ones. */
static void far_queue(void)
{
	struct ibv_device_attr device;

	CHECK(!ibv_query_device(context, &device));
	for (int i = 0; i < BATCH; i++)
		CHECK(ibv_create_cq(context, device.max_cqe, NULL, NULL, 0));
	shared_cq();
}

/* What a child polls and posts counts for its parent too. */
static void forked(void)
{
	struct ibv_qp *qp = create_qp(cq, NULL);
	int status;

	execute_a_full_queue(qp, BATCH);
	if (!fork()) {
		take(cq);
		CHECK(fill_sends(qp, UNSIGNALLED) == BATCH);
		take(cq);
		_exit(0);
	}
	CHECK(wait(&status) > 0 && !status && fill_sends(qp, UNSIGNALLED) == BATCH);
}

static void armed_late(void)
{
	struct ibv_qp *qp = create_qp(other_cq, NULL);

	CHECK(fill_receives(qp) == DEPTH);
	send_messages(qp, 1);
	await_entry(other_cq);
}

/* The completions that a reset has removed take no room, even in a CQ that has not been polled since. */
static void room_after_a_reset(void)
{
	struct ibv_qp *qp;

	CHECK(cq = ibv_create_cq(context, DEPTH, NULL, channel, 0));
	qp = create_qp(other_cq, NULL);
	for (int sends = 0; sends + DEPTH <= 2 * cq->cqe; sends += DEPTH) {
		move_to(qp, IBV_QPS_RESET);
		connect_qp_to_itself(qp);
		CHECK(fill_sends(qp, IBV_SEND_SIGNALED) == DEPTH);
		CHECK(!ibv_query_qp(qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	}
	take_many(cq, DEPTH, IBV_WC_SUCCESS);
}

static struct ibv_qp *posts_at_the_next_yield;

/* This takes the place of libc's function for the shim too. The query returns after the WRITE has completed. */
int sched_yield(void)
{
	struct ibv_qp *qp = posts_at_the_next_yield;

	posts_at_the_next_yield = NULL;
	if (qp) {
		CHECK(post(qp, IBV_WR_RDMA_WRITE, 0, IBV_SEND_SIGNALED));
		CHECK(!ibv_query_qp(qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	}
	return syscall(SYS_sched_yield);
}

/* A poll that yields the processor reports what has completed meanwhile. */
static void completed_during_a_yield(void)
{
	struct ibv_wc wc;
	int found = 0;

	posts_at_the_next_yield = create_qp(cq, NULL);
	while (posts_at_the_next_yield) {
		CHECK(!found && time(NULL) < deadline);
		found = poll_some(cq, 1, &wc);
	}
	CHECK(found);
}

/* The adapter may learn of an arming only after the program has polled the entry. The event is still due, once. */
static void polled_right_after_the_arming(void)
{
	struct ibv_qp *qp = create_qp(cq, NULL);
	struct pollfd event = { channel->fd, POLLIN, 0 };
	struct ibv_cq *source;
	void *unused;

	for (int round = 0; round < ARMINGS; round++) {
		CHECK(post(qp, IBV_WR_RDMA_WRITE, 0, IBV_SEND_SIGNALED));
		if (round % 2)
			CHECK(!ibv_query_qp(qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
		CHECK(!poll(&event, 1, 0) && !ibv_req_notify_cq(cq, 0));
		take(cq);
		CHECK(poll(&event, 1, PATIENCE_SECONDS * 1000) && !ibv_get_cq_event(channel, &source, &unused));
	}
}

/* take() offers a zeroed structure, so a provider that leaves these fields alone passes too. */
static void undefined_fields(void)
{
	struct ibv_qp *qp = create_qp(other_cq, NULL);
	struct ibv_wc receive, write;

	move_to(qp, IBV_QPS_ERR);
	CHECK(fill_receives(qp) && fill_sends(qp, IBV_SEND_SIGNALED));
	receive = take(other_cq);
	write = take(cq);
	CHECK(receive.status && !(receive.opcode & IBV_WC_RECV));
	CHECK(write.status && write.opcode != IBV_WC_RDMA_WRITE && write.byte_len != sizeof memory.source);
}

#define CASE(name) { #name, name }
static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	CASE(unsignalled), CASE(shared_cq), CASE(resized_cq), CASE(flushed), CASE(reset), CASE(destroyed),
	CASE(receives), CASE(shared_receives), CASE(threads), CASE(inside_a_batch), CASE(far_queue),
	CASE(forked), CASE(armed_late), CASE(undefined_fields), CASE(completed_during_a_yield),
	CASE(polled_right_after_the_arming), CASE(room_after_a_reset),
};

int main(int count, char **arguments)
{
	CHECK(count == 3 && (context = ibv_open_device(ibv_get_device_list(NULL)[0])));
	is_extended = !strcmp(arguments[2], "extended");
	deadline = time(NULL) + PATIENCE_SECONDS;
	CHECK((pd = ibv_alloc_pd(context)) && (channel = ibv_create_comp_channel(context)));
	CHECK(mr = ibv_reg_mr(pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	CHECK((cq = create_cq()) && (other_cq = create_cq()));
	for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
		if (!strcmp(arguments[1], cases[i].name)) {
			cases[i].run();
			puts("passed");
		}
}
