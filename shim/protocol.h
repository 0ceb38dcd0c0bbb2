/* The protocol between the shim and the daemon. softhca/host/protocol.py declares the daemon's side.
 *
 * The shim has one connection for each open device, and one for the process as a whole. Each is a Unix socket of type
 * SOCK_SEQPACKET, to `devices` in the fabric's folder. Where a real program would make a system call, the shim sends a
 * request and waits for the reply.
 *
 * A request is a struct request and then its data. A reply is a struct reply, which holds an errno, and then a list of
 * steps. A step is something that a kernel would do inside the calling process, such as copying a response to an
 * address or mapping a queue. So the daemon makes every decision, and the shim need not understand the commands that it
 * forwards. Descriptors travel beside the messages.
 *
 * The payload of messages between nodes never passes through here. The daemon reads and writes the program's memory
 * directly (native/process.pxi). */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

enum { PROTOCOL_VERSION = 5, MAX_MESSAGE = 4096, MAX_DESCRIPTORS = 2 };

/* Each comment says what the request's `value` is, and then what data follows. */
enum request_kind {
	REQUEST_OPEN,	   /* value: the version; then a struct greeting; for a verbs device, with a userfaultfd */
	REQUEST_WRITE,	   /* value: an enum populated; then the bytes that the program wrote */
	REQUEST_INSTALLED, /* value: the number that a descriptor got; has no reply */
	REQUEST_DRAIN,	   /* the doorbell ring is full, and the reply comes once it has room */
	REQUEST_IOCTL,	   /* value: an enum populated; then a struct ioctl_request */

	/* The remaining requests go over the connection of the process. Those about a range of pages have a struct
	 * memory_request. memory.c explains them. */
	REQUEST_INTRODUCE,     /* like OPEN, with descriptors of the process's memory and of a userfaultfd */
	REQUEST_FIND_PINNED,   /* value: a change; the first pinned pages that it affects go to `target` */
	REQUEST_BEGIN_MOVE,    /* value: the change that it is for; the pages are about to move to `target` */
	REQUEST_END_MOVE,      /* value: whether the pages have moved */
	REQUEST_BEGIN_LOSS,    /* value: a change; it is about to remove these pages, which we cannot keep */
	REQUEST_END_LOSS,      /* value: whether the change has removed them */
	REQUEST_CHECK_PINNED,  /* pages may have been unmapped by a call that we could not see */
	REQUEST_STOP_WATCHING, /* the daemon is to close the userfaultfd */
	REQUEST_AWAIT_CLOSED,  /* the reply comes once the devices that the process has closed are gone */
	REQUEST_AWAIT_SENT,    /* the reply comes once the work that it has posted is sent */
	REQUEST_ALLOCATED,     /* the provider has allocated these pages (see blocks.c) */
	REQUEST_FREED,	       /* the provider is about to free them */

	REQUEST_SOCKET, /* the only request on its connection; value: the version; then a struct socket_request */

	REQUEST_SHARED_WRITE, /* like WRITE, for a channel that several threads use; EINPROGRESS asks for a pause */

	/* Under --sanitize, these go over both kinds of connection. value: an enum note_kind; then a struct note */
	REQUEST_NOTE, /* has no reply */
	REQUEST_AWAITED_NOTE,
};

/* What a memory call is about to do to a range. */
enum change {
	CHANGE_UNMAP,
	CHANGE_DISCARD, /* private pages are replaced by new ones */
	CHANGE_PUNCH,	/* shared pages leave their file */
	CHANGE_DETACH,	/* the shared memory segment at the call's address is unmapped */
	CHANGE_PROTECT, /* the range becomes read-only or inaccessible */
	CHANGE_REMAP,	/* the range moves, and the program goes on using it */
};

/* The outcome of a STEP_POPULATE, which the shim reports when it repeats its request. */
enum populated { POPULATED_NOT_TRIED, POPULATED_YES, POPULATED_NO };

struct request {
	uint32_t kind, value;
};

/* The data of the first request on a connection. */
struct greeting {
	/* `guard` is the address of this process's guard page (see process.c). `family` is that of its first ancestor
	 * that had one, so a process and the children that it forks have the same. */
	uint64_t guard, family;
	uint64_t token;		/* It names a device that the process has inherited, or is 0 to open one. */
	uint64_t pid;		/* The daemon needs it where the kernel cannot name a socket's peer. */
	char path[512];		/* "node/device" */
};

/* Asks the daemon for a socket that the process cannot make itself. See softhca/host/sockets.py. */
struct socket_request {
	uint32_t family, type, protocol, pid;
	char node[72];
};

struct page_range {
	uint64_t start, end;
};

struct memory_request {
	struct page_range pages;
	uint64_t target, call_address;
};

/* The ranges that are pinned. The daemon writes this table, and softhca/host/memory/table.py explains its fields. */
enum { PIN_TABLE_ENTRIES = 8192 };
struct pin_table {
	_Atomic uint32_t generation, used, unlisted;
	_Alignas(sizeof(struct page_range)) volatile struct page_range entries[PIN_TABLE_ENTRIES];
};

/* The shim takes the steps even if `error` is set. If it is ERESTART, the shim then repeats its request. */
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
	STEP_CHANNEL,	       /* the descriptor is a socket, readable when command `address` would not give EAGAIN */
	STEP_SLOTS,	       /* the table of work queues' slots is at offset `address` of the device */
	STEP_TOKEN,	       /* `address` is the token by which a child names the device */
	STEP_PIN_TABLE,	       /* the reply's descriptor holds the struct pin_table */
	STEP_ALLOW_TRACER,     /* the process with the pid `address` is to be let into our memory */
	STEP_POPULATE,	       /* a struct range_step: see whether the pages at `address` could be pinned */
	STEP_UNMAP,	       /* a struct range_step: no region has the kept pages at `address` any more */
	STEP_HOOK_CLOCK,       /* `address` is an ibv_cq: its device's clock is CLOCK_MONOTONIC, in nanoseconds */
	STEP_WATCH_PROVIDER,   /* the step's bytes begin the file name of a provider that allocates its own queues */
	STEP_SHARE_BLOCK,      /* like STEP_MAP, for the provider's block at `address` */
	STEP_HOOK_EXTENDED_QP, /* `address` has room for an ibv_qp_ex: watch its posting */
	STEP_SANITIZE,	       /* from now on, send the notes of notes.h */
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

/* The header of each message on a stream device (see stream.c). */
struct record {
	uint32_t size; /* The number of bytes that follow. */
};
