/* The hidden socket beside each device: requests go to the daemon, and the steps of its replies are taken. */
#include "shim.h"
#include "protocol.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { STEP_ALIGNMENT = 8, CHECK_INTERVAL_NS = 100000000, NS_PER_SECOND = 1000000000 };

/* Goes through /proc, since a socket's path may have only 107 bytes. */
int connect_to_daemon(void)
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
	case STEP_SLOTS:
		return map_slots(device, step->address) ? 0 : errno;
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
int exchange(struct device *device, uint32_t kind, uint32_t value, const void *data, size_t size, int *fds)
{
	_Alignas(struct step) char bytes[MAX_MESSAGE];
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_DESCRIPTORS * sizeof(int))];
	struct iovec part = { bytes, sizeof bytes };
	struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = control,
				  .msg_controllen = sizeof control };
	struct cmsghdr *rights;
	ssize_t length, at = sizeof(struct reply);
	int error;

	if (!send_request(device->socket, (struct request){ kind, value }, data, size))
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
		at += sizeof *step + ((step->size + STEP_ALIGNMENT - 1) & -STEP_ALIGNMENT);
	}
	return error ? error : (int)((struct reply *)bytes)->error;
}

static bool is_connected(struct device *device)
{
	return inode_of(device->socket) == device->socket_inode;
}

int call(struct device *device, uint32_t kind, const void *data, size_t size)
{
	int fds[MAX_DESCRIPTORS], cancel_state = lock(&device->call_lock);
	int error = is_connected(device) ? exchange(device, kind, 0, data, size, fds) : EIO;

	unlock(&device->call_lock, cancel_state);
	return error;
}

/* Whether the daemon has hung up. A program that only polls its CQs would never hear of it otherwise. */
bool is_lost(struct device *device)
{
	struct pollfd hang_up = { device->socket, POLLRDHUP, 0 };
	struct timespec time;
	int saved = errno;
	long now;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
	now = time.tv_sec * NS_PER_SECOND + time.tv_nsec;
	if (now - device->checked_at < CHECK_INTERVAL_NS || device->state != DEVICE_OPEN)
		return device->is_lost;
	device->checked_at = now;
	if (poll(&hang_up, 1, 0) > 0 && hang_up.fd == device->socket && !atomic_exchange(&device->is_lost, true))
		complain("process %d has lost its device: the fabric has ended, or has reset it", getpid());
	errno = saved;
	return device->is_lost;
}

void disconnect(struct device *device, enum device_state state)
{
	const int socket = device->socket, kick = device->kick;
	const bool is_ours = is_connected(device);

	device->state = state; /* from here on another thread may reuse it */
	if (is_ours) {
		LIBC(close)(socket);
		LIBC(close)(kick);
	}
}

/* Waits for the daemon to hang up: from then on no DMA can reach this program. */
void close_device(struct device *device)
{
	char nothing;

	device->is_closing = true;
	if (is_connected(device) && !shutdown(device->socket, SHUT_WR))
		TEMP_FAILURE_RETRY(recv(device->socket, &nothing, sizeof nothing, 0));
	unmap_doorbells(device);
	disconnect(device, DEVICE_CLOSED);
}
