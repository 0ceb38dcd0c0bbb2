/* Which descriptors are devices, and which are the shim's own.
 *
 * A device lasts until the last of its duplicates is closed. The shim's own descriptors seem not to exist:
 * a program that closes all that it does not know leaves them open, and one that wants their number gets it. */
#include "shim.h"
#include "memory.h"

#include <stdarg.h>

/* The headers may be older than the kernel. */
#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef CLOSE_RANGE_CLOEXEC
#define CLOSE_RANGE_CLOEXEC (1U << 2)
#endif

enum { SHELF = 256, SHELVES = 4096, DESCRIPTORS = SHELF * SHELVES, FIRST_HIDDEN_FD = 512 };

/* Neither slots nor devices are ever freed, so a look-up needs no lock. */
struct slot {
	struct device *_Atomic device;
	_Atomic bool is_hidden;
};
struct entry {
	struct device device;
	struct entry *next;
};
static struct slot *_Atomic shelves[SHELVES];
static struct entry *_Atomic entries;
static _Atomic int slots_end;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

#define FOR_EACH_ENTRY(entry) for (struct entry *entry = entries; entry; entry = entry->next)

static struct slot *slot_at(int fd)
{
	struct slot *shelf = fd >= 0 && fd < DESCRIPTORS ? shelves[fd / SHELF] : NULL;

	return shelf ? &shelf[fd % SHELF] : NULL;
}

struct device *device_at(int fd)
{
	struct slot *slot = slot_at(fd);

	return slot && !slot->is_hidden ? slot->device : NULL;
}

/* Before version 2.33, glibc has no symbol called fstat. */
int real_fstat(int fd, struct stat *status)
{
	return syscall(SYS_fstat, fd, status);
}

ino_t inode_of(int fd)
{
	struct stat status;

	return real_fstat(fd, &status) ? 0 : status.st_ino;
}

bool is_device(dev_t file_system, ino_t inode, dev_t *number)
{
	FOR_EACH_ENTRY(entry) {
		struct device *device = &entry->device;

		if (device->state != DEVICE_CLOSED && device->inode == inode && device->file_system == file_system) {
			*number = device->number;
			return true;
		}
	}
	return false;
}

/* Moves a descriptor out of the range whose numbers programs count on. */
int hide(int fd)
{
	int high = LIBC(fcntl)(fd, F_DUPFD_CLOEXEC, FIRST_HIDDEN_FD);

	if (high < 0)
		return fd;
	LIBC(close)(fd);
	return high;
}

/* The child of a vfork shares our table, and must leave it alone. */
static struct device *own_device_at(int fd, bool is_hidden)
{
	struct slot *slot = slot_at(fd);
	struct device *device = slot && slot->is_hidden == is_hidden ? slot->device : NULL;

	return device && device->state != DEVICE_CLOSED && device->owner == getpid() ? device : NULL;
}

static bool is_hidden(int fd)
{
	struct device *device = own_device_at(fd, true);

	return device && (device->socket == fd || device->kick == fd) && is_connected(device);
}

static bool assign(int fd, struct device *device, bool is_hidden)
{
	struct slot *slot;

	if (fd >= 0 && fd < DESCRIPTORS && !slot_at(fd))
		shelves[fd / SHELF] = calloc(SHELF, sizeof(struct slot));
	if (!(slot = slot_at(fd)))
		return false;
	slots_end = fd < slots_end ? slots_end : fd + 1;
	slot->device = NULL;
	slot->is_hidden = is_hidden;
	slot->device = device;
	return true;
}

/* The descriptor is no device any more. Returns the device if that was its last one. */
static struct device *withdraw(int fd)
{
	struct device *device = own_device_at(fd, false);

	if (!device)
		return NULL;
	assign(fd, NULL, false);
	for (int other = 0; other < slots_end; other++) {
		if (device_at(other) == device) {
			device->fd = other;
			return NULL;
		}
	}
	return device;
}

static void release(int fd)
{
	struct device *device;
	int cancel_state;

	if (!own_device_at(fd, false))
		return;
	cancel_state = lock(&table_lock);
	device = withdraw(fd);
	pthread_mutex_unlock(&table_lock);
	if (device)
		close_device(device);
	pthread_setcancelstate(cancel_state, NULL);
}

/* A child goes on with its parent's devices. The threads that held their locks do not exist in it. */
static void after_fork(void)
{
	const pthread_mutex_t unlocked = PTHREAD_MUTEX_INITIALIZER;

	table_lock = unlocked;
	FOR_EACH_ENTRY(entry) {
		entry->device.owner = getpid();
		entry->device.call_lock = entry->device.read_lock = entry->device.write_lock = unlocked;
	}
}

static struct device *vacant_device(void)
{
	struct entry *new;

