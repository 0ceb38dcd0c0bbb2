/* The shim's side of the protocol in protocol.h: it sends requests to the daemon, and takes the steps of its
 * replies. */
#include "shim.h"
#include "memory.h"
#include "notes.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { STEP_ALIGNMENT = 8, CHECK_INTERVAL_NS = 100000000 };
enum { BUSY_WAIT_NS = 400 * 1000, LONG_YIELD_NS = 1000 * 1000, BACKOFF_NS = 50 * 1000 * 1000 };

/* We name the socket through /proc, because a socket's path may have only 107 bytes. We use thread-self, because
 * /proc/self/fd is empty once the main thread has exited. */
static int connect_to_daemon(void)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int folder = LIBC(open)(fabric_folder(), O_PATH | O_CLOEXEC), error = 0;
	int fd = folder < 0 ? -1 : socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

	snprintf(address.sun_path, sizeof address.sun_path, "/proc/thread-self/fd/%d/devices", folder);
	if (fd < 0 || TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof address)))
		error = errno;
	LIBC(close)(folder);
	if (error) {
		LIBC(close)(fd);
		if (!explain_limit(error))
			print_warning("cannot reach the fabric at %s: %s", fabric_folder(), strerror(error));
		errno = error;
		return -1;
	}
	return renumber_high(fd);
}

/* We bypass libc, because memory.c may call this while a thread exits, when ThreadSanitizer no longer knows the
 * thread. */
static long raw_socket_call(long number, int socket, struct msghdr *message, int flags)
{
	return TEMP_FAILURE_RETRY(libc_outcome(raw_syscall(CALL(number, socket, (uintptr_t)message, flags))));
}

/* `offered` is NULL, or has MAX_DESCRIPTORS numbers. Those that are not negative go with the request. */
static int send_request(int socket, struct request request, const void *data, size_t size, const int *offered)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_DESCRIPTORS * sizeof(int))] = { 0 };
	struct cmsghdr *rights = (struct cmsghdr *)control;
	struct iovec parts[] = { { &request, sizeof request }, { (void *)data, size } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = COUNT(parts) };
	size_t length = 0;

	for (int index = 0; offered && index < MAX_DESCRIPTORS; index++) {
		if (offered[index] >= 0) {
			memcpy(CMSG_DATA(rights) + length, &offered[index], sizeof(int));
			length += sizeof(int);
		}
	}
	if (length) {
		*rights = (struct cmsghdr){ .cmsg_len = CMSG_LEN(length), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
		message.msg_control = control;
		message.msg_controllen = CMSG_SPACE(length);
	}
	if (raw_socket_call(SYS_sendmsg, socket, &message, MSG_NOSIGNAL) >= 0)
		return 0;
	return errno == EFAULT ? EFAULT : EIO;
}

static enum populated populate(uint64_t address, const struct range_step *range)
{
	const int advice = range->is_writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;

	return raw_syscall(CALL(SYS_madvise, address, range->length, advice)) ? POPULATED_NO : POPULATED_YES;
}

static int take_step(struct device *device, const struct step *step, const int *fds)
{
	void *address = (void *)step->address;
	const struct map_step *map = (const void *)(step + 1);
	const struct range_step *range = (const void *)(step + 1);

	switch (step->kind) {
	case STEP_COPY:
		memcpy(address, step + 1, step->size);
		break;
	case STEP_INSTALL:
		memcpy(address, &fds[0], sizeof(int));
		send_request(device->socket, (struct request){ REQUEST_INSTALLED, fds[0] }, NULL, 0, NULL);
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
		device->waiting_command = step->address;
		break;
	case STEP_HOOK_CONTEXT:
		hook_context(device, address);
		break;
	case STEP_HOOK_EXTENDED_CQ:
		hook_extended_cq(device, address);
		break;
	case STEP_HOOK_CLOCK:
		hook_clock(address);
		break;
	case STEP_HOOK_EXTENDED_QP:
		hook_extended_qp(device, address);
		break;
	case STEP_WATCH_PROVIDER:
		snprintf(device->provider_library, sizeof device->provider_library, "%.*s", (int)step->size,
			 (const char *)(step + 1));
		break;
	case STEP_SHARE_BLOCK:
		return share_block(device, step->address, map->offset);
	case STEP_SANITIZE:
		add_frames(&(struct note){ 0 }); /* The first backtrace loads a library, which `free` could not do. */
		is_sanitizing = true;
		break;
	case STEP_TOKEN:
		device->token = step->address;
		break;
	case STEP_PIN_TABLE:
		return map_pin_table(fds[0]) ? 0 : errno;
	case STEP_ALLOW_TRACER:
		prctl(PR_SET_PTRACER, step->address);
		break;
	case STEP_POPULATE:
		device->populated = populate(step->address, range);
		break;
	case STEP_UNMAP:
		free_kept(step->address, range->length);
		break;
	}
	return 0;
}

