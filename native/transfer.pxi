# A transfer collects copies to or from address spaces, so that one system call can make many of them.

cdef class Transfer:
    def __cinit__(self):
        self.held = Fifo()

    def __dealloc__(self):
        PyMem_Free(self.local)
        PyMem_Free(self.remote)
        PyMem_Free(self.spaces)

    cdef grow(self):
        cdef longlong capacity = self.capacity * 2 + 4
        self.local = <iovec *>enlarged(self.local, capacity * sizeof(iovec))
        self.remote = <iovec *>enlarged(self.remote, capacity * sizeof(iovec))
        self.spaces = <void **>enlarged(self.spaces, capacity * sizeof(void *))
        self.capacity = capacity

    cpdef source(self, Buffer buffer, longlong offset):
        if buffer is None:
            raise TypeError("a write needs a buffer")
        if buffer is not self.buffer:
            self.held.push(buffer)
            self.buffer = buffer
        self.cursor = offset

    cpdef add(self, AddressSpace space, ulonglong address, longlong length):
        cdef longlong count = self.count
        # For a read, this is an offset, to which read() adds the address of its buffer.
        cdef size_t near = self.size
        if length <= 0:
            return
        if space is None:
            raise TypeError("a range needs an address space")
        if self.buffer is not None:
            near = <size_t>self.buffer.at(self.cursor, length)
            self.cursor += length
        self.size += length
        if not count or self.spaces[count - 1] != <void *>space:
            self.held.push(space)
        # An address space keeps the order of ranges, and never tears a word that is a range of its own.
        # So only reads of more than a word are joined.
        elif (self.buffer is None and end(self.remote[count - 1]) == address
                and length != WORD and self.remote[count - 1].iov_len != WORD):
            self.remote[count - 1].iov_len += length
            self.local[count - 1].iov_len += length
            return
        if count == self.capacity:
            self.grow()
        self.local[count], self.remote[count] = span(<void *>near, length), span(<void *>address, length)
        self.spaces[count] = <void *>space
        self.count += 1

    cpdef truncate(self, longlong size):
        cdef longlong cut
        if size <= 0:
            self.size = self.count = 0
            self.buffer = None
            self.held.keep(0)
        while self.size > size and self.count:
            cut = min(self.size - size, <longlong>self.local[self.count - 1].iov_len)
            self.local[self.count - 1].iov_len -= cut
            self.remote[self.count - 1].iov_len -= cut
            self.size -= cut
            self.count -= self.local[self.count - 1].iov_len == 0

    cdef run(self, bint write):
        cdef longlong first = 0, last, expected = 0
        cdef AddressSpace space
        self.moved = self.error = 0
        while first < self.count and not self.error:
            space, last = <AddressSpace>delegate_of(self.spaces[first]), first
            while last < self.count and last - first < MAX_RANGES and delegate_of(self.spaces[last]) == <void *>space:
                expected += self.local[last].iov_len
                last += 1
            self.moved += space.move(self.local + first, self.remote + first, last - first, write)
            if self.moved < expected:
                self.error = space.error
            first = last
        self.truncate(0)

    cpdef Buffer read(self):
        if self.buffer is not None:
            raise ValueError("this transfer is a write")
        cdef Buffer buffer = allocate(self.size)
        cdef longlong index
        for index in range(self.count):
            self.local[index].iov_base = buffer.data + <size_t>self.local[index].iov_base
        self.run(False)
        return buffer

    cpdef write(self):
        if self.size and self.buffer is None:
            raise ValueError("this transfer is a read")
        self.run(True)


cdef inline void *delegate_of(void *space) noexcept:
    """Returns the address space that makes this one's copies."""
    return space if (<AddressSpace>space).delegate is None else <void *>(<AddressSpace>space).delegate


cdef void *enlarged(void *memory, size_t size) except NULL:
    memory = PyMem_Realloc(memory, size)
    if memory == NULL:
        raise MemoryError
    return memory
