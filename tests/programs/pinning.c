/* `pinning NAME [LIBRARY]`: registered memory goes away or changes, and the adapter works on its region. */
#include "ends.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <malloc.h>
#include <sys/ioctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { SIZE = 64 * PAGE, OLD = 'o', NEW = 'n', SENT = 's', ROUNDS = 300, MANY = 10000, HUGE = 1 << 30 };

static struct ibv_mr *local, *region;
static char *mine;
static const char *library;

/* Makes a system call without libc, so that the shim cannot see it. */
static long raw(long number, void *a, long b, long c, long d, long e)
{
#ifdef __x86_64__
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;

	__asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
	return number;
#else
	return ((long (*)(long, ...))dlsym(dlopen("libc.so.6", RTLD_LAZY), "syscall"))(number, a, b, c, d, e, 0);
#endif
}

static char *offer(char *memory)
{
	region = expose(&far, memset(memory, OLD, SIZE), SIZE);
	return memory;
}

static void write_region(void)
{
	memset(mine, SENT, SIZE);
	CHECK(!perform(IBV_WR_RDMA_WRITE, local, 0, region, 0, SIZE));
}

static bool region_holds(char value)
{
	memset(mine, 0, SIZE);
	return !perform(IBV_WR_RDMA_READ, local, 0, region, 0, SIZE) && is_all(mine, SIZE, value);
}

static char *map_again(char *address, size_t size)
{
	return memset(map_pages(address, size, MAP_PRIVATE | MAP_FIXED_NOREPLACE, -1), NEW, size);
}

/* The region still has its own pages, and `size` bytes of new memory at `new` are left alone. */
static void expect_kept(char *new, size_t size)
{
	CHECK(new >= (char *)region->addr && new + size <= (char *)region->addr + SIZE);
	CHECK(region_holds(OLD));
	memset(new, NEW, size);
	write_region();
	CHECK(region_holds(SENT) && is_all(new, size, NEW));
}

static void expect_lost(char *new)
{
	memset(new, NEW, SIZE);
	write_region();
	write_region();
	CHECK(is_all(new, SIZE, NEW));
	CHECK(perform(IBV_WR_RDMA_READ, local, 0, region, 0, SIZE) == IBV_WC_REM_OP_ERR && is_all(mine, SIZE, SENT));
}

static void expect_at(char *place)
{
	CHECK(region_holds(OLD));
	write_region();
	CHECK(is_all(place, SIZE, SENT));
}

static char *inner_page(char *memory)
{
	return (char *)(((uintptr_t)memory + SIZE - 2 * PAGE) & -PAGE);
}

static int new_file(void)
{
	const int fd = memfd_create("file", 0);

	CHECK(!ftruncate(fd, SIZE));
	return fd;
}

static int count_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	int lines = 0;

	for (int letter; (letter = getc(maps)) != EOF;)
		lines += letter == '\n';
	fclose(maps);
	return lines;
}

static void unmap_all(void)
{
	char *memory = offer(new_pages(SIZE));

	CHECK(!munmap(memory, SIZE));
	expect_kept(map_again(memory, SIZE), SIZE);
}

static void unmap_a_part(void)
{
	char *memory = offer(new_pages(SIZE));

	CHECK(!munmap(memory + PAGE, PAGE));
	expect_kept(map_again(memory + PAGE, PAGE), PAGE);
	CHECK(is_all(memory, PAGE, SENT) && is_all(memory + 2 * PAGE, SIZE - 2 * PAGE, SENT));
}

static void unmap_through_syscall(void)
{
	char *memory = offer(new_pages(SIZE));

	CHECK(!syscall(SYS_munmap, memory, SIZE));
	expect_kept(map_again(memory, SIZE), SIZE);
}

static void map_a_file_over_it(void)
{
	expect_kept(map_pages(offer(new_pages(SIZE)), SIZE, MAP_SHARED | MAP_FIXED, new_file()), SIZE);
}

