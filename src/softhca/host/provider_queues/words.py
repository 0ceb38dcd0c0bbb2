"""Finds the words of doorbell records that have changed.

A program may have thousands of records, of which few are in use at a time. So words are kept in groups. The
groups that have changed lately are looked at every time, and the others take turns.
"""

from __future__ import annotations

from mmap import PAGESIZE
from typing import Final, final

from softhca.native import U64, AddressSpace, Buffer, Transfer, order
from softhca.scheduler import MICROSECOND, MILLISECOND
from softhca.verbs.doorbell import Doorbell, RecordWatch
from softhca.verbs.queue_memory import CopiedQueueMemory, QueueMemory
from softhca.wire.layout import Layout, bits


class RecordWord(Layout, size=4):
    value = bits(0, 0, 32)


SHARED_WORDS_IN_A_GROUP: Final = 32
ACTIVE_TIME: Final = MILLISECOND
# A quiet group gets a turn at each look, and one more for each such time since the last look. So long turns
# of other work do not slow the round down.
TIME_FOR_A_GROUP: Final = 10 * MICROSECOND
GroupKey = tuple[AddressSpace | None, int]


@final
class WatchedWord(RecordWatch):
    def __init__(
        self, group: WordGroup, memory: QueueMemory, offset: int, doorbell: Doorbell, is_announced: bool
    ) -> None:
        self.group: WordGroup | None = group
        self.memory = memory
        self.buffer: Buffer = memory.buffer
        self.offset = offset
        self.address: U64 = address_of(memory, offset)
        self.doorbell = doorbell
        self.is_announced = is_announced
        memory.load(offset, RecordWord.SIZE)
        self.value: int = self.buffer.get(offset, RecordWord.value)

    def ring_if_changed(self) -> bool:
        if self.group is None or not self.memory.load(self.offset, RecordWord.SIZE):
            return False
        value = self.buffer.get(self.offset, RecordWord.value)
        if value == self.value:
            return False
        self.value = value
        order()
        self.doorbell.ring(value)
        return True

    def cancel(self) -> None:
        group = self.group
        self.group = None
        if group is not None:
            group.owner.remove(self, group)


def address_of(memory: QueueMemory, offset: int) -> U64:
    """Where the program has a word that must be copied. A shared word needs no address."""
    if not isinstance(memory, CopiedQueueMemory):
        return 0
    copied: CopiedQueueMemory = memory
    return copied.address + offset


@final
class WordGroup:
    """Some shared words, or else all words in one page of `space`, which one system call can copy."""

    def __init__(self, owner: WatchedWords, space: AddressSpace | None, number: int) -> None:
        self.owner = owner
        self.space = space
        self.number = number
        self.words: list[WatchedWord] = []
        self.start: U64 = 0
        self.length = 0
        self.is_active = False
        self.changed_at = 0

    def set_words(self, words: list[WatchedWord]) -> None:
        """A doorbell may add or cancel a watch while `look` runs, so we never change the old list."""
        self.words = words
        addresses = [word.address for word in words] or [0]
        self.start = min(addresses)
        self.length = max(addresses) - self.start + RecordWord.SIZE

    def look(self) -> bool:
        return self.look_in_place() if self.space is None else self.look_at_copy(self.space)

    def look_in_place(self) -> bool:
        rang: bool = False
        word: WatchedWord
        for word in self.words:
            if word.buffer.get(word.offset, RecordWord.value) != word.value:
                rang |= word.ring_if_changed()
        return rang

    def look_at_copy(self, space: AddressSpace) -> bool:
        """A long copy may tear a word. So it only shows which words to read again, one by one."""
        transfer = self.owner.transfer
        start: U64 = self.start
        transfer.add(space, start, self.length)
        copy = transfer.read()
        if transfer.error:
            return False
        rang: bool = False
        word: WatchedWord
        for word in self.words:
            if copy.get(word.address - start, RecordWord.value) != word.value:
                rang |= word.ring_if_changed()
        return rang


@final
class WatchedWords:
    """All watched words of one open device."""

    def __init__(self) -> None:
        self.by_key: dict[GroupKey, WordGroup] = {}
        self.groups: list[WordGroup] = []
        self.active: list[WordGroup] = []
        self.next_in_turn = 0
        self.looked_at = 0
        self.shared_so_far = 0
        self.announced = 0
        self.unannounced = 0
        self.copied = 0
        self.transfer = Transfer()

    def add(self, memory: QueueMemory, offset: int, doorbell: Doorbell, is_announced: bool) -> WatchedWord:
        group = self.group_for(memory, offset)
        word = WatchedWord(group, memory, offset, doorbell, is_announced)
        group.set_words([*group.words, word])
        self.count(word, group, 1)
        return word

    def group_for(self, memory: QueueMemory, offset: int) -> WordGroup:
        space: AddressSpace | None = memory.space if isinstance(memory, CopiedQueueMemory) else None
        number: int = address_of(memory, offset) // PAGESIZE
        if space is None:
            number = self.shared_so_far // SHARED_WORDS_IN_A_GROUP
            self.shared_so_far += 1
        if (space, number) not in self.by_key:
            self.by_key[space, number] = WordGroup(self, space, number)
            self.groups = list(self.by_key.values())
        return self.by_key[space, number]

    def remove(self, word: WatchedWord, group: WordGroup) -> None:
        group.set_words([other for other in group.words if other is not word])
        self.count(word, group, -1)
        if not group.words:
            del self.by_key[group.space, group.number]
            self.groups = list(self.by_key.values())

    def count(self, word: WatchedWord, group: WordGroup, change: int) -> None:
        if group.space is not None:
            self.copied += change
        if word.is_announced:
            self.announced += change
        else:
            self.unannounced += change

    def clear(self) -> None:
        group: WordGroup
        word: WatchedWord
        for group in self.groups:
            for word in group.words:
                word.group = None
        self.by_key, self.groups, self.active = {}, [], []
        self.announced = self.unannounced = self.copied = 0

    def look_at_all(self, now: int) -> bool:
        """Rings the doorbell of every word that has changed. Returns whether there was one."""
        rang: bool = False
        group: WordGroup
        for group in self.groups:
            rang |= self.look_at(group, now)
        return rang

    def look_at_some(self, now: int) -> bool:
        """Like `look_at_all`, for the active groups and the next of the others."""
        rang: bool = False
        group: WordGroup
        active = self.active
        for index in range(len(active) - 1, -1, -1):
            group = active[index]
            rang |= self.look_at(group, now)
            if now - group.changed_at > ACTIVE_TIME:
                group.is_active = False
                del active[index]
        groups = self.groups
        turns: int = min((now - self.looked_at) // TIME_FOR_A_GROUP + 1, len(groups))
        self.looked_at = now
        for _ in range(turns):
            self.next_in_turn = (self.next_in_turn + 1) % len(groups)
            group = groups[self.next_in_turn]
            if not group.is_active:
                rang |= self.look_at(group, now)
        return rang

    def look_at(self, group: WordGroup, now: int) -> bool:
        if not group.look():
            return False
        group.changed_at = now
        if not group.is_active:
            group.is_active = True
            self.active.append(group)
        return True
