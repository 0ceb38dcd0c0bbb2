"""Queues that lie in a program's own memory, where its provider library has allocated them.

A real adapter reaches such a queue by direct memory access (DMA). Here DMA is a system call, so the host
shares the queue's pages with the daemon where that is safe. An adapter need not know which way is in use: it
calls `load` before it reads `buffer`, and `store` after it has written there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import final

from softhca.native import U64, AddressSpace, Buffer, Transfer


class QueueMemory:
    """In this class, `buffer` is the queue itself. In a subclass it may be a copy."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.on_release: list[Callable[[], object]] = []

    def load(self, offset: int, length: int) -> bool:
        """Brings these bytes of `buffer` up to date. Returns False if the program's memory is gone."""
        return True

    def store(self, offset: int, length: int) -> bool:
        """Shows the program these bytes of `buffer`, the last eight after the others. False is as above."""
        return True

    def release(self) -> None:
        """The adapter has finished with the queue. The program keeps its memory, with the contents."""
        while self.on_release:
            self.on_release.pop()()


@final
class CopiedQueueMemory(QueueMemory):
    """A queue at `address` of an address space. `buffer` is a copy, which starts as zeros."""

    def __init__(self, space: AddressSpace, address: U64, length: int) -> None:
        QueueMemory.__init__(self, Buffer(length))
        self.space = space
        self.address = address
        self.transfer = Transfer()

    def load(self, offset: int, length: int) -> bool:
        self.transfer.add(self.space, self.address + offset, length)
        data = self.transfer.read()
        self.buffer.copy(offset, data, 0, self.transfer.moved)
        return not self.transfer.error

    def store(self, offset: int, length: int) -> bool:
        self.transfer.source(self.buffer, offset)
        self.transfer.add(self.space, self.address + offset, length)
        self.transfer.write()
        return not self.transfer.error
