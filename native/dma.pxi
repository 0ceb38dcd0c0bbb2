# Address spaces, and batches of copies to and from them.

cdef extern from "<sys/uio.h>":
    ssize_t process_vm_readv(int, const iovec *, size_t, const iovec *, size_t, unsigned long)
    ssize_t process_vm_writev(int, const iovec *, size_t, const iovec *, size_t, unsigned long)

cdef enum:
    MAX_IOVECS = 1024  # the kernel's limit for one call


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
