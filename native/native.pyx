"""Raw memory and system calls. src/softhca/native.pyi documents the interface."""

import os

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from libc.errno cimport EFAULT, EINTR, ESRCH, errno
from libc.string cimport memcmp, memcpy, memmove, memset

include "buffers.pxi"
include "fifo.pxi"
include "system.pxi"
include "spaces.pxi"
include "process.pxi"
include "transfer.pxi"

U64 = int


def short_lived(kind):
    return kind
