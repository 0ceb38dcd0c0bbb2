"""Doorbells: how a program tells its adapter that it has posted work.

On hardware a doorbell is a store to a register of the adapter, so that posting needs no system call. Some
providers also count their work in memory, in a doorbell record, before they ring.
"""

from typing import Final

from softhca.native import U64
from softhca.verbs.queue_memory import QueueMemory

SEND_POSTED: Final[U64] = 1
RECEIVE_POSTED: Final[U64] = 2


class Doorbell:
    def ring(self, value: U64) -> None:
        """`value` is what the program stored. For a QP's own doorbell it is SEND_POSTED or RECEIVE_POSTED."""
        raise NotImplementedError


class RecordWatch:
    def cancel(self) -> None:
        """Ends the watch. That must happen before the record's memory is released."""
        raise NotImplementedError


class RecordWatcher:
    """Rings an adapter's doorbells when a program changes its doorbell records.

    It looks at the records before the host serves any command of the same open file.
    """

    def watch(
        self, memory: QueueMemory, offset: int, doorbell: Doorbell, is_announced: bool = True
    ) -> RecordWatch:
        """From now on, rings with the big-endian 32-bit word at `offset` whenever that has changed.

        The word is loaded into the memory's buffer at once, and again before each ring. `is_announced` says
        that the program stores to a user access region (UAR) after each change.
        """
        raise NotImplementedError

    def add_uar(self, page_index: int, doorbells: list[int], is_initial: bool = False) -> None:
        """Names one of the device file's fixed pages as a UAR, before a queue that uses it is watched.

        `doorbells` are the offsets of its 64-bit registers. The provider maps an initial UAR while it opens
        the device, or else never.
        """
        raise NotImplementedError
