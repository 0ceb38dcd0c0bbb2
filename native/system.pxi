# Barriers, the clock, and the system calls that Python lacks or makes too slowly.

from cpython.exc cimport PyErr_CheckSignals
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from "<sched.h>":
    int sched_yield()

cdef extern from "<malloc.h>":
    int malloc_trim(size_t)

cdef extern from "<sys/epoll.h>" nogil:
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        epoll_data_t data
    int epoll_wait(int, epoll_event *, int, int)

cdef extern from "<sys/prctl.h>":
    int PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG
    int prctl(int, unsigned long, unsigned long, unsigned long, unsigned long)

cdef extern from "<fcntl.h>":
    int F_ADD_SEALS, F_GET_SEALS, F_SEAL_SEAL, F_SEAL_SHRINK
    int fcntl(int, int, ...)

cdef extern from "<sys/mman.h>":
    unsigned MFD_ALLOW_SEALING, MFD_CLOEXEC
    int memfd_create(const char *, unsigned)

cdef extern from "<unistd.h>":
    """
    #include <sys/syscall.h>
    #ifndef SYS_pidfd_open /* The headers may be older than the kernel. */
    #define SYS_pidfd_open 434
    #endif
    """
    long SYS_pidfd_open
    long syscall(long, ...)

cdef extern from *:
    int ATOMIC_SEQ_CST "__ATOMIC_SEQ_CST"
    int ATOMIC_ACQ_REL "__ATOMIC_ACQ_REL"
    void atomic_thread_fence "__atomic_thread_fence" (int)

cdef enum:
    MAX_EVENTS = 32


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


cpdef yield_processor():
    sched_yield()


def trim_heap():
    malloc_trim(0)


def adopt_orphans():
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_when_orphaned(int number):
    prctl(PR_SET_PDEATHSIG, number, 0, 0, 0)


cdef long checked(long outcome) except -1:
    if outcome < 0:
        raise OSError(errno, os.strerror(errno))
    return outcome


def open_pidfd(int pid):
    return checked(syscall(SYS_pidfd_open, pid, 0))


def create_memfd(str name):
    return checked(memfd_create(name.encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING))


def forbid_shrinking(int memfd):
    checked(fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL))


def can_shrink(int descriptor):
    cdef int seals = fcntl(descriptor, F_GET_SEALS)
    return seals < 0 or not seals & F_SEAL_SHRINK
