/* Writes inline data that is gathered from several buffers, with the ibv_wr_* calls. */
#include "ends.h"

enum { ASKED_INLINE = 64, TOO_LONG = 2 * PAGE };

static int write_list(struct ibv_mr *to, size_t count, const struct ibv_data_buf *buffers)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(near.qp);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, to->rkey, (uintptr_t)to->addr);
	ibv_wr_set_inline_data_list(qp, count, buffers);
	return ibv_wr_complete(qp);
}

int main(void)
{
	const struct ibv_data_buf parts[] = { { "one, ", 5 }, { "", 0 }, { "two", 3 }, { new_pages(TOO_LONG), TOO_LONG } };
	struct ibv_qp_init_attr_ex init = { .cap = { DEPTH, 1, 1, 1, ASKED_INLINE }, .qp_type = IBV_QPT_RC,
					    .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
					    .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE };
	struct ibv_mr *to;

	open_end(&near);
	open_end(&far);
	init.pd = near.pd;
	init.send_cq = init.recv_cq = near.cq;
	CHECK(near.qp = ibv_create_qp_ex(near.context, &init));
	connect_ends();
	to = expose(&far, new_pages(TOO_LONG), TOO_LONG);
	CHECK(!write_list(to, COUNT(parts) - 1, parts) && !completion(&near));
	CHECK(write_list(to, COUNT(parts), parts));
	puts(to->addr);
}
