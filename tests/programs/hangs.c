/* Programs that hang, and their twins that do not. `hangs NAME wrong|mended` prints "ready" just before it would hang. */
#include "ends.h"

#include <arpa/inet.h>
#include <malloc.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>
#include <sys/select.h>

enum { LIFETIME = 300, QKEY = 0x1234, RECEIVES = 5, BATCH = 16 };

static bool is_mended;
static struct ibv_comp_channel *channel;
static struct ibv_srq *srq;
static struct ibv_mr *mr;

static void say_ready(void)
{
	CHECK(puts("ready") >= 0 && !fflush(stdout));
}

static void make_end(struct end *end, enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = { .cap = { BATCH, BATCH, 1, 1 }, .qp_type = type, .srq = srq };

	CHECK(init.send_cq = init.recv_cq = end->cq = ibv_create_cq(end->context, 4 * BATCH, NULL, channel, 0));
	CHECK(end->qp = ibv_create_qp(end->pd, &init));
}

static void open_device(bool has_srq)
{
	struct ibv_srq_init_attr init = { .attr = { BATCH, 1 } };

	CHECK(near.context = ibv_open_device(*ibv_get_device_list(NULL)));
	CHECK(near.pd = ibv_alloc_pd(near.context));
	CHECK(channel = ibv_create_comp_channel(near.context));
	CHECK(!has_srq || (srq = ibv_create_srq(near.pd, &init)));
	mr = expose(&near, new_pages(PAGE), PAGE);
	far = near;
}

/* One QP, which is both ends of its connection. */
static void connect_to_self(bool has_srq)
{
	open_device(has_srq);
	make_end(&near, IBV_QPT_RC);
	connect_end(&near, lid_of(&near), near.qp->qp_num);
	far = near;
}

static void give_receive(void)
{
	struct ibv_sge sge = { (uintptr_t)mr->addr, PAGE, mr->lkey };
	struct ibv_recv_wr *bad, request = { .sg_list = &sge, .num_sge = 1 };

	CHECK(!(srq ? ibv_post_srq_recv(srq, &request, &bad) : ibv_post_recv(far.qp, &request, &bad)));
}

static void send_message(int flags)
{
	post(IBV_WR_SEND, mr, 0, NULL, 0, 1, flags);
}

static void arm(struct ibv_cq *cq)
{
	CHECK(!ibv_req_notify_cq(cq, 0));
}

static void get_event(void)
{
	struct ibv_cq *cq;
	void *context;

	CHECK(!ibv_get_cq_event(channel, &cq, &context));
}

/* Receiver not ready. Each side prints its LID and QP number, and reads those of the other. */

static void meet_peer(bool has_srq)
{
	int lid, qpn;

	open_device(has_srq);
	make_end(&near, IBV_QPT_RC);
	far = near;
	CHECK(printf("%d %d\n", lid_of(&near), near.qp->qp_num) > 0 && !fflush(stdout));
	CHECK(scanf("%d %d", &lid, &qpn) == 2);
	connect_end(&near, lid, qpn);
}

static void sender(void)
{
	meet_peer(false);
	send_message(IBV_SEND_SIGNALED);
	say_ready();
}

static void receive_from_peer(bool has_srq)
{
	meet_peer(has_srq);
	if (is_mended)
		give_receive();
	say_ready();
}

static void receiver(void)
{
	receive_from_peer(false);
}

static void srq_receiver(void)
{
	receive_from_peer(true);
}

/* Events that are not acknowledged */

static void get_completion_event(void)
{
	connect_to_self(false);
	arm(near.cq);
	give_receive();
	send_message(0);
	get_event();
	CHECK(completion(&near) == IBV_WC_SUCCESS && !ibv_destroy_qp(near.qp));
}

static void destroy_cq(void)
{
	get_completion_event();
	ibv_ack_cq_events(near.cq, is_mended);
	say_ready();
	CHECK(!ibv_destroy_cq(near.cq));
}

