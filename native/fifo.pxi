# A queue of objects, in a list that is used as a ring.

from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.ref cimport Py_DECREF, Py_INCREF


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
        replace_item(self, self.count, item)
        self.count += 1

    cpdef take(self):
        if not self.count:
            raise IndexError("the queue is empty")
        item = replace_item(self, 0, None)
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
            replace_item(self, self.count, None)


cdef inline replace_item(Fifo fifo, longlong index, item):
    """Stores an item, and returns the old one. The list's reference to the old one goes to the caller."""
    cdef longlong slot = fifo.first + index & fifo.mask
    old = <object>PyList_GET_ITEM(fifo.slots, slot)
    Py_DECREF(old)
    Py_INCREF(item)
    PyList_SET_ITEM(fifo.slots, slot, item)
    return old
