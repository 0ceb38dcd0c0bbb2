/* Two connected RC QPs in one process, on the first and the last device of its node. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition), _exit(1)))
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { PAGE = 4096, DEPTH = 256, PATIENCE = 60 };
enum { EVERYTHING = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
};
static struct end near, far;
static int ack_timeout = 18;

static void make_qp_in_its_pd(struct end *end)
{
	struct ibv_qp_init_attr init = { .cap = { DEPTH, DEPTH, 1, 1 }, .qp_type = IBV_QPT_RC };

	CHECK(init.send_cq = init.recv_cq = end->cq = ibv_create_cq(end->context, 2 * DEPTH, NULL, NULL, 0));
	CHECK(end->qp = ibv_create_qp(end->pd, &init));
}

static void make_qp(struct end *end)
{
	CHECK(end->pd = ibv_alloc_pd(end->context));
	make_qp_in_its_pd(end);
}

static void open_end(struct end *end)
{
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);

	CHECK(count && (end->context = ibv_open_device(devices[end == &near ? 0 : count - 1])));
	ibv_free_device_list(devices);
	make_qp(end);
}

static int lid_of(struct end *end)
{
	struct ibv_port_attr port;

	CHECK(!ibv_query_port(end->context, 1, &port));
	return port.lid;
}

static void connect_end(struct end *end, int lid, int qpn)
{
	struct ibv_qp_attr attr = { .port_num = 1, .qp_access_flags = EVERYTHING, .timeout = ack_timeout, .retry_cnt = 7,
				    .rnr_retry = 7, .path_mtu = IBV_MTU_2048, .dest_qp_num = qpn, .max_rd_atomic = 4,
				    .max_dest_rd_atomic = 4, .ah_attr = { .dlid = lid, .port_num = 1 } };
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		CHECK(!ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));
}

static void connect_ends(void)
{
	connect_end(&near, lid_of(&far), far.qp->qp_num);
	connect_end(&far, lid_of(&near), near.qp->qp_num);
}

static void open_ends(void)
{
	open_end(&near);
	open_end(&far);
	connect_ends();
}

static char *map_pages(void *address, size_t size, int flags, int fd)
{
	char *pages = mmap(address, size, PROT_READ | PROT_WRITE, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);

	CHECK(pages != MAP_FAILED);
	return pages;
}

static char *new_pages(size_t size)
{
	return map_pages(NULL, size, MAP_PRIVATE, -1);
}

static struct ibv_mr *expose(struct end *end, void *memory, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(end->pd, memory, size, EVERYTHING);

	CHECK(mr);
	return mr;
}

static bool is_all(const char *memory, size_t size, char value)
{
	return !size || (*memory == value && !memcmp(memory, memory + 1, size - 1));
}

static enum ibv_wc_status completion(struct end *end)
{
	const time_t deadline = time(NULL) + PATIENCE;
	struct ibv_wc wc;
	int found;

	while (!(found = ibv_poll_cq(end->cq, 1, &wc)))
		CHECK(time(NULL) < deadline);
	CHECK(found == 1);
	return wc.status;
}

/* The request is posted at the near end. An atomic compares with, or adds, all ones. */
static void post(enum ibv_wr_opcode opcode, struct ibv_mr *local, size_t at, struct ibv_mr *remote, size_t to,
		 size_t size, int flags)
{
	struct ibv_sge sge = { (uintptr_t)local->addr + at, size, local->lkey };
	struct ibv_send_wr *bad, request = { .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags };

	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		request.wr.atomic = (typeof(request.wr.atomic)){ (uintptr_t)remote->addr + to, UINT64_MAX, 0, remote->rkey };
	else if (remote)
		request.wr.rdma = (typeof(request.wr.rdma)){ (uintptr_t)remote->addr + to, remote->rkey };
	CHECK(!ibv_post_send(near.qp, &request, &bad));
}

static enum ibv_wc_status perform(enum ibv_wr_opcode opcode, struct ibv_mr *local, size_t at, struct ibv_mr *remote,
				  size_t to, size_t size)
{
	post(opcode, local, at, remote, to, size, IBV_SEND_SIGNALED);
	return completion(&near);
}

static void post_receive(struct ibv_mr *mr, size_t at, size_t size)
{
	struct ibv_sge sge = { (uintptr_t)mr->addr + at, size, mr->lkey };
	struct ibv_recv_wr *bad, request = { .sg_list = &sge, .num_sge = 1 };

	CHECK(!ibv_post_recv(far.qp, &request, &bad));
}

static void await_success(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child && !status);
}

struct scenario {
	const char *name;
	void (*run)(void);
};
#define SCENARIO(name) { #name, name }

static int run_scenario(const struct scenario *scenarios, size_t count, const char *name)
{
	for (size_t index = 0; index < count; index++) {
		if (!strcmp(name, scenarios[index].name)) {
			scenarios[index].run();
			return 0;
		}
	}
	return 2;
}
