/* Catches the libc functions that change an address space or end it, and sends them to intercept_syscall in memory.c.
 *
 * Wrappers are not enough here, because free, realloc and the end of a thread call munmap, mremap, brk and madvise from
 * inside libc. So once a program uses a verbs device, we write a jump to our version at the start of each of those
 * functions. UCX, Open MPI and libfabric do the same for their registration caches. We leave their jumps in place, and
 * see their calls in our wrapper of syscall. */
#include "shim.h"
#include "memory.h"

#include <gnu/lib-names.h>
#include <stdarg.h>

extern void *__curbrk; /* This is libc's record of where the heap ends. */

long libc_outcome(long outcome)
{
	return has_failed(outcome) ? to_result(-outcome, 0) : outcome;
}

/* Each of these takes its arguments in the registers and the order of the system call. */
#define REPLACEMENT(name, number) \
	static long our_##name(long a, long b, long c, long d, long e, long f) \
	{ \
		return libc_outcome(intercept_syscall(CALL(number, a, b, c, d, e, f))); \
	}
REPLACEMENT(munmap, SYS_munmap)
REPLACEMENT(madvise, SYS_madvise)
REPLACEMENT(shmat, SYS_shmat)
REPLACEMENT(shmdt, SYS_shmdt)
REPLACEMENT(execve, SYS_execve)
REPLACEMENT(_exit, SYS_exit_group)

/* The next functions declare their flags as int, because the kernel reads all 64 bits of the register and a function's
 * caller sets only 32. */
static long our_mprotect(long address, size_t length, int protection)
{
	return libc_outcome(intercept_syscall(CALL(SYS_mprotect, address, length, protection)));
}

static long our_mmap(long address, size_t length, int protection, int flags, int fd, off_t offset)
{
	return libc_outcome(intercept_syscall(CALL(SYS_mmap, address, length, protection, flags, fd, offset)));
}

static long our_mremap(long address, size_t length, size_t new_length, int flags, long optional_target)
{
	const long target = flags & MREMAP_FIXED ? optional_target : 0;

	return libc_outcome(intercept_syscall(CALL(SYS_mremap, address, length, new_length, flags, target)));
}

static int our_brk(void *end)
{
	__curbrk = (void *)intercept_syscall(CALL(SYS_brk, (uintptr_t)end));
	return to_result(__curbrk < end ? ENOMEM : 0, 0);
}

/* UCX's versions of brk and sbrk make a raw system call, which we cannot see. So we run before them. */
static void *_Atomic their_brk, *_Atomic their_sbrk;

static int before_their_brk(void *end)
{
	prepare_for_brk((uintptr_t)end);
	return ((typeof(&brk))their_brk)(end);
}

static void *before_their_sbrk(intptr_t increment)
{
	if (increment < 0)
		prepare_for_brk(raw_syscall(CALL(SYS_brk, 0)) + increment);
	return ((typeof(&sbrk))their_sbrk)(increment);
}

static void insert_before_theirs(void *function, void *ours, void *_Atomic *theirs)
{
	void *target = diverted_to(function);

	if (target && target != ours && target != (void *)our_brk) {
		*theirs = target;
		divert_again(function, ours);
	}
}

/* This runs before each verbs command, because a library that removes its own jumps puts libc's code back. */
void divert_memory_calls(void)
{
#define DIVERSION(name) { #name, our_##name, NULL }
	static struct {
		const char *name;
		void *replacement, *function;
	} diversions[] = { DIVERSION(mmap),  DIVERSION(munmap), DIVERSION(mremap), DIVERSION(madvise),
			   DIVERSION(brk),   DIVERSION(shmat),	DIVERSION(shmdt),  DIVERSION(mprotect),
			   DIVERSION(_exit), DIVERSION(execve) };
	static atomic_flag is_busy = ATOMIC_FLAG_INIT;
	static void *libc, *libc_brk, *libc_sbrk;

	if (atomic_flag_test_and_set(&is_busy) || (!libc && !(libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD))))
		return;
	for (size_t index = 0; index < COUNT(diversions); index++) {
		if (!diversions[index].function)
			diversions[index].function = dlsym(libc, diversions[index].name);
		if (!divert(diversions[index].function, diversions[index].replacement)) {
			print_warning("process %d may not change libc's code, so only userfaultfd can keep DMA from "
				      "memory that it frees while registered", getpid());
			return; /* We leave `is_busy` set, so that we never try again. */
		}
	}
	insert_before_theirs(libc_brk = libc_brk ?: dlsym(libc, "brk"), before_their_brk, &their_brk);
	insert_before_theirs(libc_sbrk = libc_sbrk ?: dlsym(libc, "sbrk"), before_their_sbrk, &their_sbrk);
	atomic_flag_clear(&is_busy);
}

/* Like libc, we read six arguments however many there are, which AddressSanitizer would report. */
__attribute__((no_sanitize_address))
WRAP(long, syscall, long number, ...)
{
	struct call call = { .number = number };
	va_list rest;

	va_start(rest, number);
	for (size_t index = 0; index < MAX_ARGUMENTS; index++)
		call.arguments[index] = va_arg(rest, unsigned long);
	va_end(rest);
	return libc_outcome(intercept_syscall(&call));
}

/* The loader has its own copy of munmap, and we learn only afterwards which libraries it has unloaded. */
WRAP(int, dlclose, void *library)
{
	const int outcome = NEXT(dlclose)(library);

	check_pinned();
	return outcome;
}