	FOR_EACH_ENTRY(entry) {
		if (entry->device.state == DEVICE_CLOSED)
			return &entry->device;
	}
	if (!(new = calloc(1, sizeof *new)))
		return NULL;
	if (!(new->next = entries))
		pthread_atfork(NULL, NULL, after_fork);
	entries = new;
	return &new->device;
}

/* Returns the lasting copy of the device, or NULL. That of the process has no descriptor for the program. */
struct device *enter_device(const struct device *opened)
{
	struct device *device;
	int cancel_state;
	bool is_entered;

	release(opened->fd); /* it may have been closed behind our back */
	cancel_state = lock(&table_lock);
	if ((device = vacant_device()))
		*device = *opened;
	is_entered = device && assign(device->socket, device, true) &&
		     (device->kick < 0 || assign(device->kick, device, true)) &&
		     (device->fd < 0 || assign(device->fd, device, false));
	if (device && !is_entered)
		device->state = DEVICE_CLOSED;
	unlock(&table_lock, cancel_state);
	return is_entered ? device : NULL;
}

/* Frees the number of a hidden descriptor. The old one stays open until the program's replaces it. */
static void step_aside(int fd)
{
	struct device *device = own_device_at(fd, true);
	struct conversation conversation; /* The socket of the process has that in place of a call lock. */
	const bool is_process = device->fd < 0 && begin_conversation(&conversation);
	int call_state = lock(&device->call_lock), table_state = lock(&table_lock);
	int moved = LIBC(fcntl)(fd, F_DUPFD_CLOEXEC, FIRST_HIDDEN_FD);

	if (moved < 0)
		moved = LIBC(fcntl)(fd, F_DUPFD_CLOEXEC, 0);
	if (assign(moved, device, true))
		*(device->socket == fd ? &device->socket : &device->kick) = moved;
	unlock(&table_lock, table_state);
	unlock(&device->call_lock, call_state);
	if (is_process)
		end_conversation(&conversation);
}

static int note_duplicate(int fd, int copy)
{
	struct device *device = own_device_at(fd, false);
	int cancel_state;

	if (copy < 0 || copy == fd)
		return copy;
	if (own_device_at(copy, false) != device)
		release(copy);
	if (device) {
		cancel_state = lock(&table_lock);
		assign(copy, device, false);
		unlock(&table_lock, cancel_state);
	}
	return copy;
}

WRAP(int, dup, int fd)
{
	return is_hidden(fd) ? result(EBADF, 0) : note_duplicate(fd, NEXT(dup)(fd));
}

#define DUPLICATE_ONTO(target, duplicate) \
	if (is_hidden(fd)) \
		return result(EBADF, 0); \
	if (is_hidden(target) && LIBC(fcntl)(fd, F_GETFD) >= 0) \
		step_aside(target); \
	return note_duplicate(fd, duplicate)

WRAP(int, dup2, int fd, int target)
{
	DUPLICATE_ONTO(target, NEXT(dup2)(fd, target));
}

WRAP(int, dup3, int fd, int target, int flags)
{
	DUPLICATE_ONTO(target, NEXT(dup3)(fd, target, flags));
}

#define FCNTL(name) \
	WRAP(int, name, int fd, int command, ...) \
	{ \
		void *argument = LAST_ARGUMENT(command); \
		int outcome = is_hidden(fd) ? result(EBADF, 0) : NEXT(name)(fd, command, argument); \
		return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? note_duplicate(fd, outcome) : outcome; \
	}
FCNTL(fcntl)
FCNTL(fcntl64)

WRAP(int, close, int fd)
{
	if (is_hidden(fd))
		return result(EBADF, 0);
	release(fd);
	return NEXT(close)(fd);
}

WRAP(int, close_range, unsigned first, unsigned last, int flags)
{
	if (first > last || flags & CLOSE_RANGE_CLOEXEC)
		return syscall(SYS_close_range, first, last, flags);
	for (unsigned fd = first; fd <= last && fd < (unsigned)slots_end; fd++)
		release(fd);
	for (unsigned fd = first; fd <= last && fd < (unsigned)slots_end; fd++) {
		if (!is_hidden(fd))
			continue;
		if (first < fd && syscall(SYS_close_range, first, fd - 1, flags))
			return -1;
		first = fd + 1;
	}
	return first > last ? 0 : syscall(SYS_close_range, first, last, flags);
}

WRAP(void, closefrom, int first)
{
	for (first = first < 0 ? 0 : first; first < slots_end; first++)
		shim_close(first);
	/* Before version 2.34, glibc has no closefrom. Before 5.9, Linux has no close_range. */
	if (syscall(SYS_close_range, first, UINT_MAX, 0))
		for (const long end = sysconf(_SC_OPEN_MAX); first < end; first++)
			LIBC(close)(first);
}
