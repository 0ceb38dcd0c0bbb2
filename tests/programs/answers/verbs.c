#include "answers.h"

#include <sys/mman.h>
#include <unistd.h>

enum {
	PAGE = 4096,
	WRITABLE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
	ACCESS_FLUSH_GLOBAL = 1 << 8,
	UNKNOWN_HANDLE = 0xbad0,
	UNUSED_GID = 6,
	GROUP_LID = 0xc010,
	TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
};

static struct ibv_context *context;
static struct ibv_device_attr limits;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_ah_attr own_port;

static char *map(int protection)
{
	return mmap(NULL, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static struct ibv_qp_init_attr usual_qp(enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .cap = { 2, 2, 1, 1 }, .qp_type = type };
}

static struct ibv_qp *new_qp(enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = usual_qp(type);

	return ibv_create_qp(pd, &init);
}

static struct ibv_qp_attr path_to_itself(struct ibv_qp *qp)
{
	return (struct ibv_qp_attr){ .port_num = 1, .qp_access_flags = WRITABLE, .ah_attr = own_port,
				     .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .timeout = 18, .retry_cnt = 7 };
}

static int connect_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr)
{
	const int masks[] = {
		[IBV_QPS_INIT] = TO_INIT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};
	int error = 0;

	for (attr->qp_state = IBV_QPS_INIT; attr->qp_state <= IBV_QPS_RTS && !error; attr->qp_state++)
		error = ibv_modify_qp(qp, attr, IBV_QP_STATE | masks[attr->qp_state]);
	return error;
}

/* Writes a word to the start of `target`, and says how that went. */
static const char *write_word(struct ibv_qp *qp, struct ibv_mr *target)
{
	static char word[] = "written";
	struct ibv_mr *source = ibv_reg_mr(pd, word, sizeof word, 0);
	struct ibv_sge sge = { (uintptr_t)word, sizeof word, source->lkey };
	struct ibv_send_wr *bad, request = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					     .send_flags = IBV_SEND_SIGNALED,
					     .wr.rdma = { (uintptr_t)target->addr, target->rkey } };
	struct ibv_wc completion;

	NEED(!ibv_post_send(qp, &request, &bad));
	for (int waited = 0; !ibv_poll_cq(cq, 1, &completion); waited++) {
		NEED(waited < PATIENCE_MS);
		usleep(1000);
	}
	NEED(!ibv_dereg_mr(source));
	if (completion.status)
		return ibv_wc_status_str(completion.status);
	return strcmp(target->addr, word) ? "wrong data" : "the data arrives";
}

/* A QP that takes the attributes must also carry data. */
static void try_connection(const char *question, struct ibv_qp *qp, struct ibv_qp_attr *attr, unsigned access)
{
	char *page = map(PROT_READ | PROT_WRITE);
	struct ibv_mr *target = ibv_reg_mr_iova2(pd, page, PAGE, (uintptr_t)page, WRITABLE | access);
	int error = target ? connect_qp(qp, attr) : errno;

	if (error)
		answer(question, error);
	else
		printf("%s: %s\n", question, write_word(qp, target));
	NEED(!ibv_destroy_qp(qp));
}

#define CONNECT(question, change, access) do { \
	struct ibv_qp *qp = new_qp(IBV_QPT_RC); \
	struct ibv_qp_attr attr = path_to_itself(qp); \
	change; \
	try_connection(question, qp, &attr, access); \
} while (0)
#define CONNECT_WITH(change) CONNECT("connect with " #change, attr.change, 0)
#define WRITE_TO_REGION_WITH(access) CONNECT("write to a region with " #access, , access)

#define CREATE_QP_WITH(change) do { \
	struct ibv_qp_init_attr init = usual_qp(IBV_QPT_RC); \
	init.change; \
	ASK_FOR("create a QP with " #change, ibv_create_qp(pd, &init)); \
} while (0)

#define CREATE_AH(question, change) do { \
	struct ibv_ah_attr attr = own_port; \
	change; \
	ASK_FOR("create an AH with " question, ibv_create_ah(pd, &attr)); \
} while (0)

