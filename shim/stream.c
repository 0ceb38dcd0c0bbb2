/* A device that programs poll and read. Its descriptor is a socket, which carries records both ways. */
#include "shim.h"
#include "memory.h"

#include <poll.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { GLIMPSE = 4096 }; /* how much of a record a buffer that is too short for it may get */

/* Checks the inode, since the descriptor may have been replaced behind our back. */
struct device *stream_at(int fd)
{
	struct device *device = device_at(fd);

	return device && device->state != DEVICE_CLOSED && device->is_stream && inode_of(fd) == device->inode ?
		       device : NULL;
}

/* Moves all of a record that has begun. The daemon never keeps us waiting for long. */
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

ssize_t result(int error, size_t size)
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
		return result(EINVAL, 0);
	cancel_state = lock(&device->write_lock);
	error = move_record(device->fd, &record, (void *)data, size, true);
	unlock(&device->write_lock, cancel_state);
	return result(error, size);
}

/* A buffer that is too short gets the record's beginning and ENOSPC, and the record stays. */
static int take_record(int fd, struct record *record, void *data, size_t room)
{
	struct iovec parts[] = { { record, sizeof *record }, { data, room < GLIMPSE ? room : GLIMPSE } };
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
		if (error != EINPROGRESS && (error != EAGAIN || fcntl(device->fd, F_GETFL) & O_NONBLOCK))
			return result(error, record.size);
		sched_yield();
		if (poll(&ready, 1, -1) < 0) /* with no lock held, so that other threads go on */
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
	struct device *device = stream_at(fd);
	struct ioctl_request message = { .request = (uint32_t)request };
	size_t size = _IOC_SIZE(request);
	void *argument = LAST_ARGUMENT(request);

	if (request == UFFDIO_REGISTER)
		return libc_outcome(call_with_care(CALL(SYS_ioctl, fd, request, (uintptr_t)argument)));
	/* FIONBIO, FIOCLEX and their kin apply to any descriptor. */
	if (!device || _IOC_TYPE(request) == _IOC_TYPE(FIONBIO))
		return NEXT(ioctl)(fd, request, argument);
	if (size > sizeof message.argument || (size && !argument))
		return result(argument ? ENOTTY : EFAULT, 0);
	message.address = (uintptr_t)argument;
	if (size)
		memcpy(message.argument, argument, size);
	return result(call(device, REQUEST_IOCTL, &message, sizeof message), 0);
}
