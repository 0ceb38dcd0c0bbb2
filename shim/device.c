/* An open device. The program's descriptor is a memfd, so that mmap needs no wrapper; a hidden socket
 * beside it carries what the program writes. */
#include "shim.h"
#include "protocol.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { SHELF = 256, SHELVES = 4096, FIRST_HIDDEN_FD = 512, BUSY_PAUSE_US = 50000 };

/* Devices by descriptor. Entries never move and are never freed, so a look-up needs no lock. */
static struct device *_Atomic shelves[SHELVES];
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static void *guard;

struct device *device_at(int fd)
{
	struct device *shelf = fd >= 0 && fd < SHELF * SHELVES ? shelves[fd / SHELF] : NULL;

	return shelf ? &shelf[fd % SHELF] : NULL;
}

ino_t inode_of(int fd)
{
	struct stat status;

	return LIBC(fstat)(fd, &status) ? 0 : status.st_ino;
}

#define FOR_EACH_DEVICE(device) \
	for (int shelf = 0; shelf < SHELVES; shelf++) \
		for (struct device *device = shelves[shelf]; device && device < shelves[shelf] + SHELF; device++)

/* By inode, so that a duplicate of the descriptor is a device too. */
bool is_device(dev_t file_system, ino_t inode, dev_t *number)
{
	FOR_EACH_DEVICE(device) {
		if (device->state != DEVICE_CLOSED && device->inode == inode && device->file_system == file_system) {
			*number = device->number;
			return true;
		}
	}
	return false;
}

static void disconnect(struct device *device, enum device_state state)
{
	device->state = state;
	if (inode_of(device->socket) == device->socket_inode) {
		LIBC(close)(device->socket);
		LIBC(close)(device->kick);
	}
}

/* A child must not keep its parent's resources alive, and DMA never follows a fork. */
static void after_fork(void)
{
	guard = NULL;
	table_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	FOR_EACH_DEVICE(device) {
		if (device->state == DEVICE_OPEN)
			disconnect(device, DEVICE_INHERITED);
	}
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, after_fork);
}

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

/* Moves a descriptor out of the range whose numbers programs count on. */
static int hide(int fd)
{
	int high = fcntl(fd, F_DUPFD_CLOEXEC, FIRST_HIDDEN_FD);

	if (high < 0)
		return fd;
	LIBC(close)(fd);
	return high;
}

/* Goes through /proc, since a socket's path may have only 107 bytes. */
static int connect_to_daemon(void)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	struct ucred daemon;
	socklen_t size = sizeof daemon;
	int folder = LIBC(open)(fabric_folder(), O_PATH | O_CLOEXEC), error = 0;
	int fd = folder < 0 ? -1 : socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

	snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/devices", folder);
	if (fd < 0 || TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof address)) ||
	    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &daemon, &size))
		error = errno;
	LIBC(close)(folder);
	if (error) {
		LIBC(close)(fd);
		complain("cannot reach the fabric at %s: %s", fabric_folder(), strerror(error));
		errno = error;
		return -1;
	}
	prctl(PR_SET_PTRACER, daemon.pid); /* Yama lets only ancestors in otherwise */
	return hide(fd);
}

static bool send_request(int socket, struct request request, const void *data, size_t size)
{
	struct iovec parts[] = { { &request, sizeof request }, { (void *)data, size } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = COUNT(parts) };

	return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) >= 0;
}

static int take_step(struct device *device, const struct step *step, const int *fds)
{
	void *address = (void *)step->address;
	const struct map_step *map = (const void *)(step + 1);

	switch (step->kind) {
	case STEP_COPY:
		memcpy(address, step + 1, step->size);
		break;
	case STEP_INSTALL:
		memcpy(address, &fds[0], sizeof(int));
		send_request(device->socket, (struct request){ REQUEST_INSTALLED, fds[0] }, NULL, 0);
		break;
	case STEP_DOORBELLS:
		return map_doorbells(device, fds[0], step->address) ? 0 : errno;
	case STEP_MAP:
		address = mmap(address, map->length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, device->fd, map->offset);
		return address == MAP_FAILED ? errno : 0;
	case STEP_WATCH_UAR:
	case STEP_WATCH_UAR_ON_POLL:
		return watch_uar(device, step->kind == STEP_WATCH_UAR_ON_POLL) ? 0 : errno;
	case STEP_STREAM:
		device->is_stream = true;
		break;
	case STEP_CHANNEL:
		device->is_channel = true;
		break;
	case STEP_HOOK_CONTEXT:
		hook_context(device, address);
		break;
	case STEP_HOOK_EXTENDED_CQ:
		hook_extended_cq(device, address);
		break;
	}
	return 0;
}

