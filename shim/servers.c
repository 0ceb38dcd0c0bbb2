/* Asks the kernel which socket would get a packet for a real address and port.
 *
 * We use the interface that `ss` uses. Trying to connect would be no way to ask, since a program's connect must not
 * wait, and UDP would give no answer. */
#include "addresses.h"

#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>

enum { ANSWER_SIZE = 1024 };
enum { SOCKET_OPTIONS = 22 }; /* INET_DIAG_SOCKOPT, which Linux has since 5.10 */
/* The part of struct inet_diag_sockopt that has binding.c's mark. */
struct socket_options {
	uint8_t others, bind_address_no_port : 1, has_wildcard_mark : 1;
};

struct question {
	struct nlmsghdr header;
	struct inet_diag_req_v2 body;
};

static struct question question_for(const struct ip_socket *client, uint32_t real_address, in_port_t port)
{
	struct question question = {
		{ .nlmsg_len = sizeof question, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST },
		{ .sdiag_family = AF_INET, .id.idiag_cookie = { INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE } },
	};
	struct inet_diag_sockid *id = &question.body.id;

	/* For TCP, "source" means the local end of the socket that we look for. For UDP, it means a datagram's sender. */
	if (client->type == SOCK_STREAM) {
		question.body.sdiag_protocol = IPPROTO_TCP;
		id->idiag_src[0] = htonl(real_address);
		id->idiag_sport = port;
	} else {
		question.body.sdiag_protocol = IPPROTO_UDP;
		id->idiag_src[0] = client->entry ? htonl(ipv4_of(&client->local)) : 0;
		id->idiag_sport = client->local.ipv4.sin_port;
		id->idiag_dst[0] = htonl(real_address);
		id->idiag_dport = port;
	}
	return question;
}

static struct server read_answer(const struct nlmsghdr *answer, uint32_t real_address)
{
	const struct inet_diag_msg *found = NLMSG_DATA(answer);
	const bool is_ipv6 = found->idiag_family == AF_INET6;
	int rest = NLMSG_PAYLOAD(answer, sizeof *found);
	struct server server = {
		.exists = true,
		.is_at_address = found->id.idiag_src[is_ipv6 ? COUNT(found->id.idiag_src) - 1 : 0] == htonl(real_address),
		.may_be_wildcard = true,
		.is_dual_stack = is_ipv6,
		.is_connected = found->id.idiag_dport,
	};

	for (const struct rtattr *item = (const void *)(found + 1); RTA_OK(item, rest); item = RTA_NEXT(item, rest))
		if (item->rta_type == SOCKET_OPTIONS)
			server.may_be_wildcard = ((const struct socket_options *)RTA_DATA(item))->has_wildcard_mark;
	return server;
}

struct server find_server(const struct ip_socket *client, uint32_t real_address, in_port_t port)
{
	const struct question question = question_for(client, real_address, port);
	union {
		struct nlmsghdr header;
		char bytes[ANSWER_SIZE];
	} answer;
	int saved = errno, fd = socket_in_fabric(AF_NETLINK, SOCK_DGRAM, NETLINK_SOCK_DIAG);
	struct server server = { .is_unknown = fd < 0 };

	if (fd >= 0) {
		const bool is_asked = LIBC(send)(fd, &question, sizeof question, 0) > 0;
		const ssize_t length = is_asked ? recv(fd, &answer, sizeof answer, MSG_DONTWAIT) : -1;

		if (length > 0 && NLMSG_OK(&answer.header, length) && answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY)
			server = read_answer(&answer.header, real_address);
		LIBC(close)(fd);
	}
	errno = saved;
	return server;
}
