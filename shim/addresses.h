/* Declarations for the files that give a node its own names, addresses and TCP and UDP ports. sockets.c explains the
 * scheme. */
#pragma once
#include "shim.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <sys/socket.h>

enum { NODE_NAME_SIZE = sizeof((struct socket_request){ 0 }.node) };

/* The fabric's address book. The daemon writes it, and softhca/host/network/address_book.py explains it. IPv4 addresses
 * are in the host's byte order, here and in all these functions. */
struct address_entry {
	uint32_t address, node;
	char interface[IF_NAMESIZE], node_name[NODE_NAME_SIZE];
};
struct address_book {
	uint64_t network_namespace;
	uint32_t range_start, range_size, nodes;
	_Atomic uint32_t count;
	struct address_entry entries[];
};
#define NODE_INTERFACE "eth0"
#define IPV4_LOOPBACK "lo"
#define IPV6_LOOPBACK "lo6"

/* A socket address of either IP version. */
union ip_endpoint {
	struct sockaddr any;
	struct sockaddr_in ipv4;
	struct sockaddr_in6 ipv6;
};

/* addresses.c */
const struct address_book *address_book(void);
const struct address_entry *own_entry(const char *interface);
const struct address_entry *entry_of_node(uint32_t node, const char *interface);
const struct address_entry *entry_for(uint32_t address);
const struct address_entry *entry_at_real(uint32_t real_address);
const struct address_entry *entry_named(const char *name);
uint32_t real_address_of(const struct address_entry *entry);
bool is_in_fabric_network(uint32_t address);
bool is_loopback_entry(const struct address_entry *entry);
bool has_node_address(const struct address_entry *entry);

/* endpoints.c */
bool read_endpoint(union ip_endpoint *endpoint, const struct sockaddr *address, socklen_t length);
socklen_t size_of_endpoint(const union ip_endpoint *endpoint);
bool has_ipv4(const union ip_endpoint *endpoint);
uint32_t ipv4_of(const union ip_endpoint *endpoint);
bool is_wildcard(const union ip_endpoint *endpoint);
bool is_ipv6_localhost(const union ip_endpoint *endpoint);
union ip_endpoint with_ipv4(union ip_endpoint endpoint, uint32_t address);
union ip_endpoint with_wildcard(union ip_endpoint endpoint);
union ip_endpoint with_entry(union ip_endpoint endpoint, const struct address_entry *entry);
const struct address_entry *entry_of_endpoint(const union ip_endpoint *real);

/* An IP socket as the kernel has it. */
struct ip_socket {
	int fd, type;
	bool has_ports; /* It is for TCP or UDP. */
	union ip_endpoint local;
	const struct address_entry *entry; /* The entry that `local` stands for, or NULL. */
};

/* binding.c */
bool examine_socket(int fd, struct ip_socket *socket);
bool is_unbound(const struct ip_socket *socket);
bool stands_for_wildcard(int fd);
int bind_to_entry(struct ip_socket *socket, const struct address_entry *entry, in_port_t port, bool is_wildcard);
int bind_wildcard(struct ip_socket *socket, in_port_t port);
int bind_source(struct ip_socket *socket, const struct address_entry *entry);
int move_to_machine(struct ip_socket *socket);
bool is_in_other_namespace(void);
int socket_in_fabric(int family, int type, int protocol);
int option_of(int fd, int level, int name);

/* replacement.c */
int replace_socket(int fd, int fresh);

/* servers.c */
struct server {
	bool exists, is_unknown; /* The kernel may have no means to tell. */
	bool is_at_address;	 /* It is bound to the address itself, and not to the machine's wildcard address. */
	bool may_be_wildcard, is_dual_stack, is_connected;
};
struct server find_server(const struct ip_socket *client, uint32_t real_address, in_port_t port);

/* routes.c */
struct route {
	union ip_endpoint destination;
	const struct address_entry *source; /* A datagram is to leave from here. With NULL, the kernel chooses. */
};
int find_route(struct ip_socket *socket, const union ip_endpoint *asked, bool is_connecting, struct route *route);
void show_local_address(int fd, struct sockaddr *address, socklen_t room, socklen_t length);
void show_peer_address(int fd, struct sockaddr *address, socklen_t room, socklen_t length);

/* netlink.c */
bool is_netlink_address(int fd, const struct sockaddr *address, socklen_t length);
bool is_our_netlink(int fd);
bool show_netlink_address(int fd, struct sockaddr *address, socklen_t room, socklen_t *length, bool is_own);
ssize_t await_netlink_answer(int fd, ssize_t sent);
