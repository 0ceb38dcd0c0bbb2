/* XRC and DC between the first and the last device of a node. The arguments are a scenario, a GID index, and a file. */
#include "ends.h"

#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <signal.h>
#include <sys/socket.h>

enum { SIZE = 100000, TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT };
enum { TO_RTS = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC };
static const uint64_t KEY = 0xfedcba9876543210;
static int gid_index;
static const char *domain_file;

struct side {
	struct end end;
	struct ibv_mr *mr;
	struct ibv_srq *srq;
	struct ibv_xrcd *xrcd;
	struct ibv_ah_attr address;
	uint32_t qpn, srqn;
};

static unsigned char pattern(size_t offset, int seed)
{
	return 1 + (offset + seed) % 251;
}

static void fill(struct side *side, int seed)
{
	for (size_t offset = 0; offset < SIZE; offset++)
		((unsigned char *)side->mr->addr)[offset] = pattern(offset, seed);
}

static void verify(struct side *side, int seed)
{
	for (size_t offset = 0; offset < SIZE; offset++)
		CHECK(((unsigned char *)side->mr->addr)[offset] == pattern(offset, seed));
	dprintf(STDOUT_FILENO, "verified %d bytes\n", SIZE);
}

static struct side open_side(struct end *which)
{
	struct side side = { .address = { .port_num = 1, .is_global = 1, .grh = { .sgid_index = gid_index, .hop_limit = 1 } } };

	open_end(which);
	CHECK(!ibv_destroy_qp(which->qp));
	side.end = *which;
	side.mr = expose(which, new_pages(SIZE), SIZE);
	side.address.dlid = lid_of(which);
	CHECK(!ibv_query_gid(which->context, 1, gid_index, &side.address.grh.dgid));
	return side;
}

static void modify(struct side *side, const struct side *peer, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .qp_access_flags = EVERYTHING, .timeout = 14,
				    .retry_cnt = 7, .rnr_retry = 7, .path_mtu = IBV_MTU_1024, .max_rd_atomic = 4,
				    .max_dest_rd_atomic = 4, .ah_attr = peer->address, .dest_qp_num = peer->qpn };

	CHECK(!ibv_modify_qp(side->end.qp, &attr, IBV_QP_STATE | mask));
}

static void offer_receive(struct side *side)
{
	struct ibv_sge sge = { (uintptr_t)side->mr->addr, SIZE, side->mr->lkey };
	struct ibv_recv_wr *bad, request = { .sg_list = &sge, .num_sge = 1 };

	CHECK(!ibv_post_srq_recv(side->srq, &request, &bad));
}

static struct ibv_qp_init_attr_ex sender_attributes(struct side *side, enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr_ex){
		.qp_type = type, .send_cq = side->end.cq, .recv_cq = side->end.cq, .pd = side->end.pd, .sq_sig_all = 1,
		.cap = { .max_send_wr = 4, .max_send_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ,
	};
}

/* XRC */

static struct ibv_xrcd *open_domain(struct side *side, int fd, int flags)
{
	struct ibv_xrcd_init_attr attr = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags };

	return ibv_open_xrcd(side->end.context, &attr);
}

static struct side join_domain(bool is_first)
{
	struct side side = open_side(&far);
	const int fd = open(domain_file, O_RDONLY | O_CREAT, 0600);
	struct ibv_srq_init_attr_ex attr = {
		.attr = { 4, 1 }, .srq_type = IBV_SRQT_XRC, .pd = side.end.pd, .cq = side.end.cq,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
	};

	if (is_first)
		CHECK(!open_domain(&side, fd, 0) && errno == EAGAIN);
	else
		CHECK(!open_domain(&side, fd, O_CREAT | O_EXCL) && errno == EINVAL);
	CHECK(attr.xrcd = side.xrcd = open_domain(&side, fd, is_first ? O_CREAT | O_EXCL : 0));
	close(fd);
	CHECK(!open_domain(&side, fd, O_CREAT) && errno == EBADF);
	CHECK((side.srq = ibv_create_srq_ex(side.end.context, &attr)) && !ibv_get_srq_num(side.srq, &side.srqn));
	return side;
}

static void create_target(struct side *side)
{
	struct ibv_qp_init_attr_ex attr = { .qp_type = IBV_QPT_XRC_RECV, .xrcd = side->xrcd, .comp_mask = IBV_QP_INIT_ATTR_XRCD };

	CHECK(side->end.qp = ibv_create_qp_ex(side->end.context, &attr));
	side->qpn = side->end.qp->qp_num;
}

