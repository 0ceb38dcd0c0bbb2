/* `objects WORK [COUNT]` makes and destroys verbs objects, and prints how many microseconds that takes.
 *
 *   registration COUNT  registers and deregisters a page, beside COUNT idle QPs
 *   qp_life             creates a QP, takes it to RTS and destroys it
 *   crowd COUNT         makes COUNT connected QPs and destroys them, then makes them again and exits
 *   longest_write       sends a WRITE each millisecond until its input ends, and prints the longest time for one */
#include "../../tests/programs/ends.h"

#include <poll.h>

enum { REPEATS = 2000, SHALLOW = 4, SMALL = 64 };

static double microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static struct ibv_qp *connected_qp(void)
{
	struct ibv_qp_init_attr init = { .send_cq = near.cq, .recv_cq = near.cq, .cap = { SHALLOW, SHALLOW, 1, 1 },
					 .qp_type = IBV_QPT_RC };
	static int lid;
	struct end end = near;

	lid = lid ? lid : lid_of(&near);
	CHECK(end.qp = ibv_create_qp(near.pd, &init));
	connect_end(&end, lid, end.qp->qp_num);
	return end.qp;
}

static struct ibv_qp **make_crowd(int count)
{
	struct ibv_qp **qps = calloc(count, sizeof *qps);

	for (int index = 0; index < count; index++)
		qps[index] = connected_qp();
	return qps;
}

static void print_mean(void (*work)(void))
{
	const double start = microseconds();

	for (int repeat = 0; repeat < REPEATS; repeat++)
		work();
	printf("%f\n", (microseconds() - start) / REPEATS);
}

static void register_a_page(void)
{
	static char *page;

	page = page ? page : memset(new_pages(PAGE), 1, PAGE);
	CHECK(!ibv_dereg_mr(expose(&near, page, PAGE)));
}

static void make_and_destroy_a_qp(void)
{
	CHECK(!ibv_destroy_qp(connected_qp()));
}

static void longest_write(void)
{
	struct pollfd input = { STDIN_FILENO, POLLIN, 0 };
	struct ibv_mr *source = expose(&near, new_pages(PAGE), PAGE), *target;
	double longest = 0;

	open_end(&far);
	connect_ends();
	target = expose(&far, new_pages(PAGE), PAGE);
	CHECK(puts("ready") > 0 && !fflush(stdout));
	while (!poll(&input, 1, 1)) {
		double time = -microseconds();

		CHECK(!perform(IBV_WR_RDMA_WRITE, source, 0, target, 0, SMALL));
		time += microseconds();
		longest = time > longest ? time : longest;
	}
	printf("%f\n", longest);
}

int main(int count, char **words)
{
	const int qp_count = count > 2 ? atoi(words[2]) : 0;
	struct ibv_qp **crowd;

	open_end(&near);
	crowd = make_crowd(qp_count);
	if (!strcmp(words[1], "registration")) {
		print_mean(register_a_page);
	} else if (!strcmp(words[1], "qp_life")) {
		print_mean(make_and_destroy_a_qp);
	} else if (!strcmp(words[1], "longest_write")) {
		longest_write();
	} else {
		for (int index = 0; index < qp_count; index++)
			CHECK(!ibv_destroy_qp(crowd[index]));
		make_crowd(qp_count);
	}
	return 0;
}
