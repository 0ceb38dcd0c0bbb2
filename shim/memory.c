/* Stands in for the pinning of registered memory.
 *
 * When a program registers a memory region, the kernel pins its pages. A real adapter then goes on using those pages
 * even after the program has unmapped them, and never touches what is mapped at their address next. The daemon,
 * however, reaches memory by its address. So before a call takes registered pages away, we "keep" them: we move them to
 * a random address that the program does not know, and tell the daemon. The daemon has us unmap them once their regions
 * are deregistered. softhca/host/memory/tracker.py is the daemon's side.
 *
 * This code runs inside malloc and in signal handlers, so it must not allocate. */
#include "shim.h"
#include "memory.h"
#include "notes.h"

#include <sys/shm.h>

/* Each kept range is a mapping, and a program that never deregisters must not run out of those. */
enum { MAX_KEPT = 8192, MOVE_TO = MREMAP_MAYMOVE | MREMAP_FIXED };
static const struct page_range NO_PAGES, ALL_PAGES = { 0, UINT64_MAX };

/* The state of the call that is under way. The lock of the process's socket guards it. */
static struct kept {
	struct page_range range;
	uintptr_t place;
} kept[MAX_KEPT];
static size_t kept_count;
static bool has_begun_loss;

static _Atomic size_t kept_total;

static uint64_t whole_pages(uint64_t length)
{
	return (length + getpagesize() - 1) & -(uint64_t)getpagesize();
}

/* A range that the kernel would refuse has no pages. */
static struct page_range pages_at(uint64_t address, uint64_t length)
{
	const struct page_range range = { address, address + whole_pages(length) };

	return address % getpagesize() || range.end <= range.start ? NO_PAGES : range;
}

static void unmap(uintptr_t address, size_t length)
{
	raw_syscall(CALL(SYS_munmap, address, length));
}

/* Maps inaccessible pages. The destination of a move must be inaccessible until the move is made, so that the daemon
 * cannot copy to or from it too early. */
static long reserve(uintptr_t address, size_t length, int flags)
{
	return raw_syscall(CALL(SYS_mmap, address, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1));
}

/* Makes one mremap call. While it runs, the daemon looks for the pages at both addresses. */
static long move(struct page_range from, size_t new_length, int flags, uintptr_t to, enum change change)
{
	const uint64_t end = size_of(from) < new_length ? from.end : from.start + new_length;
	long outcome;

	send_memory_request(REQUEST_BEGIN_MOVE, change, &(struct memory_request){ { from.start, end }, to, 0 });
	outcome = raw_syscall(CALL(SYS_mremap, from.start, size_of(from), new_length, flags, to));
	/* Before Linux 5.13, MREMAP_DONTUNMAP refuses shared memory. A second mapping of it has the same effect. */
	if (outcome == -EINVAL && flags & MREMAP_DONTUNMAP)
		outcome = raw_syscall(CALL(SYS_mremap, from.start, 0, new_length, MOVE_TO, to));
	send_memory_request(REQUEST_END_MOVE, (uintptr_t)outcome == to, NULL);
	return outcome;
}

/* Leaves the old range mapped, so that no other thread can be given that address meanwhile. */
static bool move_pages_only(struct page_range from, uintptr_t to, enum change change)
{
	return !has_failed(move(from, size_of(from), MOVE_TO | MREMAP_DONTUNMAP, to, change));
}

static void put_back(uintptr_t place, struct page_range range)
{
	reserve(range.start, size_of(range), MAP_FIXED);
	move_pages_only(pages_at(place, size_of(range)), range.start, CHANGE_REMAP);
}

static bool may_keep_more(void)
{
	return kept_total < MAX_KEPT && kept_count < COUNT(kept);
}

void free_kept(uintptr_t place, size_t length)
{
	unmap(place, length);
	kept_total--;
}

static bool keep(struct page_range pinned, enum change change)
{
	const uintptr_t place = may_keep_more() ? map_at_random(size_of(pinned), PROT_NONE, pinned.start) : 0;

	if (!place)
		return false;
	kept_total++;
	if (!move_pages_only(pinned, place, change)) {
		free_kept(place, size_of(pinned));
		return false;
	}
	kept[kept_count++] = (struct kept){ pinned, place };
	return true;
}

static void keep_pinned(struct page_range range, enum change change)
{
	const uint64_t call_address = range.start;

	while (range.start < range.end) {
		struct page_range pinned = NO_PAGES;

		send_memory_request(REQUEST_FIND_PINNED, change,
				    &(struct memory_request){ range, (uintptr_t)&pinned, call_address });
		if (!size_of(pinned))
			return;
		if (change == CHANGE_UNMAP && !may_keep_more())
			pinned.end = range.end;
		/* A hole that is punched into a file takes its pages out of every mapping, so they cannot be kept. */
		if ((change == CHANGE_PUNCH || !keep(pinned, change)) && change != CHANGE_PROTECT) {
			send_memory_request(REQUEST_BEGIN_LOSS, change, &(struct memory_request){ pinned, 0, 0 });
			has_begun_loss = true;
		}
		range.start = pinned.end;
	}
}

