"""Memory at the level of system calls."""

import ctypes
import mmap

PAGE = mmap.PAGESIZE
MAP_FIXED_NOREPLACE = 0x100000
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def map_pages(count, protection=mmap.PROT_READ | mmap.PROT_WRITE, at=None):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (MAP_FIXED_NOREPLACE if at else 0)
    return libc.mmap(at, count * PAGE, protection, flags, -1, 0)
