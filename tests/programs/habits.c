/* What programs do with their processes and descriptors.
 * `habits NAME DAEMON_PID` does one such thing, and checks before and after that its data arrives. */
#define _GNU_SOURCE
#include "connect.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { FIRST_FREE = 3, MANY = 600, TIMEOUT_MS = 5000, LOOK_INTERVAL_US = 1000, MAX_LOOKS = 60000 };

static struct ibv_context *context;
static struct loop loop;
static pid_t daemon_pid;

static void connect_anew(void)
{
	CHECK(context = ibv_open_device(ibv_get_device_list(NULL)[0]));
	loop = connect_to_self(context);
}

static void wait_until_daemon_sleeps(void)
{
	char path[32], state = 0;

	snprintf(path, sizeof path, "/proc/%d/stat", daemon_pid);
	for (int looks = 0; state != 'S'; looks++) {
		FILE *status = fopen(path, "r");

		CHECK(looks < MAX_LOOKS && status && fscanf(status, "%*d %*s %c", &state) == 1);
		CHECK(!fclose(status) && !usleep(LOOK_INTERVAL_US));
	}
}

/* The daemon is asleep before the WRITE is posted, so the doorbell must wake it through the shim's own descriptor. */
static void check_it_works(void)
{
	static int round;

	wait_until_daemon_sleeps();
	snprintf(loop.memory, HALF, "%d", ++round);
	CHECK(write_first_half(&loop) && !strcmp(loop.memory, loop.memory + HALF));
	CHECK(!ibv_dealloc_pd(ibv_alloc_pd(context)));
}

static int move(int fd)
{
	int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);

	CHECK(copy >= 0 && !close(fd));
	return copy;
}

static void duplicate_the_device(void)
{
	int first = context->cmd_fd;

	CHECK(!close(dup(first)));
	context->cmd_fd = move(first);
	check_it_works();
	CHECK(dup2(context->cmd_fd, first) == first && !close(context->cmd_fd));
	context->cmd_fd = first;
}

static void duplicate_an_event_channel(void)
{
	struct sockaddr_in self = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	channel->fd = move(channel->fd);
	CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&self, TIMEOUT_MS));
	CHECK(!rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
}

static void take_every_number(void)
{
	char nothing;
	int ends[2];

	CHECK(!pipe2(ends, O_NONBLOCK));
	for (int fd = ends[1] + 1; fd < MANY; fd++)
		CHECK(dup2(ends[1], fd) == fd);
	check_it_works();
	CHECK(read(ends[0], &nothing, sizeof nothing) < 0);
	for (int fd = ends[1] + 1; fd < MANY; fd++)
		CHECK(!close(fd));
}

static void close_what_is_unknown(void)
{
	int first = (context->cmd_fd > context->async_fd ? context->cmd_fd : context->async_fd) + 1;

	for (int fd = first; fd < MANY; fd++)
		close(fd);
	check_it_works();
	CHECK(!close_range(first, ~0U, 0));
	check_it_works();
	closefrom(first);
}

static void close_everything(void)
{
	CHECK(!close_range(FIRST_FREE, ~0U, 0));
	CHECK(!write_first_half(&loop) && !ibv_alloc_pd(context));
	connect_anew();
}

static void await_success(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child && !status);
}

static void fork_and_exec(void)
{
	pid_t child = fork();

	if (!child) {
		closefrom(FIRST_FREE);
		connect_anew();
		check_it_works();
		exit(0);
	}
	await_success(child);
	if (!(child = vfork())) {
		closefrom(FIRST_FREE);
		_exit(execlp("ibv_devinfo", "ibv_devinfo", NULL));
	}
	await_success(child);
}

static void *await_async_event(void *unused)
{
	struct ibv_async_event event;

	CHECK(ibv_get_async_event(context, &event) || event.event_type == IBV_EVENT_DEVICE_FATAL);
	return unused;
}

static void *await_completion_event(void *channel)
{
	struct ibv_cq *cq;
	void *cq_context;

	CHECK(ibv_get_cq_event(channel, &cq, &cq_context));
	return NULL;
}

static void *await_cm_event(void *channel)
{
	struct rdma_cm_event *event;

	CHECK(rdma_get_cm_event(channel, &event));
	return NULL;
}

/* When the daemon dies, each kind of wait must end with an error: for an async event, a CQ, or an rdma_cm event. */
static void kill_the_daemon(void)
{
	pthread_t waiters[3];
	struct ibv_wc wc;

	pthread_create(&waiters[0], NULL, await_async_event, NULL);
	pthread_create(&waiters[1], NULL, await_completion_event, ibv_create_comp_channel(context));
	pthread_create(&waiters[2], NULL, await_cm_event, rdma_create_event_channel());
	check_it_works();
	CHECK(!kill(daemon_pid, SIGKILL));
	for (int polls = 0; ibv_poll_cq(loop.qp->send_cq, 1, &wc) >= 0; polls++)
		CHECK(polls < MAX_POLLS);
	for (size_t index = 0; index < sizeof waiters / sizeof *waiters; index++)
		pthread_join(waiters[index], NULL);
	CHECK(!write_first_half(&loop) && !ibv_alloc_pd(context));
	exit(0);
}

int main(int count, char **words)
{
#define HABIT(name) { #name, name }
	const struct {
		const char *name;
		void (*run)(void);
	} habits[] = { HABIT(duplicate_the_device), HABIT(duplicate_an_event_channel), HABIT(take_every_number),
		       HABIT(close_what_is_unknown), HABIT(close_everything), HABIT(fork_and_exec),
		       HABIT(kill_the_daemon) };

	daemon_pid = atoi(words[count - 1]);
	for (size_t index = 0; index < sizeof habits / sizeof *habits; index++) {
		if (!strcmp(words[1], habits[index].name)) {
			connect_anew();
			check_it_works();
			habits[index].run();
			check_it_works();
			return 0;
		}
	}
	return 1;
}
