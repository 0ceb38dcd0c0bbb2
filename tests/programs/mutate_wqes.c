/* `mutate_wqes SEED`: gives a ConnectX nearly right WQEs and doorbell records, until it is killed. For each connection it
 * prints how many requests have succeeded, and how many have failed. */
#include "ends.h"

#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <signal.h>
#include <sys/prctl.h>

enum { BLOCK = 64, UNIT = 16, REQUESTS = 20, ONE_IN = 24, COUNTER_MASK = 0xffff, PAUSE = 100000 };

struct rdma_wqe {
	struct mlx5_wqe_ctrl_seg control;
	struct mlx5_wqe_raddr_seg remote;
	struct mlx5_wqe_data_seg data;
};
struct send_wqe {
	struct mlx5_wqe_ctrl_seg control;
	struct mlx5_wqe_data_seg data;
};

static void mutate(void *memory, size_t size)
{
	if (random() % ONE_IN == 0)
		((uint8_t *)memory)[random() % size] = random();
}

static void write_request(void *block, uint32_t counter, struct ibv_mr *local, struct ibv_mr *remote)
{
	static const uint8_t opcodes[] = { MLX5_OPCODE_SEND, MLX5_OPCODE_RDMA_WRITE, MLX5_OPCODE_RDMA_READ };
	const uint8_t opcode = opcodes[random() % COUNT(opcodes)];
	struct send_wqe *send = block;
	struct rdma_wqe *rdma = block;
	const bool is_send = opcode == MLX5_OPCODE_SEND;
	const size_t size = is_send ? sizeof *send : sizeof *rdma;

	mlx5dv_set_ctrl_seg(block, counter, opcode, 0, near.qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE, size / UNIT, 0, 0);
	rdma->remote = (struct mlx5_wqe_raddr_seg){ htobe64((uintptr_t)remote->addr), htobe32(remote->rkey) };
	mlx5dv_set_data_seg(is_send ? &send->data : &rdma->data, 1 + random() % PAGE, local->lkey, (uintptr_t)local->addr);
	mutate(block, size);
}

static void count_in_record(__be32 *word, uint32_t counter)
{
	__be32 value = htobe32(counter & COUNTER_MASK);

	mutate(&value, sizeof value);
	atomic_thread_fence(memory_order_seq_cst);
	*word = value;
}

static void use_one_connection(void)
{
	struct mlx5dv_qp sender, receiver;
	struct mlx5dv_cq cq;
	int kinds[MLX5_CQE_INVALID + 1] = { 0 };

	open_ends();
	struct ibv_mr *local = expose(&near, new_pages(PAGE), PAGE), *remote = expose(&far, new_pages(PAGE), PAGE);

	CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp = { near.qp, &sender }, .cq = { near.cq, &cq } },
			       MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
	CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp = { far.qp, &receiver } }, MLX5DV_OBJ_QP));
	for (uint32_t counter = 0; counter < REQUESTS; counter++) {
		void *receive = receiver.rq.buf + counter * receiver.rq.stride, *block = sender.sq.buf + counter * BLOCK;

		mlx5dv_set_data_seg(receive, PAGE, remote->lkey, (uintptr_t)remote->addr);
		mutate(receive, UNIT);
		count_in_record(&receiver.dbrec[MLX5_RCV_DBR], counter + 1);
		write_request(block, counter, local, remote);
		count_in_record(&sender.dbrec[MLX5_SND_DBR], counter + 1);
		*(volatile uint64_t *)sender.bf.reg = *(uint64_t *)block;
		mutate(cq.dbrec, 2 * sizeof *cq.dbrec);
		usleep(PAUSE / REQUESTS);
	}
	usleep(PAUSE);
	for (int index = 0; index < REQUESTS; index++)
		kinds[mlx5dv_get_cqe_opcode(cq.buf + index * cq.cqe_size)]++;
	dprintf(STDOUT_FILENO, "%d %d\n", kinds[MLX5_CQE_REQ], kinds[MLX5_CQE_REQ_ERR]);
}

/* Each connection has a process of its own, which may end early because its device has failed. */
int main(int count, char **words)
{
	CHECK(count == 2);
	for (unsigned seed = atoi(words[1]);; seed++) {
		if (!fork()) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			srandom(seed);
			use_one_connection();
			_exit(0);
		}
		wait(NULL);
		usleep(PAUSE);
	}
}
