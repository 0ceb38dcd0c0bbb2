/* The shared memory in which the slots of work queues are counted. softhca/adapters/soft/slots.py is the daemon's side,
 * and explains the scheme. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

enum { QUEUE_HANDLES = 65536 };

struct slot_table {
	struct qp_slots {
		uint64_t send_ring; /* The ring's offset in the device. */
		uint32_t send_depth;
		_Atomic uint32_t generation;
		uint32_t receive_queue; /* An index into `receive_queues`. */
		_Atomic uint32_t receives_polled;
	} qps[QUEUE_HANDLES];
	struct receive_slots {
		_Atomic uint32_t taken, allowed;
	/* The first half is indexed by a queue pair's handle, and the second by a shared receive queue's. */
	} receive_queues[2 * QUEUE_HANDLES];
	_Atomic uint64_t completion_rings[QUEUE_HANDLES]; /* Each ring's offset in the device, by its queue's handle. */
};

/* The daemon puts a receipt into two fields of each completion, to say which slots the completion frees. We remove it
 * before the program sees the completion. */
struct receipt {
	union {
		uint32_t vendor_err;
		struct {
			uint16_t qp_handle, generation;
		};
	};
	union {
		uint32_t wc_flags;
		struct {
			uint8_t flags, is_send;
			uint16_t sends_finished;
		};
	};
};

/* The provider refuses a send if the producer index would reach `index`. The other two members lie in the padding of
 * its ring. */
struct send_limit {
	_Alignas(uint64_t) uint32_t index;
	uint16_t sends_finished, generation;
};

struct ring {
	uint32_t log2_entry_size, index_mask;
	_Alignas(128) _Atomic uint32_t producer;
	_Alignas(128) union {
		_Atomic struct send_limit limit; /* A send ring has this in place of its consumer index. */
		_Atomic uint32_t consumer;
	};
};