static void discard(void)
{
	char *memory = offer(new_pages(SIZE));

	CHECK(!madvise(memory, SIZE, MADV_DONTNEED) && is_all(memory, SIZE, 0));
	expect_kept(memory, SIZE);
}

static void free_with_a_receive_posted(void)
{
	char *memory = offer(malloc(SIZE)), *page = inner_page(memory);

	post_receive(region, 0, SIZE);
	free(memory);
	map_again(page, PAGE);
	memset(mine, OLD, SIZE);
	CHECK(!perform(IBV_WR_SEND, local, 0, NULL, 0, SIZE) && !completion(&far) && is_all(page, PAGE, NEW));
	expect_kept(page, PAGE);
}

static void shrink_by_realloc(void)
{
	char *memory = offer(malloc(SIZE)), *page = inner_page(memory);

	CHECK(realloc(memory, SIZE / 2) == memory);
	expect_kept(map_again(page, PAGE), PAGE);
}

/* The allocator's own records are in the rest of the block, so we use only its last pages. */
static void *free_the_top_of_a_heap(void *unused)
{
	char *volatile room = malloc(PAGE), *block;

	CHECK(mallopt(M_MMAP_THRESHOLD, 64 * SIZE) && mallopt(M_TRIM_THRESHOLD, PAGE) && (block = malloc(4 * SIZE)));
	free(room); /* for what libibverbs allocates, which must not come after the block */
	offer(block + 3 * SIZE);
	free(block);
	CHECK((room = malloc(5 * SIZE)) <= block);
	expect_kept(region->addr, SIZE);
	return unused;
}

static void shrink_the_heap(void)
{
	free_the_top_of_a_heap(NULL);
}

static void shrink_a_threads_heap(void)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, free_the_top_of_a_heap, NULL) && !pthread_join(thread, NULL));
}

static void lower_the_break(void)
{
	char *start = sbrk(SIZE + PAGE), *memory = offer(start + PAGE);

	CHECK(!brk(start) && sbrk(SIZE + PAGE) == start);
	expect_kept(memory, SIZE);
}

static void *offer_the_stack(void *unused)
{
	char *deep = alloca(4 * SIZE);

	offer(deep);
	return unused;
}

static void end_the_thread(void)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, offer_the_stack, NULL) && !pthread_join(thread, NULL));
	expect_kept(region->addr, SIZE);
}

static char *attach(char *address, int flags)
{
	const int segment = shmget(IPC_PRIVATE, SIZE, 0600);
	char *memory = shmat(segment, address, flags);

	CHECK(memory != (char *)-1 && !shmctl(segment, IPC_RMID, NULL));
	return memory;
}

static void detach_a_segment(void)
{
	char *memory = offer(attach(NULL, 0));

	CHECK(!shmdt(memory));
	expect_kept(map_again(memory, SIZE), SIZE);
}

static void detach_the_rest_of_a_segment(void)
{
	char *memory = offer(attach(NULL, 0));

	CHECK(!munmap(memory, PAGE) && !shmdt(memory));
	expect_kept(map_again(memory, SIZE), SIZE);
}

static void detach_a_segment_with_two_regions(void)
{
	char *memory = offer(attach(NULL, 0));

	expose(&far, memory + PAGE, PAGE);
	CHECK(!shmdt(memory));
	expect_kept(map_again(memory, SIZE), SIZE);
}

/* The call fails, but only after it has protected the pages before the hole. `read` then cannot store to them. */
static void protect_up_to_a_hole(void)
{
	const int zeros = open("/dev/zero", O_RDONLY);
	char *memory = offer(map_pages(NULL, SIZE + PAGE, MAP_SHARED, -1));

	CHECK(!munmap(memory + SIZE, PAGE) && mprotect(memory, SIZE + PAGE, PROT_READ) && errno == ENOMEM);
	CHECK(read(zeros, memory, 1) < 0 && errno == EFAULT);
	expect_at(memory);
}

