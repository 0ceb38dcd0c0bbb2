"""Where the pages of regions are, after any sequence of moves and losses."""

import os
from errno import ESTALE
from mmap import PAGESIZE
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from softhca.host.memory.mappings import Mapping, Mappings, Permission, parse_line
from softhca.host.memory.pins import Pin
from softhca.host.memory.ranges import RangeIndex
from softhca.host.memory.table import PinTable, TableHeader
from softhca.host.memory.tracker import PinTracker
from softhca.host.protocol import Change, PageRange
from softhca.native import Buffer, LocalSpace, Transfer

PAGES, STEPS = 12, 20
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
