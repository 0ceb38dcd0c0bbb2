/* `mistakes NAME wrong|mended` makes one mistake that hardware hides, or does the same thing rightly.
 *
 * A comment of the form "NAME: ROLE" marks the line that the finding must name for the call with that role. */
#include "ends.h"

enum { SIZE = 64, LARGE = 1 << 20, MILLISECOND = 1000000, SMALL_DEPTH = 8, SECOND_PSN = 0x123, RNR_20_MS = 22 };
static bool is_wrong;

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

static void compute_for_a_millisecond(void)
{
	for (const long end = now() + MILLISECOND; now() < end;)
		continue;
}

static struct ibv_mr *buffer(struct end *end, size_t size, char value)
{
	return expose(end, memset(malloc(size), value, size), size);
}

static void release(struct ibv_mr *mr)
{
	void *memory = mr->addr;

	CHECK(!ibv_dereg_mr(mr));
	free(memory);
}

static void close_end(struct end *end)
{
	CHECK(!ibv_destroy_qp(end->qp) && !ibv_destroy_cq(end->cq));
}

struct setup {
	enum ibv_mtu mtu;
	int dest_qpn, sq_psn, rq_psn, reads, accepted_reads;
};

static struct setup usual_setup(struct end *peer)
{
	return (struct setup){ IBV_MTU_1024, peer->qp->qp_num, 0, 0, 4, 4 };
}

static void advance(struct end *end, enum ibv_qp_state state, struct setup setup)
{
	const bool is_reliable = end->qp->qp_type == IBV_QPT_RC;
	struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .qp_access_flags = EVERYTHING, .timeout = 14,
				    .retry_cnt = 7, .rnr_retry = 6, .min_rnr_timer = RNR_20_MS, .path_mtu = setup.mtu,
				    .dest_qp_num = setup.dest_qpn, .sq_psn = setup.sq_psn, .rq_psn = setup.rq_psn,
				    .max_rd_atomic = setup.reads, .max_dest_rd_atomic = setup.accepted_reads,
				    .ah_attr = { .dlid = lid_of(end == &near ? &far : &near), .port_num = 1 } };
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			is_reliable * (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
		IBV_QP_SQ_PSN | is_reliable * (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
	};

	CHECK(!ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | masks[state - IBV_QPS_INIT]));
}

/* This is a macro, so that a stack has the line of its use. */
#define CONNECT(end, setup) \
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) \
	advance(end, state, setup)

static void replace_qp(struct end *end, enum ibv_qp_type type, int depth, struct ibv_srq *srq, struct ibv_qp_cap *granted)
{
	struct ibv_qp_init_attr init = { .send_cq = end->cq, .recv_cq = end->cq, .srq = srq,
					 .cap = { depth, depth, 1, 1, SIZE }, .qp_type = type };

	CHECK(!ibv_destroy_qp(end->qp) && (end->qp = ibv_create_qp(end->pd, &init)));
	*granted = init.cap;
}

static void exchange_a_message(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);

	post_receive(to, 0, SIZE);
	CHECK(!perform(IBV_WR_SEND, from, 0, NULL, 0, SIZE) && !completion(&far) && is_all(to->addr, SIZE, 1));
	release(from);
	release(to);
}

static void reuse(void)
{
	struct ibv_mr *from = buffer(&near, LARGE, 1), *to = buffer(&far, LARGE, 0); /* reuse: registered */

	connect_ends();
	post(IBV_WR_RDMA_WRITE, from, 0, to, 0, LARGE, IBV_SEND_SIGNALED); /* reuse: posted */
	compute_for_a_millisecond();
	if (is_wrong)
		((char *)from->addr)[LARGE - 1] = 2;
	CHECK(!completion(&near));
	memset(from->addr, 2, LARGE);
	release(from);
	release(to);
}

static void reuse_in_a_child(void)
{
	const pid_t child = fork();

	if (!child) {
		reuse();
		_exit(0);
	}
	await_success(child);
}

