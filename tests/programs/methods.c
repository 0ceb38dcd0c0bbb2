/* `methods SCENARIO` uses what a ConnectX offers beyond the classic verbs. It exits with 0 if all went as on the card. */
#include "ends.h"

#include <infiniband/mlx5dv.h>

enum { BLOCK = 100, MOST_BLOCKS = 4096, THREAD_DOMAINS = 20, LOCKED_PAGES = 16, NS_PER_SECOND = 1000000000 };
enum { ON_DEMAND = IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE };

static struct ibv_mr *filled(struct end *end, char value)
{
	return expose(end, memset(new_pages(PAGE), value, PAGE), PAGE);
}

static int move_region(struct ibv_mr *mr, void *pages, size_t size)
{
	return ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, pages, size, 0);
}

/* The new pages are pinned: they keep their data when others are mapped in their place. */
static void moved_region(void)
{
	char *pages = memset(new_pages(PAGE), 2, PAGE);

	open_ends();
	struct ibv_mr *local = filled(&near, 0), *remote = filled(&far, 1);

	CHECK(move_region(remote, (void *)PAGE, PAGE) && errno == EFAULT);
	CHECK(!perform(IBV_WR_RDMA_READ, local, 0, remote, 0, PAGE) && is_all(local->addr, PAGE, 1));
	CHECK(!move_region(remote, pages, PAGE));
	map_pages(pages, PAGE, MAP_PRIVATE | MAP_FIXED, -1);
	CHECK(!perform(IBV_WR_RDMA_READ, local, 0, remote, 0, PAGE) && is_all(local->addr, PAGE, 2));
}

static void changed_rights(void)
{
	char *page = new_pages(PAGE);

	open_ends();
	struct ibv_mr *local = filled(&near, 1), *remote = ibv_reg_mr(far.pd, page, PAGE, 0);
	struct ibv_pd *other = ibv_alloc_pd(far.context);
	const uint32_t rkey = remote->rkey;

	CHECK(!mprotect(page, PAGE, PROT_READ));
	CHECK(ibv_rereg_mr(remote, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, EVERYTHING) && errno == EFAULT);
	CHECK(!mprotect(page, PAGE, PROT_READ | PROT_WRITE));
	CHECK(!ibv_rereg_mr(remote, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, EVERYTHING) && remote->rkey == rkey);
	CHECK(!perform(IBV_WR_RDMA_WRITE, local, 0, remote, 0, PAGE) && is_all(page, PAGE, 1));
	CHECK(!ibv_rereg_mr(remote, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0) && ibv_dealloc_pd(other) == EBUSY);
	CHECK(perform(IBV_WR_RDMA_WRITE, local, 0, remote, 0, PAGE) == IBV_WC_REM_ACCESS_ERR);
	CHECK(!ibv_dereg_mr(remote) && !ibv_dealloc_pd(other));
}

/* The limit is LOCKED_PAGES. While a region moves, its old and its new pages both count. */
static void locked_memory(void)
{
	const size_t half = LOCKED_PAGES / 2 * PAGE;
	char *pages = new_pages(2 * half);

	/* We make no queues, because they would count too. */
	CHECK((near.context = ibv_open_device(*ibv_get_device_list(NULL))) && (near.pd = ibv_alloc_pd(near.context)));
	struct ibv_mr *mr = expose(&near, pages, half);

	CHECK(move_region(mr, pages, half + PAGE) && errno == ENOMEM);
	CHECK(!move_region(mr, pages + half, half) && !move_region(mr, pages, PAGE));
	CHECK(!ibv_reg_mr(near.pd, pages, 2 * half, 0) && ibv_reg_mr(near.pd, pages, 2 * half - PAGE, 0));
}

static struct ibv_dm *allocate(struct end *end, size_t length)
{
	return ibv_alloc_dm(end->context, &(struct ibv_alloc_dm_attr){ .length = length });
}

