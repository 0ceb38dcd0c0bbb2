/* Sums vectors of several sizes over all ranks, and checks every element. */
#include <mpi.h>
#include <stdio.h>

enum { LARGEST = 1 << 18 };

static long element(long rank, long index)
{
	return (rank + 1) * 1000003 * index + rank;
}

int main(int count, char **words)
{
	static long mine[LARGEST], sum[LARGEST];
	long checked = 0;
	int rank, ranks;

	MPI_Init(&count, &words);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int size = 1; size <= LARGEST; size *= 8) {
		for (int index = 0; index < size; index++)
			mine[index] = element(rank, index + size);
		MPI_Allreduce(mine, sum, size, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		for (int index = 0; index < size; index++, checked++) {
			for (int other = 0; other < ranks; other++)
				sum[index] -= element(other, index + size);
			if (sum[index])
				MPI_Abort(MPI_COMM_WORLD, 1);
		}
	}
	printf("rank %d of %d checked %ld elements\n", rank, ranks, checked);
	return MPI_Finalize();
}
