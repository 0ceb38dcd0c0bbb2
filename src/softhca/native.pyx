"""Raw memory and system calls. native.pyi documents the interface."""

import os

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EFAULT, EINTR, ESRCH, errno
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove, memset
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from "<endian.h>":
    uint16_t be16toh(uint16_t)
    uint32_t be32toh(uint32_t)
    uint64_t be64toh(uint64_t)

cdef extern from "<sys/uio.h>":
    ssize_t process_vm_readv(int, const iovec *, size_t, const iovec *, size_t, unsigned long)
    ssize_t process_vm_writev(int, const iovec *, size_t, const iovec *, size_t, unsigned long)

cdef extern from "<sched.h>":
    int sched_yield()

cdef extern from "<sys/epoll.h>" nogil:
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        epoll_data_t data
    int epoll_wait(int, epoll_event *, int, int)

cdef extern from "<sys/mman.h>":
    int MADV_REMOVE

cdef extern from "<sys/prctl.h>":
    int PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG
    int prctl(int, unsigned long, unsigned long, unsigned long, unsigned long)

cdef extern from *:
    int ATOMIC_SEQ_CST "__ATOMIC_SEQ_CST"
    int ATOMIC_ACQ_REL "__ATOMIC_ACQ_REL"
    void atomic_thread_fence "__atomic_thread_fence" (int)

cdef enum:
    MAX_IOVECS = 1024  # the kernel's limit for one call
    MAX_EVENTS = 32

U64 = int


def short_lived(kind):
    return kind


cdef inline ulonglong load(unsigned char *at, Field field) noexcept:
    if field.size == 4:
        return be32toh((<uint32_t *>at)[0]) if field.big_endian else (<uint32_t *>at)[0]
    if field.size == 8:
        return be64toh((<uint64_t *>at)[0]) if field.big_endian else (<uint64_t *>at)[0]
    if field.size == 2:
        return be16toh((<uint16_t *>at)[0]) if field.big_endian else (<uint16_t *>at)[0]
    return at[0]


cdef inline void store(unsigned char *at, Field field, ulonglong word) noexcept:
    if field.size == 4:
        (<uint32_t *>at)[0] = be32toh(word) if field.big_endian else word
    elif field.size == 8:
        (<uint64_t *>at)[0] = be64toh(word) if field.big_endian else word
    elif field.size == 2:
        (<uint16_t *>at)[0] = be16toh(word) if field.big_endian else word
    else:
        at[0] = <uint8_t>word


cdef class Field:
    def __init__(self, offset, size, shift, width, big_endian):
        if size not in (1, 2, 4, 8) or shift < 0 or not 0 < width <= size * 8 - shift:
            raise ValueError(f"{width} bits from bit {shift} do not fit a word of {size} bytes")
        self.offset, self.size, self.shift, self.width = offset, size, shift, width
        self.big_endian = big_endian
        self.mask = (1 << width) - 1

    def __get__(self, instance, owner):
        return self if instance is None else (<Buffer?>instance).get64(0, self)

    def __set__(self, Buffer instance, ulonglong value):
        if value > self.mask:
            raise OverflowError(f"{value:#x} does not fit {self.width} bits")
        instance.put(0, self, value)


cdef int out_of_bounds(Buffer buffer, longlong offset, longlong length) except -1:
    raise IndexError(f"{length} bytes at {offset} lie outside a buffer of {buffer.size}")


cdef inline unsigned char *word_at(Buffer buffer, longlong base, Field field) except NULL:
    cdef longlong offset = base + field.offset
    if offset < 0 or offset > buffer.size - field.size:
        out_of_bounds(buffer, offset, field.size)
    return buffer.data + offset


@cython.freelist(256)
@cython.no_gc  # an owner is never part of a cycle, and must not be cleared before us
cdef class Buffer:
    def __init__(self, longlong size):
        if self.data != NULL:
            raise TypeError("a buffer keeps its memory")
        reserve(self, size)
        memset(self.data, 0, size)

    def __dealloc__(self):
        if self.owner is None:
            PyMem_Free(self.data)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    cdef unsigned char *at(self, longlong offset, longlong length) except NULL:
        if offset < 0 or length < 0 or offset > self.size - length or self.data == NULL:
            out_of_bounds(self, offset, length)
        return self.data + offset

    cpdef longlong get(self, longlong base, Field field) except? -1:
        return load(word_at(self, base, field), field) >> field.shift & field.mask

    cpdef ulonglong get64(self, longlong base, Field field) except? 0xBAD:
        return load(word_at(self, base, field), field) >> field.shift & field.mask

    cpdef put(self, longlong base, Field field, ulonglong value):
        cdef unsigned char *at = word_at(self, base, field)
        cdef ulonglong others = 0
        if field.width < field.size * 8:
            others = load(at, field) & ~(field.mask << field.shift)
        store(at, field, others | (value & field.mask) << field.shift)

    cpdef copy(self, longlong offset, Buffer source, longlong start, longlong length):
        memmove(self.at(offset, length), source.at(start, length), length)

    cpdef clear(self, longlong offset, longlong length):
        memset(self.at(offset, length), 0, length)

    cpdef Buffer part(self, longlong offset, longlong length):
        return lend(Buffer.__new__(Buffer), self, offset, length)

    def part_as(self, kind, longlong offset, longlong length):
        return lend(kind.__new__(kind), self, offset, length)

    def read(self, longlong offset, longlong length):
        return self.at(offset, length)[:length]

    def write(self, longlong offset, const unsigned char[::1] data):
        if data.shape[0]:
            memmove(self.at(offset, data.shape[0]), &data[0], data.shape[0])

    def discard(self):
        madvise(self.data, self.size, MADV_REMOVE)


