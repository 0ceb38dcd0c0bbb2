/* limits NAME: reaches one of the limits that the device states, or with "sizes" all that bound a single object. */
#include "connect.h"

#include <sys/mman.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))

enum { CONNECTX_5 = 4119, MULTICAST_LID = 0xc001, EVERY_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ };

static struct ibv_context *context;
static struct ibv_device_attr device;
static struct ibv_pd *pd;
static char byte;

/* A ConnectX's max_qp_wr counts the blocks of a send queue, and one request can take 16 of them. */
static int send_depth(int depth)
{
	return device.vendor_part_id == CONNECTX_5 ? (depth + 15) / 16 : depth;
}

static struct ibv_qp *create_qp(enum ibv_qp_type type, int depth, int sges)
{
	static struct ibv_cq *cq;
	struct ibv_qp_init_attr init = { .cap = { send_depth(depth), depth, sges, sges }, .qp_type = type, .sq_sig_all = 1 };

	init.send_cq = init.recv_cq = cq = cq ? cq : ibv_create_cq(context, 1, NULL, NULL, 0);
	return ibv_create_qp(pd, &init);
}

/* Each of these makes one more object, and returns whether it could. */

static int max_qp(int number)
{
	return !!create_qp(IBV_QPT_RC, 1, 1);
}

static int max_cq(int number)
{
	return !!ibv_create_cq(context, 1, NULL, NULL, 0);
}

static int max_pd(int number)
{
	return !number || ibv_alloc_pd(context);
}

static int max_mr(int number)
{
	return !!ibv_reg_mr(pd, &byte, 1, IBV_ACCESS_LOCAL_WRITE);
}

static int max_mw(int number)
{
	return !!ibv_alloc_mw(pd, IBV_MW_TYPE_2);
}

static int max_ah(int number)
{
	return !!ibv_create_ah(pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = 1 });
}

static int max_srq(int number)
{
	return !!ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } });
}

/* The GIDs are scattered, so that some collide in a card's hash table. */
static int attach(int member, int group)
{
	static struct ibv_qp **members;
	union ibv_gid gid = { .raw = { 0xff, 0x12 } };

	gid.global.interface_id = group * 0x9e3779b97f4a7c15;
	if (!members)
		members = calloc(device.max_mcast_qp_attach, sizeof *members);
	if (!members[member])
		members[member] = create_qp(IBV_QPT_UD, 1, 1);
	return members[member] && !ibv_attach_mcast(members[member], &gid, MULTICAST_LID);
}

static int max_mcast_grp(int number)
{
	return attach(0, number);
}

static int max_mcast_qp_attach(int number)
{
	return attach(number, 0);
}

/* An attempt to go one past the stated limit must be refused. */
static int max_total_mcast_qp_attach(int number)
{
	const int members = device.max_mcast_qp_attach, is_last = number + 1 == device.max_total_mcast_qp_attach;

	return attach(number % members, number / members) && !(is_last && attach(0, number / members + 1));
}

#define LIMIT(name) { #name, &device.name, name }
static const struct {
	const char *name;
	const int *stated;
	int (*make)(int number);
} counts[] = {
	LIMIT(max_qp), LIMIT(max_cq), LIMIT(max_pd), LIMIT(max_mr), LIMIT(max_mw), LIMIT(max_ah), LIMIT(max_srq),
	LIMIT(max_mcast_grp), LIMIT(max_mcast_qp_attach), LIMIT(max_total_mcast_qp_attach),
};

static void fill_the_largest_queues(void)
{
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { device.max_srq_wr, device.max_srq_sge } });
	struct ibv_qp *qp = create_qp(IBV_QPT_RC, device.max_qp_wr, device.max_sge);
	struct ibv_recv_wr *bad, receive = { .sg_list = calloc(device.max_sge + device.max_srq_sge, sizeof(struct ibv_sge)) };
	struct ibv_send_wr *bad_send, write = { .opcode = IBV_WR_RDMA_WRITE };

	CHECK(srq && qp && create_qp(IBV_QPT_UC, device.max_qp_wr, device.max_sge));
	CHECK(create_qp(IBV_QPT_UD, device.max_qp_wr, device.max_sge));
	CHECK(ibv_create_cq(context, device.max_cqe, NULL, NULL, context->num_comp_vectors - 1));
	connect_qp_to_itself(qp);
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_SQD }, IBV_QP_STATE));
	receive.num_sge = device.max_sge;
	for (int i = 0; i < device.max_qp_wr; i++)
		CHECK(!ibv_post_recv(qp, &receive, &bad));
	for (int i = 0; i < send_depth(device.max_qp_wr); i++)
		CHECK(!ibv_post_send(qp, &write, &bad_send));
	receive.num_sge = device.max_srq_sge;
	for (int i = 0; i < device.max_srq_wr; i++)
		CHECK(!ibv_post_srq_recv(srq, &receive, &bad));
}

