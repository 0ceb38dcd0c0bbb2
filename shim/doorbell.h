/* The shared memory through which a program rings its doorbells. doorbell.c explains it, and
 * softhca/host/doorbell_area.py declares the daemon's side. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

enum { RING_ENTRIES = 1024, GATES = 65536, CACHE_LINE = 64, MAILBOX_ROOM = 1328 };
enum { GATE_SEND = 1, GATE_RECEIVE = 2 };
enum { SOLICITED_ONLY_SHIFT = 32 };

struct doorbells {
	_Alignas(CACHE_LINE) _Atomic uint32_t produced;
	_Alignas(CACHE_LINE) _Atomic uint32_t consumed;
	_Alignas(CACHE_LINE) _Atomic uint32_t wants_kick;
	_Atomic uint32_t wants_scan;
	_Atomic uint32_t holds_sends, holds_receives; /* See notes.c. */
	_Atomic uint32_t is_time_critical;	      /* See polling.c. */
	_Alignas(CACHE_LINE) struct {
		uint64_t target, value;
	} ring[RING_ENTRIES];
	_Atomic uint8_t gates[GATES]; /* For each queue pair's handle, which kinds of post should ring. */
	struct mailbox {	      /* See notes.c. */
		_Atomic uint32_t pid, is_polled, answered, error;
		_Alignas(CACHE_LINE) _Atomic uint32_t posted;
		uint32_t kind, length;
		_Alignas(16) char note[MAILBOX_ROOM];
	} mailbox;
};
