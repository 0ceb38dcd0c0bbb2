/* Tracks which descriptors are devices, and which are the shim's own.
 *
 * A device stays open until the last of its duplicates is closed. The shim's own descriptors are hidden from the
 * program. If the program closes every descriptor that it does not know, they stay open. If it asks for one's number
 * with dup2, ours moves to another number. */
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

enum { CHUNK_SIZE = 256, CHUNKS = 4096, DESCRIPTORS = CHUNK_SIZE * CHUNKS, FIRST_HIDDEN_FD = 512 };

/* Neither slots nor devices are ever freed, so a look-up needs no lock. */
struct slot {
	struct device *_Atomic device;
	_Atomic bool is_hidden;
};
struct entry {
	struct device device;
	struct entry *next;
};
static struct slot *_Atomic chunks[CHUNKS];
static struct entry *_Atomic entries;
static _Atomic int slots_end;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

#define FOR_EACH_ENTRY(entry) for (struct entry *entry = entries; entry; entry = entry->next)

static struct slot *slot_at(int fd)
{
	struct slot *chunk = fd >= 0 && fd < DESCRIPTORS ? chunks[fd / CHUNK_SIZE] : NULL;

	return chunk ? &chunk[fd % CHUNK_SIZE] : NULL;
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

/* No other thread can close a device while it is visited. If one is changing the table, we visit none. */
void for_each_verbs_device(void (*visit)(struct device *device))
{
	int cancel_state;

	if (pthread_mutex_trylock(&table_lock))
		return;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	FOR_EACH_ENTRY(entry) {
		struct device *device = &entry->device;

		if (device->state == DEVICE_OPEN && device->doorbells && device_at(device->fd) == device)
			visit(device);
	}
	unlock(&table_lock, cancel_state);
}

/* Moves a descriptor to a high number, because programs count on getting the lowest free ones. */
int renumber_high(int fd)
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

	if (!device || device->state == DEVICE_CLOSED || (device->state == DEVICE_CLOSING && !is_hidden))
		return NULL;
	return device->owner == getpid() ? device : NULL;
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
		chunks[fd / CHUNK_SIZE] = calloc(CHUNK_SIZE, sizeof(struct slot));
	if (!(slot = slot_at(fd)))
		return false;
	slots_end = fd < slots_end ? slots_end : fd + 1;
	slot->device = NULL;
	slot->is_hidden = is_hidden;
	slot->device = device;
	return true;
}

/* Removes a descriptor from the table, unless it is a device's last. Then it returns that device, which is closing. */
static struct device *forget_descriptor(int fd)
{
	struct device *device = own_device_at(fd, false);

	if (!device)
		return NULL;
	for (int other = 0; other < slots_end; other++) {
		if (other != fd && device_at(other) == device) {
			device->fd = other;
			assign(fd, NULL, false);
			return NULL;
		}
	}
	device->state = DEVICE_CLOSING;
	return device;
}

/* Closes a descriptor's device, unless that has other descriptors. Returns the device for end_release, or NULL. */
static struct device *begin_release(int fd)
{
	struct device *device;
	int cancel_state;

	if (!own_device_at(fd, false))
		return NULL;
	cancel_state = lock(&table_lock);
	device = forget_descriptor(fd);
	pthread_mutex_unlock(&table_lock);
	if (device)
		close_device(device);
	pthread_setcancelstate(cancel_state, NULL);
	return device;
}

/* The descriptor stays in the table until now. Another thread's write would otherwise go to the socket or the memfd
 * that stands for the device. */
static void end_release(int fd, struct device *device)
{
	int cancel_state;

	if (!device)
		return;
	cancel_state = lock(&table_lock);
	if (device_at(fd) == device)
		assign(fd, NULL, false);
	device->state = DEVICE_CLOSED; /* From here on, another thread may reuse the structure. */
	unlock(&table_lock, cancel_state);
}

static void release(int fd)
{
	end_release(fd, begin_release(fd));
}

/* A child keeps its parent's devices. We reset the locks, because the threads that held them do not exist in the
 * child. */
static void after_fork(void)
{
	const pthread_mutex_t unlocked = PTHREAD_MUTEX_INITIALIZER;

	table_lock = unlocked;
	FOR_EACH_ENTRY(entry) {
		entry->device.owner = getpid();
		entry->device.call_lock = entry->device.read_lock = entry->device.write_lock = unlocked;
	}
}

static struct device *unused_device(void)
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

/* Copies a device into the table. Returns the copy, or NULL. The connection of the process is entered here too, and has
 * no descriptor that the program sees. */
struct device *register_device(const struct device *opened)
{
	struct device *device;
	int cancel_state;
	bool is_registered;

	release(opened->fd); /* An earlier device with this number may have been closed without our wrappers. */
	cancel_state = lock(&table_lock);
	if ((device = unused_device()))
		*device = *opened;
	is_registered = device && assign(device->socket, device, true) &&
			(device->kick < 0 || assign(device->kick, device, true)) &&
			(device->fd < 0 || assign(device->fd, device, false));
	if (device && !is_registered)
		device->state = DEVICE_CLOSED;
	unlock(&table_lock, cancel_state);
	return is_registered ? device : NULL;
}

/* Frees the number of a hidden descriptor. The old one stays open until the program's replaces it. */
static void move_hidden_descriptor(int fd)
{
	struct device *device = own_device_at(fd, true);
	struct thread_state saved; /* The socket of the process has its own lock in place of `call_lock`. */
	const bool is_process = device->fd < 0 && lock_process_socket(&saved);
	int call_state = lock(&device->call_lock), table_state = lock(&table_lock);
	int moved = LIBC(fcntl)(fd, F_DUPFD_CLOEXEC, FIRST_HIDDEN_FD);

	if (moved < 0)
		moved = LIBC(fcntl)(fd, F_DUPFD_CLOEXEC, 0);
	if (assign(moved, device, true))
		*(device->socket == fd ? &device->socket : &device->kick) = moved;
	unlock(&table_lock, table_state);
	unlock(&device->call_lock, call_state);
	if (is_process)
		unlock_process_socket(&saved);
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
	return is_hidden(fd) ? to_result(EBADF, 0) : note_duplicate(fd, NEXT(dup)(fd));
}

#define DUPLICATE_ONTO(target, duplicate) \
	if (is_hidden(fd)) \
		return to_result(EBADF, 0); \
	if (is_hidden(target) && LIBC(fcntl)(fd, F_GETFD) >= 0) \
		move_hidden_descriptor(target); \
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
		int outcome = is_hidden(fd) ? to_result(EBADF, 0) : NEXT(name)(fd, command, argument); \
		return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? note_duplicate(fd, outcome) : outcome; \
	}
FCNTL(fcntl)
FCNTL(fcntl64)

WRAP(int, close, int fd)
{
	struct device *device;
	int outcome;

	if (is_hidden(fd))
		return to_result(EBADF, 0);
	device = begin_release(fd);
	outcome = NEXT(close)(fd);
	end_release(fd, device);
	return outcome;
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