static void acknowledge_twice(void)
{
	get_completion_event();
	ibv_ack_cq_events(near.cq, is_mended ? 1 : 2);
	say_ready();
	CHECK(!ibv_destroy_cq(near.cq));
}

static void get_async_event(enum ibv_event_type wanted)
{
	struct ibv_async_event event;

	for (int events = 0; events < BATCH; events++) {
		CHECK(!ibv_get_async_event(near.context, &event));
		if (is_mended || event.event_type != wanted)
			ibv_ack_async_event(&event);
		if (event.event_type == wanted)
			return;
	}
	CHECK(false);
}

static void destroy_overrun_cq(void)
{
	struct ibv_qp_init_attr init = { .cap = { BATCH, BATCH, 1, 1 }, .qp_type = IBV_QPT_RC };

	open_device(false);
	CHECK(init.send_cq = init.recv_cq = ibv_create_cq(near.context, 1, NULL, NULL, 0));
	CHECK(near.qp = ibv_create_qp(near.pd, &init));
	connect_end(&near, lid_of(&near), near.qp->qp_num);
	for (int count = 0; count < BATCH; count++)
		post(IBV_WR_RDMA_WRITE, mr, 0, mr, 1, 1, IBV_SEND_SIGNALED);
	get_async_event(IBV_EVENT_CQ_ERR);
	CHECK(!ibv_destroy_qp(near.qp));
	say_ready();
	CHECK(!ibv_destroy_cq(init.send_cq));
}

static void destroy_qp(void)
{
	connect_to_self(true);
	CHECK(!ibv_modify_qp(near.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	get_async_event(IBV_EVENT_QP_LAST_WQE_REACHED);
	say_ready();
	CHECK(!ibv_destroy_qp(near.qp));
}

static void destroy_srq(void)
{
	connect_to_self(true);
	give_receive();
	CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
	send_message(0);
	get_async_event(IBV_EVENT_SRQ_LIMIT_REACHED);
	CHECK(completion(&near) == IBV_WC_SUCCESS && !ibv_destroy_qp(near.qp));
	say_ready();
	CHECK(!ibv_destroy_srq(srq));
}

static void get_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type wanted, bool acknowledges)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(id->channel, &event) && event->event == wanted);
	if (acknowledges)
		rdma_ack_cm_event(event);
}

static struct rdma_cm_id *resolved_id(bool acknowledges)
{
	struct sockaddr_in own = { AF_INET, .sin_addr = { inet_addr(getenv("NODE_ADDRESS")) } };
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_UDP));
	CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&own, 1000 * PATIENCE));
	get_cm_event(id, RDMA_CM_EVENT_ADDR_RESOLVED, acknowledges);
	return id;
}

static void destroy_id(void)
{
	struct rdma_cm_id *id = resolved_id(is_mended);

	say_ready();
	CHECK(!rdma_destroy_id(id));
}

static void migrate_id(void)
{
	struct rdma_cm_id *id = resolved_id(is_mended);

	say_ready();
	CHECK(!rdma_migrate_id(id, rdma_create_event_channel()));
}

static void leave_multicast(void)
{
	struct sockaddr_in group = { AF_INET, .sin_addr = { inet_addr("239.1.2.3") } };
	struct rdma_cm_id *id = resolved_id(true);

	CHECK(!rdma_join_multicast(id, (struct sockaddr *)&group, NULL));
	get_cm_event(id, RDMA_CM_EVENT_MULTICAST_JOIN, is_mended);
	say_ready();
	CHECK(!rdma_leave_multicast(id, (struct sockaddr *)&group));
}

static void *acknowledge_during_the_wait(void *unused)
{
	/* glibc counts the waiters of a condition variable. */
	while (!__atomic_load_n(&near.cq->cond.__data.__wrefs, __ATOMIC_SEQ_CST))
		sched_yield();
	ibv_ack_cq_events(near.cq, 1);
	return unused;
}

