cimport cython
from posix.uio cimport iovec

ctypedef long long longlong
ctypedef unsigned long long ulonglong


@cython.final
cdef class Field:
    cdef readonly longlong offset, size, shift, width
    cdef readonly bint big_endian
    cdef ulonglong mask
    cpdef longlong read(self, Buffer layout) except? -1
    cpdef ulonglong read64(self, Buffer layout) except? 0xBAD
    cpdef write(self, Buffer layout, ulonglong value)


cdef class Buffer:
    cdef unsigned char *data
    cdef readonly longlong size
    cdef object owner
    cdef unsigned char *at(self, longlong offset, longlong length) except NULL
    cpdef longlong get(self, longlong base, Field field) except? -1
    cpdef ulonglong get64(self, longlong base, Field field) except? 0xBAD
    cpdef put(self, longlong base, Field field, ulonglong value)
    cpdef copy(self, longlong offset, Buffer source, longlong start, longlong length)
    cpdef longlong count_equal(self, longlong offset, Buffer other, longlong start, longlong length)
    cpdef clear(self, longlong offset, longlong length)
    cpdef prefetch(self, longlong offset, longlong length)
    cpdef Buffer part(self, longlong offset, longlong length)


@cython.final
cdef class Fifo:
    cdef list slots
    cdef longlong first, mask
    cdef readonly longlong count
    cdef grow(self)
    cpdef push(self, item)
    cpdef take(self)
    cpdef peek(self, longlong index)
    cpdef keep(self, longlong count)


cdef class AddressSpace:
    cdef public int error
    cdef AddressSpace delegate  # If set, this other address space makes the copies.
    cdef longlong move(self, iovec *local, iovec *remote, longlong count, bint write) except -1


cdef class LocalSpace(AddressSpace):
    cdef readonly Buffer buffer
    cdef readonly ulonglong base
    cdef longlong move(self, iovec *local, iovec *remote, longlong count, bint write) except -1


@cython.final
cdef class Transfer:
    cdef iovec *local
    cdef iovec *remote
    cdef void **spaces  # The address space of each range.
    cdef longlong count, capacity, cursor
    cdef Buffer buffer  # The buffer from which a write takes its next bytes.
    cdef Fifo held  # It keeps the buffers and spaces alive that the ranges point to.
    cdef readonly longlong size, moved
    cdef readonly int error
    cdef grow(self)
    cdef run(self, bint write)
    cpdef source(self, Buffer buffer, longlong offset)
    cpdef add(self, AddressSpace space, ulonglong address, longlong length)
    cpdef truncate(self, longlong size)
    cpdef Buffer read(self)
    cpdef write(self)


cpdef Buffer allocate(longlong size)
cpdef object new_layout(type kind, longlong size)
cpdef object view_layout(type kind, longlong size, Buffer buffer, longlong offset=*)
cpdef fence()
cpdef order()
cpdef longlong monotonic_ns() noexcept
cpdef list await_descriptors(int epoll, int milliseconds)
cpdef yield_processor()
