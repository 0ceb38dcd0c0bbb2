"""Where the pages of regions are, after any sequence of moves and losses."""

import ctypes
import mmap
import os
from errno import ESTALE
from mmap import PAGESIZE
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from softhca.host.memory.access import ProcessMemory
from softhca.host.memory.mappings import Mapping, Mappings, Permission, parse_line
from softhca.host.memory.pins import Pin
from softhca.host.memory.ranges import RangeIndex
from softhca.host.memory.table import PinTable, TableHeader
from softhca.host.memory.tracker import PinTracker
from softhca.host.protocol import Change, PageRange
from softhca.native import Buffer, LocalSpace, Transfer

PAGES, STEPS = 12, 20
MOVE_AND_LEAVE_MAPPED = 7  # MREMAP_MAYMOVE, MREMAP_FIXED and MREMAP_DONTUNMAP
spans = st.tuples(st.integers(0, PAGES - 1), st.integers(1, PAGES)).map(
    lambda span: range(span[0], min(span[0] + span[1], PAGES))
)
steps = st.tuples(st.sampled_from(["pin", "pin", "unpin", "keep", "lose"]), spans, st.booleans())


class Model:
    """Kept pages go to a fresh part of one buffer. Each region also has a plain table of its pages."""

    def __init__(self):
        self.buffer = Buffer(PAGES * (STEPS + 1) * PAGESIZE)
        space = LocalSpace(self.buffer, 0)
        self.memory = SimpleNamespace(pid=1, space=space, physical_space=space)
        self.tracker = PinTracker(self.memory, PinTable())
        os.close(self.tracker.table.memfd)
        self.places = {}
        self.kept = []

    def pin(self, pages, flag):
        pin = Pin(self.memory, False, bool)
        self.tracker.pin(pin, pages.start * PAGESIZE, len(pages) * PAGESIZE)
        self.places[pin] = {page: page for page in pages}

    def unpin(self, pages, flag):
        if self.places:
            pin = list(self.places)[pages.start % len(self.places)]
            self.tracker.unpin(pin)
            del self.places[pin]

    def replace(self, pages, new_place):
        for places in self.places.values():
            places.update({page: new_place(place) for page, place in places.items() if place in pages})

    def keep(self, pages, has_happened):
        target = (len(self.kept) + 1) * PAGES
        self.tracker.begin_move(
            pages.start * PAGESIZE, pages.stop * PAGESIZE, target * PAGESIZE, Change.UNMAP
        )
        self.tracker.end_move(has_happened)
        if has_happened:
            self.kept.append(range(target, target + len(pages)))
            self.replace(pages, lambda place: target + place - pages.start)

    def lose(self, pages, has_happened):
        self.tracker.begin_loss(pages.start * PAGESIZE, pages.stop * PAGESIZE)
        self.tracker.end_loss(has_happened)
        if has_happened:
            self.replace(pages, lambda place: None)

    def listed_pages(self):
        table = self.tracker.table.memory
        used = TableHeader.at(table).used
        entries = [PageRange.at(table, TableHeader.SIZE + index * PageRange.SIZE) for index in range(used)]
        return {page for one in entries for page in range(one.start // PAGESIZE, one.end // PAGESIZE)}

    def check_dma(self, pin, places):
        source, transfer = Buffer(len(places) * PAGESIZE), Transfer()
        source.write(0, b"".join(bytes([page + 1]) * PAGESIZE for page in places))
        expected = bytearray(self.buffer.size)
        for page, place in places.items():
            if place is not None:
                expected[place * PAGESIZE : (place + 1) * PAGESIZE] = bytes([page + 1]) * PAGESIZE
        self.buffer.clear(0, self.buffer.size)
        transfer.source(source, 0)
        transfer.add(pin, min(places) * PAGESIZE, source.size)
        transfer.write()
        assert transfer.error == 0
        assert bytes(self.buffer) == expected
        transfer.add(pin, min(places) * PAGESIZE, source.size)
        read = bytes(transfer.read())
        readable = [*places.values(), None].index(None) * PAGESIZE
        assert (transfer.moved, transfer.error) == (readable, 0 if readable == source.size else ESTALE)
        assert read[:readable] == bytes(source)[:readable]


@given(st.lists(steps, max_size=STEPS))
def test_dma_finds_each_page_where_it_was_last_moved_to(history):
    model = Model()
    for name, pages, flag in history:
        getattr(model, name)(pages, flag)
    for pin, places in model.places.items():
        model.check_dma(pin, places)
    pinned = {place for places in model.places.values() for place in places.values()} - {None}
    assert model.listed_pages() == pinned
    unused = sorted(kept.address // PAGESIZE for kept in model.tracker.unused)
    assert unused == [pages.start for pages in model.kept if pinned.isdisjoint(pages)]


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 100))), st.integers(0, 400), st.integers(1, 50))
def test_the_index_finds_just_the_ranges_that_overlap(extents, start, length):
    index, items = RangeIndex(), [SimpleNamespace(address=at, length=size) for at, size in extents]
    for item in items:
        index.add(item)
    for item in items[::3]:
        index.remove(item)
    left = [(at, size) for number, (at, size) in enumerate(extents) if number % 3]
    found = [(item.address, item.length) for item in index.overlapping(start, start + length)]
    assert sorted(found) == sorted(
        (at, size) for at, size in left if at < start + length and start < at + size
    )
    assert found == sorted(found, key=lambda one: one[0])