/* The adapter has read the buffer once already, but must read it again. */
static void reuse_during_retries(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);

	connect_ends();
	post(IBV_WR_SEND, from, 0, NULL, 0, SIZE, IBV_SEND_SIGNALED);
	for (const long end = now() + 50 * MILLISECOND; now() < end;)
		CHECK(!ibv_poll_cq(near.cq, 1, &(struct ibv_wc){ 0 }));
	memset(from->addr, 2, SIZE);
	post_receive(to, 0, SIZE);
	CHECK(!completion(&near) && !completion(&far));
	release(from);
	release(to);
}

/* The receive's completion proves that the message has arrived, even if its acknowledgement is lost. */
static void reuse_after_arrival(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);

	CONNECT(&near, usual_setup(&far));
	CONNECT(&far, usual_setup(&near));
	post_receive(to, 0, SIZE);
	post(IBV_WR_SEND, from, 0, NULL, 0, SIZE, IBV_SEND_SIGNALED);
	CHECK(!completion(&far));
	memset(from->addr, 2, SIZE);
	CHECK(!completion(&near) && is_all(to->addr, SIZE, 1));
	release(from);
	release(to);
}

/* It uses the ibv_wr functions, which an InfiniHost's provider lacks. */
static struct ibv_qp_ex *extend_near_qp(struct ibv_qp_cap *granted)
{
	struct ibv_qp_init_attr_ex init = { .send_cq = near.cq, .recv_cq = near.cq, .cap = { DEPTH, 1, 1, 1, SIZE },
					    .qp_type = IBV_QPT_RC, .pd = near.pd,
					    .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
					    .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE };

	CHECK(!ibv_destroy_qp(near.qp) && (near.qp = ibv_create_qp_ex(near.context, &init)));
	*granted = init.cap;
	connect_ends();
	return ibv_qp_to_qp_ex(near.qp);
}

static void begin_write(struct ibv_qp_ex *qp, struct ibv_mr *to)
{
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, to->rkey, (uintptr_t)to->addr);
}

static void extended_reuse(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);
	struct ibv_qp_ex *qp = extend_near_qp(&(struct ibv_qp_cap){ 0 });

	begin_write(qp, to);
	ibv_wr_set_sge(qp, from->lkey, (uintptr_t)from->addr, SIZE);
	CHECK(!ibv_wr_complete(qp)); /* extended_reuse: posted */
	if (is_wrong)
		*(char *)from->addr = 2;
	CHECK(!completion(&near));
	release(from);
	release(to);
}

static void free_early(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0); /* free_early: registered */

	connect_ends();
	post(IBV_WR_RDMA_WRITE, from, 0, to, 0, SIZE, IBV_SEND_SIGNALED); /* free_early: posted */
	if (is_wrong)
		free(from->addr); /* free_early: freed */
	CHECK(!completion(&near));
	if (!is_wrong)
		free(from->addr);
	CHECK(!ibv_dereg_mr(from));
	release(to);
}

static void unmap_early(void)
{
	struct ibv_mr *to = expose(&near, new_pages(PAGE), PAGE), *from = buffer(&far, SIZE, 0);

	connect_ends();
	post(IBV_WR_RDMA_READ, to, 0, from, 0, SIZE, IBV_SEND_SIGNALED); /* unmap_early: posted */
	if (is_wrong)
		munmap(to->addr, PAGE); /* unmap_early: unmapped */
	CHECK(!completion(&near) && !ibv_dereg_mr(to));
	release(from);
}

static void deregister_early(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);

	connect_ends();
	post(IBV_WR_RDMA_WRITE, from, 0, to, 0, SIZE, IBV_SEND_SIGNALED); /* deregister_early: posted */
	if (is_wrong)
		CHECK(!ibv_dereg_mr(from)); /* deregister_early: deregistered */
	CHECK(!completion(&near) && is_all(to->addr, SIZE, 1));
	if (!is_wrong)
		release(from);
	release(to);
}

