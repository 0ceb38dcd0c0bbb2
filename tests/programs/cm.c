/* Cases on the stock librdmacm: `cm CASE ADDRESS [COUNT]`. Each prints what it saw, or exits with 1. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/ib.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define CHECK(ok) ((ok) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #ok), exit(1)))
enum { PORT = 7471, TIMEOUT_MS = 500, SLOW_READER_US = 3000 };

static struct rdma_event_channel *channel;
static struct sockaddr_storage address;
static struct rdma_cm_event seen;
static char private_data[256];

static enum rdma_cm_event_type next(struct rdma_event_channel *from)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(from, &event));
	seen = *event;
	if (seen.param.conn.private_data_len)
		memcpy(private_data, seen.param.conn.private_data, seen.param.conn.private_data_len);
	rdma_ack_cm_event(event);
	return seen.event;
}

static void show(void)
{
	printf("%s %d\n", rdma_event_str(seen.event) + strlen("RDMA_CM_EVENT_"), seen.status);
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *on, enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(on, &id, NULL, space));
	return id;
}

static void add_qp(struct rdma_cm_id *id)
{
	static struct ibv_cq *cq;
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = id->qp_type };

	CHECK(cq || (cq = ibv_create_cq(id->verbs, 16, NULL, NULL, 0)));
	init.send_cq = init.recv_cq = cq;
	CHECK(!rdma_create_qp(id, NULL, &init));
}

static void drop(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	CHECK(!rdma_destroy_id(id));
}

static struct rdma_cm_id *listener(struct rdma_event_channel *on)
{
	struct rdma_cm_id *id = new_id(on, RDMA_PS_TCP);

	CHECK(!rdma_bind_addr(id, (struct sockaddr *)&address) && !rdma_listen(id, 0));
	return id;
}

/* Returns NULL if the address or the route fails. */
static struct rdma_cm_id *call(enum rdma_port_space space, const char *greeting)
{
	struct rdma_conn_param wish = { greeting, strlen(greeting) + 1, 3, 2, 1, 5, 6, 0, 0 };
	struct rdma_cm_id *id = new_id(channel, space);

	CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, TIMEOUT_MS));
	if (next(channel) != RDMA_CM_EVENT_ADDR_RESOLVED)
		return NULL;
	CHECK(!rdma_resolve_route(id, TIMEOUT_MS));
	if (next(channel) != RDMA_CM_EVENT_ROUTE_RESOLVED)
		return NULL;
	add_qp(id);
	CHECK(!rdma_connect(id, &wish));
	return id;
}

static void try(enum rdma_port_space space)
{
	if (call(space, ""))
		next(channel);
	show();
}

