/* `order NAME SECONDS`: what a processor sees while an adapter works. Prints how often it saw a new value. */
#include "ends.h"

#include <sched.h>

enum { WORD = 8, WORDS = PAGE / WORD, SIZE = 4 * PAGE, BURST = 16, LOOKS = 200, SHIFTS = 8 };

static struct ibv_mr *local, *remote;
static uint64_t *mine;
static volatile uint64_t *theirs, *volatile watched;
static atomic_bool is_over;
static atomic_long sightings;
static time_t deadline;
static pthread_t thread;

/* The test keeps the fabric and the main thread on one processor, and this thread runs on all the others. */
static void start(void *(*work)(void *))
{
	cpu_set_t ours, others;

	CHECK(!sched_getaffinity(0, sizeof ours, &ours) && !pthread_create(&thread, NULL, work, NULL));
	memset(&others, 0xff, sizeof others);
	CPU_XOR(&others, &others, &ours);
	pthread_setaffinity_np(thread, sizeof others, &others);
}

static bool goes_on(void)
{
	return time(NULL) < deadline || (!sightings && time(NULL) < deadline + PATIENCE);
}

static void *trust_the_last_word(void *unused)
{
	for (uint64_t seen = 0; !is_over;) {
		const uint64_t flag = watched[WORDS - 1];

		for (int word = WORDS - 2; flag > seen && word >= 0; word--)
			CHECK(watched[word] >= flag);
		sightings += flag > seen;
		seen = flag;
	}
	return unused;
}

/* The values stay below 256, so that a word which is stored byte by byte still has only old and new values. */
static void stream_rounds(volatile uint64_t *source, volatile uint64_t *target, void (*transfer)(void))
{
	watched = target;
	while (goes_on()) {
		memset((void *)target, 0, PAGE);
		is_over = false;
		start(trust_the_last_word);
		for (uint64_t round = 1; round <= UINT8_MAX; round++) {
			for (int word = 0; word < WORDS; word++)
				source[word] = round;
			transfer();
		}
		is_over = true;
		pthread_join(thread, NULL);
	}
}

static void write_whole(void)
{
	CHECK(!perform(IBV_WR_RDMA_WRITE, local, 0, remote, 0, PAGE));
}

static void write_then_flag(void)
{
	struct ibv_sge parts[] = { { (uintptr_t)mine, PAGE - WORD, local->lkey },
				   { (uintptr_t)&mine[WORDS - 1], WORD, local->lkey } };
	struct ibv_send_wr *bad, flag = { .sg_list = &parts[1], .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					  .send_flags = IBV_SEND_SIGNALED,
					  .wr.rdma = { (uintptr_t)&theirs[WORDS - 1], remote->rkey } };
	struct ibv_send_wr data = { .next = &flag, .sg_list = parts, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
				    .wr.rdma = { (uintptr_t)theirs, remote->rkey } };

	CHECK(!ibv_post_send(near.qp, &data, &bad) && !completion(&near));
}

static void send_whole(void)
{
	post_receive(remote, 0, PAGE);
	CHECK(!perform(IBV_WR_SEND, local, 0, NULL, 0, PAGE) && !completion(&far));
	CHECK(!memcmp((void *)theirs, mine, PAGE));
}

static void read_whole(void)
{
	CHECK(!perform(IBV_WR_RDMA_READ, local, 0, remote, 0, PAGE));
}

static void last_word_of_a_write(void)
{
	stream_rounds(mine, theirs, write_whole);
}

static void flag_after_a_write(void)
{
	stream_rounds(mine, theirs, write_then_flag);
}

static void last_word_of_a_send(void)
{
	stream_rounds(mine, theirs, send_whole);
}

static void last_word_of_a_read(void)
{
	stream_rounds(theirs, mine, read_whole);
}

static void *flip(void *unused)
{
	while (!is_over) {
		volatile uint64_t *word = watched;

		*word = 0;
		*word = UINT64_MAX;
	}
	return unused;
}

/* Whether a copy tears depends on where both its ends lie, so we try many places, and neighbours in one batch. */
static void read_a_busy_word(void)
{
	watched = theirs;
	start(flip);
	for (size_t round = 0, previous = 0; goes_on(); round++) {
		const size_t word = round / SHIFTS % (WORDS - 1) + 1, last = round / LOOKS % 2 ? WORDS - 1 : word;

		watched = &theirs[last];
		for (int index = 0; index < BURST; index++)
			post(IBV_WR_RDMA_READ, local, index * WORD, remote, (last - !(index % 2)) * WORD, WORD,
			     index == BURST - 1 ? IBV_SEND_SIGNALED : 0);
		CHECK(!completion(&near));
		for (int index = 0; index < BURST; index++) {
			CHECK(mine[index] == 0 || mine[index] == UINT64_MAX);
			sightings += index % 2 && mine[index] != previous;
			previous = index % 2 ? mine[index] : previous;
		}
	}
	is_over = true;
	pthread_join(thread, NULL);
}

static void *count_alone(void *unused)
{
	for (uint64_t count = 1; !is_over; count++) {
		*theirs = count;
		for (int look = 0; look < LOOKS; look++)
			CHECK(*theirs == count);
	}
	return unused;
}

static void fail_to_swap(void)
{
	start(count_alone);
	for (uint64_t previous = 0; goes_on(); previous = *mine) {
		CHECK(!perform(IBV_WR_ATOMIC_CMP_AND_SWP, local, 0, remote, 0, WORD));
		sightings += *mine != previous;
	}
	is_over = true;
	pthread_join(thread, NULL);
}

int main(int count, char **words)
{
	const struct scenario scenarios[] = { SCENARIO(last_word_of_a_write), SCENARIO(flag_after_a_write),
					      SCENARIO(last_word_of_a_send),  SCENARIO(last_word_of_a_read),
					      SCENARIO(read_a_busy_word),     SCENARIO(fail_to_swap) };

	CHECK(count == 3);
	open_ends();
	local = expose(&near, mine = (uint64_t *)new_pages(SIZE), SIZE);
	remote = expose(&far, (void *)(theirs = (uint64_t *)new_pages(SIZE)), SIZE);
	deadline = time(NULL) + atoi(words[2]);
	CHECK(!run_scenario(scenarios, COUNT(scenarios), words[1]));
	printf("%ld\n", (long)sightings);
}