/* This bypasses libc for the same reason as raw_socket_call. */
long monotonic_ns(void)
{
	struct timespec now = { 0 };

	raw_syscall(CALL(SYS_clock_gettime, CLOCK_MONOTONIC, (uintptr_t)&now));
	return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

/* Falling asleep and being woken takes as long as most commands do, so we first poll for the reply. If a yield takes
 * long, other processes want the core. For a while we then sleep at once, since the kernel prefers one that has woken. */
static ssize_t receive_reply(int socket, struct msghdr *message)
{
	static _Atomic long backoff_until;
	const long began = monotonic_ns();

	for (long now = began, before; now >= backoff_until && now - began < BUSY_WAIT_NS;) {
		const ssize_t length = raw_socket_call(SYS_recvmsg, socket, message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);

		if (length >= 0 || errno != EAGAIN)
			return length;
		raw_syscall(CALL(SYS_sched_yield, 0));
		before = now;
		now = monotonic_ns();
		if (now - before > LONG_YIELD_NS)
			backoff_until = now + BACKOFF_NS;
	}
	return raw_socket_call(SYS_recvmsg, socket, message, MSG_CMSG_CLOEXEC);
}

/* Returns an errno. */
static int take_reply(struct device *device, int *fds)
{
	char *bytes = device->reply;
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_DESCRIPTORS * sizeof(int))];
	struct iovec part = { bytes, sizeof device->reply };
	struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = control,
				  .msg_controllen = sizeof control };
	struct cmsghdr *rights;
	ssize_t length, at = sizeof(struct reply);
	int error = errno;

	if ((length = receive_reply(device->socket, &message)) < at)
		return EIO;
	errno = error;
	if ((rights = CMSG_FIRSTHDR(&message)))
		memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
	error = message.msg_flags & MSG_CTRUNC ? EMFILE : 0;
	while (!error && at < length) {
		const struct step *step = (struct step *)(bytes + at);

		error = take_step(device, step, fds);
		at += sizeof *step + ((step->size + STEP_ALIGNMENT - 1) & -STEP_ALIGNMENT);
	}
	explain_limit(error);
	return error ? error : (int)((struct reply *)bytes)->error;
}

/* Sends one request, and takes the steps of its reply, if it has one. Returns an errno. */
int exchange(struct device *device, struct request request, const void *data, size_t size, int *fds)
{
	const int error = send_request(device->socket, request, data, size, NULL);

	return error || request.kind == REQUEST_NOTE ? error : take_reply(device, fds);
}

/* Gives a device a new socket, and makes the first exchange on it. Returns an errno. */
int greet(struct device *device, uint32_t kind, const struct greeting *greeting, const int *offered, int *fds)
{
	int error;

	if ((device->socket = connect_to_daemon()) < 0)
		return errno;
	device->socket_inode = inode_of(device->socket);
	device->connected_by = getpid();
	error = send_request(device->socket, (struct request){ kind, PROTOCOL_VERSION }, greeting, sizeof *greeting, offered);
	return error ? error : take_reply(device, fds);
}

/* Returns a socket from the daemon, with close-on-exec set, or -1 with errno set. */
int ask_for_socket(int family, int type, int protocol)
{
	struct socket_request request = { family, type, protocol, getpid(), "" };
	struct device connection = UNCONNECTED_DEVICE;
	int fds[MAX_DESCRIPTORS] = { -1, -1 }, error;

	if ((connection.socket = connect_to_daemon()) < 0)
		return -1;
	snprintf(request.node, sizeof request.node, "%s", node_name());
	error = exchange(&connection, (struct request){ REQUEST_SOCKET, PROTOCOL_VERSION }, &request, sizeof request,
			 fds);
	LIBC(close)(connection.socket);
	return to_result(error, fds[0]);
}

bool is_connected(struct device *device)
{
	return device->socket >= 0 && inode_of(device->socket) == device->socket_inode;
}

/* The caller must hold the device's lock. Returns an errno. */
int use_own_socket(struct device *device)
{
	return !is_connected(device) ? EIO : device->connected_by == getpid() ? 0 : reconnect_inherited(device);
}

/* Makes a request on a device, with the lock that keeps other threads from taking its reply. Returns an errno. */
int call_daemon(struct device *device, uint32_t kind, const void *data, size_t size)
{
	int fds[MAX_DESCRIPTORS], cancel_state = lock(&device->call_lock);
	int error = device->state == DEVICE_OPEN ? use_own_socket(device) : EBADF;

	if (!error && is_sanitizing && device->doorbells && kind != REQUEST_DRAIN)
		note_command(device, kind, data, size);
	if (!error)
		error = exchange(device, (struct request){ kind, POPULATED_NOT_TRIED }, data, size, fds);
	if (error == ERESTART)
		error = exchange(device, (struct request){ kind, device->populated }, data, size, fds);
	unlock(&device->call_lock, cancel_state);
	return error;
}

/* Returns whether the daemon has hung up. A program that only polls for completions would not notice that otherwise. */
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
		print_warning("process %d has lost its device: the fabric has ended, or has reset it", getpid());
	errno = saved;
	return device->is_lost;
}

static void close_connection(struct device *device)
{
	if (is_connected(device)) {
		LIBC(close)(device->socket);
		LIBC(close)(device->kick);
	}
}

void disconnect(struct device *device)
{
	close_connection(device);
	device->state = DEVICE_CLOSED; /* From here on, another thread may reuse the structure. */
}

/* Takes a device that is closing. Unless another process has it too, the daemon has closed it when this returns, so no
 * more DMA of it can reach the program. */
void close_device(struct device *device)
{
	unlock(&device->call_lock, lock(&device->call_lock)); /* A call that has begun gets its reply first. */
	if (is_sanitizing)
		note_close(device);
	if (has_records(device))
		unshare_blocks(device);
	unmap_doorbells(device);
	close_connection(device);
	tell_daemon(REQUEST_AWAIT_CLOSED);
}