static void device_memory(void)
{
	char bytes[2 * PAGE];

	open_ends();
	struct ibv_dm *small = allocate(&near, BLOCK), *large = allocate(&far, sizeof bytes);
	struct ibv_mr *local = ibv_reg_dm_mr(near.pd, small, 0, BLOCK, EVERYTHING | IBV_ACCESS_ZERO_BASED);
	struct ibv_mr *remote = ibv_reg_dm_mr(far.pd, large, PAGE - 8, BLOCK, EVERYTHING | IBV_ACCESS_ZERO_BASED);

	CHECK(local && remote && !ibv_memcpy_to_dm(small, 0, memset(bytes, 7, BLOCK), BLOCK));
	CHECK(!perform(IBV_WR_RDMA_WRITE, local, 0, remote, 0, BLOCK));
	CHECK(!ibv_memcpy_from_dm(bytes, large, 0, sizeof bytes));
	CHECK(is_all(bytes, PAGE - 8, 0) && is_all(bytes + PAGE - 8, BLOCK, 7) && !bytes[PAGE - 8 + BLOCK]);
	CHECK(!perform(IBV_WR_ATOMIC_FETCH_AND_ADD, local, 0, remote, 8, 8));
	CHECK(!ibv_memcpy_from_dm(bytes, large, PAGE, 8) && *(uint64_t *)bytes == 0x0707070707070706);
	CHECK(perform(IBV_WR_RDMA_WRITE, local, 0, remote, 1, BLOCK) == IBV_WC_REM_ACCESS_ERR);
	CHECK(ibv_free_dm(large) == EBUSY && !ibv_dereg_mr(remote) && !ibv_free_dm(large));
}

/* Both contexts draw on one card. No block overlaps another, or shows what an earlier one held. */
static void full_device_memory(void)
{
	static struct ibv_dm *blocks[MOST_BLOCKS];
	struct ibv_device_attr_ex limits;
	char bytes[BLOCK];
	int count = 0;

	open_end(&near);
	open_end(&far);
	CHECK(!ibv_query_device_ex(near.context, NULL, &limits));
	for (; (blocks[count] = allocate(&near, BLOCK)); count++)
		CHECK(count + 1 < MOST_BLOCKS && !ibv_memcpy_to_dm(blocks[count], 0, memset(bytes, count, BLOCK), BLOCK));
	CHECK(count * BLOCK > limits.max_dm_size / 2 && !allocate(&far, BLOCK));
	for (int index = 0; index < count; index++)
		CHECK(!ibv_memcpy_from_dm(bytes, blocks[index], 0, BLOCK) && is_all(bytes, BLOCK, index));
	CHECK(!ibv_free_dm(blocks[1]) && (blocks[1] = allocate(&near, BLOCK)));
	CHECK(!ibv_memcpy_from_dm(bytes, blocks[1], 0, BLOCK) && is_all(bytes, BLOCK, 0));
	CHECK(!ibv_close_device(near.context) && allocate(&far, limits.max_dm_size));
}

static int advise(struct ibv_pd *pd, int advice, int flags, struct ibv_mr *mr, size_t length)
{
	return ibv_advise_mr(pd, advice, flags, &(struct ibv_sge){ (uintptr_t)mr->addr, length, mr->lkey }, 1);
}