/* The destroy waits and returns. Its memory is then cleared, and gets a sleeper on the same condition variable. */
static void reuse_memory(void)
{
	struct ibv_cq *reused;
	pthread_t thread;
	size_t size;

	get_completion_event();
	size = malloc_usable_size(near.cq);
	CHECK(!pthread_create(&thread, NULL, acknowledge_during_the_wait, NULL));
	CHECK(!ibv_destroy_cq(near.cq) && !pthread_join(thread, NULL));
	for (int tries = 0; (reused = malloc(size)) != near.cq; tries++)
		CHECK(tries < DEPTH);
	explicit_bzero(reused, size);
	say_ready();
	pthread_mutex_lock(&reused->mutex);
	pthread_cond_wait(&reused->cond, &reused->mutex);
}

/* Sleeping on a CQ that is not armed */

/* The second message comes after the event for the first. A mended program arms the CQ again. */
static void leave_completion(void)
{
	connect_to_self(false);
	arm(near.cq);
	for (int count = 0; count < 2; count++) {
		give_receive();
		send_message(0);
		if (!count) {
			get_event();
			CHECK(completion(&near) == IBV_WC_SUCCESS);
		}
	}
	if (is_mended) {
		CHECK(completion(&near) == IBV_WC_SUCCESS);
		arm(near.cq);
	}
	say_ready();
}

static void sleep_in_get_cq_event(void)
{
	leave_completion();
	get_event();
}

static void sleep_in_poll(void)
{
	leave_completion();
	poll((struct pollfd[]){ { STDIN_FILENO, POLLIN }, { channel->fd, POLLIN } }, 2, -1);
}

static void sleep_in_select(void)
{
	fd_set set = { 0 };

	leave_completion();
	FD_SET(channel->fd, &set);
	select(channel->fd + 1, &set, NULL, NULL, NULL);
}

static int epoll_of(int fd, uint32_t events)
{
	const int epoll = epoll_create1(0);

	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){ events }));
	return epoll;
}

/* One epoll descriptor watches another, as when an event loop watches a UCX worker. */
static void sleep_in_epoll_wait(void)
{
	leave_completion();
	epoll_wait(epoll_of(epoll_of(channel->fd, EPOLLIN), EPOLLIN), &(struct epoll_event){ 0 }, 1, -1);
}

/* The send fails when its last ACK timer expires, well after all other work of the fabric. */
static void sleep_through_a_failure(void)
{
	ack_timeout = 16;
	open_device(false);
	make_end(&near, IBV_QPT_RC);
	connect_end(&near, lid_of(&near), near.qp->qp_num + 1);
	send_message(IBV_SEND_SIGNALED);
	say_ready();
	get_event();
}

static void sleep_after_input(void)
{
	leave_completion();
	getchar();
	get_event();
}

static void sleep_on_something_else(void)
{
	leave_completion();
	epoll_wait(epoll_of(channel->fd, 0), &(struct epoll_event){ 0 }, 1, -1);
}

/* With edge-triggered epoll, a program can sleep while an event is unread. */
static void leave_an_event_unread(void)
{
	int epoll;

	connect_to_self(false);
	epoll = epoll_of(channel->fd, EPOLLIN | EPOLLET);
	arm(near.cq);
	give_receive();
	send_message(0);
	CHECK(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, -1) == 1);
	say_ready();
	epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, -1);
}

static void *compute(void *unused)
{
	while (!sched_yield())
		continue;
	return unused;
}

static void sleep_beside_a_busy_thread(void)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, compute, NULL));
	sleep_in_get_cq_event();
}

/* The CQ of the sends shares the channel, and is never armed. The wrong twin forgets the other CQ too. */
static void arm_only_for_receives(void)
{
	struct ibv_qp_init_attr init = { .cap = { BATCH, BATCH, 1, 1 }, .qp_type = IBV_QPT_RC };

	open_device(false);
	CHECK(init.send_cq = ibv_create_cq(near.context, BATCH, NULL, channel, 0));
	CHECK(init.recv_cq = ibv_create_cq(near.context, BATCH, NULL, channel, 0));
	CHECK(near.qp = ibv_create_qp(near.pd, &init));
	connect_end(&near, lid_of(&near), near.qp->qp_num);
	if (is_mended)
		arm(init.recv_cq);
	post(IBV_WR_RDMA_WRITE, mr, 0, mr, 1, 1, IBV_SEND_SIGNALED);
	say_ready();
	get_event();
}

