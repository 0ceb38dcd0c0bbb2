#include "answers.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

enum { FIRST_PORT = 23100, TIMEOUT_MS = 5000, REQ_ROOM = 56, REP_ROOM = 196 };

static struct rdma_event_channel *channel;
static const char *own;
static int port = FIRST_PORT;

static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	NEED(!rdma_create_id(channel, &id, NULL, space));
	return id;
}

/* The host at the current port. It is valid until the next call. */
static struct sockaddr *at(const char *host)
{
	static union { struct sockaddr any; struct sockaddr_in ipv4; struct sockaddr_in6 ipv6; } address;

	memset(&address, 0, sizeof address);
	address.any.sa_family = strchr(host, ':') ? AF_INET6 : AF_INET;
	address.ipv4.sin_port = htons(port);
	NEED(inet_pton(AF_INET, host, &address.ipv4.sin_addr) || inet_pton(AF_INET6, host, &address.ipv6.sin6_addr));
	return &address.any;
}

static struct rdma_cm_id *bound_to(const char *host)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	NEED(!rdma_bind_addr(id, at(host)));
	return id;
}

static int set_byte(struct rdma_cm_id *id, int name, uint8_t value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof value);
}

static int set_int(struct rdma_cm_id *id, int name, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof value);
}

/* Prints the next event, unless there is no question, and returns its id. */
static struct rdma_cm_id *next_event(const char *question)
{
	struct pollfd waiting = { channel->fd, POLLIN, 0 };
	struct rdma_cm_event *event;
	struct rdma_conn_param *given;
	struct rdma_cm_id *id;

	NEED(poll(&waiting, 1, PATIENCE_MS) == 1 && !rdma_get_cm_event(channel, &event));
	id = event->id, given = &event->param.conn;
	if (question)
		printf("%s: %s, status %d, %d bytes, resources %d, depth %d, retries %d and %d\n", question,
		       rdma_event_str(event->event), event->status, given->private_data_len, given->responder_resources,
		       given->initiator_depth, given->retry_count, given->rnr_retry_count);
	else
		NEED(!event->status);
	rdma_ack_cm_event(event);
	return id;
}

static void ask_about_binding(void)
{
	const char *hosts[] = { own, "0.0.0.0", "127.0.0.1", "127.0.1.1", "::", "::1" };
	const int count = sizeof hosts / sizeof *hosts;
	struct rdma_cm_id *id;
	char question[100];

	for (int first = 0; first < count; first++, port++) {
		const char *name = first ? hosts[first] : "its own address";

		printf("an id bound to %s has a device: %d\n", name, !!bound_to(hosts[first])->verbs);
		for (int second = 0; second < count; second++) {
			sprintf(question, "after %s, bind %s", name, second ? hosts[second] : "its own address");
			ASK(question, rdma_bind_addr(id = new_id(RDMA_PS_TCP), at(hosts[second])));
			NEED(!rdma_destroy_id(id));
		}
	}
	NEED(!set_int(id = new_id(RDMA_PS_TCP), RDMA_OPTION_ID_AFONLY, 1) && !rdma_bind_addr(id, at("::")));
	ASK("after :: with AFONLY, bind 0.0.0.0", rdma_bind_addr(new_id(RDMA_PS_TCP), at("0.0.0.0")));
	ASK("bind an id twice", rdma_bind_addr(id, at("::")));
	ASK("bind another host's address", rdma_bind_addr(new_id(RDMA_PS_TCP), at("198.18.7.7")));
	port = 1023;
	ASK("bind port 1023", rdma_bind_addr(new_id(RDMA_PS_TCP), at(own)));
	port = 1024;
	ASK("bind port 1024", rdma_bind_addr(new_id(RDMA_PS_TCP), at(own)));
	port = FIRST_PORT + count + 1;
}

