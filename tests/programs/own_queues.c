/* `own_queues SCENARIO`: uses a ConnectX's queues without the verbs of the data path, as UCX does. It writes its own
 * WQEs, rings BlueFlame, arms CQs and reads CQEs, and checks every byte that it sends. */
#include "ends.h"

#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <sched.h>

enum { MESSAGE = 200, BLOCK = 64, SLOTS = 8, ARENA = 16 << 20, PLENTY = 150, MORE_THAN_ARE_SHARED = 8400 };
enum { ARM_SEQUENCE_SHIFT = 28, ARM_SEQUENCES = 4, CQ_INDEX_MASK = 0xffffff, COUNTER_MASK = 0xffff };

struct queues {
	struct end end;
	struct mlx5dv_qp qp;
	struct mlx5dv_cq cq;
	uint32_t sends, receives, polled, events;
	struct ibv_mr *mr;
};
static struct queues sender, receiver;
static struct ibv_pd *domain;
static struct ibv_comp_channel *channel;
static bool yields = true;

static void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	CHECK(*devices && (near.context = ibv_open_device(*devices)));
	CHECK(domain = near.pd = ibv_alloc_pd(near.context));
	CHECK(channel = ibv_create_comp_channel(near.context));
}

static void make_queues(struct queues *queues)
{
	struct end *end = &queues->end;
	struct ibv_cq_init_attr_ex cq = { .cqe = 2 * SLOTS, .channel = channel, .parent_domain = domain,
					  .comp_mask = domain == near.pd ? 0 : IBV_CQ_INIT_ATTR_MASK_PD };
	struct ibv_qp_init_attr_ex qp = { .cap = { SLOTS, SLOTS, 1, 1 }, .qp_type = IBV_QPT_RC, .pd = domain,
					  .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
					  .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE };

	*queues = (struct queues){ .end = near };
	CHECK(qp.send_cq = qp.recv_cq = end->cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(end->context, &cq)));
	CHECK(end->qp = ibv_create_qp_ex(end->context, &qp));
	CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp = { end->qp, &queues->qp }, .cq = { end->cq, &queues->cq } },
			       MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
	queues->mr = expose(end, malloc(MESSAGE), MESSAGE);
}

static void connect_pair(struct queues *one, struct queues *other)
{
	connect_end(&one->end, lid_of(&near), other->end.qp->qp_num);
	connect_end(&other->end, lid_of(&near), one->end.qp->qp_num);
}

static void make_pair(struct queues *one, struct queues *other)
{
	make_queues(one);
	make_queues(other);
	connect_pair(one, other);
}

static void point_at(struct mlx5_wqe_data_seg *segment, struct ibv_mr *mr)
{
	mlx5dv_set_data_seg(segment, MESSAGE, mr->lkey, (uintptr_t)mr->addr);
}

static void write_receive(struct queues *queues)
{
	point_at(queues->qp.rq.buf + queues->receives % queues->qp.rq.wqe_cnt * queues->qp.rq.stride, queues->mr);
	atomic_thread_fence(memory_order_release);
	queues->qp.dbrec[MLX5_RCV_DBR] = htobe32(++queues->receives & COUNTER_MASK);
}

static void write_send(struct queues *queues)
{
	struct mlx5_wqe_ctrl_seg *control = queues->qp.sq.buf + queues->sends % queues->qp.sq.wqe_cnt * BLOCK;
	volatile uint64_t *blue_flame = queues->qp.bf.reg + queues->sends % 2 * queues->qp.bf.size;

	mlx5dv_set_ctrl_seg(control, queues->sends, MLX5_OPCODE_SEND, 0, queues->end.qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE,
			    2, 0, 0);
	point_at((void *)(control + 1), queues->mr);
	atomic_thread_fence(memory_order_release);
	queues->qp.dbrec[MLX5_SND_DBR] = htobe32(++queues->sends & COUNTER_MASK);
	atomic_thread_fence(memory_order_seq_cst);
	for (size_t word = 0; word < BLOCK / sizeof *blue_flame; word++)
		blue_flame[word] = ((uint64_t *)control)[word];
}

static void arm(struct queues *queues)
{
	const uint32_t word = queues->events % ARM_SEQUENCES << ARM_SEQUENCE_SHIFT | (queues->polled & CQ_INDEX_MASK);

	queues->cq.dbrec[1] = htobe32(word);
	atomic_thread_fence(memory_order_seq_cst);
	*(volatile uint64_t *)(queues->cq.cq_uar + MLX5_CQ_DOORBELL) = htobe64((uint64_t)word << 32 | queues->cq.cqn);
}