/* Two receives share a region, and only the second is still posted when its memory is freed. */
static void free_a_receive(void)
{
	char *first = malloc(SIZE), *second = malloc(SIZE), *start = first < second ? first : second;
	struct ibv_mr *from = buffer(&near, SIZE, 1), *both = expose(&far, start, labs(second - first) + SIZE);

	connect_ends();
	post_receive(both, first - start, SIZE);
	post_receive(both, second - start, SIZE); /* free_a_receive: posted */
	CHECK(!perform(IBV_WR_SEND, from, 0, NULL, 0, SIZE) && !completion(&far));
	free(first);
	if (is_wrong)
		free(second); /* free_a_receive: freed */
	else
		CHECK(!perform(IBV_WR_SEND, from, 0, NULL, 0, SIZE) && !completion(&far) && is_all(second, SIZE, 1));
	CHECK(!ibv_modify_qp(far.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(!ibv_dereg_mr(both));
	release(from);
}

static void deregister_a_shared_receive(void)
{
	struct ibv_srq *srq = ibv_create_srq(far.pd, &(struct ibv_srq_init_attr){ .attr = { SMALL_DEPTH, 1 } });
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);
	struct ibv_sge sge = { (uintptr_t)to->addr, SIZE, to->lkey };
	struct ibv_recv_wr *bad, request = { .sg_list = &sge, .num_sge = 1 };

	replace_qp(&far, IBV_QPT_RC, 1, srq, &(struct ibv_qp_cap){ 0 });
	CHECK(!ibv_post_srq_recv(srq, &request, &bad)); /* deregister_a_shared_receive: posted */
	if (is_wrong)
		CHECK(!ibv_dereg_mr(to)); /* deregister_a_shared_receive: deregistered */
	connect_ends();
	if (!is_wrong) {
		CHECK(!perform(IBV_WR_SEND, from, 0, NULL, 0, SIZE) && !completion(&far));
		release(to);
	}
	release(from);
}

static struct ibv_mr *map_anew(struct end *end, struct ibv_mr *mr)
{
	void *pages = mr->addr;

	CHECK(is_wrong || !ibv_dereg_mr(mr));
	map_pages(pages, PAGE, MAP_PRIVATE | MAP_FIXED, -1); /* stale_source: freed, stale_target: freed */
	return is_wrong ? mr : expose(end, pages, PAGE);
}

static void stale_source(void)
{
	struct ibv_mr *from = expose(&near, new_pages(PAGE), PAGE), *to = buffer(&far, SIZE, 0); /* stale_source: registered */

	connect_ends();
	from = map_anew(&near, from);
	CHECK(!perform(IBV_WR_RDMA_WRITE, from, 0, to, 0, SIZE) && !ibv_dereg_mr(from)); /* stale_source: posted */
	release(to);
}

static void stale_target(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 0), *to = map_anew(&far, expose(&far, new_pages(PAGE), PAGE));

	connect_ends();
	CHECK(!perform(IBV_WR_RDMA_WRITE, from, 0, to, 0, SIZE) && !ibv_dereg_mr(to)); /* stale_target: posted */
	release(from);
}

static void stale_receive(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 0), *to = map_anew(&far, expose(&far, new_pages(PAGE), PAGE));

	connect_ends();
	post_receive(to, 0, SIZE); /* stale_receive: posted */
	CHECK(!perform(IBV_WR_SEND, from, 0, NULL, 0, SIZE) && !completion(&far) && !ibv_dereg_mr(to));
	release(from);
}

