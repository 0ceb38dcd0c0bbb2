/* The ioctl ABI of the verbs device. libibverbs makes only correct calls, so most of these are written by hand. */
#include "answers.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

enum { UNKNOWN = 0x77, UNKNOWN_HANDLE = 0xbad0, GIDS = 64, BAD_ADDRESS = 8, MOST_ATTRIBUTES = 6 };

struct call {
	struct ib_uverbs_ioctl_hdr header;
	struct ib_uverbs_attr attributes[MOST_ATTRIBUTES];
};

static struct ibv_context *context;
static struct ibv_gid_entry entries[GIDS];
static char room[256];

static struct call new_call(int object, int method)
{
	const char *name = ibv_get_device_name(context->device);
	const int driver = !strcmp(name, "mthca0") ? RDMA_DRIVER_MTHCA :
			   !strcmp(name, "mlx5_0") ? RDMA_DRIVER_MLX5 : RDMA_DRIVER_RXE;

	return (struct call){ { .length = sizeof(struct ib_uverbs_ioctl_hdr), object, method, .driver_id = driver } };
}

static void add(struct call *call, int id, int length, uint64_t data)
{
	call->attributes[call->header.num_attrs++] =
		(struct ib_uverbs_attr){ id, length, UVERBS_ATTR_F_MANDATORY, .data = data };
	call->header.length += sizeof(struct ib_uverbs_attr);
}

static int make(struct call *call)
{
	return ioctl(context->cmd_fd, RDMA_VERBS_IOCTL, call);
}

static struct call gid_query(void)
{
	struct call call = new_call(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY);

	add(&call, UVERBS_ATTR_QUERY_GID_ENTRY_PORT, sizeof(uint64_t), 1);
	add(&call, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, sizeof(uint64_t), 0);
	add(&call, UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, sizeof(uint32_t), 0);
	add(&call, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, sizeof(struct ib_uverbs_gid_entry), (uintptr_t)room);
	return call;
}

#define QUERY_WITH(question, change) do { \
	struct call call = gid_query(); \
	struct ib_uverbs_attr *port = call.attributes, *flags = port + 2, *output = port + 3; \
	(void)port, (void)flags, (void)output; \
	change; \
	ASK("an ioctl with " question, make(&call)); \
} while (0)

static void ask_about_form(void)
{
	struct call longer = gid_query();

	QUERY_WITH("nothing wrong", );
	QUERY_WITH("a wrong length", call.header.length++);
	QUERY_WITH("a reserved field in its header", call.header.reserved2 = 1);
	QUERY_WITH("another driver's id", call.header.driver_id = RDMA_DRIVER_EFA);
	QUERY_WITH("an unknown object", call.header.object_id = UNKNOWN);
	QUERY_WITH("an unknown method", call.header.method_id = UNKNOWN);
	QUERY_WITH("an unknown mandatory attribute", add(&call, UNKNOWN, 0, 0));
	QUERY_WITH("an unknown optional attribute", (add(&call, UNKNOWN, 0, 0), output[1].flags = 0));
	QUERY_WITH("an attribute twice", add(&call, port->attr_id, port->len, 1));
	QUERY_WITH("an attribute missing", (port->attr_id = UNKNOWN, port->flags = 0));
	QUERY_WITH("a reserved field in an attribute", port->attr_data.reserved = 1);
	QUERY_WITH("a short constant", port->len = sizeof(uint32_t));
	QUERY_WITH("flags in 8 bytes", flags->len = sizeof(uint64_t));
	QUERY_WITH("flags in 6 bytes", flags->len = 6);
	QUERY_WITH("an unknown flag", flags->data = 1);
	QUERY_WITH("a short output", output->len--);
	QUERY_WITH("an output that is not mapped", output->data = BAD_ADDRESS);
	QUERY_WITH("port 0", port->data = 0);
	ASK("an ioctl with no argument", make(NULL));
	ASK("an ioctl with another number", ioctl(context->cmd_fd, RDMA_VERBS_IOCTL + 1, &longer));
	memset(room, 1, sizeof room);
	longer.attributes[3].len += sizeof(uint64_t);
	NEED(!make(&longer));
	printf("a longer output: flags %d, then bytes %d and %d\n", longer.attributes[3].flags,
	       room[longer.attributes[3].len - 1], room[longer.attributes[3].len]);
}

static int register_dmabuf(uint32_t pd_handle)
{
	struct call call = new_call(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR);

	add(&call, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, 0, pd_handle);
	return make(&call);
}

void ask_methods(struct ibv_device *device)
{
	struct ibv_pd *pd;
	struct ibv_cq *cq;

	NEED((context = ibv_open_device(device)) && (pd = ibv_alloc_pd(context)));
	NEED((cq = ibv_create_cq(context, 1, NULL, NULL, 0)));
	ask_about_form();
	ASK("an ioctl with an unknown handle", register_dmabuf(UNKNOWN_HANDLE));
	ASK("an ioctl with a CQ for a PD", register_dmabuf(cq->handle));
	ASK("query the GID table with room for none", -ibv_query_gid_table(context, entries, 0, 0));
	ASK("query the GID table with a flag", -ibv_query_gid_table(context, entries, GIDS, 1));
	NEED(ibv_query_gid_table(context, entries, GIDS, 0) > 0);
	printf("the table's first GID: port %d, index %d, type %d, has an interface %d\n", entries->port_num,
	       entries->gid_index, entries->gid_type, !!entries->ndev_ifindex);
	pd->handle = cq->handle;
	ASK("free a PD by a CQ's handle", ibv_dealloc_pd(pd));
}
