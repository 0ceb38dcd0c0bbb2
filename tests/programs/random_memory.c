/* `random_memory SEED COUNT`: makes COUNT random sequences of memory calls around registered regions.
 *
 * The model is what Linux does. Each mapped page stands for a "frame" of physical memory, and a region keeps the frames
 * that it had when it was registered. After each call, the processor and the adapter must both see the model's bytes.
 * Most calls are made while a WRITE is under way. */
#include "ends.h"

#include <malloc.h>
#include <sys/shm.h>
#include <sys/stat.h>

/* AddressSanitizer replaces malloc and its kin. These are libc's own, which return pages to the kernel. */
void *__libc_realloc(void *block, size_t size);
void __libc_free(void *block);
int __libc_mallopt(int parameter, int value);

enum { STEPS = 60, REGIONS = 4, LONGEST = 8, ARENA_PAGES = 32, SEGMENT_PAGES = 4, BLOCK_PAGES = 64 };
enum { MOST_PAGES = 4 * BLOCK_PAGES, MOST_FRAMES = STEPS * 2 * BLOCK_PAGES, WRITABLE = PROT_READ | PROT_WRITE };
enum { SEGMENT = 1, BLOCK, HEAP, FIRST_MAPPING };
/* The arena is far from what mmap chooses, so nothing else comes into its holes. The shim keeps pages above it. */
#define ARENA ((char *)0x180000000000)
#define KEPT_PAGES_START (1UL << 45)
#define OUTCOME "the call has another outcome than in the model"

struct page {
	char *address, *frame;
	int mapping, protection;
	bool is_shared;
};
static struct page pages[MOST_PAGES];
static struct region {
	struct ibv_mr *mr;
	char *frames[LONGEST];
} regions[REGIONS];
static char frames[MOST_FRAMES][PAGE], buffer[LONGEST * PAGE];
static int page_count, frame_count, mapping_count, segment, step;
static char *attached, *block, *heap;
static size_t block_size, verified;
static struct ibv_mr *local;
static bool is_writing;
static unsigned seed;
static const char *action;

static size_t below(size_t limit)
{
	return random() % limit;
}

static void expect(bool holds, const char *complaint)
{
	if (!holds) {
		fprintf(stderr, "seed %u, step %d, %s: %s (%m)\n", seed, step, action, complaint);
		_exit(1);
	}
}

/* The model */

#define FOR_PAGES_IN(page, start, size) \
	for (struct page *page = pages + page_count; page-- > pages;) \
		if ((size_t)(page->address - (start)) < (size))

static struct page *page_at(char *address)
{
	FOR_PAGES_IN(page, address, PAGE)
		return page;
	return NULL;
}

static size_t mapped_in(char *start, size_t size)
{
	size_t found = 0;

	FOR_PAGES_IN(page, start, size)
		found += PAGE;
	return found;
}

static char *new_frame(void)
{
	CHECK(frame_count < MOST_FRAMES);
	return memset(frames[frame_count++], 0, PAGE);
}

static void remove_pages(char *start, size_t size)
{
	FOR_PAGES_IN(page, start, size)
		*page = pages[--page_count];
}

static void add_pages(char *start, size_t size, int mapping, int protection, bool is_shared)
{
	remove_pages(start, size);
	for (size_t index = 0; index < size / PAGE; index++) {
		char *frame = mapping == SEGMENT ? frames[index] : new_frame();

		CHECK(page_count < MOST_PAGES);
		pages[page_count++] = (struct page){ start + index * PAGE, frame, mapping, protection, is_shared };
	}
}

static void remap_pages(char *from, size_t size, char *to, size_t new_size, int mapping)
{
	const struct page first = *page_at(from);

	if (new_size < size)
		remove_pages(from + new_size, size - new_size);
	if (to != from)
		remove_pages(to, new_size);
	FOR_PAGES_IN(page, from, size) {
		page->address += to - from;
		page->mapping = mapping;
	}
	if (new_size > size)
		add_pages(to + size, new_size - size, mapping, first.protection, first.is_shared);
}

static char *byte_of(struct region *region, size_t offset)
{
	offset += (uintptr_t)region->mr->addr % PAGE;
	return region->frames[offset / PAGE] + offset % PAGE;
}

/* The adapter */

static void begin_write(struct region *region)
{
	const size_t start = below(region->mr->length), size = 1 + below(region->mr->length - start), salt = random();

	for (size_t at = 0; at < size; at++)
		*byte_of(region, start + at) = buffer[at] = salt + at / 3;
	post(IBV_WR_RDMA_WRITE, local, 0, region->mr, start, size, IBV_SEND_SIGNALED);
	is_writing = true;
}

static void finish_write(void)
{
	expect(!is_writing || !completion(&near), "a WRITE has failed");
	is_writing = false;
}