static void open_target(struct side *side, uint32_t qpn)
{
	struct ibv_qp_open_attr attr = { IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, qpn,
					 side->xrcd, NULL, IBV_QPT_XRC_RECV };

	CHECK(side->end.qp = ibv_open_qp(side->end.context, &attr));
}

static struct side open_initiator(void)
{
	struct side side = open_side(&near);
	struct ibv_qp_init_attr_ex attr = sender_attributes(&side, IBV_QPT_XRC_SEND);

	CHECK(side.end.qp = ibv_create_qp_ex(side.end.context, &attr));
	side.qpn = side.end.qp->qp_num;
	return side;
}

/* Both ends get the attributes of RC, as in most programs. */
static void connect_xrc(struct side *side, const struct side *peer)
{
	modify(side, peer, IBV_QPS_INIT, TO_INIT | IBV_QP_ACCESS_FLAGS);
	modify(side, peer, IBV_QPS_RTR,
	       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	modify(side, peer, IBV_QPS_RTS, TO_RTS);
}

static enum ibv_wc_status send_xrc(struct side *side, const struct side *receiver, int seed)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(side->end.qp);

	fill(side, seed);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_xrc_srqn(qp, receiver->srqn);
	ibv_wr_set_sge(qp, side->mr->lkey, (uintptr_t)side->mr->addr, SIZE);
	CHECK(!ibv_wr_complete(qp));
	return completion(&side->end);
}

static void take_message(struct side *side, int seed)
{
	CHECK(completion(&side->end) == IBV_WC_SUCCESS);
	verify(side, seed);
}

static void tell(int socket, const struct side *side)
{
	CHECK(write(socket, side, sizeof *side) == sizeof *side);
}

static struct side hear(int socket)
{
	struct side side;

	CHECK(read(socket, &side, sizeof side) == sizeof side);
	return side;
}

static void be_creator(int socket)
{
	struct side own = join_domain(true), sender = hear(socket);

	create_target(&own);
	connect_xrc(&own, &sender);
	offer_receive(&own);
	tell(socket, &own);
	take_message(&own, 1);
	offer_receive(&own);
	tell(socket, &own);
	hear(socket);
}

static void be_survivor(int socket)
{
	struct side creator = hear(socket), own = join_domain(false);
	struct ibv_async_event event;

	open_target(&own, creator.qpn);
	for (int seed = 2; seed <= 3; seed++) {
		offer_receive(&own);
		tell(socket, &own);
		take_message(&own, seed);
	}
	CHECK(!ibv_get_async_event(own.end.context, &event));
	CHECK(event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == own.end.qp);
	ibv_ack_async_event(&event);
	/* The QP is left to the exit: the provider crashes when it destroys one that it has opened and not created. */
	CHECK(!ibv_destroy_srq(own.srq) && ibv_close_xrcd(own.xrcd) == EBUSY);
}

static pid_t start(void (*role)(int), int *socket)
{
	int pair[2];
	pid_t child;

	CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) && (child = fork()) >= 0);
	close(pair[!child]);
	*socket = pair[!!child];
	if (!child) {
		role(*socket);
		_exit(0);
	}
	return child;
}

static void shared_domain(void)
{
	int to_creator, to_survivor;
	const pid_t first = start(be_creator, &to_creator), second = start(be_survivor, &to_survivor);
	struct side own = open_initiator(), creator, survivor;

	tell(to_creator, &own);
	creator = hear(to_creator);
	connect_xrc(&own, &creator);
	tell(to_survivor, &creator);
	survivor = hear(to_survivor);
	CHECK(send_xrc(&own, &creator, 1) == IBV_WC_SUCCESS && send_xrc(&own, &survivor, 2) == IBV_WC_SUCCESS);
	hear(to_creator);
	hear(to_survivor);
	CHECK(!kill(first, SIGKILL) && waitpid(first, NULL, 0) == first);
	CHECK(send_xrc(&own, &survivor, 3) == IBV_WC_SUCCESS);
	CHECK(send_xrc(&own, &creator, 4) == IBV_WC_REM_INV_REQ_ERR);
	await_success(second);
}

/* DC */

static struct side open_dct(void)
{
	struct side side = open_side(&far), nobody = { .address = side.address };
	struct ibv_qp_init_attr_ex attr = { .qp_type = IBV_QPT_DRIVER, .send_cq = side.end.cq, .recv_cq = side.end.cq,
					    .pd = side.end.pd, .comp_mask = IBV_QP_INIT_ATTR_PD };
	struct mlx5dv_qp_init_attr dv = { .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = { MLX5DV_DCTYPE_DCT, { KEY } } };

