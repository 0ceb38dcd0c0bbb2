/* One thread closes a device while another writes to it: `closing FILE COMMAND FIRST DAEMON`.
 *
 * COMMAND is the number of an rdma_cm command, and FIRST says which of `write` and `close` begins first. The daemon is
 * stopped until both have begun, so that they overlap. The program prints how the write has ended. */
#include "ends.h"

#include <fcntl.h>
#include <rdma/rdma_user_cm.h>
#include <signal.h>
#include <sys/syscall.h>

enum { PAUSE_US = 1000, MAX_PAUSES = 20000, COMMAND_SIZE = 512 };

struct caller {
	void *(*call)(void *);
	pthread_t thread;
	_Atomic pid_t id;
	const char *_Atomic outcome;
};
static int fd, command;

static void *call_write(void *argument)
{
	struct caller *caller = argument;
	struct rdma_ucm_event_resp response;
	struct {
		struct rdma_ucm_cmd_hdr header;
		struct rdma_ucm_get_event request;
		char rest[COMMAND_SIZE];
	} message = { { command, sizeof message.request, sizeof response }, { (unsigned long)&response }, "" };

	caller->id = gettid();
	caller->outcome = write(fd, &message, sizeof message) < 0 ? strerrorname_np(errno) : "success";
	return NULL;
}

static void *call_close(void *argument)
{
	struct caller *caller = argument;

	caller->id = gettid();
	CHECK(!close(fd));
	return NULL;
}

/* Returns the number of the system call in which a thread sleeps, or -1. */
static int sleeps_in(pid_t thread)
{
	char path[64];
	int number = -1;
	FILE *file;

	snprintf(path, sizeof path, "/proc/self/task/%d/syscall", thread);
	if (!(file = fopen(path, "r")))
		return -1;
	if (fscanf(file, "%d", &number) != 1)
		number = -1;
	fclose(file);
	return number;
}

/* Waits until the call has returned, or sleeps in any system call but the one that is given. */
static void await_rest(struct caller *caller, int passing)
{
	for (int pauses = 0, number; !caller->outcome; pauses++) {
		if (caller->id && (number = sleeps_in(caller->id)) >= 0 && number != passing)
			return;
		CHECK(pauses < MAX_PAUSES);
		usleep(PAUSE_US);
	}
}

int main(int count, char **words)
{
	struct caller writer = { .call = call_write }, closer = { .call = call_close };
	struct caller *order[] = { &writer, &closer };

	CHECK(count == 5 && (fd = open(words[1], O_RDWR)) >= 0);
	command = atoi(words[2]);
	if (!strcmp(words[3], "close"))
		order[0] = &closer, order[1] = &writer;
	CHECK(!kill(atoi(words[4]), SIGSTOP));
	for (size_t index = 0; index < COUNT(order); index++) {
		CHECK(!pthread_create(&order[index]->thread, NULL, order[index]->call, order[index]));
		await_rest(order[index], -1);
	}
	CHECK(!kill(atoi(words[4]), SIGCONT) && !pthread_join(closer.thread, NULL));
	await_rest(&writer, SYS_recvmsg);
	puts(writer.outcome ? writer.outcome : "waits");
	return 0;
}
