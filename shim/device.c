/* Opening a device, and writing to it. The program's descriptor is a memfd, so that mmap needs no wrapper. */
#include "shim.h"
#include "protocol.h"

#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>

enum { BUSY_PAUSE_US = 50000 };

/* A page at a random address, which tells this address space from any later one with the same pid. */
static void *make_guard(void)
{
	const uintptr_t lowest = 1UL << 45, page = getpagesize(); /* clear of the sanitizers' shadow memory */
	uintptr_t random = 0;
	void *address;

	if (getrandom(&random, sizeof random, 0) < 0)
		return NULL;
	address = mmap((void *)((lowest + random % lowest) & -page), page, PROT_READ | PROT_WRITE,
		       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (address == MAP_FAILED)
		return NULL;
	madvise(address, page, MADV_DONTFORK);
	return address;
}

/* A child has none, however it was made. Threads that race here may make one too many, which does no harm. */
static void *own_guard(void)
{
	static void *_Atomic guard;

	if (!guard || msync(guard, 1, MS_ASYNC))
		guard = make_guard();
	return guard;
}

static int try_open(const char *name, dev_t number, int flags)
{
	struct device device = { .state = DEVICE_OPEN, .owner = getpid(), .number = number,
				 .call_lock = PTHREAD_MUTEX_INITIALIZER, .ring_lock = PTHREAD_MUTEX_INITIALIZER,
				 .uar_lock = PTHREAD_MUTEX_INITIALIZER, .read_lock = PTHREAD_MUTEX_INITIALIZER,
				 .write_lock = PTHREAD_MUTEX_INITIALIZER };
	struct {
		void *guard;
		char path[2 * NAME_MAX + 2];
	} greeting = { 0 };
	int fds[MAX_DESCRIPTORS] = { -1, -1 }, error;
	struct stat memfd = { 0 };

	greeting.guard = own_guard();
	if (!greeting.guard || (device.socket = connect_to_daemon()) < 0)
		return -1;
	snprintf(greeting.path, sizeof greeting.path, "%s/%s", node_name(), name);
	error = exchange(&device, REQUEST_OPEN, PROTOCOL_VERSION, &greeting, sizeof greeting, fds);
	device.fd = fds[0];
	device.kick = hide(fds[1]);
	real_fstat(fds[0], &memfd);
	device.inode = memfd.st_ino;
	device.file_system = memfd.st_dev;
	device.socket_inode = inode_of(device.socket);
	if (!error && enter_device(&device)) {
		LIBC(fcntl)(fds[0], F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
		if (device.is_stream || device.is_channel)
			LIBC(fcntl)(fds[0], F_SETFL, flags & O_NONBLOCK);
		return fds[0];
	}
	disconnect(&device, DEVICE_CLOSED);
	unmap_doorbells(&device);
	LIBC(close)(fds[0]);
	errno = error ? error : ENOMEM;
	return -1;
}

/* A device that has room for one user, such as issm, makes the next one wait. A signal ends the wait. */
int open_device(const char *name, dev_t number, int flags)
{
	int fd;

	while ((fd = try_open(name, number, flags)) < 0 && errno == EAGAIN && !(flags & O_NONBLOCK))
		if (usleep(BUSY_PAUSE_US))
			break;
	return fd;
}

/* Waits in recv, with no lock held: as a driver's own wait would, it honours O_NONBLOCK, SA_RESTART and
 * cancellation. In Linux such a wait outlasts a close by another thread, and programs count on that. */
static int call_channel(struct device *device, const void *data, size_t size)
{
	const ino_t inode = device->inode;
	const int fd = device->fd;
	char flag;

	for (bool has_waited = false;; has_waited = true) {
		int error = call(device, REQUEST_WRITE, data, size);
		bool must_wait = error == EAGAIN;

		if (must_wait && !device->is_closing)
			error = recv(fd, &flag, sizeof flag, MSG_PEEK) < 0 && errno != ECONNRESET ? errno : 0;
		if ((must_wait || (has_waited && error)) && (device->is_closing || device->inode != inode)) {
			pause();
			return EINTR;
		}
		if (error || !must_wait)
			return error;
	}
}

WRAP(ssize_t, write, int fd, const void *data, size_t size)
{
	static atomic_flag told = ATOMIC_FLAG_INIT;
	struct device *device = device_at(fd);
	int error;

	if (!device || device->state == DEVICE_CLOSED)
		return NEXT(write)(fd, data, size);
	if (device->is_stream)
		return stream_at(fd) ? write_record(device, data, size) : NEXT(write)(fd, data, size);
	if (device->state == DEVICE_OPEN && !device->is_channel && ring_instead_of(device, data, size))
		return size;
	if (inode_of(fd) != device->inode)
		return NEXT(write)(fd, data, size);
	if (device->state == DEVICE_INHERITED) {
		if (!atomic_flag_test_and_set(&told))
			complain("process %d uses a device that it inherited through fork: open the device in the "
				 "process that uses it", getpid());
		error = EACCES;
	} else if (size > MAX_MESSAGE - sizeof(struct request)) {
		error = EINVAL;
	} else if (device->is_channel) {
		error = call_channel(device, data, size);
	} else {
		collect_stray_doorbell(device);
		error = call(device, REQUEST_WRITE, data, size);
	}
	return result(error, size);
}
