"""A PCI Express function, which is all that a driver sees of its card.

A driver recognises the card by the ids in its configuration space (see verbs/pci.py). Software learns the
size of a base address register (BAR) there by writing all ones to it and seeing which bits stay zero.

A card interrupts in one of two ways. INTx is a line that stays raised until the driver clears its cause.
MSI-X has numbered vectors, each of which sends one message. A masked vector remembers the interrupt in a
pending bit, and sends it when it is unmasked.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntFlag

from softhca.adapters.bus import Bus
from softhca.native import Buffer, Field
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.pci import (
    BAR_64_BIT,
    BAR_PREFETCHABLE,
    HAS_CAPABILITIES,
    Bar,
    CapabilityId,
    ConfigSpace,
    PciCommand,
    bar_register,
)
from softhca.wire.layout import U64_LIMIT, Layout, u32, u64

INTA = 1
VECTOR_MASKED = 1


class MsixControl(IntFlag):
    MASKED = 0x4000
    ENABLED = 0x8000


WRITABLE_BITS = ConfigSpace(
    command=sum(PciCommand),
    cache_line=0xFF,
    interrupt_line=0xFF,
    power_state=0x3,
    device_control=0x7FFF,
    link_control=0xFF,
    msix_control=sum(MsixControl),
)


class MsixEntry(Layout, size=16):
    message_address = u64(0)
    message_data = u32(8)
    control = u32(12)


# Every interrupt tests these, and plain integers are many times faster than flags.
MSIX_CONTROL_BITS = sum(MsixControl)
INTX_DISABLED = PciCommand.INTX_DISABLED.value


class PciFunction(ABC):
    """A card implements the accesses to its BARs. The MSI-X table and its pending bits are in BAR 0."""

    def __init__(self, bus: Bus, config: ConfigSpace, bars: dict[int, Bar], vectors: int) -> None:
        self.bus = bus
        self.config = config
        self.bars = bars
        self.vectors = vectors
        self.msix_table = Buffer(vectors * MsixEntry.SIZE)
        self.msix_pending = 0
        self.intx = False
        self.on_intx: Callable[[], None] = lambda: None
        """Called when the line goes up. It stays up, in `intx`, until the driver clears the cause."""
        self.on_msix: Callable[[int], None] = lambda vector: None
        self.writable = ConfigSpace.parse(bytes(WRITABLE_BITS))
        config.status, config.interrupt_pin, config.msix_control = HAS_CAPABILITIES, INTA, vectors - 1
        config.first_capability = ConfigSpace.power_id.offset
        config.power_id, config.power_next = CapabilityId.POWER_MANAGEMENT, ConfigSpace.msix_id.offset
        config.msix_id, config.msix_next = CapabilityId.MSIX, ConfigSpace.express_id.offset
        config.express_id = CapabilityId.EXPRESS
        for number, bar in bars.items():
            config.put(bar_register(number), u64(0), BAR_64_BIT | BAR_PREFETCHABLE * bar.is_prefetchable)
            self.writable.put(bar_register(number), u64(0), U64_LIMIT - bar.size)
        for vector in range(vectors):
            self.mask_vector(vector, True)

    def read_config(self, offset: int, size: int) -> bytes:
        return bytes(self.config)[offset : offset + size].ljust(size, b"\0")

    def write_config(self, offset: int, data: bytes) -> None:
        old, writable = self.read_config(offset, len(data)), bytes(self.writable)[offset:]
        merged = (was & ~mask | new & mask for was, new, mask in zip(old, data, writable, strict=False))
        self.config.write(offset, bytes(merged))
        self.send_pending()

    def write_config_field(self, field: Field, value: int) -> None:
        self.write_config(field.offset, value.to_bytes(field.size, "little"))

    def bar_address(self, bar: int) -> int:
        return self.config.bar_address(bar)

    def mask_vector(self, vector: int, is_masked: bool) -> None:
        MsixEntry.at(self.msix_table, vector * MsixEntry.SIZE).control = VECTOR_MASKED * is_masked
        self.send_pending()

    def send_msix(self, vector: int) -> None:
        self.msix_pending |= 1 << vector
        self.send_pending()

    def send_pending(self) -> None:
        if self.config.msix_control & MSIX_CONTROL_BITS != MsixControl.ENABLED:
            return
        for vector in range(self.msix_pending.bit_length()):
            is_masked = self.msix_table.get(vector * MsixEntry.SIZE, MsixEntry.control) & VECTOR_MASKED
            if self.msix_pending >> vector & 1 and not is_masked:
                self.msix_pending &= ~(1 << vector)
                self.on_msix(vector)

    def set_intx(self, level: bool) -> None:
        rises, self.intx = level and not self.intx, level
        if rises and not self.config.command & INTX_DISABLED:
            self.on_intx()

    @abstractmethod
    def read(self, bar: int, offset: int, size: int) -> bytes: ...

    @abstractmethod
    def write(self, bar: int, offset: int, data: bytes) -> None: ...

    @abstractmethod
    def map_doorbell(self, offset: int) -> Doorbell:
        """A register of BAR 2 as an object. Ringing it is a 64-bit write with no address decoding."""

    @abstractmethod
    def expect_posted_writes(self, page: int, deliver: Callable[[], object] | None) -> None:
        """Says that writes to this page of BAR 2 may arrive late, and that calling `deliver` makes them
        arrive.

        A program's doorbells wait in a ring of the shim. On a real bus they would reach the card before any
        DMA that depends on them, so the card calls `deliver` before it relies on having seen them all.
        """

    @abstractmethod
    def reset(self) -> None: ...
