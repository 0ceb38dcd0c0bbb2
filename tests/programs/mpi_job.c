/* Point-to-point, collective and one-sided MPI operations, with every element checked.
 *
 * Each rank prints its host, how many ranks share memory with it, and how many bytes it has received from other hosts
 * by point-to-point messages. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST = 1 << 15, GROWTH = 8, MAX_RANKS = 16, INCREMENTS = 20 };
#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition); \
			MPI_Abort(MPI_COMM_WORLD, 1); \
		} \
	} while (0)

static int rank, ranks;
static long ours[MAX_RANKS * LARGEST], theirs[MAX_RANKS * LARGEST];
static char hosts[MAX_RANKS][MPI_MAX_PROCESSOR_NAME];

static long element(long from, long to, long index)
{
	return (from * MAX_RANKS + to + 1) * 1000003 * (index + 1);
}

static void fill(long *block, int size, int from, int to)
{
	for (int index = 0; index < size; index++)
		block[index] = element(from, to, index + size);
}

static void check(const long *block, int size, int from, int to)
{
	for (int index = 0; index < size; index++)
		CHECK(block[index] == element(from, to, index + size));
}

static long exchange_with_everyone(int size)
{
	long from_other_hosts = 0;

	for (int distance = 1; distance < ranks; distance++) {
		const int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;

		fill(ours, size, rank, to);
		MPI_Sendrecv(ours, size, MPI_LONG, to, 0, theirs, size, MPI_LONG, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		check(theirs, size, from, rank);
		from_other_hosts += strcmp(hosts[from], hosts[rank]) ? size * sizeof(long) : 0;
	}
	return from_other_hosts;
}

static void run_collectives(int size)
{
	fill(ours, size, rank, 0);
	MPI_Bcast(ours, size, MPI_LONG, ranks - 1, MPI_COMM_WORLD);
	check(ours, size, ranks - 1, 0);

	fill(ours, size, rank, 1);
	MPI_Allreduce(ours, theirs, size, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (int index = 0; index < size; index++) {
		for (int other = 0; other < ranks; other++)
			theirs[index] -= element(other, 1, index + size);
		CHECK(!theirs[index]);
	}

	for (int to = 0; to < ranks; to++)
		fill(ours + to * size, size, rank, to);
	MPI_Alltoall(ours, size, MPI_LONG, theirs, size, MPI_LONG, MPI_COMM_WORLD);
	for (int from = 0; from < ranks; from++)
		check(theirs + from * size, size, from, rank);
}

static void put_and_get(void)
{
	const int to = (rank + ranks / 2) % ranks, from = (rank + ranks - ranks / 2) % ranks;
	long *block;
	MPI_Win window;

	MPI_Win_allocate(LARGEST * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &block, &window);
	fill(ours, LARGEST, rank, to);
	MPI_Win_fence(0, window);
	MPI_Put(ours, LARGEST, MPI_LONG, to, 0, LARGEST, MPI_LONG, window);
	MPI_Win_fence(0, window);
	check(block, LARGEST, from, rank);
	MPI_Get(theirs, LARGEST, MPI_LONG, to, 0, LARGEST, MPI_LONG, window);
	MPI_Win_fence(0, window);
	check(theirs, LARGEST, rank, to);
	MPI_Win_free(&window);
}

/* All ranks draw tickets from a counter on rank 0, and race to swap its other word. */
static void run_atomics(void)
{
	enum { COUNTER, WINNER, WORDS };
	const long one = 1, nobody = 0, name = rank + 1, total = ranks * INCREMENTS;
	long *words, ticket, former, sums[WORDS] = { 0 };
	MPI_Win window;

	MPI_Win_allocate(WORDS * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &words, &window);
	MPI_Win_lock_all(0, window);
	words[COUNTER] = words[WINNER] = 0;
	MPI_Win_sync(window);
	MPI_Barrier(MPI_COMM_WORLD);
	for (int round = 0; round < INCREMENTS; round++) {
		MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, COUNTER, MPI_SUM, window);
		MPI_Win_flush(0, window);
		sums[COUNTER] += ticket;
	}
	MPI_Compare_and_swap(&name, &nobody, &former, MPI_LONG, 0, WINNER, window);
	MPI_Win_unlock_all(window);
	sums[WINNER] = former == nobody;
	MPI_Allreduce(MPI_IN_PLACE, sums, WORDS, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	CHECK(sums[COUNTER] == total * (total - 1) / 2 && sums[WINNER] == 1);
	MPI_Win_free(&window);
}

/* The first rank of a node stores a word, and the others load it. */
static void share_memory(MPI_Comm node)
{
	long *word, first_rank = rank;
	MPI_Aint size;
	MPI_Win window;
	int unit;

	MPI_Bcast(&first_rank, 1, MPI_LONG, 0, node);
	MPI_Win_allocate_shared(sizeof(long), sizeof(long), MPI_INFO_NULL, node, &word, &window);
	*word = element(rank, rank, 0);
	MPI_Win_fence(0, window);
	MPI_Win_shared_query(window, 0, &size, &unit, &word);
	CHECK(*word == element(first_rank, first_rank, 0));
	MPI_Win_free(&window);
}

int main(int count, char **words)
{
	long from_other_hosts = 0;
	int length, neighbours;
	MPI_Comm node;

	MPI_Init(&count, &words);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	CHECK(ranks <= MAX_RANKS);
	MPI_Get_processor_name(hosts[rank], &length);
	MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, hosts, sizeof *hosts, MPI_CHAR, MPI_COMM_WORLD);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
	MPI_Comm_size(node, &neighbours);
	share_memory(node);
	MPI_Comm_free(&node);
	for (int size = 1; size <= LARGEST; size *= GROWTH) {
		from_other_hosts += exchange_with_everyone(size);
		run_collectives(size);
	}
	put_and_get();
	run_atomics();
	printf("rank %d is one of %d on %s, and checked %ld bytes from other hosts\n", rank, neighbours, hosts[rank],
	       from_other_hosts);
	return MPI_Finalize();
}