/* The receive is never used, so nothing shows that its key is gone. */
static void stale_key(void)
{
	struct ibv_mr *mr = buffer(&far, SIZE, 0), copy = *mr;

	connect_ends();
	if (is_wrong)
		CHECK(!ibv_dereg_mr(mr)); /* stale_key: deregistered */
	post_receive(&copy, 0, SIZE); /* stale_key: posted */
	CHECK(!ibv_modify_qp(far.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(is_wrong || !ibv_dereg_mr(mr));
}

static void mtu(void)
{
	struct setup setup = usual_setup(&near);

	setup.mtu = is_wrong ? IBV_MTU_2048 : setup.mtu;
	CONNECT(&near, usual_setup(&far)); /* mtu: modified */
	CONNECT(&far, setup); /* mtu: its peer was modified */
	exchange_a_message();
}

/* The far end never sends. */
static void psn(void)
{
	struct setup setup = usual_setup(&near);

	setup.sq_psn = is_wrong ? SECOND_PSN : 0;
	CONNECT(&near, usual_setup(&far)); /* psn: its peer was modified */
	CONNECT(&far, setup); /* psn: modified */
	exchange_a_message();
}

/* An unreliable receiver never answers, so it does not matter to which QP it is connected. */
static void qpn(void)
{
	replace_qp(&near, IBV_QPT_UC, 1, NULL, &(struct ibv_qp_cap){ 0 });
	replace_qp(&far, IBV_QPT_UC, 1, NULL, &(struct ibv_qp_cap){ 0 });
	CONNECT(&near, usual_setup(&far)); /* qpn: modified */
	CONNECT(&far, usual_setup(is_wrong ? &far : &near)); /* qpn: its peer was modified */
	exchange_a_message();
}

static void reads(void)
{
	struct setup setup = usual_setup(&near);

	setup.accepted_reads = is_wrong ? 1 : setup.accepted_reads;
	CONNECT(&near, usual_setup(&far)); /* reads: modified */
	CONNECT(&far, setup); /* reads: its peer was modified */
	exchange_a_message();
}

static void write_too_soon(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);

	connect_end(&near, lid_of(&far), far.qp->qp_num);
	if (!is_wrong)
		connect_end(&far, lid_of(&near), near.qp->qp_num);
	post(IBV_WR_RDMA_WRITE, from, 0, to, 0, SIZE, IBV_SEND_SIGNALED); /* write_too_soon: posted */
	if (is_wrong)
		connect_end(&far, lid_of(&near), near.qp->qp_num); /* write_too_soon: its peer reached RTR */
	CHECK(!completion(&near) && is_all(to->addr, SIZE, 1));
	release(from);
	release(to);
}

static void send_too_soon(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);

	CONNECT(&near, usual_setup(&far));
	CONNECT(&far, usual_setup(&near));
	if (!is_wrong)
		post_receive(to, 0, SIZE);
	post(IBV_WR_SEND, from, 0, NULL, 0, SIZE, IBV_SEND_SIGNALED); /* send_too_soon: posted */
	if (is_wrong)
		post_receive(to, 0, SIZE);
	CHECK(!completion(&near) && !completion(&far) && is_all(to->addr, SIZE, 1));
	release(from);
	release(to);
}

static void never_signal(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);
	struct ibv_qp_cap granted;

	replace_qp(&near, IBV_QPT_RC, SMALL_DEPTH, NULL, &granted);
	connect_ends();
	for (uint32_t left = granted.max_send_wr; left; left--) {
		const int flags = IBV_SEND_INLINE | (left == 1 && !is_wrong ? IBV_SEND_SIGNALED : 0);

		post(IBV_WR_RDMA_WRITE, from, 0, to, 0, SIZE, flags); /* never_signal: posted */
	}
	CHECK(!ibv_modify_qp(near.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
	release(from);
	release(to);
}

static void long_inline(void)
{
	struct ibv_mr *from = buffer(&near, PAGE, 1), *to = buffer(&far, PAGE, 0);
	struct ibv_sge sge = { (uintptr_t)from->addr, 0, 0 };
	struct ibv_send_wr *bad, request = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					     .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
					     .wr.rdma = { (uintptr_t)to->addr, to->rkey } };
	struct ibv_qp_cap granted;

	replace_qp(&near, IBV_QPT_RC, SMALL_DEPTH, NULL, &granted);
	connect_ends();
	sge.length = granted.max_inline_data + is_wrong;
	if (!ibv_post_send(near.qp, &request, &bad)) /* long_inline: posted */
		CHECK(!is_wrong && !completion(&near));
	release(from);
	release(to);
}

static void extended_long_inline(void)
{
	struct ibv_mr *from = buffer(&near, PAGE, 1), *to = buffer(&far, PAGE, 0);
	struct ibv_qp_cap granted;
	struct ibv_qp_ex *qp = extend_near_qp(&granted);

	begin_write(qp, to);
	ibv_wr_set_inline_data(qp, from->addr, granted.max_inline_data + is_wrong);
	if (!ibv_wr_complete(qp)) /* extended_long_inline: posted */
		CHECK(!is_wrong && !completion(&near) && is_all(to->addr, granted.max_inline_data, 1));
	release(from);
	release(to);
}