static void await_event(struct queues *queues)
{
	struct ibv_cq *cq;
	void *context;

	CHECK(!ibv_get_cq_event(channel, &cq, &context) && cq == queues->end.cq);
	ibv_ack_cq_events(cq, 1);
	queues->events++;
}

static struct mlx5_cqe64 *await_entry(struct queues *queues)
{
	struct mlx5_cqe64 *entry = queues->cq.buf + queues->polled % queues->cq.cqe_cnt * queues->cq.cqe_size;

	for (;; yields && sched_yield()) {
		const uint8_t last = *(volatile uint8_t *)&entry->op_own;

		if (last >> 4 != MLX5_CQE_INVALID && (last & MLX5_CQE_OWNER_MASK) == queues->polled / queues->cq.cqe_cnt % 2)
			break;
	}
	atomic_thread_fence(memory_order_acquire);
	return entry;
}

static void take_entry(struct queues *queues, int kind, uint32_t counter)
{
	struct mlx5_cqe64 *entry = await_entry(queues);

	CHECK(mlx5dv_get_cqe_opcode(entry) == kind && be16toh(entry->wqe_counter) == (counter & COUNTER_MASK));
	queues->cq.dbrec[0] = htobe32(++queues->polled & CQ_INDEX_MASK);
}

static void exchange(struct queues *from, struct queues *to)
{
	static char value;

	memset(from->mr->addr, ++value, MESSAGE);
	write_receive(to);
	write_send(from);
	take_entry(to, MLX5_CQE_RESP_SEND, to->receives - 1);
	CHECK(is_all(to->mr->addr, MESSAGE, value));
	take_entry(from, MLX5_CQE_REQ, from->sends - 1);
}

/* The queues wrap around several times. */
static void exchange_many(void)
{
	for (int round = 0; round < 10 * SLOTS; round++) {
		arm(&receiver);
		exchange(&sender, &receiver);
		await_event(&receiver);
	}
}

static bool is_shared(const void *address)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	uintptr_t start, end;
	char sharing = 0;

	while (fscanf(maps, "%lx-%lx %*3c%c%*[^\n]", &start, &end, &sharing) == 3 && end <= (uintptr_t)address)
		;
	fclose(maps);
	return sharing == 's';
}

static int count_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	int count = 0;

	while (fscanf(maps, " %*[^\n]") != EOF)
		count++;
	fclose(maps);
	return count;
}

static void plain(void)
{
	make_pair(&sender, &receiver);
	CHECK(is_shared(sender.qp.sq.buf) && is_shared(sender.qp.dbrec) && is_shared(sender.cq.buf));
	exchange_many();
}

static void never_yield(void)
{
	yields = false;
	plain();
}

static void use_thread_domain(void)
{
	struct ibv_parent_domain_init_attr parent = { near.pd, ibv_alloc_td(near.context, &(struct ibv_td_init_attr){}) };

	CHECK(parent.td && (domain = ibv_alloc_parent_domain(near.context, &parent)));
}

/* The allocators below leave a block of other data after each block of the provider. */
static char *arena, *arena_end;

static void *take_from_arena(size_t size, size_t alignment)
{
	char *block = arena_end + -(uintptr_t)arena_end % alignment;

	arena_end = block + size + BLOCK;
	CHECK(arena_end < arena + ARENA);
	return memset(block, 0, size);
}

static void *allocate_for_domain(struct ibv_pd *pd, void *context, size_t size, size_t alignment, uint64_t type)
{
	return take_from_arena(size, alignment);
}

static void *allocate_whole_pages(struct ibv_pd *pd, void *context, size_t size, size_t alignment, uint64_t type)
{
	void *block;

	CHECK(!posix_memalign(&block, PAGE, size + -size % PAGE));
	return memset(block, 0, size);
}

static void free_for_domain(struct ibv_pd *pd, void *context, void *block, uint64_t type)
{
}

static void *allocate_for_context(size_t size, void *data)
{
	return take_from_arena(size, PAGE);
}

static void free_for_context(void *block, void *data)
{
}

static void use_allocator(typeof(allocate_for_domain) *allocate, int flags)
{
	struct ibv_parent_domain_init_attr parent = { .pd = near.pd, .alloc = allocate, .free = free_for_domain,
						      .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS };

	arena = arena_end = map_pages(NULL, ARENA, flags, -1);
	CHECK(domain = ibv_alloc_parent_domain(near.context, &parent));
}

