"""Finds a program's new work by looking at its doorbell records."""

from __future__ import annotations

from typing import Final, final

from softhca.loop import Loop, PolledSource
from softhca.scheduler import MILLISECOND, TaskQueue, Timer
from softhca.verbs.doorbell import Doorbell, RecordWatch, RecordWatcher
from softhca.verbs.queue_memory import QueueMemory

WORD_SIZE: Final = 4


@final
class WatchedWord(RecordWatch):
    def __init__(self, scanner: RecordScanner, memory: QueueMemory, offset: int, doorbell: Doorbell) -> None:
        self.scanner = scanner
        self.memory = memory
        self.offset = offset
        self.doorbell = doorbell
        self.value = self.read()

    def read(self) -> int:
        self.memory.load(self.offset, WORD_SIZE)
        return int.from_bytes(self.memory.buffer.read(self.offset, WORD_SIZE), "big")

    def cancel(self) -> None:
        self.scanner.words.pop(self, None)


@final
class RecordSource(PolledSource):
    def __init__(self, scanner: RecordScanner) -> None:
        PolledSource.__init__(self)
        self.scanner = scanner

    def fetch(self) -> bool:
        return self.scanner.fetch()

    def request_wakeup(self) -> bool:
        return True


@final
class RecordScanner(RecordWatcher):
    def __init__(self, loop: Loop, task_queue: TaskQueue) -> None:
        self.loop = loop
        self.task_queue = task_queue
        self.words: dict[WatchedWord, None] = {}
        self.source = RecordSource(self)
        self.timer = Timer(loop.scheduler, self.on_timer)

    def watch(
        self, memory: QueueMemory, offset: int, doorbell: Doorbell, is_announced: bool = True
    ) -> RecordWatch:
        word = WatchedWord(self, memory, offset, doorbell)
        self.words[word] = None
        self.timer.start(MILLISECOND)
        return word

    def add_uar(self, page_index: int) -> None:
        """The timer finds the work, whichever page announces it."""

    def on_timer(self) -> None:
        if self.fetch():
            self.loop.start_polling(self.source)
        if self.words:
            self.timer.start(MILLISECOND)

    def fetch(self) -> bool:
        scheduler = self.loop.scheduler
        interrupted, scheduler.current_queue = scheduler.current_queue, self.task_queue
        rang = False
        try:
            for word in list(self.words):
                if word in self.words and (value := word.read()) != word.value:
                    word.value, rang = value, True
                    word.doorbell.ring(value)
        finally:
            scheduler.current_queue = interrupted
        return rang

    def close(self) -> None:
        self.words.clear()
        self.timer.cancel()
