# Direct memory access (DMA) to another process.
#
# A real adapter reads and writes a program's pages over the PCI bus. The daemon does it with process_vm_readv
# and process_vm_writev, which copy many ranges between two processes in one system call, with no help from
# the program. Where the kernel refuses those, the daemon uses the process's memory file, /proc/PID/mem, which
# the shim has opened for it.
#
# Those calls name a process by its pid, which outlives an exec and is reused after an exit. So each call
# first copies one byte of a guard page, which the shim has mapped at a random address. In any other address
# space that copy fails, and the call moves nothing.
#
# Below, `near` is the daemon's side of a copy and `far` is the program's. spaces.pxi says why ranges are
# split, and why short ones pass through a staging area.

cdef struct Vectors:
    iovec items[MAX_IOVECS]
    size_t count


cdef inline void push(Vectors *vectors, void *base, size_t length) noexcept:
    vectors.items[vectors.count] = span(base, length)
    vectors.count += 1


cdef inline void extend_or_push(Vectors *far, void *base, size_t length) noexcept:
    """Adds a remote range, and joins it to the previous one where that is safe.

    The kernel pins pages again for each remote range, which takes ten times as long as a short copy. It still
    makes a separate copy for each local range, and on x86 that is enough to keep their stores in order.
    """
    if KEEPS_STORE_ORDER and end(far.items[far.count - 1]) == <size_t>base:
        far.items[far.count - 1].iov_len += length
    else:
        push(far, base, length)