static void exchange_without_sharing(void)
{
	make_pair(&sender, &receiver);
	CHECK(!is_shared(sender.qp.sq.buf) && !is_shared(sender.qp.dbrec) && !is_shared(sender.cq.buf));
	exchange_many();
}

static void allocator_of_a_domain(void)
{
	use_allocator(allocate_for_domain, MAP_PRIVATE);
	exchange_without_sharing();
}

static void allocator_of_whole_pages(void)
{
	use_allocator(allocate_whole_pages, MAP_PRIVATE);
	exchange_without_sharing();
}

static void allocator_of_a_context(void)
{
	struct mlx5dv_ctx_allocators allocators = { allocate_for_context, free_for_context, NULL };

	arena = arena_end = new_pages(ARENA);
	CHECK(!mlx5dv_set_context_attr(near.context, MLX5DV_CTX_ATTR_BUF_ALLOCATORS, &allocators));
	exchange_without_sharing();
}

/* A second mapping of the program's shared memory must go on showing the queues. */
static void allocator_of_shared_memory(void)
{
	char *view;

	use_allocator(allocate_for_domain, MAP_SHARED);
	CHECK((view = mremap(arena, 0, ARENA, MREMAP_MAYMOVE)) != MAP_FAILED);
	make_pair(&sender, &receiver);
	exchange_many();
	CHECK(!memcmp(view, arena, arena_end - arena));
}

static void map_over_a_copied_cq(void)
{
	use_allocator(allocate_for_domain, MAP_PRIVATE);
	make_pair(&sender, &receiver);
	map_pages(receiver.cq.buf, PAGE, MAP_PRIVATE | MAP_FIXED, -1);
	write_receive(&receiver);
	write_send(&sender);
	take_entry(&sender, MLX5_CQE_REQ, 0);
	CHECK(is_all(receiver.cq.buf, PAGE, 0));
}

static void exchange_on_many_pairs(void)
{
	static struct queues pairs[PLENTY][2];

	for (int index = 0; index < PLENTY; index++)
		make_pair(&pairs[index][0], &pairs[index][1]);
	for (int index = PLENTY; index--;)
		exchange(&pairs[index][index % 2], &pairs[index][!(index % 2)]);
}

static void exchange_on_many_copied_pairs(void)
{
	use_allocator(allocate_for_domain, MAP_PRIVATE);
	exchange_on_many_pairs();
}

static void more_queues_than_are_shared(void)
{
	static struct ibv_cq *cqs[MORE_THAN_ARE_SHARED];
	const int before = count_mappings();

	for (size_t index = 0; index < COUNT(cqs); index++)
		CHECK(cqs[index] = ibv_create_cq(near.context, 1, NULL, NULL, 0));
	make_pair(&sender, &receiver);
	CHECK(!is_shared(sender.qp.sq.buf) && is_shared(sender.qp.dbrec));
	exchange_many();
	for (size_t index = 0; index < COUNT(cqs); index++)
		CHECK(!ibv_destroy_cq(cqs[index]));
	CHECK(count_mappings() < before + PLENTY);
}

/* A cache of registrations may hold a region over any part of the heap, before a queue lies there and after. */
static void register_the_heap(void)
{
	char *heap = malloc(16 * PAGE);
	struct ibv_mr *cached = expose(&near, heap, 16 * PAGE), *copy = expose(&near, new_pages(PAGE), PAGE);
	struct ibv_cq *cq;
	struct mlx5dv_cq ring;

	make_pair(&sender, &receiver);
	near = sender.end;
	free(heap);
	CHECK(cq = ibv_create_cq(near.context, 1, NULL, NULL, 0));
	CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .cq = { cq, &ring } }, MLX5DV_OBJ_CQ));
	CHECK(is_shared(ring.buf) && (size_t)((char *)ring.buf - heap) < 15 * PAGE);
	for (char value = 1; value <= 2; value++) {
		memset(ring.buf + PAGE / 2, value, BLOCK);
		CHECK(!perform(IBV_WR_RDMA_READ, copy, 0, cached, (char *)ring.buf + PAGE / 2 - heap, BLOCK));
		CHECK(is_all(copy->addr, BLOCK, value));
		CHECK(value == 2 || (!ibv_destroy_cq(cq) && !is_shared(ring.buf)));
	}
}