static void prefetch(void)
{
	const int read = IBV_ADVISE_MR_ADVICE_PREFETCH, write = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	const int flush = IBV_ADVISE_MR_FLAG_FLUSH;
	char *pages = new_pages(2 * PAGE);

	open_end(&near);
	struct ibv_mr *mr = ibv_reg_mr(near.pd, pages, 2 * PAGE, ON_DEMAND);

	CHECK(!advise(near.pd, write, flush, mr, 2 * PAGE));
	CHECK(advise(near.pd, write, flush, mr, 2 * PAGE + 1) == EFAULT);
	CHECK(advise(ibv_alloc_pd(near.context), read, 0, mr, PAGE) == EPERM);
	CHECK(advise(near.pd, write, 0, ibv_reg_mr(near.pd, pages, PAGE, IBV_ACCESS_ON_DEMAND), PAGE) == EPERM);
	CHECK(advise(near.pd, read, 0, expose(&near, pages, PAGE), PAGE) == ENOENT);
	CHECK(advise(near.pd, 9, 0, mr, PAGE) == EOPNOTSUPP);
	CHECK(!munmap(pages + PAGE, PAGE) && advise(near.pd, read, flush, mr, 2 * PAGE) == EFAULT);
	CHECK(!advise(near.pd, read, 0, mr, 2 * PAGE));
	CHECK(!advise(near.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, flush, mr, 2 * PAGE));
	CHECK(!ibv_reg_dmabuf_mr(near.pd, 0, PAGE, 0, -1, 0) && errno == EOPNOTSUPP);
}

static uint64_t card_time(void)
{
	struct ibv_values_ex values = { IBV_VALUES_MASK_RAW_CLOCK };

	CHECK(!ibv_query_rt_values_ex(near.context, &values));
	return values.raw_clock.tv_nsec;
}

static uint64_t time_of_day(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static void replace_near_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };

	CHECK(near.qp = ibv_create_qp(pd, &init));
	CHECK(!ibv_modify_qp(far.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
	connect_ends();
}

static void clock_and_timestamps(void)
{
	struct ibv_cq_init_attr_ex init = {
		.cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK
	};
	const time_t deadline = time(NULL) + PATIENCE;

	open_ends();
	struct ibv_cq_ex *cq = ibv_create_cq_ex(near.context, &init);
	const uint64_t before = card_time(), day_before = time_of_day();

	replace_near_qp(near.pd, ibv_cq_ex_to_cq(cq));
	post(IBV_WR_RDMA_WRITE, filled(&near, 0), 0, filled(&far, 0), 0, 1, IBV_SEND_SIGNALED);
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }))
		CHECK(time(NULL) < deadline);
	CHECK(before < ibv_wc_read_completion_ts(cq) && ibv_wc_read_completion_ts(cq) < card_time());
	CHECK(day_before < ibv_wc_read_completion_wallclock_ns(cq));
	CHECK(ibv_wc_read_completion_wallclock_ns(cq) < time_of_day());
}

/* Each thread domain rings a register of its own, in UARs that are allocated as they are needed. */
static void own_uars(void)
{
	open_ends();
	struct ibv_mr *local = filled(&near, 1), *remote = filled(&far, 0);
	struct mlx5dv_devx_uar *cached = mlx5dv_devx_alloc_uar(near.context, MLX5DV_UAR_ALLOC_TYPE_BF);
	struct mlx5dv_devx_uar *uncached = mlx5dv_devx_alloc_uar(near.context, MLX5DV_UAR_ALLOC_TYPE_NC);

	CHECK(cached && uncached && cached->page_id != uncached->page_id);
	for (int index = 0; index < THREAD_DOMAINS; index++) {
		struct ibv_td *td = ibv_alloc_td(near.context, &(struct ibv_td_init_attr){ 0 });
		struct ibv_parent_domain_init_attr parent = { .pd = near.pd, .td = td };

		CHECK(td);
		replace_near_qp(ibv_alloc_parent_domain(near.context, &parent), near.cq);
		CHECK(!perform(IBV_WR_RDMA_WRITE, local, 0, remote, index, 1));
	}
	CHECK(is_all(remote->addr, THREAD_DOMAINS, 1));
}

int main(int count, char **words)
{
	const struct scenario scenarios[] = {
		SCENARIO(moved_region),	      SCENARIO(changed_rights), SCENARIO(locked_memory), SCENARIO(device_memory),
		SCENARIO(full_device_memory), SCENARIO(prefetch),	SCENARIO(clock_and_timestamps), SCENARIO(own_uars),
	};

	return count == 2 ? run_scenario(scenarios, COUNT(scenarios), words[1]) : 2;
}