/* Makes the program's own mremap. The daemon must know the destination beforehand, so we choose it.
 *
 * A real move leaves a hole, which another thread could map before the daemon has heard that the move is over. So the
 * pages first go to `waypoint`, where no mmap would put anything, and the real move starts from there. */
static long remap_via(uintptr_t waypoint, struct page_range from, size_t new_length, int flags, uintptr_t target)
{
	const struct page_range moving = pages_at(from.start, size_of(from) < new_length ? size_of(from) : new_length);
	const long to = flags & MREMAP_FIXED ? reserve(target, new_length, MAP_FIXED) : reserve(0, new_length, 0);
	long outcome = to;

	if (!has_failed(to) && !move_pages_only(moving, waypoint, CHANGE_REMAP)) {
		outcome = move(from, new_length, flags | MOVE_TO, to, CHANGE_REMAP);
	} else if (!has_failed(to)) {
		outcome = move(pages_at(waypoint, size_of(moving)), new_length, MOVE_TO, to, CHANGE_REMAP);
		if (!has_failed(outcome)) {
			if (!(flags & MREMAP_DONTUNMAP))
				unmap(from.start, size_of(from));
			return outcome;
		}
		put_back(waypoint, moving);
	}
	if (has_failed(outcome) && !has_failed(to) && !(flags & MREMAP_FIXED))
		unmap(to, new_length);
	unmap(waypoint, size_of(moving));
	return outcome;
}

static long remap(const struct call *call)
{
	const struct page_range from = pages_at(call->arguments[0], call->arguments[1]);
	const size_t new_length = whole_pages(call->arguments[2]);
	const size_t moving = size_of(from) < new_length ? size_of(from) : new_length;
	const int flags = call->arguments[3];
	const bool must_move = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP);
	uintptr_t waypoint;

	if (!may_be_pinned(from) || (!must_move && new_length <= size_of(from)))
		return raw_syscall(call);
	if (!(waypoint = map_at_random(moving, PROT_NONE, from.start)))
		return -ENOMEM;
	if (!must_move) {
		const long grown_in_place = move(from, new_length, 0, waypoint, CHANGE_REMAP);

		if (grown_in_place != -ENOMEM || !(flags & MREMAP_MAYMOVE)) {
			unmap(waypoint, moving);
			return grown_in_place;
		}
	}
	return remap_via(waypoint, from, new_length, flags, call->arguments[4]);
}

static bool has_changed_memory(const struct call *call, long outcome)
{
	if (call->number == SYS_brk)
		return (unsigned long)outcome == call->arguments[0];
	/* These two report a hole in their range only after they have changed other pages. */
	return !has_failed(outcome) || ((call->number == SYS_madvise || call->number == SYS_mprotect) && outcome == -ENOMEM);
}

/* Makes a call that takes one or two ranges away, and keeps their pinned pages. If the call fails, we put them back. */
static __attribute__((noinline)) long keep_and_call(const struct call *call, enum change change,
						    struct page_range first, struct page_range second)
{
	struct thread_state saved;
	struct note note = { 0 };
	bool has_changed;
	long outcome;

	if (is_sanitizing)
		add_frames(&note);
	if (!lock_process_socket(&saved))
		return raw_syscall(call);
	if (is_sanitizing)
		send_process_note(REQUEST_NOTE, NOTE_UNMAPS, &note);
	kept_count = 0;
	has_begun_loss = false;
	keep_pinned(first, change);
	keep_pinned(second, change);
	outcome = call->number == SYS_mremap ? remap(call) : raw_syscall(call);
	has_changed = has_changed_memory(call, outcome);
	for (size_t index = 0; index < kept_count && !has_changed; index++)
		put_back(kept[index].place, kept[index].range);
	if (has_begun_loss)
		send_memory_request(REQUEST_END_LOSS, has_changed, NULL);
	unlock_process_socket(&saved);
	return outcome;
}

static long change_pages(const struct call *call, enum change change, struct page_range range)
{
	return may_be_pinned(range) ? keep_and_call(call, change, range, NO_PAGES) : raw_syscall(call);
}

static long call_mremap(const struct call *call)
{
	const unsigned long *a = call->arguments, flags = a[3];
	const struct page_range from = pages_at(a[0], a[1]), stays = pages_at(a[0], a[2]);
	const struct page_range cut_off = stays.end < from.end ? (struct page_range){ stays.end, from.end } : NO_PAGES;
	const struct page_range replaced = flags & MREMAP_FIXED ? pages_at(a[4], a[2]) : NO_PAGES;
	const bool is_refused = !size_of(stays) || flags & ~(MOVE_TO | MREMAP_DONTUNMAP) ||
				(flags && !(flags & MREMAP_MAYMOVE)) ||
				(flags & MREMAP_DONTUNMAP && from.end != stays.end) ||
				(flags & MREMAP_FIXED && !size_of(replaced)) ||
				(replaced.start < from.end && from.start < replaced.end);

	if (is_refused || !(may_be_pinned(from) || may_be_pinned(replaced)))
		return raw_syscall(call);
	return keep_and_call(call, CHANGE_UNMAP, cut_off, replaced);
}

