/* Two connected queue pairs (QPs) in one process, so that an example needs no second program. */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { PORT = 1, DEPTH = 16, ACK_TIMEOUT = 14, RETRIES = 7, MAX_POLLS = 100000000 };
enum { WRITABLE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *sender, *receiver;

static void create_qps(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_qp_init_attr init = { .cap = { DEPTH, DEPTH, 1, 1 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	struct ibv_context *context;

	CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, DEPTH, NULL, NULL, 0)));
	init.send_cq = init.recv_cq = cq;
	CHECK((sender = ibv_create_qp(pd, &init)) && (receiver = ibv_create_qp(pd, &init)));
}

/* Takes a QP through the states INIT and RTR (ready to receive) to RTS (ready to send). */
static void connect_qp(struct ibv_qp *qp, struct ibv_qp *peer, enum ibv_mtu mtu)
{
	struct ibv_qp_attr attr = { .port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = mtu,
				    .dest_qp_num = peer->qp_num, .timeout = ACK_TIMEOUT, .retry_cnt = RETRIES };
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_port_attr port;

	CHECK(!ibv_query_port(qp->context, PORT, &port));
	attr.ah_attr = (struct ibv_ah_attr){ .dlid = port.lid, .port_num = PORT };
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));
}

static struct ibv_mr *register_memory(void *memory, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, WRITABLE);

	CHECK(mr);
	return mr;
}

/* Asks the adapter to copy the start of one region over the whole of another. */
static void post_write(struct ibv_mr *from, struct ibv_mr *to)
{
	struct ibv_sge sge = { (uintptr_t)from->addr, to->length, from->lkey };
	struct ibv_send_wr *bad, request = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					     .wr.rdma = { (uintptr_t)to->addr, to->rkey } };

	CHECK(!ibv_post_send(sender, &request, &bad));
}

static void await_completion(void)
{
	struct ibv_wc wc = { .status = IBV_WC_GENERAL_ERR };

	for (int polls = 0; polls < MAX_POLLS && !ibv_poll_cq(cq, 1, &wc); polls++)
		continue;
	CHECK(wc.status == IBV_WC_SUCCESS);
}
