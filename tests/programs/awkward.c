/* Programs that rely on a habit of a ConnectX: `awkward CASE`. With `awkward CASE mended`, they rely only on the verbs. */
#include "ends.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sched.h>

enum { RACES = 600, ROUNDS = 200, FEW_ROUNDS = 10, SIZE = 4 * PAGE, ASKED = 5, USED = 7, INLINE_SIZE = 16 };
enum { FIRST_PORT = 7471, TIMEOUT_MS = 2000, SLOW_READER_US = 3000 };

static bool is_mended;
static struct ibv_mr *local, *remote;

static void expose_both(void)
{
	local = expose(&near, new_pages(2 * SIZE), 2 * SIZE);
	remote = expose(&far, new_pages(2 * SIZE), 2 * SIZE);
}

static void start(void)
{
	open_ends();
	expose_both();
}

/* Gives an end a new QP, and a new CQ with a completion channel. */
static void replace_qp(struct end *end, struct ibv_comp_channel *channel, int entries, struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr init = { .cap = cap, .qp_type = IBV_QPT_RC };

	CHECK(init.send_cq = init.recv_cq = end->cq = ibv_create_cq(end->context, entries, NULL, channel, 0));
	CHECK(end->qp = ibv_create_qp(end->pd, &init));
}

static void start_with(int entries, struct ibv_qp_cap cap)
{
	open_end(&near);
	open_end(&far);
	replace_qp(&near, ibv_create_comp_channel(near.context), entries, cap);
	replace_qp(&far, ibv_create_comp_channel(far.context), entries, cap);
	connect_ends();
	expose_both();
}

static void write_and_check(void)
{
	memset(local->addr, 1, SIZE);
	CHECK(!perform(IBV_WR_RDMA_WRITE, local, 0, remote, 0, SIZE) && is_all(remote->addr, SIZE, 1));
}

/* large-numbers */

static void show_numbers(void)
{
	start();
	printf("%u %u %u %u %u\n", near.qp->qp_num, far.qp->qp_num, local->lkey, remote->rkey, lid_of(&near));
}

static void keeps_a_qp_number_in_16_bits(void)
{
	struct ibv_wc wc;
	uint32_t kept;

	start();
	kept = is_mended ? near.qp->qp_num : (uint16_t)near.qp->qp_num;
	post(IBV_WR_RDMA_WRITE, local, 0, remote, 0, SIZE, IBV_SEND_SIGNALED);
	while (!ibv_poll_cq(near.cq, 1, &wc))
		continue;
	CHECK(!wc.status && wc.qp_num == kept);
}

static void takes_a_negative_key_for_an_error(void)
{
	start();
	CHECK((is_mended ? (int64_t)remote->rkey : (int32_t)remote->rkey) >= 0);
	write_and_check();
}

static void takes_a_negative_lid_for_an_error(void)
{
	start();
	CHECK((is_mended ? lid_of(&far) : (int16_t)lid_of(&far)) > 0);
	write_and_check();
}

/* strict-arming and empty-events */

