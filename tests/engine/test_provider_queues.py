"""Queues in a program's memory: the search for doorbell records that have changed, and copied receives."""

from mmap import PAGESIZE
from random import Random

import pytest

from softhca.adapters.connectx.formats import LinkSegment, PointerSegment, QueueRecord
from softhca.adapters.connectx.receive_queue import ReceiveWorkQueue
from softhca.host.provider_queues.words import WatchedWords
from softhca.native import Buffer, LocalSpace
from softhca.scheduler import MICROSECOND
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.queue_memory import CopiedQueueMemory, QueueMemory

RECORDS, STRIDE, WORD, BASE = 300, 64, 4, 7 * PAGESIZE


class Listener(Doorbell):
    def __init__(self):
        self.values = []
        self.then = lambda: None

    def ring(self, value):
        self.values.append(value)
        self.then()


class Records:
    """Even records are shared, and odd ones are copied."""

    def __init__(self):
        self.memory = Buffer(RECORDS * STRIDE)
        self.space = LocalSpace(self.memory, BASE)
        self.words = WatchedWords()
        self.listeners = [Listener() for _ in range(RECORDS)]
        self.watches = {}

    def watch(self, index):
        copied = CopiedQueueMemory(self.space, BASE + index * STRIDE, 2 * WORD)
        memory = copied if index % 2 else QueueMemory(self.memory.part(index * STRIDE, 2 * WORD))
        self.watches[index] = self.words.add(memory, WORD, self.listeners[index], True)

    def store(self, index, value):
        self.memory.write(index * STRIDE + WORD, value.to_bytes(WORD, "big"))


@pytest.mark.parametrize("seed", range(4))
def test_each_change_of_a_watched_word_rings_once(seed):
    random, records, now = Random(seed), Records(), 0
    expected = [[] for _ in range(RECORDS)]
    for value in range(0xFFFF0000, 0xFFFF0000 + 100):
        for index in random.sample(range(RECORDS), 20):
            if index in records.watches:
                records.watches.pop(index).cancel()
            else:
                records.watch(index)
        for index in random.sample(range(RECORDS), 5):
            records.store(index, value)
            expected[index] += [value] * (index in records.watches)
        if random.random() < 0.5:
            records.words.look_at_all(now)
        else:
            for _ in records.words.groups:
                now += random.choice((0, 100 * MICROSECOND))
                records.words.look_at_some(now)
        assert [listener.values for listener in records.listeners] == expected


@pytest.mark.parametrize("first", [0, 1], ids=["shared", "copied"])
def test_a_doorbell_may_cancel_the_watch_on_a_word_that_has_changed_too(first):
    records, indexes = Records(), range(first, first + 6, 2)
    for index in indexes:
        records.watch(index)
        records.store(index, 1)
    records.listeners[first].then = records.watches[first + 2].cancel
    assert records.words.look_at_all(0)
    assert [records.listeners[index].values for index in indexes] == [[1], [], [1]]


@pytest.mark.parametrize("seed", range(4))
def test_a_copied_srq_gives_each_receive_as_it_was_posted(seed):
    """The adapter loads several at once, while the program posts to the free slots in any order."""
    random, slots, size = Random(seed), 32, LinkSegment.SIZE + PointerSegment.SIZE
    memory, record = Buffer(slots * size), QueueRecord()
    copied = CopiedQueueMemory(LocalSpace(memory, BASE), BASE, memory.size)
    queue = ReceiveWorkQueue(0, True, copied, 0, slots, size, QueueMemory(record))
    head, free, posted = 0, list(range(1, slots)), []
    for address in range(1000):
        if free and random.random() < 0.5:
            following = head + 1 if head + 1 in free and random.random() < 0.8 else random.choice(free)
            free.remove(following)
            wqe = bytes(LinkSegment(next_index=following)) + bytes(PointerSegment(length=1, address=address))
            memory.write(head * size, wqe)
            posted.append((head, address))
            head, record.receives = following, record.receives + 1
        elif posted:
            fetched = queue.fetch()
            assert (fetched.wr_id, fetched.sges[0].address) == posted.pop(0)
            free.append(fetched.wr_id)
