/* The shim is a library that is preloaded into every program on a node. It stands in for the kernel, and knows as
 * little of InfiniBand as it can. It has five jobs:
 * - It shows the node's files in /sys and /dev (paths.c).
 * - It gives the node its own host name, addresses and TCP and UDP ports (names.c, interfaces.c, sockets.c).
 * - It forwards what the program does with a device to the fabric's daemon (device.c, protocol.h).
 * - It tells the daemon when the program has posted work (doorbell.c, records.c, hooks.c).
 * - It keeps registered memory reachable when the program unmaps it (memory.c).
 *
 * A "provider" is the library that libibverbs loads for one kind of adapter. Providers run unchanged. */
#pragma once

#undef _FORTIFY_SOURCE /* Its inline wrappers would collide with ours. */
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <alloca.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol.h"

enum { NS_PER_SECOND = 1000000000 };

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Defines our version of a libc function. Its C name is shim_NAME, so that it cannot conflict with the declaration in
 * libc's headers. */
#define WRAP(type, name, ...) \
	__attribute__((visibility("default"))) type shim_##name(__VA_ARGS__) __asm__(#name); \
	type shim_##name(__VA_ARGS__)

/* Takes the parentheses off a list that a macro received as one argument. */
#define LIST(...) __VA_ARGS__

/* The libc function that our wrapper hides. We look it up on first use, since that can come before any constructor. */
#define NEXT_AS(type, name) ({ \
	static void *_Atomic next; \
	if (!next) \
		next = dlsym(RTLD_NEXT, #name); \
	(type)next; \
})
#define NEXT(name) NEXT_AS(typeof(&shim_##name), name)
#define LIBC(name) NEXT_AS(typeof(&name), name)

/* The optional argument of ioctl and fcntl. If the caller gave none, the call ignores it too. */
#define LAST_ARGUMENT(previous) ({ \
	va_list rest; \
	va_start(rest, previous); \
	void *last = va_arg(rest, void *); \
	va_end(rest); \
	last; \
})

/* node.c */
const char *fabric_folder(void);
const char *node_name(void);
const char *node_root(void); /* Returns the node's real folder, or NULL if the process is on no node. */

/* paths.c */
bool has_own_host(void); /* Whether the node has a host name and interfaces of its own, and not the machine's. */
bool may_be_ours(const char *path);
const char *redirect(int folder, const char *path, char *buffer);
char *hide_root(char *path);
#define REDIRECT(folder, path) (may_be_ours(path) ? redirect(folder, path, alloca(PATH_MAX)) : (path))

/* providers.c */
void expect_search_for_providers(void);
void check_providers(const char *folder, const void *caller);
__attribute__((format(printf, 1, 2))) void print_warning(const char *format, ...);
bool explain_limit(int error);

enum { WINDOWS = 24, LIBRARY_NAME_SIZE = 32 };
struct doorbells;
struct slot_table;
/* The provider's own functions, which our hooks call. */
struct provider_ops {
	int (*poll_cq)(void *cq, int count, void *completions);
	int (*req_notify_cq)(void *cq, int solicited_only);
	int (*post_send)(void *qp, void *requests, void *bad);
	int (*post_recv)(void *qp, void *requests, void *bad);
	int (*post_srq_recv)(void *srq, void *requests, void *bad);
	int (*bind_mw)(void *qp, void *window, void *binding);
	void (*wr_start)(void *qp);
	int (*wr_complete)(void *qp);
	struct inline_setters {
		void (*one)(void *qp, void *data, size_t length);
		void (*list)(void *qp, size_t count, const void *buffers);
	} inline_setters[2];
	int (*start_poll)(void *cq, void *attributes);
	void (*end_poll)(void *cq);
	uint32_t (*read_vendor_err)(void *cq);
	uint32_t (*read_wc_flags)(void *cq);
};
/* A parent and its children ring the same doorbells, so these locks are in memory that they share. */
struct shared_locks {
	pthread_mutex_t ring, uar;
};
/* A device is closing while a thread waits in `close` for the daemon. Its last descriptor is still open then. */
enum device_state { DEVICE_CLOSED, DEVICE_OPEN, DEVICE_CLOSING };
/* A device file that the program has open. process.c also uses one for the connection of the process. */
struct device {
	_Atomic enum device_state state;
	pid_t owner;	    /* The process that these descriptors belong to. */
	pid_t connected_by; /* The process that made the socket. A child makes its own before its first request. */
	uint64_t token;
	dev_t number, file_system;
	ino_t inode, socket_inode; /* These reveal descriptors that were closed without our wrappers. */
	_Atomic int fd;		   /* One of the program's descriptors for the device. */
	_Atomic int socket, kick;  /* Both are hidden from the program. `kick` is an eventfd that wakes the daemon. */
	pthread_mutex_t call_lock, read_lock, write_lock;
	struct shared_locks *locks;
	struct doorbells *doorbells;
	struct slot_table *slots;
	char *_Atomic windows[WINDOWS]; /* Our own mappings of the device, for slots.c. */
	_Atomic uint64_t *uar;
	char provider_library[LIBRARY_NAME_SIZE]; /* It is empty unless the daemon watches doorbell records. */
	bool rings_on_poll, is_stream, is_channel;
	uint32_t waiting_command; /* The first word of the one write that waits for a channel's next event. */
	_Atomic bool is_lost, has_several_threads;
	_Atomic pthread_t last_thread; /* The latest to have made a call on a channel. */
	_Atomic long checked_at;
	void *context; /* The ibv_context whose calls we have hooked. */
	struct provider_ops provider;
	enum populated populated;
	/* The reply is here and not on the stack, because a signal handler's stack may be too small for it. */
	_Alignas(struct step) char reply[MAX_MESSAGE];
};
#define UNCONNECTED_DEVICE \
	{ .state = DEVICE_OPEN, .owner = getpid(), .fd = -1, .socket = -1, .kick = -1, \
	  .call_lock = PTHREAD_MUTEX_INITIALIZER, .read_lock = PTHREAD_MUTEX_INITIALIZER, \
	  .write_lock = PTHREAD_MUTEX_INITIALIZER }