static void ask_about_options_and_order(void)
{
	struct rdma_cm_id *id = bound_to(own);

	ASK("set TOS as an int", set_int(id, RDMA_OPTION_ID_TOS, 1));
	ASK("set ACK_TIMEOUT as an int", set_int(id, RDMA_OPTION_ID_ACK_TIMEOUT, 1));
	ASK("set ACK_TIMEOUT for datagrams", set_byte(new_id(RDMA_PS_UDP), RDMA_OPTION_ID_ACK_TIMEOUT, 1));
	ASK("set REUSEADDR as a byte", set_byte(id, RDMA_OPTION_ID_REUSEADDR, 1));
	ASK("set AFONLY as a byte", set_byte(id, RDMA_OPTION_ID_AFONLY, 1));
	ASK("set an unknown option", set_int(id, 100, 1));
	ASK("set REUSEADDR once bound", set_int(id, RDMA_OPTION_ID_REUSEADDR, 1));
	ASK("clear REUSEADDR once bound", set_int(id, RDMA_OPTION_ID_REUSEADDR, 0));
	ASK("resolve a route before the address", rdma_resolve_route(id, TIMEOUT_MS));
	ASK("reject with no request", rdma_reject(id, NULL, 0));
	ASK("notify with no request", rdma_notify(id, IBV_EVENT_COMM_EST));
	ASK("disconnect with no connection", rdma_disconnect(id));
	ASK("join a group with an RC id", rdma_join_multicast(id, at("239.7.7.7"), NULL));
	ASK("listen", rdma_listen(id, 1));
	ASK("listen again", rdma_listen(id, 1));
	ASK("set REUSEADDR while listening", set_int(id, RDMA_OPTION_ID_REUSEADDR, 1));
	port++;

	NEED(!rdma_resolve_addr(id = new_id(RDMA_PS_TCP), NULL, at("127.0.1.1"), TIMEOUT_MS));
	next_event("resolve 127.0.1.1");
	printf("the source for 127.0.1.1: %s\n", inet_ntoa(id->route.addr.src_sin.sin_addr));
	ASK("set REUSEADDR once resolved", set_int(id, RDMA_OPTION_ID_REUSEADDR, 1));
	ASK("resolve a route in no time", rdma_resolve_route(id, 0));
}

static void add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };

	NEED(!rdma_create_qp(id, NULL, &init));
}

static void describe_qp(const char *question, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	NEED(!ibv_query_qp(id->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_TIMEOUT, &init));
	printf("%s: state %d, timeout %d, retries %d and %d, RNR timer %d, READs %d and %d, GRH %d\n", question,
	       attr.qp_state, attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer, attr.max_rd_atomic,
	       attr.max_dest_rd_atomic, attr.ah_attr.is_global);
}

static void ask_about_lifetime(uint8_t ack_timeout)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	NEED(!set_byte(id, RDMA_OPTION_ID_ACK_TIMEOUT, ack_timeout));
	NEED(!rdma_resolve_addr(id, NULL, at(own), TIMEOUT_MS) && next_event(NULL));
	NEED(!rdma_resolve_route(id, TIMEOUT_MS) && next_event(NULL));
	printf("the packet lifetime with ACK_TIMEOUT %d: %d\n", ack_timeout, id->route.path_rec->packet_life_time);
}

static void ask_about_a_connection(void)
{
	static const char data[REP_ROOM + 1];
	struct rdma_conn_param wish = { data, REQ_ROOM + 1, .responder_resources = 2, .initiator_depth = 4,
					.retry_count = 3, .rnr_retry_count = 5 };
	struct rdma_cm_id *client = new_id(RDMA_PS_TCP), *server;

	NEED(!rdma_listen(bound_to(own), 1));
	NEED(!rdma_resolve_addr(client, NULL, at(own), TIMEOUT_MS) && next_event(NULL));
	NEED(!rdma_resolve_route(client, TIMEOUT_MS) && next_event(NULL));
	add_qp(client);
	ASK("connect with too much private data", rdma_connect(client, &wish));
	wish.private_data_len = REQ_ROOM;
	NEED(!rdma_connect(client, &wish));
	add_qp(server = next_event("the request"));
	wish.private_data_len = REP_ROOM, wish.responder_resources = 4, wish.initiator_depth = 2;
	NEED(!rdma_accept(server, &wish));
	next_event("the client's event");
	next_event("the server's event");
	describe_qp("the client's QP", client);
	describe_qp("the server's QP", server);
	ASK("disconnect", rdma_disconnect(client));
	next_event("the server's last event");
	ASK("disconnect in answer", rdma_disconnect(server));
	next_event("the client's last event");
	ASK("disconnect again", rdma_disconnect(client));
}

void ask_rdma_cm(const char *own_address)
{
	own = own_address;
	NEED((channel = rdma_create_event_channel()));
	ask_about_binding();
	ask_about_options_and_order();
	ask_about_lifetime(0);
	ask_about_lifetime(10);
	ask_about_lifetime(40);
	ask_about_a_connection();
}
