# Batches of copies to and from address spaces.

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
        if space is None:
            raise TypeError("a range needs an address space")
        if self.sources.count:
            near = <size_t>(<Buffer>self.sources.peek(self.sources.count - 1)).at(self.cursor, length)
            self.cursor += length
        self.size += length
        # An address space keeps the order of ranges, and never tears a word that is a range of its own.
        # So only reads of more than a word are joined.
        if (count and not self.sources.count and self.spaces.peek(count - 1) is space
                and end(self.remote[count - 1]) == address
                and length != WORD and self.remote[count - 1].iov_len != WORD):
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

    cdef AddressSpace space_at(self, longlong index):
        cdef AddressSpace space = <AddressSpace>self.spaces.peek(index)
        return space if space.route is None else space.route

    cdef run(self, bint write):
        cdef longlong first = 0, last, expected = 0, count = self.spaces.count
        cdef AddressSpace space
        self.moved = self.error = 0
        while first < count and not self.error:
            space, last = self.space_at(first), first
            while last < count and last - first < MAX_RANGES and self.space_at(last) is space:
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


cdef iovec *enlarged(iovec *vectors, longlong count) except NULL:
    vectors = <iovec *>PyMem_Realloc(vectors, count * sizeof(iovec))
    if vectors == NULL:
        raise MemoryError
    return vectors
