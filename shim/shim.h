/* The shim stands where the kernel's system calls would: it shows a program its node's files, and forwards
 * what the program does with a device to the fabric's daemon. It knows nothing of InfiniBand. */
#pragma once

#undef _FORTIFY_SOURCE /* its inline wrappers would collide with ours */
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

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Defines our version of a libc function. Its C name differs, so libc's headers have no say in it. */
#define WRAP(type, name, ...) \
	__attribute__((visibility("default"))) type shim_##name(__VA_ARGS__) __asm__(#name); \
	type shim_##name(__VA_ARGS__)

/* The function that our wrapper hides. Looked up on first use, which can precede any constructor. */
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

/* paths.c */
const char *fabric_folder(void);
const char *node_name(void);
const char *node_root(void); /* NULL if the process is on no node */
bool may_be_ours(const char *path);
const char *redirect(int folder, const char *path, char *buffer);
char *hide_root(char *path);
#define REDIRECT(folder, path) (may_be_ours(path) ? redirect(folder, path, alloca(PATH_MAX)) : (path))

/* providers.c */
void check_providers(const void *caller);
__attribute__((format(printf, 1, 2))) void complain(const char *format, ...);
bool explain_limit(int error);

enum { WINDOWS = 24 };
struct doorbells;
struct slot_table;
struct provider_ops {
	int (*poll_cq)(void *cq, int count, void *completions);
	int (*req_notify_cq)(void *cq, int solicited_only);
	int (*post_send)(void *qp, void *requests, void *bad);
	int (*post_recv)(void *qp, void *requests, void *bad);
	int (*post_srq_recv)(void *srq, void *requests, void *bad);
	int (*start_poll)(void *cq, void *attributes);
	void (*end_poll)(void *cq);
	uint32_t (*read_vendor_err)(void *cq);
	uint32_t (*read_wc_flags)(void *cq);
};
/* A parent and its children ring the same doorbells, so these are in memory that they share. */
struct shared_locks {
	pthread_mutex_t ring, uar;
};
enum device_state { DEVICE_CLOSED, DEVICE_OPEN };
struct device {
	_Atomic enum device_state state;
	pid_t owner;	    /* the process whose descriptors these are */
	pid_t connected_by; /* the one that made the socket; a child makes its own before it first asks */
	uint64_t token;
	dev_t number, file_system;
	ino_t inode, socket_inode; /* to notice descriptors that were closed behind our back */
	_Atomic int fd;		   /* one of the program's descriptors for it */
	_Atomic int socket, kick;  /* hidden from the program */
	pthread_mutex_t call_lock, read_lock, write_lock;
	struct shared_locks *locks;
	struct doorbells *doorbells;
	struct slot_table *slots;
	char *_Atomic windows[WINDOWS]; /* our own mappings of the device */
	_Atomic uint64_t *uar;
	bool rings_on_poll, is_stream, is_channel;
	_Atomic bool is_closing, is_lost;
	_Atomic long checked_at;
	void *context; /* the ibv_context whose calls are hooked */
	struct provider_ops provider;
	enum populated populated;
	_Alignas(struct step) char reply[MAX_MESSAGE]; /* not on the stack, which may be a signal handler's */
};
#define UNCONNECTED_DEVICE \
	{ .state = DEVICE_OPEN, .owner = getpid(), .fd = -1, .socket = -1, .kick = -1, \
	  .call_lock = PTHREAD_MUTEX_INITIALIZER, .read_lock = PTHREAD_MUTEX_INITIALIZER, \
	  .write_lock = PTHREAD_MUTEX_INITIALIZER }

/* descriptors.c */
struct device *device_at(int fd);
bool is_device(dev_t file_system, ino_t inode, dev_t *number);
struct device *enter_device(const struct device *device);
int hide(int fd);
int real_fstat(int fd, struct stat *status);
ino_t inode_of(int fd);

/* connection.c */
int greet(struct device *device, uint32_t kind, const struct greeting *greeting, const int *offered, int *fds);
int exchange(struct device *device, struct request request, const void *data, size_t size, int *fds);
int call(struct device *device, uint32_t kind, const void *data, size_t size);
bool is_connected(struct device *device);
bool is_lost(struct device *device);
void disconnect(struct device *device);
void close_device(struct device *device);

/* device.c */
int open_device(const char *name, dev_t number, int flags);
int rejoin(struct device *device);

/* doorbell.c */
void lock_shared(pthread_mutex_t *mutex);
bool map_doorbells(struct device *device, int fd, off_t offset);
void unmap_doorbells(struct device *device);
bool ring_instead_of(struct device *device, const void *command, size_t size);
bool watch_uar(struct device *device, bool rings_on_poll);
void collect_stray_doorbell(struct device *device);
void collect_doorbells(struct device *device, bool is_urgent);
void ring_for_receive(struct device *device, uint32_t qp_handle);

/* hooks.c */
void hook_context(struct device *device, void *object);

/* polling.c */
void hook_extended_cq(struct device *device, void *cq);

/* slots.c */
bool map_slots(struct device *device, off_t offset);
void unmap_slots(struct device *device);

/* stream.c */
struct device *stream_at(int fd);
ssize_t write_record(struct device *device, const void *data, size_t size);
ssize_t result(int error, size_t size);
int lock(pthread_mutex_t *mutex);
void unlock(pthread_mutex_t *mutex, int cancel_state);
