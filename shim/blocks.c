/* Shares the blocks of the heap in which the mlx5 provider keeps its queues. softhca/host/provider_queues/memory.py is
 * the daemon's side.
 *
 * The daemon reaches a queue much faster if it shares its pages. But a command does not tell whether those pages hold
 * anything else, since a program can give the provider its own allocator. So we report the whole pages that the provider
 * takes from posix_memalign, and the daemon shares only those.
 *
 * A shared page must never return to the heap, where a forked child's writes to it would reach the parent. So a block
 * becomes private again when the provider frees it, when its device is closed, and in a forked child. */
#include "shim.h"
#include "memory.h"

#include <search.h>

struct block {
	struct page_range pages;
	struct device *shared_with;
};

static void *blocks; /* A tree of tsearch, by address. */
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static struct device *closing; /* The argument that twalk cannot pass on. */
static struct import_hook allocate_hook, free_hook;

static int compare(const void *one, const void *other)
{
	const struct page_range *a = one, *b = other;

	return (a->start > b->start) - (a->start < b->start);
}

static struct block *block_at(uint64_t address)
{
	struct block **node = tfind(&(struct page_range){ address, 0 }, &blocks, compare);

	return node ? *node : NULL;
}

static long map_over(struct page_range pages, int flags, int fd, off_t offset)
{
	return raw_syscall(CALL(SYS_mmap, pages.start, size_of(pages), PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, offset));
}

/* New anonymous pages merge with the mapping of the heap around them, which pages that mremap has brought do not. So we
 * copy the contents away and back. */
static void make_private(struct block *block, bool keeps_contents)
{
	const struct page_range pages = block->pages;
	void *memory = (void *)pages.start;
	const long copy = !keeps_contents ? -EINVAL :
		raw_syscall(CALL(SYS_mmap, 0, size_of(pages), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1));

	if (!has_failed(copy))
		memcpy((void *)copy, memory, size_of(pages));
	if (!has_failed(map_over(pages, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)))
		block->shared_with = NULL;
	if (!has_failed(copy)) {
		memcpy(memory, (void *)copy, size_of(pages));
		raw_syscall(CALL(SYS_munmap, copy, size_of(pages)));
	}
}

/* Takes a STEP_SHARE. Returns an errno. */
int share_block(struct device *device, uint64_t address, off_t offset)
{
	const int cancel_state = lock(&blocks_lock);
	struct block *block = block_at(address);
	struct thread_state saved;
	long outcome = -EFAULT;

	if (block) {
		const bool is_paused = pause_dma(block->pages, &saved);

		if (!has_failed(outcome = map_over(block->pages, MAP_SHARED, device->fd, offset)))
			block->shared_with = device;
		if (is_paused)
			resume_dma(&saved);
	}
	unlock(&blocks_lock, cancel_state);
	return has_failed(outcome) ? -outcome : 0;
}

static void unshare_block(struct block *block, bool is_freed)
{
	struct thread_state saved;
	const bool is_paused = pause_dma(block->pages, &saved);

	/* A child that was made without libc's fork shares the pages with its parent, which may still need them. */
	if (is_freed && block->shared_with->owner == getpid())
		raw_syscall(CALL(SYS_madvise, block->pages.start, size_of(block->pages), MADV_REMOVE));
	make_private(block, !is_freed);
	if (is_paused)
		resume_dma(&saved);
}

/* Linux gives this advice only to private anonymous memory. An allocator may use huge pages or a file instead. */
static bool is_ordinary_memory(struct page_range pages)
{
	return !raw_syscall(CALL(SYS_madvise, pages.start, size_of(pages), MADV_WIPEONFORK)) &&
	       !raw_syscall(CALL(SYS_madvise, pages.start, size_of(pages), MADV_KEEPONFORK));
}

static void report(uint32_t kind, struct page_range pages)
{
	struct thread_state saved;

	if (lock_process_socket(&saved)) {
		send_memory_request(kind, 0, &(struct memory_request){ pages, 0, 0 });
		unlock_process_socket(&saved);
	}
}

static void add_block(struct page_range pages)
{
	struct block *block = malloc(sizeof *block);
	const int cancel_state = lock(&blocks_lock);

	if (block)
		*block = (struct block){ pages, NULL };
	if (block && is_ordinary_memory(pages) && !block_at(pages.start) && tsearch(block, &blocks, compare))
		report(REQUEST_ALLOCATED, pages);
	else
		free(block);
	unlock(&blocks_lock, cancel_state);
}

static int allocate_for_provider(void **memory, size_t alignment, size_t size)
{
	const int error = ((typeof(&posix_memalign))allocate_hook.original)(memory, alignment, size);
	const size_t page = getpagesize();

	if (error || !size || alignment % page || size % page)
		return error;
	/* A page of doorbell records serves all threads. One may clear its record after the daemon has copied the page,
	 * and before we have mapped that copy. If the record is zero already, no harm is done. */
	if (size == page)
		memset(*memory, 0, size);
	add_block((struct page_range){ (uintptr_t)*memory, (uintptr_t)*memory + size });
	return 0;
}

/* Returns false if the block is still shared, for lack of memory. It must then stay allocated. */
static bool remove_block(uint64_t address)
{
	const int cancel_state = lock(&blocks_lock);
	struct block *block = block_at(address);
	bool is_private;

	if (block && block->shared_with)
		unshare_block(block, true);
	is_private = !block || !block->shared_with;
	if (block) {
		report(REQUEST_FREED, block->pages);
		tdelete(block, &blocks, compare);
		free(block);
	}
	unlock(&blocks_lock, cancel_state);
	return is_private;
}

static void free_for_provider(void *memory)
{
	if (!memory || (uintptr_t)memory % getpagesize() || remove_block((uintptr_t)memory))
		((typeof(&free))free_hook.original)(memory);
}

static void unshare_if_closing(const void *node, VISIT visit, int depth)
{
	struct block *block = *(struct block **)node;

	(void)depth;
	if ((visit == postorder || visit == leaf) && block->shared_with == closing)
		unshare_block(block, false);
}

void unshare_blocks(struct device *device)
{
	const int cancel_state = lock(&blocks_lock);

	closing = device;
	twalk(blocks, unshare_if_closing);
	unlock(&blocks_lock, cancel_state);
}

static void unshare_in_child(const void *node, VISIT visit, int depth)
{
	struct block *block = *(struct block **)node;

	(void)depth;
	if ((visit == postorder || visit == leaf) && block->shared_with)
		make_private(block, true);
}

static void before_fork(void)
{
	pthread_mutex_lock(&blocks_lock);
}

static void after_fork_in_parent(void)
{
	pthread_mutex_unlock(&blocks_lock);
}

/* Linux also gives a child copies of pinned pages, and leaves the adapter with the parent's. */
static void after_fork_in_child(void)
{
	twalk(blocks, unshare_in_child);
	pthread_mutex_unlock(&blocks_lock);
}

/* This runs after each command, because UCX can overwrite the same slots. A command always comes before the provider
 * frees a queue. We leave valgrind's heap alone, since it would lose track of pages that we replace. */
void hook_provider_allocations(const char *library)
{
	if (is_under_valgrind())
		return;
	if (!free_hook.name) {
		free_hook = (struct import_hook){ strdup(library), "free", free_for_provider, NULL };
		allocate_hook = (struct import_hook){ free_hook.caller, "posix_memalign", allocate_for_provider, NULL };
		pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
	}
	if (free_hook.caller)
		hook_import(&free_hook);
	if (free_hook.original)
		hook_import(&allocate_hook);
}
