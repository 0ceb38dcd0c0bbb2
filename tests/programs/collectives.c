/* Allreduce and Alltoall with small and large messages, and with every element checked.
 *
 * Each rank prints its host, how many ranks share memory with it, and how many bytes Alltoall has brought it from other
 * hosts. With a file's name as the argument, the ranks then wait until that file exists, and do it all again. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { LARGEST = 1 << 15, GROWTH = 8, POLL_MICROSECONDS = 20000 };

static int rank, ranks;
static long *ours, *theirs;

static long element(long from, long to, long index)
{
	return (from * ranks + to + 1) * 1000003 * (index + 1);
}

static void expect(long found, long expected)
{
	if (found != expected) {
		fprintf(stderr, "rank %d has wrong data: %ld, expected %ld\n", rank, found, expected);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static void check_allreduce(int size)
{
	for (int index = 0; index < size; index++)
		ours[index] = element(rank, 0, index + size);
	MPI_Allreduce(ours, theirs, size, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (int index = 0; index < size; index++) {
		long sum = 0;

		for (int from = 0; from < ranks; from++)
			sum += element(from, 0, index + size);
		expect(theirs[index], sum);
	}
}

static void check_alltoall(int size)
{
	for (int index = 0; index < ranks * size; index++)
		ours[index] = element(rank, index / size, index % size + size);
	MPI_Alltoall(ours, size, MPI_LONG, theirs, size, MPI_LONG, MPI_COMM_WORLD);
	for (int index = 0; index < ranks * size; index++)
		expect(theirs[index], element(index / size, rank, index % size + size));
}

static void check_all_sizes(const char *host, int neighbours)
{
	long from_other_hosts = 0;

	for (int size = 1; size <= LARGEST; size *= GROWTH) {
		check_alltoall(size);
		check_allreduce(size);
		from_other_hosts += (ranks - neighbours) * size * sizeof(long);
	}
	printf("rank %d is one of %d on %s, and checked %ld bytes from other hosts\n", rank, neighbours, host,
	       from_other_hosts);
	fflush(stdout);
}

int main(int count, char **words)
{
	char host[MPI_MAX_PROCESSOR_NAME];
	int length, neighbours;
	MPI_Comm node;

	MPI_Init(&count, &words);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Get_processor_name(host, &length);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
	MPI_Comm_size(node, &neighbours);
	MPI_Comm_free(&node);
	ours = calloc(ranks * LARGEST, sizeof(long));
	theirs = calloc(ranks * LARGEST, sizeof(long));
	check_all_sizes(host, neighbours);
	if (count > 1) {
		while (access(words[1], F_OK))
			usleep(POLL_MICROSECONDS);
		check_all_sizes(host, neighbours);
	}
	return MPI_Finalize();
}