static void ask_about_regions(void)
{
	char *page = map(PROT_READ | PROT_WRITE);

	ASK_FOR("register 0 bytes at the start of a page", ibv_reg_mr(pd, page, 0, WRITABLE));
	ASK_FOR("register 0 bytes inside a page", ibv_reg_mr(pd, page + 1, 0, WRITABLE));
	ASK_FOR("register address 0", ibv_reg_mr(pd, NULL, 1, WRITABLE));
	ASK_FOR("register a read-only page to read", ibv_reg_mr(pd, map(PROT_READ), 1, IBV_ACCESS_REMOTE_READ));
	ASK_FOR("register a write-only page to write", ibv_reg_mr(pd, map(PROT_WRITE), 1, WRITABLE));
	ASK_FOR("register a write-only page to read", ibv_reg_mr(pd, map(PROT_WRITE), 1, IBV_ACCESS_REMOTE_READ));
	ASK_FOR("register a read-only page to write", ibv_reg_mr(pd, map(PROT_READ), 1, WRITABLE));
	ASK_FOR("register with remote write alone", ibv_reg_mr(pd, page, 1, IBV_ACCESS_REMOTE_WRITE));
	ASK_FOR("register with an unknown flag", ibv_reg_mr(pd, page, 1, 1 << 15));
	ASK_FOR("register at an iova elsewhere in the page", ibv_reg_mr_iova(pd, page, 1, 1, WRITABLE));
	WRITE_TO_REGION_WITH(IBV_ACCESS_ZERO_BASED);
	WRITE_TO_REGION_WITH(IBV_ACCESS_HUGETLB);
	WRITE_TO_REGION_WITH(IBV_ACCESS_RELAXED_ORDERING);
	WRITE_TO_REGION_WITH(ACCESS_FLUSH_GLOBAL);
}

static void ask_about_queues(void)
{
	struct ibv_comp_channel *foreign = ibv_create_comp_channel(ibv_open_device(context->device));
	struct ibv_cq_init_attr_ex extended = { .cqe = 1 };
	struct ibv_srq_init_attr shared = { .attr = { .max_sge = 1 } };
	struct ibv_srq_attr too_high = { .srq_limit = 1000 };

	ASK_FOR("create a CQ of no entries", ibv_create_cq(context, 0, NULL, NULL, 0));
	ASK_FOR("create a CQ past the limit", ibv_create_cq(context, limits.max_cqe + 1, NULL, NULL, 0));
	ASK_FOR("create a CQ past the last vector", ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors));
	ASK_FOR("create a CQ on another context's channel", ibv_create_cq(context, 1, NULL, foreign, 0));
	ASK_FOR("create an extended CQ", ibv_create_cq_ex(context, &extended));
	ASK("resize a CQ to no entries", ibv_resize_cq(cq, 0));
	ASK_FOR("create an SRQ of no entries", ibv_create_srq(pd, &shared));
	shared.attr.max_wr = 4;
	ASK("arm an SRQ above its size", ibv_modify_srq(ibv_create_srq(pd, &shared), &too_high, IBV_SRQ_LIMIT));
	CREATE_QP_WITH(cap.max_send_wr = 0);
	CREATE_QP_WITH(cap.max_recv_sge = 0);
	CREATE_QP_WITH(cap.max_recv_wr = limits.max_qp_wr + 1);
	CREATE_QP_WITH(cap.max_send_sge = limits.max_sge + 1);
	CREATE_QP_WITH(qp_type = IBV_QPT_RAW_PACKET);
	CREATE_QP_WITH(qp_type = 0);
	CREATE_QP_WITH(qp_type = 50);
	ASK("destroy a CQ that is in use", ibv_destroy_cq(cq));
	ASK("free a PD that is in use", ibv_dealloc_pd(pd));
}

static void ask_about_attributes(void)
{
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1u << 31 };
	struct ibv_qp_attr error = { .qp_state = IBV_QPS_ERR };

	CONNECT_WITH(timeout += 32);
	CONNECT_WITH(min_rnr_timer += 32);
	CONNECT_WITH(rnr_retry += 8);
	CONNECT_WITH(dest_qp_num += 1 << 24);
	CONNECT_WITH(sq_psn += 1 << 24);
	CONNECT_WITH(port_num = 0);
	CONNECT_WITH(max_rd_atomic = 255);
	CONNECT_WITH(max_dest_rd_atomic = 255);
	CONNECT_WITH(path_mtu = IBV_MTU_4096);
	CONNECT_WITH(qp_access_flags ^= IBV_ACCESS_HUGETLB);
	CONNECT_WITH(ah_attr.sl += 16);
	CONNECT_WITH(ah_attr.src_path_bits += 128);
	CONNECT_WITH(ah_attr.static_rate = 100);
	CONNECT_WITH(ah_attr.port_num = 2);
	CONNECT_WITH(ah_attr.is_global = 0);
	CONNECT_WITH(ah_attr.is_global = 1);
	CONNECT("connect from an unused GID", (attr.ah_attr.is_global = 1, attr.ah_attr.grh.sgid_index = UNUSED_GID), 0);
	ASK("set a controlled Q_Key", ibv_modify_qp(new_qp(IBV_QPT_UD), &init, TO_INIT | IBV_QP_QKEY));
	init.qkey = 1, init.pkey_index = 1000;
	ASK("set a P_Key index past the table", ibv_modify_qp(new_qp(IBV_QPT_UD), &init, TO_INIT | IBV_QP_QKEY));
	ASK("go from RESET to ERR", ibv_modify_qp(new_qp(IBV_QPT_RC), &error, IBV_QP_STATE));
	ASK("modify no attribute", ibv_modify_qp(new_qp(IBV_QPT_RC), &error, 0));
}