static long call_madvise(const struct call *call)
{
	const struct page_range range = pages_at(call->arguments[0], call->arguments[1]);

	switch ((int)call->arguments[2]) {
	case MADV_DONTNEED:
	case MADV_DONTNEED_LOCKED:
	case MADV_GUARD_INSTALL:
		return change_pages(call, CHANGE_DISCARD, range);
	case MADV_REMOVE:
		return change_pages(call, CHANGE_PUNCH, range);
	case MADV_FREE: /* This advice only allows the kernel to take the pages, and it never takes pinned ones. */
		return may_be_pinned(range) ? 0 : raw_syscall(call);
	}
	return raw_syscall(call);
}

static struct page_range cut_off_by_brk(uint64_t new_end)
{
	const uint64_t start = whole_pages(new_end), end = whole_pages(raw_syscall(CALL(SYS_brk, 0)));

	return new_end && start < end ? (struct page_range){ start, end } : NO_PAGES;
}

/* Prepares for a brk that another library will make as a raw system call, which we cannot see. We discard the pages
 * first, because that makes us keep the pinned ones. */
void prepare_for_brk(uint64_t new_end)
{
	const struct page_range range = cut_off_by_brk(new_end);

	if (may_be_pinned(range))
		call_madvise(CALL(SYS_madvise, range.start, size_of(range), MADV_DONTNEED));
}

static struct page_range replaced_by_shmat(int segment, uint64_t address, int flags)
{
	struct shmid_ds status;

	if (!(flags & SHM_REMAP) || raw_syscall(CALL(SYS_shmctl, segment, IPC_STAT, (uintptr_t)&status)))
		return NO_PAGES;
	return pages_at(flags & SHM_RND ? address - address % SHMLBA : address, status.shm_segsz);
}

/* A range can belong to only one userfaultfd. If the daemon's is in the way of the program's, the daemon closes it. */
static long register_userfaults(const struct call *call)
{
	const long outcome = raw_syscall(call);

	return outcome == -EBUSY && tell_daemon(REQUEST_STOP_WATCHING) ? raw_syscall(call) : outcome;
}

/* Makes a system call for the program. If the call would take pinned pages away, we keep them first. */
long intercept_syscall(const struct call *call)
{
	const unsigned long *a = call->arguments;

	switch (call->number) {
	case SYS_munmap:
		return change_pages(call, CHANGE_UNMAP, pages_at(a[0], a[1]));
	case SYS_mmap:
		return change_pages(call, CHANGE_UNMAP, a[3] & MAP_FIXED ? pages_at(a[0], a[1]) : NO_PAGES);
	case SYS_mprotect:
		return change_pages(call, CHANGE_PROTECT, a[2] & PROT_WRITE ? NO_PAGES : pages_at(a[0], a[1]));
	case SYS_brk:
		return change_pages(call, CHANGE_UNMAP, cut_off_by_brk(a[0]));
	case SYS_shmat:
		return change_pages(call, CHANGE_UNMAP, replaced_by_shmat(a[0], a[1], a[2]));
	case SYS_shmdt: /* The daemon finds out where the segment ends. */
		return change_pages(call, CHANGE_DETACH, pages_at(a[0], INT64_MAX - a[0]));
	case SYS_mremap:
		return call_mremap(call);
	case SYS_madvise:
		return call_madvise(call);
	case SYS_ioctl:
		return (uint32_t)a[1] == UFFDIO_REGISTER ? register_userfaults(call) : raw_syscall(call);
	case SYS_exit_group:
	case SYS_execve:
	case SYS_execveat: /* The daemon may not have read yet what the program has posted. */
		tell_daemon(REQUEST_AWAIT_SENT);
		break;
	}
	return raw_syscall(call);
}

void check_pinned(void)
{
	if (may_be_pinned(ALL_PAGES))
		tell_daemon(REQUEST_CHECK_PINNED);
}

/* Prepares for a raw call by which we replace pages ourselves. Their regions are to go on with the new pages. Returns
 * whether the caller must call resume_dma afterwards. */
bool pause_dma(struct page_range range, struct thread_state *saved)
{
	if (!may_be_pinned(range) || !lock_process_socket(saved))
		return false;
	if (is_sanitizing)
		send_process_note(REQUEST_NOTE, NOTE_REPLACES, &(struct note){ 0 });
	send_memory_request(REQUEST_BEGIN_LOSS, CHANGE_UNMAP, &(struct memory_request){ range, 0, 0 });
	return true;
}

void resume_dma(struct thread_state *saved)
{
	send_memory_request(REQUEST_END_LOSS, false, NULL);
	unlock_process_socket(saved);
}
