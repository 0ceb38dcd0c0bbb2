# Buffers, in which every access is checked against the bounds, and the fields in them.

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap

cdef extern from "<endian.h>":
    uint16_t be16toh(uint16_t)
    uint32_t be32toh(uint32_t)
    uint64_t be64toh(uint64_t)

cdef extern from *:
    void builtin_prefetch "__builtin_prefetch"(const void *)

cdef extern from "<sys/mman.h>":
    int MADV_REMOVE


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
        return self if instance is None else self.read64(instance)

    def __set__(self, Buffer instance, ulonglong value):
        self.write(instance, value)

    # tools/layout_access.py makes hot modules call these three in place of the descriptor.

    cpdef longlong read(self, Buffer layout) except? -1:
        return read_field(word_at(layout, 0, self), self)

    cpdef ulonglong read64(self, Buffer layout) except? 0xBAD:
        return read_field(word_at(layout, 0, self), self)

    cpdef write(self, Buffer layout, ulonglong value):
        if value > self.mask:
            raise OverflowError(f"{value:#x} does not fit {self.width} bits")
        write_field(word_at(layout, 0, self), self, value)


cdef int out_of_bounds(Buffer buffer, longlong offset, longlong length) except -1:
    raise IndexError(f"{length} bytes at {offset} lie outside a buffer of {buffer.size}")


cdef inline unsigned char *word_at(Buffer buffer, longlong base, Field field) except NULL:
    cdef longlong offset = base + field.offset
    if offset < 0 or offset > buffer.size - field.size:
        out_of_bounds(buffer, offset, field.size)
    return buffer.data + offset


cdef inline ulonglong read_field(unsigned char *at, Field field) noexcept:
    return load(at, field) >> field.shift & field.mask


cdef inline void write_field(unsigned char *at, Field field, ulonglong value) noexcept:
    cdef ulonglong others = 0
    if field.width < field.size * 8:
        others = load(at, field) & ~(field.mask << field.shift)
    store(at, field, others | (value & field.mask) << field.shift)


@cython.freelist(256)
# A buffer's owner is never part of a cycle, and the collector must not clear it while the buffer points into
# its memory.
@cython.no_gc
cdef class Buffer:
    def __init__(self, longlong size):
        if self.data != NULL:
            raise TypeError("a buffer keeps its memory")
        # Unlike memset, this leaves the pages of a large buffer unallocated until they are used.
        self.data = <unsigned char *>PyMem_Calloc(1, size)
        if self.data == NULL:
            raise MemoryError
        self.size = size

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
        return read_field(word_at(self, base, field), field)

    cpdef ulonglong get64(self, longlong base, Field field) except? 0xBAD:
        return read_field(word_at(self, base, field), field)

    cpdef put(self, longlong base, Field field, ulonglong value):
        write_field(word_at(self, base, field), field, value)

    cpdef copy(self, longlong offset, Buffer source, longlong start, longlong length):
        memmove(self.at(offset, length), source.at(start, length), length)

    cpdef longlong count_equal(self, longlong offset, Buffer other, longlong start, longlong length):
        cdef unsigned char *own = self.at(offset, length)
        cdef unsigned char *others = other.at(start, length)
        cdef longlong count = 0
        if memcmp(own, others, length) == 0:
            return length
        while count < length and own[count] == others[count]:
            count += 1
        return count

    cpdef clear(self, longlong offset, longlong length):
        memset(self.at(offset, length), 0, length)

    cpdef prefetch(self, longlong offset, longlong length):
        cdef unsigned char *start = self.at(offset, length)
        cdef longlong done = 0
        while done < length:
            builtin_prefetch(start + done)
            done += CACHE_LINE

    cpdef Buffer part(self, longlong offset, longlong length):
        return make_view(Buffer.__new__(Buffer), self, offset, length)

    def part_as(self, kind, longlong offset, longlong length):
        return make_view(kind.__new__(kind), self, offset, length)

    def read(self, longlong offset, longlong length):
        return self.at(offset, length)[:length]

    def write(self, longlong offset, data):
        cdef Py_buffer view
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            if view.len:
                memmove(self.at(offset, view.len), view.buf, view.len)
        finally:
            PyBuffer_Release(&view)

    def discard(self):
        madvise(self.data, self.size, MADV_REMOVE)


cdef reserve(Buffer buffer, longlong size):
    buffer.data = <unsigned char *>PyMem_Malloc(size)
    if buffer.data == NULL:
        raise MemoryError
    buffer.size = size


cdef Buffer make_view(Buffer view, Buffer owner, longlong offset, longlong length):
    view.data, view.size, view.owner = owner.at(offset, length), length, owner
    return view


cpdef Buffer allocate(longlong size):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    reserve(buffer, size)
    return buffer


cpdef object new_layout(type kind, longlong size):
    """What `kind()` gives for a layout. Like the next, it is for code that tools/layout_access.py writes."""
    cdef Buffer layout = kind.__new__(kind)
    reserve(layout, size)
    memset(layout.data, 0, size)
    return layout


cpdef object view_layout(type kind, longlong size, Buffer buffer, longlong offset=0):
    """What `kind.at(buffer, offset)` gives."""
    return make_view(kind.__new__(kind), buffer, offset, size)


cdef class Structure(Buffer):
    """The base of wire/layout.py's `Layout`. Every command makes several, so these methods must be fast."""

    def __init__(self, **values):
        Buffer.__init__(self, self.SIZE)
        for name, value in values.items():
            self.FIELDS[name].__set__(self, value)

    @classmethod
    def parse(cls, data, longlong offset=0):
        cdef longlong size = cls.SIZE, left = len(data) - offset
        if left < size:
            raise ValueError(f"{cls.__name__} takes {size} bytes, and {left} are left")
        layout = new_layout(cls, size)
        layout.write(0, data[offset : offset + size])
        return layout

    def __bytes__(self):
        return self.at(0, self.size)[: self.size]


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