/* The adapter has seen the earlier doorbells when this returns. */
static void query(struct end *end)
{
	CHECK(!ibv_query_qp(end->qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
}

static void arm(struct end *end)
{
	CHECK(!ibv_req_notify_cq(end->cq, 0));
	query(end);
}

static bool has_event(struct end *end, int timeout_ms)
{
	struct ibv_cq *cq;
	void *context;

	if (poll(&(struct pollfd){ end->cq->channel->fd, POLLIN, 0 }, 1, timeout_ms) != 1)
		return false;
	CHECK(!ibv_get_cq_event(end->cq->channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
	return true;
}

static bool has_entry(struct end *end)
{
	struct ibv_wc wc;
	const int found = ibv_poll_cq(end->cq, 1, &wc);

	CHECK(!found || (found == 1 && !wc.status));
	return found;
}

/* The message arrives between the last poll and the arming. A later WRITE bounds the wait for the event. */
static void sleeps_without_polling_after_the_arming(void)
{
	start_with(DEPTH, (struct ibv_qp_cap){ 1, 1, 1, 1 });
	post_receive(remote, 0, SIZE);
	CHECK(!has_entry(&far));
	CHECK(!perform(IBV_WR_SEND, local, 0, NULL, 0, SIZE));
	arm(&far);
	if (is_mended && has_entry(&far))
		return;
	write_and_check();
	CHECK(has_event(&far, 0) && has_entry(&far));
}

static void sleeps_for_ever(void)
{
	start_with(DEPTH, (struct ibv_qp_cap){ 1, 1, 1, 1 });
	post_receive(remote, 0, SIZE);
	CHECK(!perform(IBV_WR_SEND, local, 0, NULL, 0, SIZE));
	arm(&far);
	CHECK(has_event(&far, -1));
}

/* This is correct. The entry comes at about the time of the arming, and either the poll or an event must show it. */
static void races_with_the_arming(void)
{
	start_with(DEPTH, (struct ibv_qp_cap){ 1, 1, 1, 1 });
	for (int round = 0; round < RACES; round++) {
		post(IBV_WR_RDMA_WRITE, local, 0, remote, 0, 1, IBV_SEND_SIGNALED);
		for (volatile int spins = round % ROUNDS * ROUNDS; spins; spins--)
			continue;
		while (!ibv_req_notify_cq(near.cq, 0) && !has_entry(&near))
			CHECK(has_event(&near, PATIENCE * 1000));
	}
}

static void expects_an_entry_for_each_event(void)
{
	start_with(DEPTH, (struct ibv_qp_cap){ 1, 1, 1, 1 });
	for (int round = 0; round < ROUNDS; round++) {
		for (arm(&near); has_event(&near, 0); arm(&near))
			CHECK(has_entry(&near) || is_mended);
		post(IBV_WR_RDMA_WRITE, local, 0, remote, 0, 1, IBV_SEND_SIGNALED);
		CHECK(has_event(&near, PATIENCE * 1000) && !completion(&near));
	}
}

/* late-completions and unordered-cqs */

static void polls_once_after_some_other_call(void)
{
	start();
	for (int round = 0; round < ROUNDS; round++) {
		post(IBV_WR_RDMA_WRITE, local, 0, remote, 0, 1, IBV_SEND_SIGNALED);
		query(&near);
		CHECK(is_mended ? !completion(&near) : has_entry(&near));
	}
}

static void expects_the_receive_once_the_send_is_complete(void)
{
	start();
	for (int round = 0; round < ROUNDS; round++) {
		post_receive(remote, 0, SIZE);
		CHECK(!perform(IBV_WR_SEND, local, 0, NULL, 0, SIZE));
		CHECK(is_mended ? !completion(&far) : has_entry(&far));
	}
}

/* This is correct. A provider cannot poll the entry of a QP that is gone. */
static void destroys_qps_whose_completions_are_due(void)
{
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct ibv_qp *lasting;

	start();
	lasting = near.qp;
	init.send_cq = init.recv_cq = near.cq;
	for (int round = 0; round < FEW_ROUNDS; round++) {
		CHECK(near.qp = ibv_create_qp(near.pd, &init));
		connect_end(&near, lid_of(&near), near.qp->qp_num);
		post(IBV_WR_RDMA_WRITE, local, 0, local, SIZE, 1, IBV_SEND_SIGNALED);
		CHECK(!ibv_destroy_qp(near.qp));
		near.qp = lasting;
		write_and_check();
		CHECK(!has_entry(&near));
	}
}

/* overtaking-writes */

static void overwrites_what_it_is_reading(void)
{
	start();
	for (char round = 0; round < FEW_ROUNDS; round++) {
		memset((char *)local->addr + SIZE, round + 1, SIZE);
		post(IBV_WR_RDMA_READ, local, 0, remote, 0, SIZE, 0);
		post(IBV_WR_RDMA_WRITE, local, SIZE, remote, 0, SIZE, IBV_SEND_SIGNALED | is_mended * IBV_SEND_FENCE);
		CHECK(!completion(&near) && is_all(local->addr, SIZE, round));
	}
}

/* relaxed-ordering */

static struct ibv_mr *relax(struct ibv_mr *mr)
{
	CHECK(mr = ibv_reg_mr(mr->pd, mr->addr, mr->length, EVERYTHING | IBV_ACCESS_RELAXED_ORDERING));
	return mr;
}

static void await_byte(size_t at, char value)
{
	const time_t deadline = time(NULL) + PATIENCE;

	while (((_Atomic char *)remote->addr)[at] != value)
		CHECK(!sched_yield() && time(NULL) < deadline);
}

static void watches_the_last_byte(void)
{
	struct ibv_mr *relaxed;

	start();
	relaxed = relax(remote);
	for (int round = 1; round < ROUNDS; round++) {
		memset(local->addr, round, SIZE);
		post(IBV_WR_RDMA_WRITE, local, 0, is_mended ? remote : relaxed, 0, SIZE, IBV_SEND_SIGNALED);
		await_byte(SIZE - 1, round);
		CHECK(is_all(remote->addr, SIZE, round) && !completion(&near));
	}
}

static void watches_the_last_byte_of_a_receive(void)
{
	struct ibv_mr *relaxed;

	start();
	relaxed = relax(remote);
	for (int round = 1; round < ROUNDS; round++) {
		memset(local->addr, round, SIZE);
		post_receive(relaxed, 0, SIZE);
		post(IBV_WR_SEND, local, 0, NULL, 0, SIZE, IBV_SEND_SIGNALED);
		is_mended ? CHECK(!completion(&far)) : await_byte(SIZE - 1, round);
		CHECK(is_all(remote->addr, SIZE, round) && !completion(&near) && (is_mended || !completion(&far)));
	}
}

static void watches_a_flag_that_follows_the_data(void)
{
	struct ibv_mr *relaxed;

	start();
	relaxed = relax(remote);
	for (int round = 1; round < ROUNDS; round++) {
		memset(local->addr, round, SIZE);
		post(IBV_WR_RDMA_WRITE, local, 0, relaxed, 0, SIZE, 0);
		post(IBV_WR_RDMA_WRITE, local, 0, is_mended ? remote : relaxed, SIZE, 1, IBV_SEND_SIGNALED);
		await_byte(SIZE, round);
		CHECK(is_all(remote->addr, SIZE, round) && !completion(&near));
	}
}

/* exact-sizes */

static int asked(void)
{
	return is_mended ? USED : ASKED;
}

static void posts_more_sends_than_it_asked_for(void)
{
	start_with(DEPTH, (struct ibv_qp_cap){ asked(), 1, 1, 1 });
	for (int round = 0; round < FEW_ROUNDS; round++) {
		for (int count = 1; count < USED; count++)
			post(IBV_WR_RDMA_WRITE, local, 0, remote, 0, 1, 0);
		write_and_check();
	}
}

static void posts_more_receives_than_it_asked_for(void)
{
	start_with(DEPTH, (struct ibv_qp_cap){ 1, asked(), 1, 1 });
	for (int count = 0; count < USED; count++)
		post_receive(remote, 0, SIZE);
}

static void posts_more_shared_receives_than_it_asked_for(void)
{
	struct ibv_srq_init_attr init = { .attr = { asked(), 1 } };
	struct ibv_recv_wr *bad;
	struct ibv_srq *srq;

	open_end(&near);
	CHECK(srq = ibv_create_srq(near.pd, &init));
	for (int count = 0; count < USED; count++)
		CHECK(!ibv_post_srq_recv(srq, &(struct ibv_recv_wr){ 0 }, &bad));
}

/* The receives complete before the sends do, so the far CQ has them all before it is polled. */
static void leaves_more_entries_than_it_asked_for(void)
{
	start_with(asked(), (struct ibv_qp_cap){ 1, DEPTH, 1, 1 });
	for (int count = 0; count < USED; count++)
		post_receive(remote, 0, SIZE);
	for (int count = 0; count < ASKED + 1; count++)
		CHECK(!perform(IBV_WR_SEND, local, 0, NULL, 0, 1));
	for (int count = 0; count < ASKED + 1; count++)
		CHECK(has_entry(&far));
}

static void sends_more_inline_than_it_asked_for(void)
{
	start_with(DEPTH, (struct ibv_qp_cap){ 1, 1, 1, 1, is_mended * INLINE_SIZE });
	memset(local->addr, 1, INLINE_SIZE);
	post(IBV_WR_RDMA_WRITE, local, 0, remote, 0, INLINE_SIZE, IBV_SEND_SIGNALED | IBV_SEND_INLINE);
	CHECK(!completion(&near) && is_all(remote->addr, INLINE_SIZE, 1));
}

/* cm-races */

static struct rdma_event_channel *channel;

static enum rdma_cm_event_type next_event(void)
{
	struct rdma_cm_event *event;
	enum rdma_cm_event_type type;

	CHECK(!rdma_get_cm_event(channel, &event));
	type = event->event;
	rdma_ack_cm_event(event);
	return type;
}

static void *new_id(void *unused)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(channel, &id, unused, RDMA_PS_TCP));
	return id;
}

static struct sockaddr *own_address(int port)
{
	static struct sockaddr_in address;

	address = (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
	return (struct sockaddr *)&address;
}

static void lets_its_client_connect_before_it_listens(void)
{
	CHECK(channel = rdma_create_event_channel());
	for (int port = FIRST_PORT; port < FIRST_PORT + FEW_ROUNDS; port++) {
		struct rdma_cm_id *server = new_id(NULL), *client = new_id(NULL);

		CHECK(!rdma_bind_addr(server, own_address(port)));
		CHECK(!rdma_resolve_addr(client, NULL, own_address(port), TIMEOUT_MS));
		CHECK(next_event() == RDMA_CM_EVENT_ADDR_RESOLVED);
		CHECK(!rdma_resolve_route(client, TIMEOUT_MS) && next_event() == RDMA_CM_EVENT_ROUTE_RESOLVED);
		CHECK(!is_mended || !rdma_listen(server, 1));
		CHECK(!rdma_connect(client, &(struct rdma_conn_param){ .qp_num = port }));
		CHECK(is_mended || !rdma_listen(server, 1));
		CHECK(next_event() == RDMA_CM_EVENT_CONNECT_REQUEST);
	}
}

/* `poll` has woken this thread, and it is slow to read the event, as on a busy machine. */
static void *read_slowly(void *unused)
{
	struct rdma_cm_event *event;

	usleep(SLOW_READER_US);
	if (rdma_get_cm_event(channel, &event))
		CHECK(is_mended && errno == EAGAIN);
	else
		rdma_ack_cm_event(event);
	return unused;
}

static void expects_the_event_of_an_id_that_it_destroys(void)
{
	CHECK((channel = rdma_create_event_channel()) && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	for (int round = 0; round < FEW_ROUNDS; round++) {
		struct rdma_cm_id *id;
		pthread_t thread;

		CHECK(!pthread_create(&thread, NULL, new_id, NULL) && !pthread_join(thread, (void **)&id));
		CHECK(!rdma_resolve_addr(id, NULL, own_address(FIRST_PORT), TIMEOUT_MS));
		CHECK(poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, -1) == 1);
		CHECK(!pthread_create(&thread, NULL, read_slowly, NULL));
		CHECK(!rdma_destroy_id(id) && !pthread_join(thread, NULL));
	}
}

int main(int count, char **words)
{
	static const struct scenario scenarios[] = {
		SCENARIO(show_numbers),
		SCENARIO(keeps_a_qp_number_in_16_bits),
		SCENARIO(takes_a_negative_key_for_an_error),
		SCENARIO(takes_a_negative_lid_for_an_error),
		SCENARIO(sleeps_without_polling_after_the_arming),
		SCENARIO(sleeps_for_ever),
		SCENARIO(races_with_the_arming),
		SCENARIO(expects_an_entry_for_each_event),
		SCENARIO(polls_once_after_some_other_call),
		SCENARIO(expects_the_receive_once_the_send_is_complete),
		SCENARIO(destroys_qps_whose_completions_are_due),
		SCENARIO(overwrites_what_it_is_reading),
		SCENARIO(watches_the_last_byte),
		SCENARIO(watches_the_last_byte_of_a_receive),
		SCENARIO(watches_a_flag_that_follows_the_data),
		SCENARIO(posts_more_sends_than_it_asked_for),
		SCENARIO(posts_more_receives_than_it_asked_for),
		SCENARIO(posts_more_shared_receives_than_it_asked_for),
		SCENARIO(leaves_more_entries_than_it_asked_for),
		SCENARIO(sends_more_inline_than_it_asked_for),
		SCENARIO(lets_its_client_connect_before_it_listens),
		SCENARIO(expects_the_event_of_an_id_that_it_destroys),
	};

	is_mended = count > 2;
	return run_scenario(scenarios, COUNT(scenarios), words[1]);
}
