/* Declarations for the files that track a process's memory. memory.c explains the scheme. */
#pragma once
#include "protocol.h"

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* The headers may be older than the kernel. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24
#endif
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif

enum { MAX_ERRNO = 4095, MAX_ARGUMENTS = 6 };

/* A system call and its arguments. */
struct call {
	long number;
	unsigned long arguments[MAX_ARGUMENTS];
};
#define CALL(number, ...) (&(struct call){ number, { __VA_ARGS__ } })

/* An outcome follows the kernel's convention: a small negative number is a negated errno. */
static inline bool has_failed(long outcome)
{
	return outcome < 0 && outcome >= -MAX_ERRNO;
}

static inline size_t size_of(struct page_range range)
{
	return range.end - range.start;
}

struct thread_state {
	uint64_t signal_mask;
	int error;
};

/* machine.c */
long raw_syscall(const struct call *call);
bool is_under_valgrind(void);
bool divert(void *function, void *replacement);
void *diverted_to(void *function);
void divert_again(void *function, void *replacement);

/* memory_calls.c */
void divert_memory_calls(void);
long libc_outcome(long outcome);

/* memory.c */
long intercept_syscall(const struct call *call);
void free_kept(uintptr_t place, size_t length);
void prepare_for_brk(uint64_t new_end);
void check_pinned(void);
bool pause_dma(struct page_range range, struct thread_state *saved);
void resume_dma(struct thread_state *saved);

/* process.c */
bool introduce_process(struct greeting *greeting);
int open_with_userfaultfd(struct device *device, const struct greeting *greeting, int *fds);
bool map_pin_table(int fd);
bool may_be_pinned(struct page_range range);
uintptr_t map_at_random(size_t length, int protection, uintptr_t aligned_like);
bool lock_process_socket(struct thread_state *saved);
void send_memory_request(uint32_t kind, uint32_t value, const struct memory_request *request);
void unlock_process_socket(struct thread_state *saved);
bool tell_daemon(uint32_t kind);
