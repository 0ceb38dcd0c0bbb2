/* Stream devices, which programs poll and read, such as the umad device for management datagrams.
 *
 * The program's descriptor is a socket, so poll needs no wrapper. Each read or write moves one record, which is a
 * length and then that many bytes. */
#include "shim.h"
#include "memory.h"

#include <poll.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { MAX_PEEK = 4096 }; /* A buffer that is too short for a record gets at most this much of it. */

/* We check the inode, since the descriptor may have been replaced without our wrappers. */
struct device *stream_at(int fd)
{
	struct device *device = device_at(fd);

	return device && device->state != DEVICE_CLOSED && device->is_stream && inode_of(fd) == device->inode ?
		       device : NULL;
}

/* Sends or receives a whole record, and waits if it must. The daemon never keeps us waiting for long. */
static int move_record(int fd, struct record *record, void *data, size_t size, bool is_write)
{
	struct iovec parts[] = { { record, sizeof *record }, { data, size } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = COUNT(parts) };
	struct pollfd ready = { fd, is_write ? POLLOUT : POLLIN, 0 };

	while (parts[0].iov_len + parts[1].iov_len) {
		ssize_t moved = is_write ? sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) :
					   recvmsg(fd, &message, MSG_DONTWAIT);

		if (moved < 0 && errno == EAGAIN)
			poll(&ready, 1, -1);
		else if (moved <= 0)
			return moved < 0 && errno == EFAULT ? EFAULT : EIO;
		for (size_t index = 0; moved > 0; index++) {
			size_t step = (size_t)moved < parts[index].iov_len ? (size_t)moved : parts[index].iov_len;

			parts[index].iov_base = (char *)parts[index].iov_base + step;
			parts[index].iov_len -= step;
			moved -= step;
		}
	}
	return 0;
}

/* A thread must not be cancelled while it holds one of our locks. */
int lock(pthread_mutex_t *mutex)
{
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(mutex);
	return cancel_state;
}

void unlock(pthread_mutex_t *mutex, int cancel_state)
{
	pthread_mutex_unlock(mutex);
	pthread_setcancelstate(cancel_state, NULL);
}

/* Returns what a libc function would: `size`, or -1 with errno set to `error`. */
ssize_t to_result(int error, size_t size)
{
	if (!error)
		return size;
	errno = error;
	return -1;
}

ssize_t write_record(struct device *device, const void *data, size_t size)
{
	struct record record = { size };
	int error, cancel_state;

	if (size > MAX_RECORD - sizeof record)
		return to_result(EINVAL, 0);
	cancel_state = lock(&device->write_lock);
	error = device->state == DEVICE_OPEN ? move_record(device->fd, &record, (void *)data, size, true) : EBADF;
	unlock(&device->write_lock, cancel_state);
	return to_result(error, size);
}

/* A buffer that is too short gets the record's beginning and ENOSPC, and the record stays. */
static int take_record(int fd, struct record *record, void *data, size_t room)
{
	struct iovec parts[] = { { record, sizeof *record }, { data, room < MAX_PEEK ? room : MAX_PEEK } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 1 };
	ssize_t seen = recvmsg(fd, &message, MSG_DONTWAIT | MSG_PEEK);

	if (seen <= 0)
		return seen < 0 && errno == EAGAIN ? EAGAIN : EIO;
	if ((size_t)seen < sizeof *record)
		return EINPROGRESS;
	if (record->size <= room)
		return move_record(fd, record, data, record->size, false);
	message.msg_iovlen = COUNT(parts);
	if ((seen = recvmsg(fd, &message, MSG_DONTWAIT | MSG_PEEK)) < 0)
		return errno;
	return (size_t)seen < sizeof *record + parts[1].iov_len ? EINPROGRESS : ENOSPC;
}

static ssize_t read_record(struct device *device, void *data, size_t room)
{
	struct pollfd ready = { device->fd, POLLIN | POLLRDHUP, 0 };
	struct record record = { 0 };

	for (;;) {
		int cancel_state = lock(&device->read_lock), error = take_record(device->fd, &record, data, room);

		unlock(&device->read_lock, cancel_state);
		if (error == EINPROGRESS && ready.revents & POLLRDHUP)
			error = EIO;
		if (error == EIO && device->state != DEVICE_OPEN)
			error = EBADF;
		if (error != EINPROGRESS && (error != EAGAIN || fcntl(device->fd, F_GETFL) & O_NONBLOCK))
			return to_result(error, record.size);
		sched_yield();
		if (poll(&ready, 1, -1) < 0) /* We wait with no lock held, so that other threads can go on. */
			return -1;
	}
}

WRAP(ssize_t, read, int fd, void *data, size_t room)
{
	struct device *device = stream_at(fd);

	return device ? read_record(device, data, room) : NEXT(read)(fd, data, room);
}

WRAP(ssize_t, __read_chk, int fd, void *data, size_t room, size_t limit)
{
	return room > limit ? NEXT(__read_chk)(fd, data, room, limit) : shim_read(fd, data, room);
}

WRAP(int, ioctl, int fd, unsigned long request, ...)
{
	struct device *stream = stream_at(fd), *device = stream ? stream : verbs_device_at(fd);
	struct ioctl_request message = { .request = (uint32_t)request };
	size_t size = _IOC_SIZE(request);
	void *argument = LAST_ARGUMENT(request);

	if (request == UFFDIO_REGISTER)
		return libc_outcome(intercept_syscall(CALL(SYS_ioctl, fd, request, (uintptr_t)argument)));
	if (is_interface_request(request))
		return to_result(answer_interface_request(request, argument), 0);
	/* FIONBIO, FIOCLEX and similar requests apply to any descriptor. */
	if (!device || _IOC_TYPE(request) == _IOC_TYPE(FIONBIO))
		return NEXT(ioctl)(fd, request, argument);
	if (size > sizeof message.argument || (size && !argument))
		return to_result(argument ? ENOTTY : EFAULT, 0);
	message.address = (uintptr_t)argument;
	if (size)
		memcpy(message.argument, argument, size);
	return to_result((stream ? call_daemon : call_verbs)(device, REQUEST_IOCTL, &message, sizeof message), 0);
}