static void ask_about_addresses(void)
{
	union ibv_gid gid, link_local = { .raw = { 0xfe, 0x80, [15] = 1 } };
	struct ibv_gid_entry entry;
	struct ibv_port_attr port;

	CREATE_AH("port 0", attr.port_num = 0);
	CREATE_AH("SL 16", attr.sl = 16);
	CREATE_AH("no GRH", attr.is_global = 0);
	CREATE_AH("an unused GID", (attr.is_global = 1, attr.grh.sgid_index = UNUSED_GID));
	CREATE_AH("a link-local destination", (attr.is_global = 1, attr.grh.dgid = link_local));
	ASK("query port 0", ibv_query_port(context, 0, &port));
	NEED(!ibv_query_gid(context, 1, UNUSED_GID, &gid));
	printf("an unused GID: prefix %lx, GUID %lx\n", be64toh(gid.global.subnet_prefix), be64toh(gid.global.interface_id));
	ASK("query the entry of an unused GID", ibv_query_gid_ex(context, 1, UNUSED_GID, &entry, 0));
	ASK("query an entry past the GID table", ibv_query_gid_ex(context, 1, 5000, &entry, 0));
	ASK("query a GID past the table", ibv_query_gid(context, 1, 5000, &gid));
}

static void ask_about_groups(void)
{
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	union ibv_gid group = { .raw = { 0xff, 0x12, 0x77 } };
	struct ibv_qp *qp = new_qp(IBV_QPT_UD);

	NEED(!ibv_modify_qp(qp, &init, TO_INIT | IBV_QP_QKEY));
	ASK("attach an RC QP", ibv_attach_mcast(new_qp(IBV_QPT_RC), &group, GROUP_LID));
	ASK("detach before attaching", ibv_detach_mcast(qp, &group, GROUP_LID));
	ASK("attach", ibv_attach_mcast(qp, &group, GROUP_LID));
	ASK("attach again", ibv_attach_mcast(qp, &group, GROUP_LID));
	ASK("detach with another LID", ibv_detach_mcast(qp, &group, GROUP_LID + 1));
	ASK("detach", ibv_detach_mcast(qp, &group, GROUP_LID));
	ASK("detach again", ibv_detach_mcast(qp, &group, GROUP_LID));
	ASK("attach with a unicast LID", ibv_attach_mcast(qp, &group, 1) ?: ibv_detach_mcast(qp, &group, 1));
}

/* These questions leave the PD and the CQ unusable, so they come last. */
static void ask_about_handles(void)
{
	struct ibv_mr *region = ibv_reg_mr(pd, map(PROT_READ), 1, 0);
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	struct ibv_qp_attr reset = { .qp_state = IBV_QPS_RESET };

	pd->handle = cq->handle = qp->handle = region->handle = UNKNOWN_HANDLE;
	ASK("deregister an unknown region", ibv_dereg_mr(region));
	ASK_FOR("register in an unknown PD", ibv_reg_mr(pd, map(PROT_READ), 1, 0));
	ASK("modify an unknown QP", ibv_modify_qp(qp, &reset, IBV_QP_STATE));
	ASK("destroy an unknown QP", ibv_destroy_qp(qp));
	ASK("destroy an unknown CQ", ibv_destroy_cq(cq));
	ASK("free an unknown PD", ibv_dealloc_pd(pd));
}

void ask_verbs(struct ibv_device *device)
{
	struct ibv_port_attr port;

	NEED((context = ibv_open_device(device)) && (pd = ibv_alloc_pd(context)));
	NEED((cq = ibv_create_cq(context, 16, NULL, NULL, 0)));
	NEED(!ibv_query_device(context, &limits) && !ibv_query_port(context, 1, &port));
	own_port = (struct ibv_ah_attr){ .port_num = 1, .dlid = port.lid, .grh.hop_limit = 1 };
	/* On RoCE, GID 1 is the IPv4 address. */
	own_port.is_global = own_port.grh.sgid_index = port.link_layer == IBV_LINK_LAYER_ETHERNET;
	NEED(!ibv_query_gid(context, 1, own_port.grh.sgid_index, &own_port.grh.dgid));

	printf("the device has an index: %d\n", ibv_get_device_index(device) >= 0);
	printf("fork needs no preparation: %d\n", ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
	ask_about_regions();
	ask_about_queues();
	ask_about_attributes();
	ask_about_addresses();
	ask_about_groups();
	ask_about_handles();
}