/* These two print whether a look at the buffer before its completion has seen the new data. */
static void look_at_a_read(void)
{
	struct ibv_mr *to = buffer(&near, SIZE, 0), *from = buffer(&far, SIZE, 1);

	connect_ends();
	post(IBV_WR_RDMA_READ, to, 0, from, 0, SIZE, IBV_SEND_SIGNALED);
	compute_for_a_millisecond();
	puts(is_all(to->addr, SIZE, 0) ? "old" : "new");
	CHECK(!completion(&near) && is_all(to->addr, SIZE, 1));
	release(from);
	release(to);
}

static void look_at_a_receive(void)
{
	struct ibv_mr *from = buffer(&near, SIZE, 1), *to = buffer(&far, SIZE, 0);
	struct ibv_wc wc;

	connect_ends();
	post_receive(to, 0, SIZE);
	CHECK(!perform(IBV_WR_SEND, from, 0, NULL, 0, SIZE));
	puts(is_all(to->addr, SIZE, 0) ? "old" : "new");
	CHECK(ibv_poll_cq(far.cq, 1, &wc) == 1 && !wc.status && is_all(to->addr, SIZE, 1));
	release(from);
	release(to);
}

/* All of this is right, although each part resembles a mistake. */
static void near_misses(void)
{
	struct ibv_mr *own = buffer(&near, SIZE, 0), *first = buffer(&far, SIZE, 1), *second = buffer(&far, SIZE, 0);
	struct ibv_wc wc;

	connect_ends();
	post(IBV_WR_RDMA_READ, own, 0, first, 0, SIZE, 0);
	post(IBV_WR_RDMA_WRITE, own, 0, second, 0, SIZE, IBV_SEND_FENCE | IBV_SEND_SIGNALED);
	CHECK(!completion(&near) && is_all(second->addr, SIZE, 1));

	/* A program may watch its memory and never poll. */
	memset(own->addr, 2, SIZE);
	post(IBV_WR_RDMA_WRITE, own, 0, second, 0, SIZE, 0);
	for (const time_t deadline = time(NULL) + PATIENCE; ((volatile char *)second->addr)[SIZE - 1] != 2;)
		CHECK(time(NULL) < deadline);

	/* A message that has been acknowledged is delivered, even if its QP fails before the next poll. */
	memset(own->addr, 3, SIZE);
	post_receive(first, 0, SIZE);
	CHECK(!perform(IBV_WR_SEND, own, 0, NULL, 0, SIZE));
	CHECK(!ibv_modify_qp(far.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(ibv_poll_cq(far.cq, 1, &wc) == 1 && !wc.status && is_all(first->addr, SIZE, 3));
	release(own);
	release(first);
	release(second);
}

static void leave_registered(void)
{
	for (int count = 0; count < 3; count++)
		buffer(&near, SIZE, 0); /* leave_registered: registered */
}

static const struct scenario SCENARIOS[] = {
	SCENARIO(reuse), SCENARIO(extended_reuse), SCENARIO(free_early), SCENARIO(unmap_early),
	SCENARIO(deregister_early), SCENARIO(free_a_receive), SCENARIO(deregister_a_shared_receive),
	SCENARIO(stale_source), SCENARIO(stale_target), SCENARIO(stale_receive), SCENARIO(stale_key), SCENARIO(mtu),
	SCENARIO(psn), SCENARIO(qpn), SCENARIO(reads), SCENARIO(write_too_soon), SCENARIO(send_too_soon),
	SCENARIO(never_signal), SCENARIO(long_inline), SCENARIO(extended_long_inline), SCENARIO(look_at_a_read),
	SCENARIO(look_at_a_receive), SCENARIO(near_misses), SCENARIO(leave_registered), SCENARIO(reuse_in_a_child),
	SCENARIO(reuse_during_retries), SCENARIO(reuse_after_arrival),
};

int main(int count, char **words)
{
	int status;

	CHECK(count == 3);
	is_wrong = !strcmp(words[2], "wrong");
	open_end(&near);
	open_end(&far);
	status = run_scenario(SCENARIOS, COUNT(SCENARIOS), words[1]);
	close_end(&near);
	close_end(&far);
	return status;
}