static struct ibv_mr *register_fresh(size_t size, int access)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	CHECK(memory != MAP_FAILED);
	return ibv_reg_mr(pd, memory, size, access);
}

/* One READ of the longest message, with the longest list. All its entries lead to the same memory. */
static void read_the_longest_message(size_t length)
{
	const size_t part = (length + device.max_sge_rd - 1) / device.max_sge_rd;
	struct ibv_mr *from = register_fresh(length, EVERY_ACCESS), *to = register_fresh(part, EVERY_ACCESS);
	struct ibv_qp *qp = create_qp(IBV_QPT_RC, 1, device.max_sge);
	struct ibv_qp_attr most = { .qp_state = IBV_QPS_SQD, .qp_access_flags = EVERY_ACCESS,
				    .max_rd_atomic = device.max_qp_init_rd_atom, .max_dest_rd_atomic = device.max_qp_rd_atom };
	struct ibv_sge list[device.max_sge_rd], *last = &list[device.max_sge_rd - 1];
	struct ibv_send_wr *bad, read = { .sg_list = list, .num_sge = device.max_sge_rd, .opcode = IBV_WR_RDMA_READ };
	struct ibv_wc wc = { .status = IBV_WC_GENERAL_ERR };

	CHECK(from && to && qp);
	connect_qp_to_itself(qp);
	CHECK(!ibv_modify_qp(qp, &most, IBV_QP_STATE));
	CHECK(!ibv_modify_qp(qp, &most, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC));
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_STATE));
	for (struct ibv_sge *sge = list; sge <= last; sge++)
		*sge = (struct ibv_sge){ (uintptr_t)to->addr, sge < last ? part : length - (sge - list) * part, to->lkey };
	read.wr.rdma.remote_addr = (uintptr_t)from->addr;
	read.wr.rdma.rkey = from->rkey;
	((char *)from->addr)[length - 1] = 'x';
	CHECK(!ibv_post_send(qp, &read, &bad));
	for (long tries = 0; tries < 100L * MAX_POLLS && !ibv_poll_cq(qp->send_cq, 1, &wc); tries++)
		continue;
	CHECK(wc.status == IBV_WC_SUCCESS && ((char *)to->addr)[last->length - 1] == 'x');
}

static void reach_sizes(void)
{
	struct ibv_port_attr port;
	union ibv_gid gid;
	__be16 pkey;

	CHECK(!ibv_query_port(context, device.phys_port_cnt, &port));
	CHECK(!ibv_query_pkey(context, 1, device.max_pkeys - 1, &pkey) && !ibv_query_gid(context, 1, port.gid_tbl_len - 1, &gid));
	/* Only an implicit on-demand region can be as large as the address space. */
	CHECK(device.max_mr_size == SIZE_MAX ? ibv_reg_mr(pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND) :
					       register_fresh(device.max_mr_size, 0));
	fill_the_largest_queues();
	read_the_longest_message(port.max_msg_sz);
	puts("reached");
}

int main(int count, char **arguments)
{
	CHECK(count == 2 && (context = ibv_open_device(ibv_get_device_list(NULL)[0])));
	CHECK(!ibv_query_device(context, &device) && (pd = ibv_alloc_pd(context)));
	if (!strcmp(arguments[1], "sizes"))
		reach_sizes();
	for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
		int made = 0;

		if (strcmp(arguments[1], counts[i].name))
			continue;
		while (made < *counts[i].stated && counts[i].make(made))
			made++;
		if (made == *counts[i].stated)
			puts("reached");
		else
			printf("only %d of %d\n", made, *counts[i].stated);
	}
}
