/* `processes NAME`: threads end, and processes fork and exit, while devices are open. */
#include "ends.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/uio.h>

enum { MESSAGES = 100, MESSAGE_SIZE = 16 * PAGE, ROUNDS = 2000, PAUSE_US = 1000, TIMEOUT_MS = 5000 };

static void check_a_write(void)
{
	char *source = memset(new_pages(PAGE), 's', PAGE), *target = new_pages(PAGE);
	struct ibv_mr *local = expose(&near, source, PAGE), *remote = expose(&far, target, PAGE);

	CHECK(!perform(IBV_WR_RDMA_WRITE, local, 0, remote, 0, PAGE) && is_all(target, PAGE, 's'));
}

static pthread_t main_thread;
static struct ibv_mr *early;

static void *outlive_the_main_thread(void *unused)
{
	char state = 0;

	CHECK(!pthread_join(main_thread, NULL));
	for (int tries = 0; state != 'Z'; tries++) {
		FILE *status = fopen("/proc/self/stat", "r");

		CHECK(tries < ROUNDS && fscanf(status, "%*d %*s %c", &state) == 1 && !fclose(status) && !usleep(PAUSE_US));
	}
	if (early)
		CHECK(!perform(IBV_WR_RDMA_READ, expose(&near, new_pages(PAGE), PAGE), 0, early, 0, PAGE));
	else
		open_ends();
	check_a_write();
	exit(0);
	return unused;
}

static void end_main_before_opening(void)
{
	pthread_t thread;

	main_thread = pthread_self();
	CHECK(!pthread_create(&thread, NULL, outlive_the_main_thread, NULL));
	pthread_exit(NULL);
}

static void end_main_after_opening(void)
{
	open_ends();
	early = expose(&far, new_pages(PAGE), PAGE);
	end_main_before_opening();
}

static void become_undumpable(void)
{
	open_ends();
	CHECK(!prctl(PR_SET_DUMPABLE, 0));
	check_a_write();
}

/* The daemon is stopped, so it reads the command to register memory only after this process has been killed. */
static void be_killed_while_registering(void)
{
	open_ends();
	check_a_write();
	CHECK(!kill(atoi(getenv("DAEMON")), SIGSTOP));
	ualarm(100 * PAUSE_US, 0);
	expose(&near, new_pages(PAGE), PAGE);
}

static bool child_may_read_us(void)
{
	int status, copy;

	if (!fork()) {
		struct iovec here = { &copy, sizeof copy }, there = { &status, sizeof status };

		_exit(process_vm_readv(getppid(), &here, 1, &there, 1, 0) < 0);
	}
	return wait(&status) > 0 && !status;
}

/* MPI libraries do this, so that the ranks of a node can copy from each other. It needs Yama's scope 1. */
static void admit_any_tracer(void)
{
	CHECK(!child_may_read_us() && !prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY));
	open_ends();
	check_a_write();
	CHECK(child_may_read_us());
}

/* On a ConnectX a child has only copies of its parent's queues, as on hardware. It inherits everything else. */
static void inherit_or_replace_queues(void)
{
	if (strncmp(ibv_get_device_name(near.context->device), "mlx5", strlen("mlx5")))
		return;
	make_qp_in_its_pd(&near);
	make_qp_in_its_pd(&far);
	connect_ends();
}

static void use_the_parents_qps(void)
{
	pid_t child;

	open_ends();
	if (!(child = fork())) {
		inherit_or_replace_queues();
		check_a_write();
		exit(0);
	}
	await_success(child);
}

static void use_a_context_after_a_bare_fork(void)
{
	pid_t child;

	open_ends();
	if (!(child = _Fork())) {
		check_a_write();
		_exit(0);
	}
	await_success(child);
}

/* Parent and child each have their own QPs, but share contexts and doorbells. The parent's QPs are made first. */
static void work_side_by_side(void)
{
	char *memory = new_pages(2 * PAGE);
	struct ibv_mr *local, *remote;
	pid_t child;

	open_ends();
	if (!(child = fork())) {
		make_qp(&near);
		make_qp(&far);
		connect_ends();
	}
	local = expose(&near, memory, PAGE);
	remote = expose(&far, memory + PAGE, PAGE);
	for (int round = 0; round < ROUNDS; round++) {
		snprintf(memory, PAGE, "%d %d", getpid(), round);
		CHECK(!perform(IBV_WR_RDMA_WRITE, local, 0, remote, 0, PAGE) && !strcmp(memory, memory + PAGE));
		CHECK(!ibv_dealloc_pd(ibv_alloc_pd(near.context)));
	}
	if (child)
		await_success(child);
}

static void leave_the_parents_region_to_the_parent(void)
{
	char *target = new_pages(PAGE);
	struct ibv_mr *remote;
	pid_t child;

	open_ends();
	remote = expose(&far, target, PAGE);
	if (!(child = fork())) {
		inherit_or_replace_queues();
		CHECK(!perform(IBV_WR_RDMA_WRITE, expose(&near, memset(new_pages(PAGE), 'c', PAGE), PAGE), 0, remote, 0, PAGE));
		CHECK(is_all(target, PAGE, 0) && !munmap(target, PAGE));
		exit(0);
	}
	await_success(child);
	CHECK(is_all(target, PAGE, 'c'));
}

