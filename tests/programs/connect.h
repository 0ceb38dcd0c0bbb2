/* An RC connection from a QP to itself, for the compiled test programs. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HALF = 16, MAX_POLLS = 10000000 };

struct loop {
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *memory;
};

static void connect_qp_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .timeout = 14,
				    .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .ah_attr.port_num = 1 };
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_port_attr port;

	ibv_query_port(qp->context, 1, &port);
	attr.ah_attr.dlid = port.lid;
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]);
}

static struct loop connect_to_self(struct ibv_context *context)
{
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	char *memory = calloc(2, HALF);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, 2 * HALF, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 },
					 .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	connect_qp_to_itself(qp);
	return (struct loop){ qp, mr, memory };
}

static int write_first_half(struct loop *loop)
{
	struct ibv_sge sge = { (uintptr_t)loop->memory, HALF, loop->mr->lkey };
	struct ibv_send_wr *bad, write = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					   .wr.rdma = { (uintptr_t)loop->memory + HALF, loop->mr->rkey } };
	struct ibv_wc wc = { .status = IBV_WC_GENERAL_ERR };

	ibv_post_send(loop->qp, &write, &bad);
	for (int tries = 0; tries < MAX_POLLS && !ibv_poll_cq(loop->qp->send_cq, 1, &wc); tries++)
		continue;
	return wc.status == IBV_WC_SUCCESS;
}

static void disconnect(struct loop *loop)
{
	struct ibv_cq *cq = loop->qp->send_cq;
	struct ibv_pd *pd = loop->qp->pd;

	ibv_destroy_qp(loop->qp);
	ibv_dereg_mr(loop->mr);
	ibv_destroy_cq(cq);
	ibv_dealloc_pd(pd);
	free(loop->memory);
}