/* Both ends in one process, each with its own channel. */
static void converse(void)
{
	struct rdma_event_channel *passive = rdma_create_event_channel(), *other = rdma_create_event_channel();
	struct rdma_conn_param answer = { "welcome", 8, 2, 1, 0, 0, 4, 0, 0 };
	struct rdma_cm_id *server = listener(passive), *rival = new_id(channel, RDMA_PS_TCP), *client, *accepted;
	struct epoll_event ready = { .events = EPOLLIN };
	struct pollfd waiting = { passive->fd, POLLIN, 0 };
	struct ibv_qp_init_attr init;
	struct rdma_cm_event *none;
	struct ibv_qp_attr qp;
	int poller = epoll_create1(0);
	uint8_t timeout = 11;

	CHECK(rdma_bind_addr(rival, (struct sockaddr *)&address) && (errno == EADDRINUSE || errno == EADDRNOTAVAIL));
	CHECK(!fcntl(passive->fd, F_SETFL, O_NONBLOCK) && !poll(&waiting, 1, 0));
	CHECK(rdma_get_cm_event(passive, &none) && errno == EAGAIN);
	CHECK(!fcntl(passive->fd, F_SETFL, 0) && !epoll_ctl(poller, EPOLL_CTL_ADD, passive->fd, &ready));

	client = call(RDMA_PS_TCP, "first");
	CHECK(epoll_wait(poller, &ready, 1, 10000) == 1 && next(passive) == RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(!poll(&waiting, 1, 0) && seen.listen_id == server && !strcmp(private_data, "first"));
	CHECK(!rdma_reject(seen.id, "go away", 8) && !rdma_destroy_id(seen.id));
	CHECK(next(channel) == RDMA_CM_EVENT_REJECTED && seen.status == 28 && !strcmp(private_data, "go away"));
	drop(client);

	client = call(RDMA_PS_TCP, "second");
	CHECK(poll(&waiting, 1, 10000) == 1 && !rdma_migrate_id(server, other) && !poll(&waiting, 1, 0));
	CHECK(next(other) == RDMA_CM_EVENT_CONNECT_REQUEST && !strcmp(private_data, "second"));
	CHECK(seen.param.conn.responder_resources == 2 && seen.param.conn.initiator_depth == 3);
	add_qp(accepted = seen.id);
	CHECK(!rdma_set_option(accepted, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	CHECK(!rdma_accept(accepted, &answer));
	CHECK(next(channel) == RDMA_CM_EVENT_ESTABLISHED && !strcmp(private_data, "welcome"));
	CHECK(next(other) == RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!ibv_query_qp(client->qp, &qp, IBV_QP_STATE, &init) && qp.dest_qp_num == accepted->qp->qp_num);
	CHECK(qp.max_rd_atomic == 2 && qp.max_dest_rd_atomic == 1 && qp.retry_cnt == 5 && qp.rnr_retry == 4);
	CHECK(!ibv_query_qp(accepted->qp, &qp, IBV_QP_STATE, &init) && qp.timeout == 11 && qp.rnr_retry == 6);
	CHECK(address.ss_family == AF_IB || rdma_get_dst_port(accepted) == rdma_get_src_port(client));
	drop(client);
	CHECK(next(other) == RDMA_CM_EVENT_DISCONNECTED);

	client = call(RDMA_PS_TCP, "third"); /* its request is never read */
	waiting.fd = other->fd;
	CHECK(poll(&waiting, 1, 10000) == 1 && !rdma_destroy_id(server));
	next(channel);
	show();
}

static void serve(int count)
{
	struct rdma_conn_param answer = { 0 };

	listener(channel);
	while (count) {
		if (next(channel) == RDMA_CM_EVENT_CONNECT_REQUEST) {
			add_qp(seen.id);
			CHECK(!rdma_accept(seen.id, &answer));
		} else if (seen.event == RDMA_CM_EVENT_DISCONNECTED) {
			drop(seen.id);
			count--;
		} else {
			CHECK(seen.event == RDMA_CM_EVENT_ESTABLISHED);
		}
	}
}

/* After every 500 connections it prints their count and waits for a line, so that the test can measure it. */
static void churn(int count)
{
	for (int done = 1; done <= count; done++) {
		struct rdma_cm_id *id = call(RDMA_PS_TCP, "");

		CHECK(id && next(channel) == RDMA_CM_EVENT_ESTABLISHED);
		CHECK(!rdma_disconnect(id) && next(channel) == RDMA_CM_EVENT_DISCONNECTED);
		drop(id);
		if (done % 500 == 0)
			CHECK(printf("%d\n", done) && !fflush(stdout) && getchar() == '\n');
	}
}

/* This thread has been woken for an event, and is slow to read it, as on a busy machine. */
static void *read_slowly(void *unused)
{
	usleep(SLOW_READER_US);
	next(channel);
	show();
	return unused;
}

static void *create_an_id(void *unused)
{
	(void)unused;
	return new_id(channel, RDMA_PS_TCP);
}

static void destroy_under_a_reader(void)
{
	struct rdma_cm_id *id;
	pthread_t reader;

	CHECK(!pthread_create(&reader, NULL, create_an_id, NULL) && !pthread_join(reader, (void **)&id));
	CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	CHECK(!rdma_resolve_addr(id, NULL, (void *)&address, TIMEOUT_MS));
	CHECK(poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, -1) == 1);
	CHECK(!pthread_create(&reader, NULL, read_slowly, NULL));
	CHECK(!rdma_destroy_id(id) && !pthread_join(reader, NULL));
}

int main(int count, char **words)
{
	struct sockaddr_in *ipv4 = (void *)&address;
	struct sockaddr_in6 *ipv6 = (void *)&address;
	struct sockaddr_ib *native = (void *)&address;

	CHECK(count > 2 && (channel = rdma_create_event_channel()));
	if (inet_pton(AF_INET, words[2], &ipv4->sin_addr))
		ipv4->sin_family = AF_INET, ipv4->sin_port = htons(PORT);
	else if (inet_pton(AF_INET6, words[2], &ipv6->sin6_addr))
		ipv6->sin6_family = AF_INET6, ipv6->sin6_port = htons(PORT);
	else {
		CHECK(sscanf(words[2], "gid=%s", private_data) && inet_pton(AF_INET6, private_data, &native->sib_addr));
		native->sib_family = AF_IB, native->sib_pkey = 0xffff, native->sib_sid_mask = ~0ULL;
		native->sib_sid = htobe64(RDMA_IB_IP_PS_TCP + PORT);
	}
	if (!strcmp(words[1], "connect"))
		try(RDMA_PS_TCP);
	else if (!strcmp(words[1], "look-up"))
		try(RDMA_PS_UDP);
	else if (!strcmp(words[1], "destroy"))
		destroy_under_a_reader();
	else if (!strcmp(words[1], "converse"))
		converse();
	else
		(strcmp(words[1], "serve") ? churn : serve)(atoi(words[3]));
}