def test_a_line_of_the_list_of_mappings():
    line = "7f00-8f00 r--s 00002000 00:01 77        /a name with spaces (deleted)\n"
    assert parse_line(line) == Mapping(
        0x7F00, 0x8F00, Permission.READ | Permission.SHARED, (0, 1), 77, 0x2000
    )


def test_asking_for_mappings_and_reading_their_list_agree():
    mappings = Mappings(os.getpid())
    asked = [mapping for mapping in mappings.walk(0) if mapping.has_file]
    mappings.close()
    assert asked == [mapping for mapping in mappings.walk(0) if mapping.has_file]
    assert asked


@pytest.mark.parametrize("protection", [0, mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE])
@pytest.mark.parametrize("is_moved_first", [False, True])
def test_dma_during_a_move_reaches_the_pages_whatever_their_protection(protection, is_moved_first):
    libc, pages = ctypes.CDLL(None), mmap.mmap(-1, 3 * PAGESIZE, flags=mmap.MAP_PRIVATE)
    guard = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    old, new = (ctypes.c_void_p(guard + page * PAGESIZE) for page in (1, 2))
    pages[PAGESIZE : PAGESIZE + 6] = b"before"
    assert (libc.mprotect(old, PAGESIZE, protection), libc.mprotect(new, PAGESIZE, 0)) == (0, 0)
    with open("/proc/self/mem", "r+b", buffering=0) as file:
        memory = ProcessMemory(os.getpid(), guard, file.fileno())
        tracker, pin, seen, written = (
            PinTracker(memory, PinTable()),
            Pin(memory, False, bool),
            Buffer(6),
            Buffer(2),
        )
        os.close(tracker.table.memfd)
        written.write(0, b"BE")

        def move():
            libc.mremap(old, PAGESIZE, PAGESIZE, MOVE_AND_LEAVE_MAPPED, new)

        def read_and_write():
            assert (pin.copy(seen, old.value, False), bytes(seen)) == (6, b"before")
            assert pin.copy(written, old.value, True) == 2

        tracker.pin(pin, old.value, PAGESIZE)
        tracker.begin_move(old.value, old.value + PAGESIZE, new.value, Change.DISCARD)
        for step in (move, read_and_write) if is_moved_first else (read_and_write, move):
            step()
        tracker.end_move(has_happened=True)
        assert memory.physical_space.copy(seen, new.value, False) == 6
        memory.close()
    assert bytes(seen) == b"BEfore"
