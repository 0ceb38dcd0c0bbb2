/* Opens a device, and forwards the commands that the program writes to it.
 *
 * The program's descriptor for a verbs device is a memfd from the daemon, which holds the device's queues. So mmap
 * needs no wrapper. */
#include "shim.h"
#include "memory.h"
#include "notes.h"

#include <sys/socket.h>

enum { BUSY_PAUSE_US = 50000, SHARED_PAUSE_US = 500, MAX_SHARED_PAUSES = 100 };
static const char VERBS_DEVICE[] = "uverbs";

/* Returns an errno. */
static int ask_for_device(struct device *device, const char *name, bool may_have_uars, int *fds)
{
	struct greeting greeting = { .token = device->token };

	snprintf(greeting.path, sizeof greeting.path, "%s/%s", node_name(), name);
	if (!introduce_process(&greeting))
		return errno;
	return may_have_uars ? open_with_userfaultfd(device, &greeting, fds) :
			       greet(device, REQUEST_OPEN, &greeting, NULL, fds);
}

/* Gives a child its own connection to a device that it has inherited. Until then, its copy of the parent's socket keeps
 * the device open, but it cannot use that socket, since a reply could go to either process. Returns an errno. */
int reconnect_inherited(struct device *device)
{
	struct device own = UNCONNECTED_DEVICE;
	int fds[MAX_DESCRIPTORS], error;

	own.token = device->token;
	error = ask_for_device(&own, "", has_records(device), fds);
	if (!error && LIBC(dup3)(own.socket, device->socket, O_CLOEXEC) < 0)
		error = errno;
	if (!error) {
		device->socket_inode = own.socket_inode;
		device->connected_by = own.connected_by;
	}
	disconnect(&own);
	return error;
}

static int try_open(const char *name, dev_t number, int flags)
{
	struct device device = UNCONNECTED_DEVICE;
	int fds[MAX_DESCRIPTORS] = { -1, -1 };
	const int error = ask_for_device(&device, name, !strncmp(name, VERBS_DEVICE, strlen(VERBS_DEVICE)), fds);
	struct stat memfd = { 0 };

	device.number = number;
	device.fd = fds[0];
	device.kick = renumber_high(fds[1]);
	real_fstat(fds[0], &memfd);
	device.inode = memfd.st_ino;
	device.file_system = memfd.st_dev;
	if (!error && register_device(&device)) {
		LIBC(fcntl)(fds[0], F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
		if (device.is_stream || device.is_channel)
			LIBC(fcntl)(fds[0], F_SETFL, flags & O_NONBLOCK);
		return fds[0];
	}
	disconnect(&device);
	unmap_doorbells(&device);
	LIBC(close)(fds[0]);
	errno = error ? error : ENOMEM;
	return -1;
}

/* Some devices, such as issm, allow only one user, and make the next one wait. A signal ends the wait. */
int open_device(const char *name, dev_t number, int flags)
{
	int fd;

	while ((fd = try_open(name, number, flags)) < 0 && errno == EAGAIN && !(flags & O_NONBLOCK))
		if (usleep(BUSY_PAUSE_US))
			break;
	return fd;
}

/* The daemon may want another thread to read an event before this call. So we pause with no lock held. */
static int write_to_channel(struct device *device, const void *data, size_t size)
{
	const pthread_t last = atomic_exchange(&device->last_thread, pthread_self());

	if (last && last != pthread_self())
		device->has_several_threads = true;
	for (int pauses = 0; device->has_several_threads && pauses < MAX_SHARED_PAUSES; pauses++) {
		const int error = call_daemon(device, REQUEST_SHARED_WRITE, data, size);

		if (error != EINPROGRESS)
			return error;
		usleep(SHARED_PAUSE_US);
	}
	return call_daemon(device, REQUEST_WRITE, data, size);
}

/* Whether a write is the command that waits for an event, on a descriptor that lets it wait. */
static bool would_wait(struct device *device, int fd, const void *data, size_t size)
{
	const size_t word = sizeof device->waiting_command;

	return size >= word && !memcmp(data, &device->waiting_command, word) && !(LIBC(fcntl)(fd, F_GETFL) & O_NONBLOCK);
}

/* Makes a call that may have to wait for an event, as rdma_cm's do.
 *
 * We wait in recv with no lock held, so that the wait honours SA_RESTART and cancellation, as a kernel driver's does.
 * In Linux such a wait also goes on after another thread has closed the descriptor. Programs count on that, so we pause
 * in that case. Our `close` takes much longer than Linux's, so a wait that begins during it counts as earlier too. */
static int call_channel(struct device *device, int fd, const void *data, size_t size)
{
	const ino_t inode = device->inode;
	const bool waits = would_wait(device, fd, data, size);
	char flag;

	for (;;) {
		int error = write_to_channel(device, data, size);

		if (!error || !waits)
			return error;
		if (error == EAGAIN && device->state == DEVICE_OPEN)
			error = recv(device->fd, &flag, sizeof flag, MSG_PEEK) < 0 && errno != ECONNRESET ? errno : 0;
		if (device->state != DEVICE_OPEN || device->inode != inode) {
			pause();
			return EINTR;
		}
		if (error)
			return error;
	}
}

struct device *verbs_device_at(int fd)
{
	struct device *device = device_at(fd);

	return device && device->state != DEVICE_CLOSED && !device->is_stream && !device->is_channel &&
	       inode_of(fd) == device->inode ? device : NULL;
}

/* Sends a command or an ioctl of a verbs device. Returns an errno.
 *
 * After EPROTONOSUPPORT, libibverbs repeats its call as a command. We then restore errno, because a caller that is
 * cleaning up after a failure still needs that failure's. */
int call_verbs(struct device *device, uint32_t kind, const void *data, size_t size)
{
	static _Thread_local int earlier;
	int error;

	if (kind == REQUEST_IOCTL || errno != EPROTONOSUPPORT)
		earlier = errno;
	divert_memory_calls();
	collect_cq_doorbell(device);
	error = call_daemon(device, kind, data, size);
	if (has_records(device) || is_sanitizing)
		hook_libraries(device);
	errno = earlier;
	return error;
}

WRAP(ssize_t, write, int fd, const void *data, size_t size)
{
	struct device *device = device_at(fd);
	int error;

	if (!device || device->state == DEVICE_CLOSED)
		return NEXT(write)(fd, data, size);
	if (device->is_stream)
		return stream_at(fd) ? write_record(device, data, size) : NEXT(write)(fd, data, size);
	if (!device->is_channel && ring_for_send(device, data, size))
		return size;
	if (inode_of(fd) != device->inode)
		return NEXT(write)(fd, data, size);
	if (size > MAX_MESSAGE - sizeof(struct request))
		error = EINVAL;
	else if (device->is_channel)
		error = call_channel(device, fd, data, size);
	else
		error = call_verbs(device, REQUEST_WRITE, data, size);
	return to_result(error, size);
}
