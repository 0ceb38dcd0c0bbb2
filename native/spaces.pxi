# Address spaces: the memory that an adapter's direct memory access (DMA) reaches.
#
# A program may poll the last word of a message, and read the rest as soon as that word has changed. That
# works on hardware, because an adapter stores bytes in order, but memmove and the kernel's copies do not. So
# we write every range as two copies: first its body, and then its last word. We also read a word in one
# piece, because a processor may be storing to it. A word that is part old and part new is called torn.

from posix.unistd cimport pread, pwrite

cdef extern from "<sys/uio.h>":
    """
    #if defined(__x86_64__)
    #define KEEPS_STORE_ORDER 1
    #else
    #define KEEPS_STORE_ORDER 0
    #endif
    static inline void copy_word(void *to, const void *from)
    {
        typedef struct __attribute__((packed, may_alias)) { unsigned long long value; } word;
        ((volatile word *)to)->value = ((const volatile word *)from)->value;
    }
    """
    bint KEEPS_STORE_ORDER
    void copy_word(void *, const void *)
    ssize_t process_vm_readv(int, const iovec *, size_t, const iovec *, size_t, unsigned long)
    ssize_t process_vm_writev(int, const iovec *, size_t, const iovec *, size_t, unsigned long)

cdef enum:
    WORD = 8
    CACHE_LINE = 64
    SMALLEST_PAGE = 4096
    MAX_IOVECS = 1024  # This is the kernel's limit for one call.
    MAX_RANGES = 511  # A range takes up to two iovecs, and the guard page takes one.
    STAGING_SIZE = 128  # This fits a cache line's worth of bytes that start anywhere in a line.
    AGREEING_READS = 5
    MAX_READS = 256

cdef unsigned char staging_area[(MAX_RANGES + 1) * STAGING_SIZE]


cdef inline unsigned char *staging(longlong index, void *remote) noexcept:
    """Returns a place for a short copy, at the same offset in its cache line as `remote`.

    Processors copy byte by byte when the low bits of the two addresses are close, and that tears words.
    """
    cdef size_t base = <size_t>staging_area + index * STAGING_SIZE
    return <unsigned char *>(base + (<size_t>remote - base) % CACHE_LINE)


cdef inline size_t end(iovec vector) noexcept:
    return <size_t>vector.iov_base + vector.iov_len


cdef inline iovec span(void *base, size_t length) noexcept:
    cdef iovec vector
    vector.iov_base, vector.iov_len = base, length
    return vector


cdef inline size_t body_size(size_t length) noexcept:
    return length - WORD if length > WORD else 0


cdef inline size_t extra_byte(iovec remote) noexcept:
    """Returns 1 if we should read one more byte, which we do unless the range ends its page.

    Some processors copy the last byte of a short range on its own, and that would tear its last word.
    """
    return end(remote) % SMALLEST_PAGE != 0


cdef inline bint is_last_word_of_page(iovec remote) noexcept:
    return remote.iov_len == WORD and not extra_byte(remote)


cdef class AddressSpace:
    cdef longlong move(self, iovec *local, iovec *remote, longlong count, bint write) except -1:
        """Copies the ranges in order. Returns how many bytes it moved, and sets `error` if it stopped early."""
        self.error = EFAULT
        return 0

    def copy(self, Buffer buffer not None, ulonglong address, bint write):
        cdef iovec local = span(buffer.data, buffer.size), remote = span(<void *>address, buffer.size)
        return self.move(&local, &remote, 1, write)


cdef inline void copy_in_order(unsigned char *to, unsigned char *source, size_t length) noexcept:
    cdef size_t body = body_size(length)
    if length < WORD:
        memmove(to, source, length)
    else:
        memmove(to, source, body)
        atomic_thread_fence(ATOMIC_ACQ_REL)
        copy_word(to + body, source + body)
    atomic_thread_fence(ATOMIC_ACQ_REL)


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
                copy_in_order(self.buffer.data + offset, <unsigned char *>local[index].iov_base, length)
            else:
                copy_in_order(<unsigned char *>local[index].iov_base, self.buffer.data + offset, length)
            moved += length
            if length < remote[index].iov_len:
                break
        return moved


cdef class PinnedSpace(AddressSpace):
    def __init__(self, AddressSpace process not None):
        self.delegate = process

    def divert(self):
        self.delegate = None

    cdef longlong move(self, iovec *local, iovec *remote, longlong count, bint write) except -1:
        cdef longlong index, part, moved = 0
        cdef Buffer view
        for index in range(count):
            view = Buffer.__new__(Buffer)
            view.data, view.size, view.owner = <unsigned char *>local[index].iov_base, local[index].iov_len, self
            try:
                part = self.copy_diverted(view, <size_t>remote[index].iov_base, write)
            finally:
                view.data = NULL
            moved += part
            if part < view.size:
                break
        return moved
