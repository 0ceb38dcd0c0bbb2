"""Batches of copies, to a buffer of this process and through the kernel."""

import ctypes
import mmap
import os
import random
import re
import sys
from errno import EFAULT, ESRCH

import pytest
from harness import run
from hypothesis import given
from hypothesis import strategies as st

from softhca.native import Buffer, LocalSpace, ProcessSpace, Transfer

PAGE = mmap.PAGESIZE
SIZE = 3 * PAGE
NO_PROCESS = 0
libc = ctypes.CDLL(None)

offsets = st.one_of(
    st.integers(0, SIZE - 1), st.sampled_from([PAGE - 64, PAGE - 16, PAGE - 8, PAGE, SIZE - 8])
)
lengths = st.one_of(st.sampled_from([1, 7, 8, 8, 9, 64, 65]), st.integers(1, 2 * PAGE))
ranges = st.lists(
    st.tuples(offsets, lengths).map(lambda one: (one[0], min(one[1], SIZE - one[0]))), min_size=1
)


class Memory:
    """Three pages, then one that is closed to every access, then the guard."""

    def __init__(self, file):
        self.file = file
        self.pages = mmap.mmap(-1, SIZE + 2 * PAGE, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.guard = self.address + SIZE + PAGE
        assert not libc.mprotect(ctypes.c_void_p(self.address + SIZE), PAGE, 0)

    def space(self, way):
        if way == "local":
            buffer = Buffer(SIZE)
            return LocalSpace(buffer, self.address), memoryview(buffer)
        pid = os.getpid() if way == "process_vm" else NO_PROCESS
        return ProcessSpace(pid, self.guard, self.file), memoryview(self.pages)[:SIZE]


@pytest.fixture(scope="module")
def memory():
    with open("/proc/self/mem", "r+b", buffering=0) as file:
        yield Memory(file.fileno())


def filled(data):
    buffer = Buffer(len(data))
    buffer.write(0, data)
    return buffer


@pytest.mark.parametrize("way", ["local", "process_vm", "memory file"])
@given(ranges, st.sampled_from([1, 1, 1, 600]))
def test_a_batch_equals_its_copies_one_by_one(memory, way, parts, repeats):
    parts = parts[:2] * repeats if repeats > 1 else parts
    space, view = memory.space(way)
    data = random.Random(len(parts)).randbytes(sum(length for _, length in parts))
    expected, transfer, at = bytearray(view), Transfer(), 0
    transfer.source(filled(data), 0)
    for offset, length in parts:
        transfer.add(space, memory.address + offset, length)
        expected[offset : offset + length] = data[at : at + length]
        at += length
    transfer.write()
    assert (transfer.error, transfer.moved, bytes(view)) == (0, len(data), expected)
    for offset, length in parts:
        transfer.add(space, memory.address + offset, length)
    read = bytes(transfer.read())
    assert (transfer.error, read) == (0, b"".join(expected[start : start + size] for start, size in parts))


@pytest.mark.parametrize("length", [9, 64, 300])
def test_a_fault_ends_the_batch_and_counts_what_came_before(memory, length):
    space, transfer = memory.space("process_vm")[0], Transfer()
    for address, size in ((memory.address, 8), (memory.address + SIZE - 8, length), (memory.address, 8)):
        transfer.add(space, address, size)
    transfer.read()
    assert (transfer.error, transfer.moved) == (EFAULT, 16)


def test_only_a_space_that_ignores_protection_reaches_a_closed_page(memory):
    plain, forceful = (ProcessSpace(os.getpid(), memory.guard, memory.file, force) for force in (False, True))
    data, back = filled(bytes(range(200))), Buffer(200)
    assert plain.copy(data, memory.address + SIZE - 100, True) == 100
    assert forceful.copy(data, memory.address + SIZE - 100, True) == 200
    assert (forceful.copy(back, memory.address + SIZE - 100, False), bytes(back)) == (200, bytes(data))


def test_the_kernel_is_given_each_last_word_as_a_copy_of_its_own():
    """Only some processors reorder the stores of one copy, so a test of the effect cannot always fail."""
    script = """if True:
        import ctypes, os
        from softhca.native import Buffer, ProcessSpace, Transfer
        memory, transfer = ctypes.create_string_buffer(1024), Transfer()
        start = ctypes.addressof(memory)
        space = ProcessSpace(os.getpid(), start + 1000)
        transfer.source(Buffer(316), 0)
        for offset, length in ((0, 300), (300, 8), (308, 8)):
            transfer.add(space, start + offset, length)
        transfer.write()"""
    tracer = ["strace", "--trace=process_vm_writev", "--string-limit=9"]
    local_ranges = run(*tracer, sys.executable, "-c", script).stderr.partition("}],")[0]
    assert re.findall(r"iov_len=(\d+)", local_ranges) == ["1", "292", "8", "8", "8"]  # The guard is first.


def test_nothing_moves_once_the_guard_is_gone(memory):
    space = ProcessSpace(os.getpid(), memory.address + SIZE)
    memory.pages[:8] = bytes(8)
    assert (space.copy(filled(b"\xff" * 8), memory.address, True), space.error) == (0, ESRCH)
    assert memory.pages[:8] == bytes(8)