	CHECK(!mlx5dv_create_qp(side.end.context, &attr, &dv) && errno == EINVAL);
	CHECK(attr.srq = side.srq = ibv_create_srq(side.end.pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1 } }));
	CHECK((side.end.qp = mlx5dv_create_qp(side.end.context, &attr, &dv)) && !side.end.qp->qp_num);
	nobody.address.grh.dgid = (union ibv_gid){ 0 };
	modify(&side, &nobody, IBV_QPS_INIT, TO_INIT | IBV_QP_ACCESS_FLAGS);
	modify(&side, &nobody, IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER);
	side.qpn = side.end.qp->qp_num;
	return side;
}

static void start_dci(struct side *side)
{
	modify(side, side, IBV_QPS_RESET, 0);
	modify(side, side, IBV_QPS_INIT, TO_INIT);
	modify(side, side, IBV_QPS_RTR, IBV_QP_PATH_MTU);
	modify(side, side, IBV_QPS_RTS, TO_RTS);
}

static struct side open_dci(void)
{
	struct side side = open_side(&near);
	struct ibv_qp_init_attr_ex attr = sender_attributes(&side, IBV_QPT_DRIVER);
	struct mlx5dv_qp_init_attr dv = { .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = { MLX5DV_DCTYPE_DCI } };

	CHECK(side.end.qp = mlx5dv_create_qp(side.end.context, &attr, &dv));
	start_dci(&side);
	return side;
}

static enum ibv_wc_status perform_dc(struct side *side, struct side *target, enum ibv_wr_opcode opcode, uint64_t key)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(side->end.qp);
	struct ibv_ah *ah = ibv_create_ah(side->end.pd, &target->address);

	CHECK(ah);
	ibv_wr_start(qp);
	if (opcode == IBV_WR_SEND)
		ibv_wr_send(qp);
	else
		(opcode == IBV_WR_RDMA_READ ? ibv_wr_rdma_read : ibv_wr_rdma_write)(qp, target->mr->rkey, (uintptr_t)target->mr->addr);
	mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), ah, target->qpn, key);
	ibv_wr_set_sge(qp, side->mr->lkey, (uintptr_t)side->mr->addr, SIZE);
	CHECK(!ibv_wr_complete(qp));
	return completion(&side->end);
}

static void two_targets(void)
{
	struct side own = open_dci(), targets[] = { open_dct(), open_dct() };

	for (int seed = 0; seed < 4; seed++) {
		struct side *one = &targets[seed % 2], *other = &targets[!(seed % 2)];

		fill(&own, seed);
		offer_receive(one);
		CHECK(perform_dc(&own, one, IBV_WR_SEND, KEY) == IBV_WC_SUCCESS);
		take_message(one, seed);
		fill(other, seed + 100);
		CHECK(perform_dc(&own, other, IBV_WR_RDMA_READ, KEY) == IBV_WC_SUCCESS);
		CHECK(perform_dc(&own, one, IBV_WR_RDMA_WRITE, KEY) == IBV_WC_SUCCESS);
		verify(one, seed + 100);
	}
	CHECK(perform_dc(&own, targets, IBV_WR_RDMA_WRITE, KEY + 1) == IBV_WC_RETRY_EXC_ERR);
	start_dci(&own);
	CHECK(perform_dc(&own, targets, IBV_WR_RDMA_WRITE, KEY) == IBV_WC_SUCCESS);
	verify(targets, 103);
}

/* Keeps one QP of each type until its input ends. The XRC target is open twice. */
static void hold(void)
{
	struct side creator = join_domain(true), second = join_domain(false), initiator = open_initiator();

	create_target(&creator);
	open_target(&second, creator.qpn);
	connect_xrc(&second, &initiator);
	connect_xrc(&initiator, &creator);
	open_dci();
	open_dct();
	dprintf(STDOUT_FILENO, "ready\n");
	getchar();
}

int main(int count, char **arguments)
{
	const struct scenario scenarios[] = { SCENARIO(shared_domain), SCENARIO(two_targets), SCENARIO(hold) };

	CHECK(count == 4);
	gid_index = atoi(arguments[2]);
	domain_file = arguments[3];
	return run_scenario(scenarios, COUNT(scenarios), arguments[1]);
}
