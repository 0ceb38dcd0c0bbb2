"""The card as a driver sees it: a PCI function whose memory ranges hold registers.

Each base address register (BAR) of a PCI function gives one range of addresses. BAR 0 has the control
registers (control.py), BAR 2 has the doorbells (uar.py), and in Tavor mode BAR 4 shows the card's own memory.
This module checks each read and write, and passes it to the right one.
"""

from collections.abc import Callable
from functools import lru_cache, partial

from softhca.adapters.infinihost import control
from softhca.adapters.infinihost.core import CardCore
from softhca.adapters.infinihost.formats.registers import CONTROL_BAR, DDR_BAR, DOORBELL_SIZE, UAR_BAR
from softhca.adapters.infinihost.profile import Profile
from softhca.adapters.infinihost.uar import doorbell_at
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.scheduler import Scheduler
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.pci import PciCommand
from softhca.wire.headers import WORD_SIZE

CACHED_DOORBELLS = 1024
MEMORY_ENABLED = PciCommand.MEMORY.value


class Card(CardCore):
    def __init__(
        self, profile: Profile, adapter: ChannelAdapter, scheduler: Scheduler, explain: Callable[[str], None]
    ) -> None:
        super().__init__(profile, adapter, scheduler, explain)
        self.doorbell_at = lru_cache(CACHED_DOORBELLS)(partial(doorbell_at, self))
        self.high_halves: dict[int, bytes] = {}  # of doorbells that a 32-bit driver writes in two parts

    def map_doorbell(self, offset: int) -> Doorbell:
        return self.doorbell_at(offset)

    def decodes(self, bar: int, offset: int, size: int) -> bool:
        """Whether the card answers an access. Registers take only whole, aligned words."""
        is_inside = bar in self.bars and 0 <= offset <= self.bars[bar].size - size
        is_whole = bar == DDR_BAR or offset % WORD_SIZE == size % WORD_SIZE == 0
        if not (is_inside and is_whole and self.config.command & MEMORY_ENABLED):
            self.explain(f"ignored an access of {size} bytes at {offset:#x} of BAR {bar}")
            return False
        return True

    def read(self, bar: int, offset: int, size: int) -> bytes:
        if not self.decodes(bar, offset, size):
            return b"\xff" * size
        if bar == CONTROL_BAR:
            return b"".join(control.read_word(self, at) for at in range(offset, offset + size, WORD_SIZE))
        if bar == DDR_BAR and self.ddr is not None and self.ddr.buffer is not None:
            return self.ddr.buffer.read(offset, size)
        return bytes(size)

    def write(self, bar: int, offset: int, data: bytes) -> None:
        if not self.decodes(bar, offset, len(data)):
            return
        if bar == DDR_BAR:
            if self.ddr is not None and self.ddr.buffer is not None:
                self.ddr.buffer.write(offset, data)
            return
        for at in range(offset, offset + len(data), WORD_SIZE):
            word = data[at - offset : at - offset + WORD_SIZE]
            if bar == UAR_BAR:
                self.write_doorbell(at, word)
            elif not control.write_word(self, at, word):
                self.explain(f"ignored a write at {at:#x} of BAR 0, where no register is")

    def write_doorbell(self, offset: int, word: bytes) -> None:
        """A doorbell is two words, and the write of the second one rings it."""
        if offset % DOORBELL_SIZE == 0:
            self.high_halves[offset] = word
        elif (high := self.high_halves.pop(offset - WORD_SIZE, None)) is not None:
            self.doorbell_at(offset - WORD_SIZE).ring(int.from_bytes(high + word))