static void close_in_the_parent_first(void)
{
	int closed[2];
	pid_t child;
	char nothing;

	open_ends();
	CHECK(!pipe(closed));
	if (!(child = fork())) {
		CHECK(read(closed[0], &nothing, 1) == 1);
		inherit_or_replace_queues();
		check_a_write();
		exit(0);
	}
	CHECK(!close(near.context->cmd_fd) && !close(far.context->cmd_fd) && write(closed[1], "", 1) == 1);
	await_success(child);
}

/* The test reads our output to its end, so it also waits for the daemonised child. */
static void daemonise(void)
{
	const pid_t parent = getpid();
	struct ibv_mr *parents;

	open_ends();
	parents = expose(&near, new_pages(PAGE), PAGE);
	CHECK(!daemon(1, 1));
	for (int tries = 0; getppid() == parent; tries++)
		CHECK(tries < ROUNDS && !usleep(PAUSE_US));
	inherit_or_replace_queues();
	check_a_write();
	CHECK(perform(IBV_WR_RDMA_WRITE, parents, 0, expose(&far, new_pages(PAGE), PAGE), 0, PAGE) == IBV_WC_LOC_PROT_ERR);
	puts("went on");
}

/* librdmacm keeps the contexts that it has opened for ever, so the child has no choice but to use them. */
static void use_rdma_cm_in_a_child(void)
{
	struct sockaddr_in self = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct rdma_event_channel *inherited = rdma_create_event_channel(), *own;
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	uint8_t tos = 8;
	pid_t child;

	rdma_free_devices(rdma_get_devices(NULL));
	CHECK(!rdma_create_id(inherited, &id, NULL, RDMA_PS_TCP));
	if (!(child = fork())) {
		CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof tos));
		CHECK((own = rdma_create_event_channel()) && !rdma_migrate_id(id, own));
		CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&self, TIMEOUT_MS));
		CHECK(!rdma_get_cm_event(own, &event) && event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
		CHECK(!rdma_create_qp(id, NULL, &init));
		exit(0);
	}
	await_success(child);
}

/* The child posts more than one turn of the fabric can send, and leaves without waiting for it. */
static void send_and_leave(void (*leave)(void))
{
	char *memory = new_pages(MESSAGES * MESSAGE_SIZE);
	int down[2], up[2], card[2];
	struct ibv_mr *mr;
	pid_t child;

	CHECK(!pipe(down) && !pipe(up));
	if (!(child = fork())) {
		open_end(&near);
		mr = expose(&near, memset(memory, 'm', MESSAGES * MESSAGE_SIZE), MESSAGES * MESSAGE_SIZE);
		CHECK(write(up[1], (int[]){ lid_of(&near), near.qp->qp_num }, sizeof card) > 0);
		CHECK(read(down[0], card, sizeof card) > 0);
		connect_end(&near, card[0], card[1]);
		for (int index = 0; index < MESSAGES; index++)
			post(IBV_WR_SEND, mr, index * MESSAGE_SIZE, NULL, 0, MESSAGE_SIZE, 0);
		leave();
	}
	open_end(&far);
	mr = expose(&far, memory, MESSAGES * MESSAGE_SIZE);
	CHECK(read(up[0], card, sizeof card) > 0);
	connect_end(&far, card[0], card[1]);
	for (int index = 0; index < MESSAGES; index++)
		post_receive(mr, index * MESSAGE_SIZE, MESSAGE_SIZE);
	CHECK(write(down[1], (int[]){ lid_of(&far), far.qp->qp_num }, sizeof card) > 0);
	await_success(child);
	CHECK(is_all(memory, MESSAGES * MESSAGE_SIZE, 'm'));
}

static void by_exit(void)
{
	exit(0);
}

static void by_bare_exit(void)
{
	_exit(0);
}

static void by_exec(void)
{
	execlp("true", "true", NULL);
}

static void send_and_exit(void)
{
	send_and_leave(by_exit);
}

static void send_and_exit_at_once(void)
{
	send_and_leave(by_bare_exit);
}

static void send_and_exec(void)
{
	send_and_leave(by_exec);
}

int main(int count, char **words)
{
	const struct scenario scenarios[] = {
		SCENARIO(end_main_before_opening), SCENARIO(end_main_after_opening), SCENARIO(become_undumpable),
		SCENARIO(use_the_parents_qps), SCENARIO(use_a_context_after_a_bare_fork), SCENARIO(work_side_by_side),
		SCENARIO(leave_the_parents_region_to_the_parent), SCENARIO(close_in_the_parent_first),
		SCENARIO(daemonise), SCENARIO(use_rdma_cm_in_a_child), SCENARIO(send_and_exit),
		SCENARIO(send_and_exit_at_once), SCENARIO(send_and_exec), SCENARIO(admit_any_tracer),
		SCENARIO(be_killed_while_registering),
	};

	return run_scenario(scenarios, COUNT(scenarios), words[count - 1]);
}