static void attach_a_segment_over_it(void)
{
	expect_kept(attach(offer(new_pages(SIZE)), SHM_REMAP), SIZE);
}

static void remap_over_it(void)
{
	char *memory = offer(new_pages(SIZE));

	expect_kept(mremap(new_pages(SIZE), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, memory), SIZE);
}

static void unmap_one_of_two_views(void)
{
	const int file = new_file();

	CHECK(!munmap(offer(map_pages(NULL, SIZE, MAP_SHARED, file)), SIZE));
	expect_at(map_pages(NULL, SIZE, MAP_SHARED, file));
}

static void overlap_regions(void)
{
	char *memory = offer(new_pages(SIZE));
	struct ibv_mr *other = expose(&far, memory + PAGE + 1, PAGE);

	CHECK(!munmap(memory, SIZE));
	write_region();
	CHECK(!ibv_dereg_mr(region));
	memset(mine, 0, PAGE);
	CHECK(!perform(IBV_WR_RDMA_READ, local, 0, other, 0, PAGE) && is_all(mine, PAGE, SENT));
}

static void unmap_among_many_regions(void)
{
	char *pool = new_pages(2 * MANY * PAGE);

	for (int index = 0; index < MANY; index++)
		expose(&far, pool + 2 * index * PAGE, 1);
	unmap_all();
}

static void never_deregister(void)
{
	char *pool = new_pages(2 * MANY * PAGE), *memory;

	for (int index = 0; index < MANY; index++)
		expose(&far, pool + 2 * index * PAGE, 1);
	CHECK(!munmap(pool, 2 * MANY * PAGE) && count_mappings() < MANY);
	CHECK(!munmap(memory = offer(new_pages(SIZE)), SIZE));
	expect_lost(map_again(memory, SIZE));
}

static void punch_a_hole(void)
{
	char *memory = offer(map_pages(NULL, SIZE, MAP_SHARED, new_file()));

	CHECK(!madvise(memory, SIZE, MADV_REMOVE));
	expect_lost(memory);
}

static void unload_a_library(void)
{
	void *loaded = dlopen(library, RTLD_NOW);
	char *memory = offer(dlsym(loaded, "buffer"));

	CHECK(!dlclose(loaded));
	expect_lost(map_again(memory, SIZE));
}

static void raw_unmap(void)
{
	char *memory = offer(new_pages(SIZE));

	CHECK(!raw(SYS_munmap, memory, SIZE, 0, 0, 0));
	expect_lost(map_again(memory, SIZE));
}

static void raw_map_over_it(void)
{
	char *memory = offer(new_pages(SIZE));

	expect_lost((char *)raw(SYS_mmap, memory, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, new_file()));
}

static void raw_discard(void)
{
	char *memory = offer(new_pages(SIZE));

	CHECK(!raw(SYS_madvise, memory, SIZE, MADV_DONTNEED, 0, 0));
	expect_lost(memory);
}

static void raw_remap(void)
{
	char *memory = offer(new_pages(SIZE)), *target = new_pages(SIZE);

	CHECK(raw(SYS_mremap, memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, (long)target) == (long)target);
	map_again(memory, SIZE);
	expect_at(target);
	CHECK(is_all(memory, SIZE, NEW));
}