static void check_region(struct region *region)
{
	expect(!perform(IBV_WR_RDMA_READ, local, 0, region->mr, 0, region->mr->length), "a READ has failed");
	for (size_t at = 0; at < region->mr->length; at++)
		expect(buffer[at] == *byte_of(region, at), "a region differs from the model");
	verified += region->mr->length;
}

static void deregister(struct region *region)
{
	finish_write();
	if (region->mr) {
		check_region(region);
		CHECK(!ibv_dereg_mr(region->mr));
	}
	region->mr = NULL;
}

/* The actions. Each gets some whole pages of the arena, which need not be mapped. */

static void register_pages(char *start, size_t size)
{
	struct region *region = &regions[below(REGIONS)];
	size_t length = 0, offset = below(2) * below(PAGE / 2);

	deregister(region);
	start = page_count && below(2) ? pages[below(page_count)].address : start;
	for (struct page *page; length < size && (page = page_at(start + length)) && page->protection == WRITABLE;) {
		region->frames[length / PAGE] = page->frame;
		length += PAGE;
	}
	if (length)
		region->mr = expose(&far, start + offset, length - offset - below(2) * below(PAGE / 2));
	else
		expect(!ibv_reg_mr(far.pd, start, size, EVERYTHING), OUTCOME);
}

static void store(char *start, size_t size)
{
	finish_write();
	FOR_PAGES_IN(page, start, size)
		if (page->protection == WRITABLE)
			memset(page->address, *(char *)memset(page->frame, random(), PAGE), PAGE);
}

static void map(char *start, size_t size)
{
	const bool is_shared = !below(4);

	map_pages(start, size, MAP_FIXED | (is_shared ? MAP_SHARED : MAP_PRIVATE), -1);
	add_pages(start, size, mapping_count++, WRITABLE, is_shared);
}

static void unmap(char *start, size_t size)
{
	expect(!munmap(start, size - below(PAGE)), OUTCOME);
	remove_pages(start, size);
}

/* mprotect stops at the first hole. */
static void protect(char *start, size_t size)
{
	const int protection = (int[]){ PROT_NONE, PROT_READ, WRITABLE, WRITABLE }[below(4)];
	size_t done = 0;

	for (; done < size && page_at(start + done); done += PAGE)
		page_at(start + done)->protection = protection;
	expect(!mprotect(start, size, protection) == (done == size), OUTCOME);
}

/* madvise goes on after a hole. */
static void discard(char *start, size_t size)
{
	expect(!madvise(start, size, MADV_DONTNEED) == (mapped_in(start, size) == size), OUTCOME);
	FOR_PAGES_IN(page, start, size)
		page->frame = page->is_shared ? page->frame : new_frame();
}

/* The kernel may take such pages until the next store to them. */
static void free_lazily(char *start, size_t size)
{
	FOR_PAGES_IN(page, start, size)
		if (page->protection != WRITABLE)
			return;
	madvise(start, size, MADV_FREE);
	store(start, size);
}

/* One mremap takes pages of one mapping. Shared memory cannot grow, and `detach` finds a segment by its address. */
static void remap(char *start, size_t size)
{
	const struct page *found = page_at(start), first = found ? *found : (struct page){ .mapping = SEGMENT };
	const int flags = below(2) ? MREMAP_MAYMOVE | MREMAP_FIXED : 0;
	char *to = ARENA + below(ARENA_PAGES) * PAGE, *moved;
	size_t length = 0, new_size;
	bool is_possible;

	if (first.mapping == SEGMENT)
		return;
	while (length < size && (found = page_at(start + length)) && found->mapping == first.mapping &&
	       found->protection == first.protection)
		length += PAGE;
	new_size = (1 + below(first.is_shared ? length / PAGE : LONGEST)) * PAGE;
	if (flags) {
		is_possible = to + new_size <= start || start + length <= to;
	} else {
		to = start;
		is_possible = new_size <= length || !mapped_in(start + length, new_size - length);
	}
	moved = mremap(start, length, new_size, flags, to);
	/* Linux cannot always join a mapping that was once split. It may refuse only after it has unmapped something. */
	if (moved == MAP_FAILED && errno == EFAULT && length > PAGE) {
		unmap(start, length);
		unmap(to, new_size);
		return;
	}
	expect(moved == (is_possible ? to : MAP_FAILED), OUTCOME);
	if (is_possible)
		remap_pages(start, length, to, new_size, mapping_count++);
}

static void fail(char *start, size_t size)
{
	expect(mmap(start, size, WRITABLE, MAP_FIXED | MAP_PRIVATE, -1, 0) == MAP_FAILED && errno == EBADF, OUTCOME);
	expect(munmap(start + 1, size) && madvise(start + 1, size, MADV_DONTNEED) && errno == EINVAL, OUTCOME);
}

