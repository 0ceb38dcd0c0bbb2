/* The connection of the process as a whole. It gives the daemon the means to reach this address space, and carries the
 * requests of memory.c. softhca/host/process.py is the daemon's side. */
#include "shim.h"
#include "memory.h"
#include "notes.h"

#include <linux/futex.h>
#include <signal.h>

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

enum { LARGE_PAGE = 2 << 20, LOG_LOWEST_RANDOM = 45 };

static struct device *_Atomic process;
static const struct pin_table *_Atomic pins;
static uintptr_t guard, family;
static pthread_mutex_t introduction_lock = PTHREAD_MUTEX_INITIALIZER;
/* This lock is a bare futex, because ThreadSanitizer crashes if a thread takes a mutex while it exits. */
static _Atomic uint32_t is_socket_locked;

/* Maps memory at a random address that is clear of what mmap chooses, and of the sanitizers' shadow memory. Returns 0
 * if there is no room. The address has the same offset in its large page as `aligned_like`, because the kernel moves
 * pages fastest between such addresses. */
uintptr_t map_at_random(size_t length, int protection, uintptr_t aligned_like)
{
	const uintptr_t lowest = 1UL << LOG_LOWEST_RANDOM;
	uintptr_t random = 0;
	long address;

	raw_syscall(CALL(SYS_getrandom, (uintptr_t)&random, sizeof random));
	address = ((lowest + random % lowest) & -LARGE_PAGE) + aligned_like % LARGE_PAGE;
	address = raw_syscall(CALL(SYS_mmap, address, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1));
	return has_failed(address) ? 0 : address;
}

/* Maps the guard page. The daemon begins each copy there, so the copy fails once the pid belongs to another address
 * space, after an exec or an exit. */
static bool make_guard(void)
{
	if (!(guard = map_at_random(getpagesize(), PROT_READ | PROT_WRITE, 0))) {
		explain_limit(ENOMEM);
		errno = ENOMEM;
		return false;
	}
	raw_syscall(CALL(SYS_madvise, guard, getpagesize(), MADV_DONTFORK));
	family = family ? family : guard;
	return true;
}

bool map_pin_table(int fd)
{
	void *table = mmap(NULL, sizeof *pins, PROT_READ, MAP_SHARED, fd, 0);

	if (table != MAP_FAILED)
		pins = table;
	return table != MAP_FAILED;
}

/* Searches the daemon's table without a lock. It may wrongly return true, but never wrongly false. */
bool may_be_pinned(struct page_range range)
{
	const struct pin_table *table = pins;
	uint32_t generation;

	if (!table || range.start == range.end)
		return false;
	generation = table->generation;
	for (uint32_t index = 0, used = table->used; index < used && index < PIN_TABLE_ENTRIES; index++)
		if (table->entries[index].start < range.end && range.start < table->entries[index].end)
			return true;
	atomic_thread_fence(memory_order_acquire);
	return table->unlisted || table->generation != generation;
}

/* Returns the connection of this process, or NULL. A child that was made without libc's fork still has its parent's
 * connection, and must not use it. */
static struct device *own_process(void)
{
	struct device *known = process;

	return known && known->connected_by == getpid() && is_connected(known) ? known : NULL;
}

static void before_fork(void)
{
	pthread_mutex_lock(&introduction_lock);
}

static void after_fork_in_parent(void)
{
	pthread_mutex_unlock(&introduction_lock);
}

/* A region belongs to the process that registered it, so a child begins with none. */
static void after_fork_in_child(void)
{
	const struct pin_table *table = atomic_exchange(&pins, NULL);
	struct device *parent = atomic_exchange(&process, NULL);

	pthread_mutex_unlock(&introduction_lock);
	if (table)
		munmap((void *)table, sizeof *table);
	if (parent)
		disconnect(parent);
}

static void watch_forks(void)
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* valgrind lacks this call, and would print five lines about that. */
static int open_userfaultfd(void)
{
	return is_under_valgrind() ? -1 : raw_syscall(CALL(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY));
}

