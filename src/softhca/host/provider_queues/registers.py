"""Notices stores to the doorbell registers of a program's user access regions (UARs).

One store can hide another, so the registers cannot say which queues have work. But they are shared memory,
and say cheaply whether it pays to look at doorbell records that are many, or must be copied.
"""

from __future__ import annotations

from typing import Final, final

from softhca.host.provider_queues.words import RecordWord, WatchedWord, WatchedWords, WordGroup
from softhca.native import U64, Buffer, fence
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.queue_memory import QueueMemory

REGISTER_SIZE: Final = 8


@final
class UarRegisters(Doorbell):
    """It is the doorbell of all its own words."""

    def __init__(self) -> None:
        self.words = WatchedWords()
        self.unwatched: list[tuple[Buffer, list[int]]] = []

    def add(self, page: Buffer, offsets: list[int]) -> None:
        """Most programs have only a few shared records, so a page is not touched until it is asked about."""
        self.unwatched.append((page, offsets))

    def watch_new_pages(self) -> None:
        while self.unwatched:
            page, offsets = self.unwatched.pop()
            memory = QueueMemory(page)
            for offset in offsets:
                for half in range(offset, offset + REGISTER_SIZE, RecordWord.SIZE):
                    self.words.add(memory, half, self, True)

    def have_changed(self, now: int) -> bool:
        """This is quick, but it may miss a store, or report it late."""
        self.watch_new_pages()
        return self.words.look_at_some(now)

    def take_stores(self) -> bool:
        """Clears the registers, and returns whether any had been stored to. No doorbell has the value 0.

        That can erase a store that is being made. So after True, the caller must look at all records.
        """
        self.watch_new_pages()
        found: bool = False
        group: WordGroup
        word: WatchedWord
        for group in self.words.groups:
            for word in group.words:
                if word.buffer.get(word.offset, RecordWord.value):
                    word.buffer.put(word.offset, RecordWord.value, 0)
                    word.value = 0
                    found = True
        fence()
        return found

    def ring(self, value: U64) -> None:
        """Only the fact of a change matters, and `look_at_some` returns that."""