static void remap(void)
{
	char *memory = offer(new_pages(SIZE)), *target = new_pages(2 * SIZE);

	CHECK(mremap(memory, SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
	map_again(memory, SIZE);
	expect_at(target);
	CHECK(is_all(memory, SIZE, NEW) && is_all(target + SIZE, SIZE, 0));
}

static void grow_a_partly_registered_mapping(void)
{
	char *memory = new_pages(4 * SIZE), *moved;

	offer(memory + SIZE);
	CHECK(!munmap(memory + 3 * SIZE, SIZE) && mremap(memory, 3 * SIZE, 4 * SIZE, 0) == memory);
	CHECK(mremap(memory, 4 * SIZE, HUGE, 0) == MAP_FAILED && errno == ENOMEM);
	CHECK((moved = mremap(memory, 4 * SIZE, HUGE, MREMAP_MAYMOVE)) != MAP_FAILED && moved != memory);
	expect_at(moved + SIZE);
}

static void grow_by_realloc(void)
{
	expect_at(realloc(offer(malloc(SIZE)), HUGE));
}

static void protect(char *memory)
{
	CHECK(!mprotect(offer(memory), SIZE, PROT_READ));
	expect_at(memory);
	CHECK(!mprotect(memory, SIZE, PROT_NONE) && region_holds(SENT));
	CHECK(!perform(IBV_WR_ATOMIC_FETCH_AND_ADD, local, 0, region, 0, sizeof(uint64_t)));
	CHECK(!mprotect(memory, SIZE, PROT_READ) && *memory == SENT - 1);
}

static void protect_private_memory(void)
{
	protect(new_pages(SIZE));
}

static void protect_shared_memory(void)
{
	protect(map_pages(NULL, SIZE, MAP_SHARED, new_file()));
}

static void fail_to_replace_it(void)
{
	char *memory = offer(new_pages(SIZE));

	CHECK(mmap(memory, SIZE, PROT_READ, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EBADF);
	CHECK(munmap(memory + 1, PAGE) && errno == EINVAL && is_all(memory, SIZE, OLD));
	expect_at(memory);
}

static void give_harmless_advice(void)
{
	char *shared = offer(map_pages(NULL, SIZE, MAP_SHARED, -1)), *private;

	CHECK(!madvise(shared, SIZE, MADV_DONTNEED));
	expect_at(shared);
	CHECK(!madvise(private = offer(new_pages(SIZE)), SIZE, MADV_FREE));
	expect_at(private);
}

/* A registration cache counts on this: the pages stay, so the next block there is registered already. */
static void free_a_small_block(void)
{
	char *block;

	CHECK(mallopt(M_MMAP_THRESHOLD, 64 * SIZE) && mallopt(M_TRIM_THRESHOLD, HUGE));
	free(block = offer(malloc(SIZE)));
	CHECK(malloc(SIZE) == block);
	expect_at(memset(block, OLD, SIZE));
}

static void deregister_late(void)
{
	const int before = count_mappings();

	for (int round = 0; round < ROUNDS; round++)
		CHECK(!munmap(offer(new_pages(SIZE)), SIZE) && !ibv_dereg_mr(region));
	CHECK(count_mappings() == before);
	expect_at(offer(new_pages(SIZE)));
}

static void use_a_userfaultfd_too(void)
{
	char *memory = offer(new_pages(SIZE));
	const int own = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);

	CHECK(!ioctl(own, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }));
	CHECK(!ioctl(own, UFFDIO_REGISTER,
		     &(struct uffdio_register){ { (uintptr_t)memory, SIZE }, UFFDIO_REGISTER_MODE_MISSING }));
	expect_at(memory);
}

static void follow_the_address_on_demand(void)
{
	char *memory = new_pages(SIZE);

	CHECK(region = ibv_reg_mr(far.pd, memory, SIZE, EVERYTHING | IBV_ACCESS_ON_DEMAND));
	expect_at(memset(map_pages(memory, SIZE, MAP_PRIVATE | MAP_FIXED, -1), OLD, SIZE));
	CHECK(!mprotect(memory, SIZE, PROT_READ));
	CHECK(perform(IBV_WR_RDMA_WRITE, local, 0, region, 0, SIZE) == IBV_WC_REM_OP_ERR);
}

static void refuse_what_linux_cannot_pin(void)
{
	char *longer = map_pages(NULL, 2 * SIZE, MAP_SHARED, new_file()), *holed = new_pages(3 * PAGE);

	CHECK(!ibv_reg_mr(far.pd, longer, SIZE + 1, 0) && errno == EFAULT && ibv_reg_mr(far.pd, longer, SIZE, 0));
	CHECK(!munmap(holed + PAGE, PAGE) && !ibv_reg_mr(far.pd, holed, 3 * PAGE, 0) && errno == EFAULT);
	CHECK(!mprotect(holed, PAGE, PROT_READ) && !ibv_reg_mr(far.pd, holed, 1, EVERYTHING) && errno == EFAULT);
	CHECK(!mprotect(holed, PAGE, PROT_WRITE) && ibv_reg_mr(far.pd, holed, 1, EVERYTHING));
	CHECK(ibv_reg_mr(far.pd, map_pages(NULL, HUGE, MAP_PRIVATE | MAP_NORESERVE, -1), HUGE, EVERYTHING));
}

static atomic_bool is_over;

static void *map_and_look(void *unused)
{
	while (!is_over) {
		char *fresh = new_pages(SIZE);

		sched_yield();
		CHECK(is_all(fresh, SIZE, 0) && !munmap(fresh, SIZE));
	}
	return unused;
}

/* Each page gets a WRITE of its own, so some are under way when the memory moves or goes. */
static void change_it_during_dma(void)
{
	pthread_t neighbour;

	CHECK(!pthread_create(&neighbour, NULL, map_and_look, NULL));
	for (int round = 0; round < ROUNDS; round++) {
		char *memory = offer(new_pages(SIZE));

		memset(mine, SENT, SIZE);
		for (int at = 0; at < SIZE; at += PAGE) {
			post(IBV_WR_RDMA_WRITE, local, at, region, at, PAGE, at + PAGE == SIZE ? IBV_SEND_SIGNALED : 0);
			if (at == round * PAGE % SIZE)
				CHECK((memory = mremap(memory, SIZE, HUGE, MREMAP_MAYMOVE)) != MAP_FAILED);
		}
		CHECK(!completion(&near) && is_all(memory, SIZE, SENT) && !ibv_dereg_mr(region) && !munmap(memory, HUGE));
	}
	is_over = true;
	pthread_join(neighbour, NULL);
}

int main(int count, char **words)
{
	const struct scenario scenarios[] = {
		SCENARIO(unmap_all), SCENARIO(unmap_a_part), SCENARIO(unmap_through_syscall),
		SCENARIO(map_a_file_over_it), SCENARIO(discard), SCENARIO(free_with_a_receive_posted),
		SCENARIO(shrink_by_realloc), SCENARIO(shrink_the_heap), SCENARIO(shrink_a_threads_heap),
		SCENARIO(lower_the_break), SCENARIO(end_the_thread), SCENARIO(detach_a_segment),
		SCENARIO(protect_up_to_a_hole),
		SCENARIO(detach_the_rest_of_a_segment), SCENARIO(detach_a_segment_with_two_regions),
		SCENARIO(attach_a_segment_over_it), SCENARIO(remap_over_it), SCENARIO(unmap_one_of_two_views),
		SCENARIO(overlap_regions), SCENARIO(unmap_among_many_regions), SCENARIO(punch_a_hole),
		SCENARIO(unload_a_library), SCENARIO(raw_unmap), SCENARIO(raw_map_over_it), SCENARIO(raw_discard),
		SCENARIO(raw_remap), SCENARIO(remap), SCENARIO(grow_a_partly_registered_mapping),
		SCENARIO(grow_by_realloc), SCENARIO(protect_private_memory), SCENARIO(protect_shared_memory),
		SCENARIO(fail_to_replace_it), SCENARIO(give_harmless_advice), SCENARIO(free_a_small_block),
		SCENARIO(deregister_late), SCENARIO(use_a_userfaultfd_too), SCENARIO(follow_the_address_on_demand),
		SCENARIO(refuse_what_linux_cannot_pin), SCENARIO(change_it_during_dma), SCENARIO(never_deregister),
	};

	library = words[count - 1];
	open_ends();
	local = expose(&near, mine = new_pages(SIZE), SIZE);
	return run_scenario(scenarios, COUNT(scenarios), words[1]);
}