static inline bool has_records(const struct device *device)
{
	return *device->provider_library;
}

/* blocks.c */
void hook_provider_allocations(const char *library);
int share_block(struct device *device, uint64_t address, off_t offset);
void unshare_blocks(struct device *device);

/* descriptors.c */
void for_each_verbs_device(void (*visit)(struct device *device));
struct device *device_at(int fd);
bool is_device(dev_t file_system, ino_t inode, dev_t *number);
struct device *register_device(const struct device *device);
int renumber_high(int fd);
int real_fstat(int fd, struct stat *status);
ino_t inode_of(int fd);

/* connection.c */
long monotonic_ns(void);
int greet(struct device *device, uint32_t kind, const struct greeting *greeting, const int *offered, int *fds);
int exchange(struct device *device, struct request request, const void *data, size_t size, int *fds);
int use_own_socket(struct device *device);
int call_daemon(struct device *device, uint32_t kind, const void *data, size_t size);
int ask_for_socket(int family, int type, int protocol);
bool is_connected(struct device *device);
bool is_lost(struct device *device);
void disconnect(struct device *device);
void close_device(struct device *device);

/* device.c */
int open_device(const char *name, dev_t number, int flags);
struct device *verbs_device_at(int fd);
int call_verbs(struct device *device, uint32_t kind, const void *data, size_t size);
int reconnect_inherited(struct device *device);

/* doorbell.c */
void lock_shared(pthread_mutex_t *mutex);
bool map_doorbells(struct device *device, int fd, off_t offset);
void unmap_doorbells(struct device *device);
bool ring_for_send(struct device *device, const void *command, size_t size);
bool watch_uar(struct device *device, bool rings_on_poll);
void collect_cq_doorbell(struct device *device);
void collect_doorbells(struct device *device, bool wakes_daemon);
void ring_for_receive(struct device *device, uint32_t qp_handle);
bool ring_for_arming(struct device *device, uint32_t cq_handle, uint32_t consumer, bool solicited_only);

/* hooks.c */
void hook_context(struct device *device, void *object);
void hook_clock(void *cq);
void hook_extended_qp(struct device *device, void *qp);

/* imports.c */
struct import_hook {
	const char *caller; /* How the file names of the libraries begin whose calls we hook. NULL stands for all. */
	const char *name;
	void *replacement, *_Atomic original;
};
void hook_import(struct import_hook *hook);
unsigned long long count_loads(void);

/* interfaces.c */
bool is_interface_request(unsigned long request);
int answer_interface_request(unsigned long request, void *argument);

/* polling.c */
void hook_extended_cq(struct device *device, void *cq);

/* records.c */
void ask_for_scan(struct device *device, uint32_t kind);
void hook_libraries(struct device *device);

/* slots.c */
bool map_slots(struct device *device, off_t offset);
void unmap_slots(struct device *device);

/* stream.c */
struct device *stream_at(int fd);
ssize_t write_record(struct device *device, const void *data, size_t size);
ssize_t to_result(int error, size_t size);
int lock(pthread_mutex_t *mutex);
void unlock(pthread_mutex_t *mutex, int cancel_state);