/* The kernel may refuse us either descriptor. The daemon then does without it. */
static bool connect_process(struct greeting *greeting)
{
	const int offered[] = { LIBC(open)("/proc/thread-self/mem", O_RDWR | O_CLOEXEC), open_userfaultfd() };
	struct device new = UNCONNECTED_DEVICE;
	int fds[MAX_DESCRIPTORS] = { -1, -1 }, error;

	is_socket_locked = false; /* A thread of our parent may have held the lock when we were forked. */
	greeting->guard = guard;
	greeting->family = family;
	error = greet(&new, REQUEST_INTRODUCE, greeting, offered, fds);
	for (size_t index = 0; index < COUNT(offered); index++)
		LIBC(close)(offered[index]);
	LIBC(close)(fds[0]);
	if (!error && !(process = register_device(&new)))
		error = ENOMEM;
	if (error) {
		disconnect(&new);
		errno = error;
	}
	return !error;
}

/* Connects the process unless it is connected, and fills in the greeting's pid and guard. Sets errno if it fails. */
bool introduce_process(struct greeting *greeting)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	bool is_known;
	int cancel_state;

	pthread_once(&once, watch_forks);
	cancel_state = lock(&introduction_lock);
	greeting->pid = getpid();
	is_known = own_process() || (make_guard() && connect_process(greeting));
	greeting->guard = guard;
	unlock(&introduction_lock, cancel_state);
	return is_known;
}

/* Greets the daemon for a verbs device, and offers it a userfaultfd for that device's doorbell pages. No child may get a
 * copy of that, or a thread that it has stopped would stay stopped after the daemon's death. The lock holds a fork back.
 * Returns an errno. */
int open_with_userfaultfd(struct device *device, const struct greeting *greeting, int *fds)
{
	const int cancel_state = lock(&introduction_lock);
	const int offered[MAX_DESCRIPTORS] = { renumber_high(open_userfaultfd()), -1 };
	const int error = greet(device, REQUEST_OPEN, greeting, offered, fds);

	LIBC(close)(offered[0]);
	unlock(&introduction_lock, cancel_state);
	return error;
}

/* Locks the connection of the process, for one or more requests. We block signals meanwhile, because a handler could
 * need the connection too. Returns false if the process has no connection. */
bool lock_process_socket(struct thread_state *saved)
{
	const uint64_t all_signals = UINT64_MAX;

	saved->error = errno;
	if (!own_process()) {
		errno = saved->error;
		return false;
	}
	raw_syscall(CALL(SYS_rt_sigprocmask, SIG_BLOCK, (uintptr_t)&all_signals, (uintptr_t)&saved->signal_mask,
			 sizeof all_signals));
	while (atomic_exchange(&is_socket_locked, true))
		raw_syscall(CALL(SYS_futex, (uintptr_t)&is_socket_locked, FUTEX_WAIT_PRIVATE, true));
	return true;
}

/* The caller must hold the lock. We ignore a failure, because without a daemon there is no DMA either. */
void send_memory_request(uint32_t kind, uint32_t value, const struct memory_request *request)
{
	int fds[MAX_DESCRIPTORS];

	exchange(process, (struct request){ kind, value }, request, request ? sizeof *request : 0, fds);
}

/* The caller must hold the lock. */
void send_process_note(uint32_t request, enum note_kind kind, const struct note *note)
{
	int fds[MAX_DESCRIPTORS];

	exchange(process, (struct request){ request, kind }, note, sizeof *note, fds);
}

void unlock_process_socket(struct thread_state *saved)
{
	is_socket_locked = false;
	raw_syscall(CALL(SYS_futex, (uintptr_t)&is_socket_locked, FUTEX_WAKE_PRIVATE, 1));
	raw_syscall(CALL(SYS_rt_sigprocmask, SIG_SETMASK, (uintptr_t)&saved->signal_mask, 0,
			 sizeof saved->signal_mask));
	errno = saved->error;
}

/* Returns false if this process has never used the fabric. */
bool tell_daemon(uint32_t kind)
{
	struct thread_state saved;

	if (!lock_process_socket(&saved))
		return false;
	send_memory_request(kind, 0, NULL);
	unlock_process_socket(&saved);
	return true;
}