cdef class ProcessSpace(AddressSpace):
    cdef int pid, memory_file
    cdef size_t guard
    cdef bint ignores_protection

    def __init__(self, int pid, size_t guard, int memory_file=-1, bint ignores_protection=False):
        self.pid, self.guard = pid, guard
        self.memory_file, self.ignores_protection = memory_file, ignores_protection

    def close(self):
        self.pid, self.memory_file = 0, -1

    cdef longlong move(self, iovec *local, iovec *remote, longlong count, bint write) except -1:
        cdef longlong first = 0, last, part, moved = 0
        while first < count:
            last = first
            while last < count and (write or not is_last_word_of_page(remote[last])):
                last += 1
            if last == first:
                last += 1
                part = self.read_until_stable(local + first, remote + first)
            else:
                part = self.copy_ranges(local + first, remote + first, last - first, write)
            moved += part
            if self.error:
                break
            first = last
        return moved

    cdef longlong read_until_stable(self, iovec *local, iovec *remote) noexcept:
        """Reads the last word of a page until several reads agree.

        There is no extra byte to read after that word, so a read may tear it. But the same torn value hardly
        ever comes twice.
        """
        cdef ulonglong previous = 0, value = 0
        cdef longlong moved = 0, agreeing = 0
        for _ in range(MAX_READS):
            moved = self.copy_ranges(local, remote, 1, False)
            copy_word(&value, local.iov_base)
            agreeing = agreeing + 1 if value == previous else 1
            previous = value
            if self.error or agreeing == AGREEING_READS:
                break
        return moved

    cdef longlong copy_ranges(self, iovec *local, iovec *remote, longlong count, bint write) noexcept:
        """Copies the ranges with system calls, and uses the memory file for what those cannot reach."""
        cdef longlong index = 0, moved = 0
        cdef size_t part
        while index < count:
            if write:
                part = self.write_directly(local + index, remote + index, count - index)
            else:
                part = self.read_directly(local + index, remote + index, count - index)
            while index < count and part >= remote[index].iov_len:
                part -= remote[index].iov_len
                moved += remote[index].iov_len
                index += 1
            if index == count:
                break
            if self.memory_file >= 0 and (self.error != EFAULT or self.ignores_protection):
                part = self.copy_through_file(local[index], remote[index], part, write)
            moved += part
            if part < remote[index].iov_len:
                return moved
            index += 1
        self.error = 0
        return moved

    cdef size_t write_directly(self, iovec *local, iovec *remote, longlong count) noexcept:
        cdef Vectors near, far
        cdef longlong index
        cdef size_t body, tail
        cdef char *address
        cdef unsigned char *staged
        self.begin_at_guard(&near, &far)
        for index in range(count):
            address, body = <char *>remote[index].iov_base, body_size(remote[index].iov_len)
            tail = remote[index].iov_len - body
            if body:
                push(&near, local[index].iov_base, body)
                extend_or_push(&far, address, body)
            staged = staging(index, address + body)
            if tail == WORD:
                copy_word(staged, <char *>local[index].iov_base + body)
            else:
                memcpy(staged, local[index].iov_base, tail)
            push(&near, staged, tail)
            extend_or_push(&far, address + body, tail)
        return self.call_kernel(&near, &far, True)

    cdef size_t read_directly(self, iovec *local, iovec *remote, longlong count) noexcept:
        cdef Vectors near, far
        cdef longlong index
        cdef size_t asked, part, left, moved = 0
        self.begin_at_guard(&near, &far)
        for index in range(count):
            asked = remote[index].iov_len
            if asked <= CACHE_LINE:
                asked += extra_byte(remote[index])
                push(&near, staging(index, remote[index].iov_base), asked)
            else:
                push(&near, local[index].iov_base, asked)
            push(&far, remote[index].iov_base, asked)
        left = self.call_kernel(&near, &far, False)
        for index in range(count):
            part = min(left, remote[index].iov_len)
            if remote[index].iov_len <= CACHE_LINE:
                memcpy(local[index].iov_base, near.items[index + 1].iov_base, part)
            moved += part
            left -= min(left, far.items[index + 1].iov_len)
        return moved

    cdef inline void begin_at_guard(self, Vectors *near, Vectors *far) noexcept:
        near.count = far.count = 0
        push(near, staging_area + sizeof(staging_area) - 1, 1)
        push(far, <void *>self.guard, 1)

    cdef size_t call_kernel(self, Vectors *near, Vectors *far, bint write) noexcept:
        """Returns how many bytes it moved after the guard's, and sets `error` to why it may have stopped."""
        cdef ssize_t moved
        self.error = ESRCH
        if self.pid == 0:
            return 0
        if write:
            moved = process_vm_writev(self.pid, near.items, near.count, far.items, far.count, 0)
        else:
            moved = process_vm_readv(self.pid, near.items, near.count, far.items, far.count, 0)
        if moved > 0:
            self.error = EFAULT
            return moved - 1
        if errno == EFAULT or errno == ESRCH:  # The pid no longer leads to this address space.
            self.pid = 0
        else:
            self.error = errno
        return 0

    cdef size_t copy_through_file(self, iovec local, iovec remote, size_t done, bint write) noexcept:
        """Copies one range from its byte `done` on. Returns how much of it is done then."""
        cdef size_t stop, far, body = body_size(remote.iov_len)
        cdef char *near
        cdef ssize_t part
        if not write and remote.iov_len <= CACHE_LINE:
            return self.read_line_through_file(local, remote)
        while done < remote.iov_len:
            stop = body if done < body else remote.iov_len
            near, far = <char *>local.iov_base + done, <size_t>remote.iov_base + done
            if write:
                part = pwrite(self.memory_file, near, stop - done, far)
            else:
                part = pread(self.memory_file, near, stop - done, far)
            if part <= 0:
                self.error = file_error(part)
                break
            done += part
        return done

    cdef size_t read_line_through_file(self, iovec local, iovec remote) noexcept:
        """The kernel copies into the start of a page of its own, so we read from the start of a cache line."""
        cdef size_t lead = <size_t>remote.iov_base % CACHE_LINE, asked = lead + remote.iov_len + extra_byte(remote)
        cdef ssize_t got = pread(self.memory_file, staging_area, asked, <size_t>remote.iov_base - lead)
        cdef size_t part = min(<size_t>max(got - <ssize_t>lead, 0), remote.iov_len)
        memcpy(local.iov_base, staging_area + lead, part)
        self.error = file_error(got)
        return part


cdef inline int file_error(ssize_t outcome) noexcept:
    """Returns the errno for a short copy. A memory file reads as empty once its address space is gone."""
    return ESRCH if outcome == 0 else EFAULT