static void child_overwrites_the_queues(void)
{
	pid_t child;

	plain();
	if (!(child = fork())) {
		CHECK(be32toh(sender.qp.dbrec[MLX5_SND_DBR]) == sender.sends);
		write_send(&sender);
		memset(sender.qp.dbrec, 0xff, 2 * sizeof *sender.qp.dbrec);
		memset(receiver.cq.buf, 0, receiver.cq.cqe_cnt * receiver.cq.cqe_size);
		_exit(0);
	}
	await_success(child);
	exchange_many();
}

/* The child's new records lie where the parent's next ones do. */
static void child_makes_its_own_queues(void)
{
	pid_t child;

	plain();
	child = fork();
	make_pair(&sender, &receiver);
	for (int round = 0; round < PLENTY; round++)
		exchange(&sender, &receiver);
	if (!child)
		_exit(0);
	await_success(child);
}

static void send_and_close(void)
{
	make_queues(&receiver);
	open_device();
	make_queues(&sender);
	connect_pair(&sender, &receiver);
	memset(sender.mr->addr, 's', MESSAGE);
	write_receive(&receiver);
	write_send(&sender);
	CHECK(!ibv_close_device(sender.end.context));
	take_entry(&receiver, MLX5_CQE_RESP_SEND, 0);
	CHECK(is_all(receiver.mr->addr, MESSAGE, 's'));
}

static void write_by_verbs(bool is_extended)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender.end.qp);

	near = sender.end;
	if (is_extended) {
		ibv_wr_start(qp);
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, receiver.mr->rkey, (uintptr_t)receiver.mr->addr);
		ibv_wr_set_sge(qp, sender.mr->lkey, (uintptr_t)sender.mr->addr, MESSAGE);
		CHECK(!ibv_wr_complete(qp));
	} else {
		post(IBV_WR_RDMA_WRITE, sender.mr, 0, receiver.mr, 0, MESSAGE, IBV_SEND_SIGNALED);
	}
	CHECK(!completion(&near));
}

static void obey(const char *command)
{
	static struct queues broken;

	if (!strcmp(command, "exchange")) {
		exchange(&sender, &receiver);
	} else if (!strcmp(command, "write_send")) {
		write_receive(&receiver);
		write_send(&sender);
	} else if (!strcmp(command, "arm")) { /* The CQ has an entry already, so the arming alone causes the event. */
		arm(&receiver);
		await_event(&receiver);
	} else if (!strcmp(command, "use_thread_domain")) {
		use_thread_domain();
		make_pair(&sender, &receiver);
	} else if (!strcmp(command, "break_a_qp")) {
		make_queues(&broken);
		connect_end(&broken.end, lid_of(&near), broken.end.qp->qp_num);
		CHECK(!ibv_modify_qp(broken.end.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	} else if (!strcmp(command, "write_receive")) {
		write_receive(&broken);
		take_entry(&broken, MLX5_CQE_RESP_ERR, broken.receives - 1);
	} else if (!strcmp(command, "ibv_post_recv")) {
		far = broken.end;
		post_receive(broken.mr, 0, MESSAGE);
		CHECK(completion(&far) == IBV_WC_WR_FLUSH_ERR);
	} else if (!strcmp(command, "ibv_req_notify_cq")) {
		CHECK(!ibv_req_notify_cq(sender.end.cq, false));
	} else {
		write_by_verbs(!strcmp(command, "ibv_wr_complete"));
	}
}

static void obey_commands(void)
{
	char command[32];

	make_pair(&sender, &receiver);
	while (scanf("%31s", command) == 1) {
		obey(command);
		puts(command);
		fflush(stdout);
	}
}

static const struct scenario scenarios[] = {
	SCENARIO(plain),
	SCENARIO(never_yield),
	SCENARIO(allocator_of_a_domain),
	SCENARIO(allocator_of_whole_pages),
	SCENARIO(allocator_of_a_context),
	SCENARIO(allocator_of_shared_memory),
	SCENARIO(map_over_a_copied_cq),
	SCENARIO(exchange_on_many_pairs),
	SCENARIO(exchange_on_many_copied_pairs),
	SCENARIO(more_queues_than_are_shared),
	SCENARIO(register_the_heap),
	SCENARIO(child_overwrites_the_queues),
	SCENARIO(child_makes_its_own_queues),
	SCENARIO(send_and_close),
	SCENARIO(obey_commands),
};

int main(int count, char **words)
{
	alarm(PATIENCE);
	open_device();
	return run_scenario(scenarios, COUNT(scenarios), words[count - 1]);
}
