/* Streams 64 KiB RDMA WRITEs as fast as it can, and the server compares every byte of each.
 *
 * Usage: stream MESSAGES [SERVER]. The client prints its bytes a second. Each message is another part of a pool of
 * random bytes, and lands in the next slot of a ring. An empty SEND gives slots back once they have been compared. */
#include <err.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SIZE = 64 << 10, SLOTS = 64, SLOTS_PER_CREDIT = 8, STEP = 1009 };

struct ring {
	uint64_t address, rkey;
};

static char pool[2 * SIZE], slots[SLOTS][SIZE];
static struct rdma_cm_id *id;

static void check(int has_failed, const char *step)
{
	if (has_failed)
		err(1, "%s", step);
}

static char *message(long number)
{
	return pool + number * STEP % SIZE;
}

static void await(struct ibv_cq *cq)
{
	struct ibv_wc completion;

	while (!ibv_poll_cq(cq, 1, &completion))
		;
	if (completion.status)
		errx(1, "%s", ibv_wc_status_str(completion.status));
}

static void post_receive(void)
{
	check(rdma_post_recvv(id, NULL, NULL, 0), "post_recv");
}

static void serve(long messages)
{
	struct ibv_mr *region = rdma_reg_write(id, slots, sizeof slots);
	struct ring ring = { (uintptr_t)slots, region->rkey };

	check(rdma_accept(id, &(struct rdma_conn_param){ .private_data = &ring, .private_data_len = sizeof ring,
							 .rnr_retry_count = 7 }), "accept");
	for (long number = 0; number < messages; number++) {
		await(id->recv_cq);
		if (memcmp(slots[number % SLOTS], message(number), SIZE))
			errx(1, "message %ld differs", number);
		post_receive();
		if ((number + 1) % SLOTS_PER_CREDIT)
			continue;
		if (number >= SLOTS)
			await(id->send_cq);
		check(rdma_post_sendv(id, NULL, NULL, 0, IBV_SEND_SIGNALED), "post_send");
	}
	for (int credit = 0; credit < SLOTS / SLOTS_PER_CREDIT; credit++)
		await(id->send_cq);
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void call(long messages)
{
	struct ibv_mr *region = rdma_reg_msgs(id, pool, sizeof pool);
	struct ring ring;
	double began;

	check(rdma_connect(id, &(struct rdma_conn_param){ .retry_count = 7, .rnr_retry_count = 7 }), "connect");
	memcpy(&ring, id->event->param.conn.private_data, sizeof ring);
	began = now();
	for (long number = 0; number < messages + SLOTS; number++) {
		struct ibv_sge source = { (uintptr_t)message(number), SIZE, region->lkey };
		struct ibv_send_wr *refused, request = {
			.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
			.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { ring.address + number % SLOTS * SIZE, ring.rkey },
		};

		if (number >= SLOTS)
			await(id->send_cq);
		if (number >= SLOTS && number % SLOTS_PER_CREDIT == 0) {
			await(id->recv_cq);
			post_receive();
		}
		if (number < messages)
			check(ibv_post_send(id->qp, &request, &refused), "post_send");
	}
	printf("%.0f\n", messages * SIZE / (now() - began));
}

int main(int count, char **words)
{
	const long messages = atol(words[1]) / SLOTS * SLOTS + SLOTS;
	char *server = count > 2 ? words[2] : NULL;
	struct ibv_qp_init_attr queues = { .cap = { SLOTS, SLOTS, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct rdma_addrinfo *address, hints = { .ai_flags = server ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP };

	for (size_t index = 0; index < sizeof pool; index++)
		pool[index] = random();
	check(rdma_getaddrinfo(server, "7471", &hints, &address), "getaddrinfo");
	check(rdma_create_ep(&id, address, NULL, &queues), "create_ep");
	if (!server) {
		check(rdma_listen(id, 1), "listen");
		puts("listening");
		fflush(stdout);
		check(rdma_get_request(id, &id), "get_request");
	}
	for (int slot = 0; slot < SLOTS; slot++)
		post_receive();
	server ? call(messages) : serve(messages);
	/* The client stays until the server has disconnected, since the server may still need an ACK. */
	check(server ? 0 : rdma_disconnect(id), "disconnect");
	if (server)
		check(rdma_get_cm_event(id->channel, &(struct rdma_cm_event *){ NULL }), "get_cm_event");
	return 0;
}
