"""The card's context tables, and the checks on their entries.

An entry is in software ownership while it is free, and in hardware ownership while its object exists. A SW2HW
command hands an entry to the card, and a HW2SW command takes it back. The first entries of most tables are
reserved for the firmware.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from softhca.adapters.bus import BusError
from softhca.adapters.infinihost.errors import CommandError, require
from softhca.adapters.infinihost.formats.commands import CommandStatus, InitHca
from softhca.adapters.infinihost.formats.contexts import Mpt
from softhca.adapters.infinihost.formats.limits import DeviceLimits
from softhca.adapters.infinihost.icm import ContextMemory
from softhca.native import Buffer

NUMBER_MASK = 0xFFFFFF


@dataclass(frozen=True)
class CardTable:
    """With `has_tags`, only the low bits of an object's number are its index in the table."""

    name: str
    memory: ContextMemory
    base: int
    count: int
    reserved: int
    entry_size: int
    has_tags: bool = True

    def index(self, number: int) -> int:
        index = number & NUMBER_MASK & (self.count - 1) if self.has_tags else number
        require(index < self.count, f"{self.name} {index:#x} is beyond the table", CommandStatus.BAD_INDEX)
        require(index >= self.reserved, f"{self.name} {index:#x} is reserved", CommandStatus.BAD_RESOURCE)
        return index

    def entry(self, index: int) -> Buffer:
        try:
            return self.memory.entry(self.base + index * self.entry_size, self.entry_size)
        except BusError as error:
            raise CommandError(CommandStatus.BAD_RESOURCE, f"{self.name} {index:#x}: {error}") from None

    def claim(self, number: int, owned: Container[int]) -> int:
        """Returns the index of an entry that the driver hands over. It must be free and mapped."""
        index = self.index(number)
        reason = f"{self.name} {index:#x} is in hardware ownership already"
        require(index not in owned, reason, CommandStatus.BAD_RES_STATE)
        self.entry(index)
        return index

    def find(self, number: int, owned: Container[int]) -> int:
        """Returns the index of an entry, which must be in hardware ownership."""
        index = self.index(number)
        require(
            index in owned,
            f"{self.name} {index:#x} is not in hardware ownership",
            CommandStatus.BAD_RES_STATE,
        )
        return index

    def store(self, index: int, context: Buffer) -> None:
        self.entry(index).copy(0, context, 0, min(context.size, self.entry_size))


class CardTables:
    def __init__(self, memory: ContextMemory, setup: InitHca, limits: DeviceLimits) -> None:
        def table(
            name: str, base: int, log_count: int, reserved: int, size: int, has_tags: bool = True
        ) -> CardTable:
            return CardTable(name, memory, base - base % size, 1 << log_count, reserved, size, has_tags)

        self.qps = table("QP", setup.qpc_base, setup.log_qps, 1 << limits.log2_rsvd_qps, limits.qpc_entry_sz)
        self.cqs = table("CQ", setup.cqc_base, setup.log_cqs, 1 << limits.log2_rsvd_cqs, limits.cqc_entry_sz)
        self.srqs = table(
            "SRQ", setup.srqc_base, setup.log_srqs, 1 << limits.log2_rsvd_srqs, limits.srq_entry_sz
        )
        self.eqs = table("EQ", setup.eqc_base, setup.log_eqs, limits.num_rsvd_eqs, limits.eqc_entry_sz, False)
        self.mpts = table(
            "MPT entry", setup.mpt_base, setup.log_mpts, 1 << limits.log2_rsvd_mrws, Mpt.SIZE, False
        )
