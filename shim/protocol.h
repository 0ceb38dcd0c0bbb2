/* What the shim and the daemon say to each other. softhca/host/protocol.py is the other half. */
#pragma once
#include <stdint.h>

enum { PROTOCOL_VERSION = 1, MAX_MESSAGE = 4096, MAX_DESCRIPTORS = 2 };

enum request_kind {
	REQUEST_OPEN,	   /* value: the version; then the guard's address and "node/device" */
	REQUEST_WRITE,	   /* then the bytes that the program wrote */
	REQUEST_INSTALLED, /* value: the number that a descriptor got; has no reply */
	REQUEST_DRAIN,	   /* the doorbell ring is full */
	REQUEST_IOCTL,	   /* then a struct ioctl_request */
};

struct request {
	uint32_t kind, value;
};

/* A reply is an errno, then steps for the shim to take, even after an error. */
struct reply {
	uint32_t error, reserved;
};

enum step_kind {
	STEP_COPY,	       /* the step's bytes go to `address` */
	STEP_INSTALL,	       /* the number of the reply's descriptor goes to `address` */
	STEP_DOORBELLS,	       /* the doorbell area is at offset `address` of the device */
	STEP_HOOK_CONTEXT,     /* `address` is an ibv_cq or ibv_srq: watch the calls of its context */
	STEP_HOOK_EXTENDED_CQ, /* `address` has room for an ibv_cq_ex: watch its polling */
	STEP_MAP,	       /* a struct map_step: that part of the device replaces the pages at `address` */
	STEP_WATCH_UAR,	       /* the provider rings by storing to the device's first page */
	STEP_WATCH_UAR_ON_POLL, /* the same, and also when it polls or posts a receive */
	STEP_STREAM,	       /* the device's descriptor is a socket that carries records */
	STEP_CHANNEL,	       /* it is a socket that is readable when a write would not fail with EAGAIN */
	STEP_SLOTS,	       /* the table of work queues' slots is at offset `address` of the device */
};

struct step {
	uint32_t kind, size; /* `size` bytes follow, padded to a multiple of 8 */
	uint64_t address;
};

struct map_step {
	uint64_t offset, length;
};

enum { MAX_RECORD = 64 << 20, MAX_IOCTL_ARGUMENT = 240 };

struct ioctl_request {
	uint64_t request, address;
	char argument[MAX_IOCTL_ARGUMENT];
};

struct record {
	uint32_t size; /* of what follows */
};
