/* The notes by which the shim tells the sanitizer what a program does. softhca/sanitizer/notes.py is the daemon's side.
 *
 * Call these functions only if `is_sanitizing` is set. They keep errno. */
#pragma once
#include "shim.h"

enum note_kind {
	NOTE_COMMAND,	    /* the next request is a verbs command, whose start is in `command` */
	NOTE_METHOD,	    /* the same for an ioctl */
	NOTE_SENDS,	    /* the program has posted to the QP `handle`; if that failed, `length` bytes were inline */
	NOTE_RECEIVES,	    /* it has posted receives, whose buffers follow the note as struct ibv_sge */
	NOTE_POLLS,	    /* it is about to poll the CQs that have a bit in `handle` */
	NOTE_FOUND_NOTHING, /* it has polled in vain */
	NOTE_SLEEPS,	    /* it is about to wait for an event */
	NOTE_CLOSES,	    /* it is about to close the device */
	NOTE_IN_MAILBOX,    /* one of those notes waits in the mailbox; this one has no struct note */

	/* These go over the connection of the process. */
	NOTE_FREES,    /* it is about to give `length` bytes at `address` back to the allocator */
	NOTE_UNMAPS,   /* the requests up to the next note are for a call that takes pages away */
	NOTE_REPLACES, /* those requests are for a change that we make ourselves */
};

enum { NOTE_FRAMES = 20, COMMAND_START = 32, CQ_BITS = 32, ALL_CQS = -1 };

struct note {
	uint64_t address, length;
	uint32_t handle;
	uint32_t loads; /* It changes whenever the process may have loaded a library. */
	uint32_t has_capacity, max_send_wr, max_inline_data; /* The daemon asks for these by answering ENODATA. */
	char command[COMMAND_START];
	uint32_t pid;
	void *frames[NOTE_FRAMES]; /* The return addresses of the calling thread, innermost first. */
};

extern _Atomic bool is_sanitizing;

struct ibv_recv_wr;

/* notes.c */
void add_frames(struct note *note);
void note_command(struct device *device, uint32_t kind, const void *data, size_t size);
void note_sends(struct device *device, void *qp, size_t refused_inline);
void note_receives(struct device *device, const struct ibv_recv_wr *list);
void note_poll(struct device *device, uint32_t cq_bits);
void note_empty_poll(struct device *device);
void note_sleep(struct device *device);
void note_close(struct device *device);

/* process.c */
void send_process_note(uint32_t request, enum note_kind kind, const struct note *note);

/* sanitizer_hooks.c */
void hook_for_sanitizer(void);