/* One request and its reply. Returns an errno. */
static int exchange(struct device *device, struct request request, const void *data, size_t size, int *fds)
{
	_Alignas(struct step) char bytes[MAX_MESSAGE];
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_DESCRIPTORS * sizeof(int))];
	struct iovec part = { bytes, sizeof bytes };
	struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = control,
				  .msg_controllen = sizeof control };
	struct cmsghdr *rights;
	ssize_t length, at = sizeof(struct reply);
	int error;

	if (!send_request(device->socket, request, data, size))
		return errno == EFAULT ? EFAULT : EIO;
	length = TEMP_FAILURE_RETRY(recvmsg(device->socket, &message, MSG_CMSG_CLOEXEC));
	if (length < at)
		return EIO;
	if ((rights = CMSG_FIRSTHDR(&message)))
		memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
	error = message.msg_flags & MSG_CTRUNC ? EMFILE : 0;
	while (!error && at < length) {
		const struct step *step = (struct step *)(bytes + at);

		error = take_step(device, step, fds);
		at += sizeof *step + ((step->size + 7) & ~7U);
	}
	return error ? error : (int)((struct reply *)bytes)->error;
}

static int call(struct device *device, enum request_kind kind, const void *data, size_t size)
{
	int fds[MAX_DESCRIPTORS], error = EIO, cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&device->call_lock);
	if (inode_of(device->socket) == device->socket_inode)
		error = exchange(device, (struct request){ kind, 0 }, data, size, fds);
	pthread_mutex_unlock(&device->call_lock);
	pthread_setcancelstate(cancel_state, NULL);
	return error;
}

int drain_doorbells(struct device *device)
{
	return call(device, REQUEST_DRAIN, NULL, 0);
}

int forward_ioctl(struct device *device, const void *request, size_t size)
{
	return call(device, REQUEST_IOCTL, request, size);
}

static bool enter(int fd, const struct device *device)
{
	pthread_mutex_lock(&table_lock);
	if (!device_at(fd) && fd < SHELF * SHELVES)
		shelves[fd / SHELF] = calloc(SHELF, sizeof(struct device));
	if (device_at(fd)) {
		if (device_at(fd)->state == DEVICE_OPEN) /* its descriptor was closed behind our back */
			disconnect(device_at(fd), DEVICE_CLOSED);
		*device_at(fd) = *device;
	}
	pthread_mutex_unlock(&table_lock);
	return device_at(fd) != NULL;
}

static int try_open(const char *name, dev_t number, int flags)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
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

	pthread_once(&once, watch_forks);
	pthread_mutex_lock(&table_lock);
	greeting.guard = guard = guard ? guard : make_guard();
	pthread_mutex_unlock(&table_lock);
	if (!greeting.guard || (device.socket = connect_to_daemon()) < 0)
		return -1;
	snprintf(greeting.path, sizeof greeting.path, "%s/%s", node_name(), name);
	error = exchange(&device, (struct request){ REQUEST_OPEN, PROTOCOL_VERSION }, &greeting, sizeof greeting, fds);
	device.fd = fds[0];
	device.kick = hide(fds[1]);
	LIBC(fstat)(fds[0], &memfd);
	device.inode = memfd.st_ino;
	device.file_system = memfd.st_dev;
	device.socket_inode = inode_of(device.socket);
	if (!error && enter(fds[0], &device)) {
		fcntl(fds[0], F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
		if (device.is_stream || device.is_channel)
			fcntl(fds[0], F_SETFL, flags & O_NONBLOCK);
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
	if (!error)
		return size;
	errno = error;
	return -1;
}

WRAP(int, close, int fd)
{
	struct device *device = device_at(fd);
	char nothing;

	/* The child of a vfork shares our table, and must leave it alone. */
	if (device && device->state == DEVICE_OPEN && device->owner == getpid()) {
		device->is_closing = true;
		/* Wait for the daemon to hang up: from then on no DMA can reach this program. */
		if (inode_of(device->socket) == device->socket_inode && !shutdown(device->socket, SHUT_WR))
			TEMP_FAILURE_RETRY(recv(device->socket, &nothing, sizeof nothing, 0));
		disconnect(device, DEVICE_CLOSED);
		unmap_doorbells(device);
	}
	return NEXT(close)(fd);
}