static void detach(void)
{
	const int before = page_count;

	FOR_PAGES_IN(page, attached, SEGMENT_PAGES * PAGE)
		if (page->mapping == SEGMENT)
			remove_pages(page->address, PAGE);
	expect(!shmdt(attached) == (page_count < before), OUTCOME);
	attached = NULL;
}

static void attach_or_detach(char *start, size_t size)
{
	if (attached)
		return detach();
	expect((attached = shmat(segment, start, SHM_REMAP)) == start, OUTCOME);
	add_pages(start, SEGMENT_PAGES * PAGE, SEGMENT, WRITABLE, true);
}

/* A large block is a mapping of its own. The model leaves out its first page, which has malloc's header. */
static char *pages_of(char *large)
{
	return large + -(uintptr_t)large % PAGE;
}

static void free_block(void)
{
	remove_pages(pages_of(block), block_size);
	__libc_free(block);
	block = NULL;
	block_size = 0;
}

static void resize_block(char *start, size_t size)
{
	char *old = block;

	if (block && !below(3))
		return free_block();
	size = (BLOCK_PAGES + below(BLOCK_PAGES)) * PAGE;
	CHECK(block = __libc_realloc(old, size));
	if (old)
		remap_pages(pages_of(old), block_size, pages_of(block), size, BLOCK);
	else
		add_pages(pages_of(block), size, BLOCK, WRITABLE, false);
	block_size = size;
}

/* Only the top of the heap is ours to give back, and malloc may have put something above our pages. */
static void move_break(char *start, size_t size)
{
	char *end = pages_of(sbrk(0));

	if (!page_at(end - PAGE))
		heap = end;
	start = heap + size - PAGE;
	expect(!brk(start), OUTCOME);
	if (start < end)
		remove_pages(start, end - start);
	else
		add_pages(end, start - end, HEAP, WRITABLE, false);
}

#define ACTION(name) { #name, name }
static const struct {
	const char *name;
	void (*run)(char *start, size_t size);
} ACTIONS[] = { ACTION(register_pages), ACTION(register_pages), ACTION(register_pages), ACTION(store), ACTION(map),
		ACTION(map), ACTION(unmap), ACTION(protect), ACTION(discard), ACTION(free_lazily), ACTION(remap),
		ACTION(remap), ACTION(fail), ACTION(attach_or_detach), ACTION(resize_block), ACTION(move_break) };

static void take_step(void)
{
	struct region *region = &regions[below(REGIONS)];
	const size_t chosen = below(COUNT(ACTIONS)), size = (1 + below(LONGEST)) * PAGE;

	action = ACTIONS[chosen].name;
	if (region->mr)
		begin_write(region);
	ACTIONS[chosen].run(ARENA + below(ARENA_PAGES) * PAGE, size);
	finish_write();
	for (struct page *page = pages; page < pages + page_count; page++)
		expect(!page->protection || !memcmp(page->address, page->frame, PAGE), "a page differs from the model");
	if ((region = &regions[below(REGIONS)])->mr)
		check_region(region);
}

static int kept_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	unsigned long start;
	int count = 0;

	while (fscanf(maps, "%lx%*[^\n]", &start) == 1)
		count += start / KEPT_PAGES_START == 1;
	fclose(maps);
	return count;
}

static void run_sequence(void)
{
	const int kept_before = kept_mappings();

	srandom(seed);
	frame_count = SEGMENT_PAGES;
	mapping_count = FIRST_MAPPING;
	map(ARENA, ARENA_PAGES * PAGE);
	for (step = 0; step < STEPS; step++)
		take_step();
	action = "the end";
	if (attached)
		detach();
	free_block();
	unmap(ARENA, (ARENA_PAGES + LONGEST) * PAGE);
	if (page_at(pages_of(sbrk(0)) - PAGE))
		move_break(NULL, PAGE);
	page_count = 0;
	for (struct region *region = regions; region < regions + REGIONS; region++)
		deregister(region);
	expect(kept_mappings() == kept_before, "kept pages have outlasted their regions");
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	CHECK(__libc_mallopt(M_MMAP_THRESHOLD, BLOCK_PAGES * PAGE / 2) && __libc_mallopt(M_TOP_PAD, 0));
	open_ends();
	local = expose(&near, buffer, sizeof buffer);
	/* A segment that is marked for removal ends with this process, and can be attached again until then. */
	segment = shmget(IPC_PRIVATE, SEGMENT_PAGES * PAGE, S_IRWXU);
	CHECK(shmat(segment, NULL, 0) != MAP_FAILED && !shmctl(segment, IPC_RMID, NULL));
	seed = atol(argv[1]);
	for (int left = atoi(argv[2]); left > 0; left--, seed++)
		run_sequence();
	printf("verified %zu bytes\n", verified);
	return 0;
}