cdef reserve(Buffer buffer, longlong size):
    buffer.data = <unsigned char *>PyMem_Malloc(size)
    if buffer.data == NULL:
        raise MemoryError
    buffer.size = size


cdef Buffer lend(Buffer view, Buffer owner, longlong offset, longlong length):
    view.data, view.size, view.owner = owner.at(offset, length), length, owner
    return view


cpdef Buffer allocate(longlong size):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    reserve(buffer, size)
    return buffer


cdef class Mapping:
    cdef void *address
    cdef size_t size

    def __dealloc__(self):
        if self.size:
            munmap(self.address, self.size)


def map_file(int descriptor, longlong offset, longlong size):
    cdef Mapping mapping = Mapping()
    cdef Buffer buffer = Buffer.__new__(Buffer)
    mapping.address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset)
    if mapping.address == MAP_FAILED:
        raise OSError(errno, os.strerror(errno))
    mapping.size = size
    buffer.data, buffer.size, buffer.owner = <unsigned char *>mapping.address, size, mapping
    return buffer


cdef class Fifo:
    def __cinit__(self):
        self.slots = [None]

    def __iter__(self):
        return iter([self.peek(index) for index in range(self.count)])

    cdef grow(self):
        self.slots = list(self) + [None] * self.count
        self.first, self.mask = 0, len(self.slots) - 1

    cpdef push(self, item):
        if self.count > self.mask:
            self.grow()
        exchange(self, self.count, item)
        self.count += 1

    cpdef take(self):
        if not self.count:
            raise IndexError("the queue is empty")
        item = exchange(self, 0, None)
        self.first = self.first + 1 & self.mask
        self.count -= 1
        return item

    cpdef peek(self, longlong index):
        if not 0 <= index < self.count:
            raise IndexError("the queue has no such item")
        return <object>PyList_GET_ITEM(self.slots, self.first + index & self.mask)

    cpdef keep(self, longlong count):
        while self.count > max(count, 0):
            self.count -= 1
            exchange(self, self.count, None)


cdef inline exchange(Fifo fifo, longlong index, item):
    """The list's reference to the old item goes to the caller."""
    cdef longlong slot = fifo.first + index & fifo.mask
    old = <object>PyList_GET_ITEM(fifo.slots, slot)
    Py_DECREF(old)
    Py_INCREF(item)
    PyList_SET_ITEM(fifo.slots, slot, item)
    return old


cdef class AddressSpace:
    cdef longlong move(self, iovec *local, iovec *remote, longlong count, bint write) except -1:
        self.error = EFAULT
        return 0


cdef class LocalSpace(AddressSpace):
    def __init__(self, Buffer buffer not None, ulonglong base):
        self.buffer, self.base = buffer, base

    cdef longlong move(self, iovec *local, iovec *remote, longlong count, bint write) except -1:
        cdef ulonglong offset, length, size = self.buffer.size
        cdef longlong index, moved = 0
        self.error = EFAULT
        for index in range(count):
            offset = <size_t>remote[index].iov_base - self.base
            if offset >= size:
                break
            length = min(remote[index].iov_len, size - offset)
            if write:
                memmove(self.buffer.data + offset, local[index].iov_base, length)
            else:
                memmove(local[index].iov_base, self.buffer.data + offset, length)
            moved += length
            if length < remote[index].iov_len:
                break
        return moved


cdef class ProcessSpace(AddressSpace):
    cdef int pid
    cdef size_t guard

    def __init__(self, int pid, size_t guard):
        self.pid, self.guard = pid, guard

    def close(self):
        self.pid = 0

    cdef longlong move(self, iovec *local, iovec *remote, longlong count, bint write) except -1:
        cdef iovec near[MAX_IOVECS]
        cdef iovec far[MAX_IOVECS]
        cdef char token = 0
        cdef ssize_t moved
        self.error = ESRCH
        if self.pid == 0:
            return 0
        near[0].iov_base, near[0].iov_len = &token, 1
        far[0].iov_base, far[0].iov_len = <void *>self.guard, 1
        memcpy(near + 1, local, count * sizeof(iovec))
        memcpy(far + 1, remote, count * sizeof(iovec))
        if write:
            moved = process_vm_writev(self.pid, near, count + 1, far, count + 1, 0)
        else:
            moved = process_vm_readv(self.pid, near, count + 1, far, count + 1, 0)
        if moved > 0:
            self.error = EFAULT
            return moved - 1
        if errno == EFAULT or errno == ESRCH:  # not even the guard is there
            self.pid = 0
        else:
            self.error = errno
        return 0


