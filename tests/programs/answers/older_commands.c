/* rdma_cm's older commands. librdmacm sends them only by chance, so they are written here as it would write them. */
#include "answers.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

enum { PORT = 23200, TIMEOUT_MS = 5000, UNKNOWN_COMMAND = 200 };

#define SEND(command, request, room) send_command(RDMA_USER_CM_CMD_##command, &request, sizeof request, room)

static int channel;

static int send_command(int command, const void *request, size_t size, size_t room)
{
	struct { struct rdma_ucm_cmd_hdr header; char body[256]; } message = { { command, size, room } };

	memcpy(message.body, request, size);
	return write(channel, &message, sizeof message.header + size) < 0 ? -1 : 0;
}

static struct sockaddr_in6 at(const char *host)
{
	union { struct sockaddr_in ipv4; struct sockaddr_in6 room; } address = { .room = { 0 } };

	address.ipv4 = (struct sockaddr_in){ AF_INET, htons(PORT), { inet_addr(host) } };
	return address.room;
}

static uint32_t new_id(enum rdma_ucm_port_space space)
{
	struct rdma_ucm_create_id_resp created;
	struct rdma_ucm_create_id request = { .uid = 1, .response = (uintptr_t)&created, .ps = space };

	NEED(!SEND(CREATE_ID, request, sizeof created));
	return created.id;
}

static void await_success(void)
{
	struct pollfd waiting = { channel, POLLIN, 0 };
	struct rdma_ucm_event_resp event;
	struct rdma_ucm_get_event request = { (uintptr_t)&event };

	NEED(poll(&waiting, 1, PATIENCE_MS) == 1 && !SEND(GET_EVENT, request, sizeof event) && !event.status);
}

static void query_route(const char *when, uint32_t id, const char *own_address)
{
	struct rdma_ucm_query_route_resp route = { 0 };
	struct rdma_ucm_query request = { .response = (uintptr_t)&route, .id = id };
	struct ib_user_path_rec *path = route.ib_route;
	struct sockaddr_in6 own = at(own_address);

	NEED(!SEND(QUERY_ROUTE, request, sizeof route));
	printf("QUERY_ROUTE %s: device %d, port %d, from itself %d, to itself %d, %d paths, P_Key %x, equal GIDs %d\n", when,
	       !!route.node_guid, route.port_num, !memcmp(&route.src_addr, &own, sizeof own),
	       !memcmp(&route.dst_addr, &own, sizeof own), route.num_paths, ntohs(path->pkey),
	       !memcmp(path->sgid, path->dgid, sizeof path->sgid));
	if (route.num_paths)
		printf("QUERY_ROUTE's path: LIDs %d, flow %x, hops %d, reversible %d, selectors %d %d %d, lifetime %d\n",
		       path->dlid && path->dlid == path->slid, ntohl(path->flow_label), path->hop_limit, path->reversible,
		       path->mtu_selector, path->rate_selector, path->packet_life_time_selector, path->packet_life_time);
}

void ask_older_commands(const char *own_address)
{
	NEED((channel = open("/dev/infiniband/rdma_cm", O_RDWR)) >= 0);
	uint32_t id = new_id(RDMA_PS_TCP), membership;
	struct rdma_ucm_bind_ip bind = { .id = id, .addr.sin6_family = AF_IB };
	struct rdma_ucm_resolve_ip resolve = { .id = id, .timeout_ms = TIMEOUT_MS };
	struct rdma_ucm_resolve_route route = { id, TIMEOUT_MS };
	struct rdma_ucm_join_ip_mcast join = { .response = (uintptr_t)&membership, .addr = at("239.7.7.8"), .id = id };

	ASK("send an unknown command", send_command(UNKNOWN_COMMAND, &route, sizeof route, 0));
	ASK("send GET_OPTION", SEND(GET_OPTION, route, 0));
	query_route("at first", id, own_address);
	ASK("BIND_IP with AF_IB", SEND(BIND_IP, bind, 0));
	bind.addr = at(own_address);
	ASK("BIND_IP", SEND(BIND_IP, bind, 0));
	query_route("once bound", id, own_address);
	ASK("JOIN_IP_MCAST with an RC id", SEND(JOIN_IP_MCAST, join, sizeof membership));
	ASK("RESOLVE_IP with no destination", SEND(RESOLVE_IP, resolve, 0));
	resolve.dst_addr = at(own_address);
	NEED(!SEND(RESOLVE_IP, resolve, 0));
	await_success();
	query_route("with an address", id, own_address);
	NEED(!SEND(RESOLVE_ROUTE, route, 0));
	await_success();
	query_route("with a route", id, own_address);
	join.id = bind.id = new_id(RDMA_PS_UDP);
	NEED(!SEND(BIND_IP, bind, 0));
	ASK("JOIN_IP_MCAST", SEND(JOIN_IP_MCAST, join, sizeof membership));
	await_success();
}
