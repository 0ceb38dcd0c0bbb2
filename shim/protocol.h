/* What the shim and the daemon say to each other. softhca/host/protocol.py is the other half. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

enum { PROTOCOL_VERSION = 2, MAX_MESSAGE = 4096, MAX_DESCRIPTORS = 2 };

enum request_kind {
	REQUEST_OPEN,	   /* value: the version; then a struct greeting */
	REQUEST_WRITE,	   /* value: an enum populated; then the bytes that the program wrote */
	REQUEST_INSTALLED, /* value: the number that a descriptor got; has no reply */
	REQUEST_DRAIN,	   /* the doorbell ring is full */
	REQUEST_IOCTL,	   /* then a struct ioctl_request */

	/* The rest go over the connection of the process. Those with a change have a struct memory_request. */
	REQUEST_INTRODUCE,     /* like OPEN, with descriptors of the process's memory and of a userfaultfd */
	REQUEST_FIND_PINNED,   /* value: a change; the first pages that it would take are stored at `target` */
	REQUEST_BEGIN_MOVE,    /* value: the change that it is for; the pages are about to move to `target` */
	REQUEST_END_MOVE,      /* value: whether they have */
	REQUEST_BEGIN_LOSS,    /* value: a change; it is about to take these pages, which cannot be kept */
	REQUEST_END_LOSS,      /* value: whether it has */
	REQUEST_CHECK_PINNED,  /* pages may have been unmapped unseen */
	REQUEST_STOP_WATCHING, /* the daemon is to close the userfaultfd */
	REQUEST_AWAIT_CLOSED,  /* the reply comes once the devices that the process has closed are gone */
	REQUEST_AWAIT_SENT,    /* the reply comes once the work that it has posted is sent */
};

/* What a memory call is about to do to a range. */
enum change {
	CHANGE_UNMAP,
	CHANGE_DISCARD, /* private pages give way to new ones */
	CHANGE_PUNCH,	/* shared pages leave their file */
	CHANGE_DETACH,	/* the shared memory segment at the call's address is unmapped */
	CHANGE_PROTECT, /* it is closed to writes */
	CHANGE_REMAP,	/* it moves, and the program goes on using it */
};

enum populated { POPULATED_NOT_TRIED, POPULATED_YES, POPULATED_NO };

struct request {
	uint32_t kind, value;
};

struct greeting {
	uint64_t guard, family; /* the addresses of this process's guard page, and of its first forebear's */
	uint64_t token;		/* of a device that the process has inherited, or 0 to open one */
	uint64_t pid;		/* for a kernel that cannot name a socket's peer */
	char path[512];		/* "node/device" */
};

struct page_range {
	uint64_t start, end;
};

struct memory_request {
	struct page_range pages;
	uint64_t target, call_address;
};

/* The daemon keeps it up to date. softhca/host/memory/table.py explains its fields. */
enum { PIN_TABLE_ENTRIES = 8192 };
struct pin_table {
	_Atomic uint32_t generation, used, unlisted;
	_Alignas(sizeof(struct page_range)) volatile struct page_range entries[PIN_TABLE_ENTRIES];
};

/* A reply is an errno, then steps for the shim to take, even after an error. After ERESTART it asks again. */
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
	STEP_TOKEN,	       /* `address` is the token by which a child names the device */
	STEP_PIN_TABLE,	       /* the reply's descriptor holds the struct pin_table */
	STEP_ALLOW_TRACER,     /* the process with the pid `address` is to be let into our memory */
	STEP_POPULATE,	       /* a struct range_step: see whether the pages at `address` could be pinned */
	STEP_UNMAP,	       /* a struct range_step: no region has the kept pages at `address` any more */
};

struct step {
	uint32_t kind, size; /* `size` bytes follow, padded to a multiple of 8 */
	uint64_t address;
};

struct map_step {
	uint64_t offset, length;
};

struct range_step {
	uint64_t length, is_writable;
};

enum { MAX_RECORD = 64 << 20, MAX_IOCTL_ARGUMENT = 240 };

struct ioctl_request {
	uint64_t request, address;
	char argument[MAX_IOCTL_ARGUMENT];
};

struct record {
	uint32_t size; /* of what follows */
};