/* Datagrams */

static void send_datagrams(int receives, int count)
{
	const int masks[] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };
	struct ibv_qp_attr attr = { .port_num = 1, .qkey = QKEY };
	struct ibv_send_wr *bad, request = { .opcode = IBV_WR_SEND, .wr.ud.remote_qkey = QKEY };
	struct ibv_sge sge;

	open_device(false);
	make_end(&near, IBV_QPT_UD);
	far = near;
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		CHECK(!ibv_modify_qp(near.qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));
	CHECK(request.wr.ud.ah = ibv_create_ah(near.pd, &(struct ibv_ah_attr){ .dlid = lid_of(&near), .port_num = 1 }));
	sge = (struct ibv_sge){ (uintptr_t)mr->addr, 1, mr->lkey };
	request.wr.ud.remote_qpn = near.qp->qp_num, request.sg_list = &sge, request.num_sge = 1;
	for (int index = 0; index < (is_mended ? count : receives); index++)
		give_receive();
	for (int index = 0; index < count; index++)
		CHECK(!ibv_post_send(near.qp, &request, &bad));
	say_ready();
}

static void post_no_receive(void)
{
	send_datagrams(0, 3);
}

static void post_too_few_receives(void)
{
	send_datagrams(1, 3);
}

/* For `status`: of three messages, the program polls one. A second QP stays in RESET, and its CQ is armed. */
static void hold_queues_of(bool has_srq)
{
	struct end spare;

	connect_to_self(has_srq);
	for (int count = 0; count < RECEIVES; count++)
		give_receive();
	for (int count = 0; count < 3; count++)
		send_message(0);
	CHECK(completion(&near) == IBV_WC_SUCCESS);
	spare = near;
	make_end(&spare, IBV_QPT_RC);
	CHECK(!ibv_req_notify_cq(spare.cq, has_srq));
	say_ready();
}

static void hold_queues(void)
{
	hold_queues_of(false);
}

static void hold_queues_with_an_srq(void)
{
	hold_queues_of(true);
}

/* Destroying a QP takes its completions out of the CQ. */
static void destroy_a_qp_with_completions(void)
{
	connect_to_self(false);
	arm(near.cq);
	give_receive();
	send_message(0);
	get_event();
	CHECK(!ibv_destroy_qp(near.qp));
	say_ready();
}

int main(int count, char **arguments)
{
	const struct scenario scenarios[] = {
		SCENARIO(sender), SCENARIO(receiver), SCENARIO(srq_receiver), SCENARIO(destroy_cq),
		SCENARIO(acknowledge_twice), SCENARIO(destroy_overrun_cq), SCENARIO(destroy_qp), SCENARIO(destroy_srq),
		SCENARIO(destroy_id), SCENARIO(migrate_id), SCENARIO(leave_multicast), SCENARIO(reuse_memory),
		SCENARIO(sleep_in_get_cq_event), SCENARIO(sleep_in_poll), SCENARIO(sleep_in_select),
		SCENARIO(sleep_in_epoll_wait), SCENARIO(sleep_on_something_else), SCENARIO(leave_an_event_unread),
		SCENARIO(sleep_beside_a_busy_thread), SCENARIO(arm_only_for_receives), SCENARIO(post_no_receive),
		SCENARIO(post_too_few_receives), SCENARIO(hold_queues), SCENARIO(hold_queues_with_an_srq),
		SCENARIO(destroy_a_qp_with_completions), SCENARIO(sleep_through_a_failure),
		SCENARIO(sleep_after_input),
	};

	CHECK(count == 3);
	alarm(LIFETIME);
	is_mended = !strcmp(arguments[2], "mended");
	CHECK(!run_scenario(scenarios, COUNT(scenarios), arguments[1]));
	pause();
}