cdef class Transfer:
    def __cinit__(self):
        self.spaces, self.sources = Fifo(), Fifo()

    def __dealloc__(self):
        PyMem_Free(self.local)
        PyMem_Free(self.remote)

    cdef grow(self):
        cdef longlong capacity = self.capacity * 2 + 4
        self.local = enlarged(self.local, capacity)
        self.remote = enlarged(self.remote, capacity)
        self.capacity = capacity

    cpdef source(self, Buffer buffer, longlong offset):
        if not self.sources.count or self.sources.peek(self.sources.count - 1) is not buffer:
            self.sources.push(buffer)
        self.cursor = offset

    cpdef add(self, AddressSpace space, ulonglong address, longlong length):
        cdef longlong count = self.spaces.count
        cdef size_t near = self.size  # read() adds the base of its buffer
        if length <= 0:
            return
        if self.sources.count:
            near = <size_t>(<Buffer>self.sources.peek(self.sources.count - 1)).at(self.cursor, length)
            self.cursor += length
        self.size += length
        if (count and self.spaces.peek(count - 1) is space
                and end(self.remote[count - 1]) == address and end(self.local[count - 1]) == near):
            self.remote[count - 1].iov_len += length
            self.local[count - 1].iov_len += length
            return
        if count == self.capacity:
            self.grow()
        self.local[count].iov_base, self.local[count].iov_len = <void *>near, length
        self.remote[count].iov_base, self.remote[count].iov_len = <void *>address, length
        self.spaces.push(space)

    cpdef truncate(self, longlong size):
        cdef longlong cut, count = self.spaces.count
        while self.size > size and count:
            cut = min(self.size - size, <longlong>self.local[count - 1].iov_len)
            self.local[count - 1].iov_len -= cut
            self.remote[count - 1].iov_len -= cut
            self.size -= cut
            count -= self.local[count - 1].iov_len == 0
        self.spaces.keep(count)
        if not self.size:
            self.sources.keep(0)

    cdef run(self, bint write):
        cdef longlong first = 0, last, expected = 0, count = self.spaces.count
        cdef AddressSpace space
        self.moved = self.error = 0
        while first < count and not self.error:
            space, last = self.spaces.peek(first), first
            while last < count and last - first < MAX_IOVECS - 1 and self.spaces.peek(last) is space:
                expected += self.local[last].iov_len
                last += 1
            self.moved += space.move(self.local + first, self.remote + first, last - first, write)
            if self.moved < expected:
                self.error = space.error
            first = last
        self.truncate(0)

    cpdef Buffer read(self):
        if self.sources.count:
            raise ValueError("this transfer is a write")
        cdef Buffer buffer = allocate(self.size)
        cdef longlong index
        for index in range(self.spaces.count):
            self.local[index].iov_base = buffer.data + <size_t>self.local[index].iov_base
        self.run(False)
        return buffer

    cpdef write(self):
        if self.size and not self.sources.count:
            raise ValueError("this transfer is a read")
        self.run(True)


cdef inline size_t end(iovec vector) noexcept:
    return <size_t>vector.iov_base + vector.iov_len


cdef iovec *enlarged(iovec *vectors, longlong count) except NULL:
    vectors = <iovec *>PyMem_Realloc(vectors, count * sizeof(iovec))
    if vectors == NULL:
        raise MemoryError
    return vectors


cpdef fence():
    atomic_thread_fence(ATOMIC_SEQ_CST)


cpdef order():
    atomic_thread_fence(ATOMIC_ACQ_REL)


cpdef longlong monotonic_ns() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000_000LL + now.tv_nsec


cpdef list await_descriptors(int epoll, int milliseconds):
    cdef epoll_event events[MAX_EVENTS]
    cdef int count
    if milliseconds:
        with nogil:
            count = epoll_wait(epoll, events, MAX_EVENTS, milliseconds)
    else:
        count = epoll_wait(epoll, events, MAX_EVENTS, 0)
    if count < 0:
        if errno != EINTR:
            raise OSError(errno, os.strerror(errno))
        PyErr_CheckSignals()
    return [events[index].data.fd for index in range(count)]


cpdef give_way():
    sched_yield()


def adopt_orphans():
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_when_orphaned(int number):
    prctl(PR_SET_PDEATHSIG, number, 0, 0, 0)
