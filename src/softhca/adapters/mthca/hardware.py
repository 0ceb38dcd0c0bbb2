"""Brings the card from reset to the point where it accepts queues, and back.

A Tavor has memory of its own, so one command starts its firmware. A mem-free Arbel has none: the driver first
gives it host pages for the firmware (MAP_FA) and for its bookkeeping (MAP_ICM_AUX). In both modes the driver
then asks for the card's limits, lays the context tables out, and tells the card where they are with INIT_HCA.
"""

from contextlib import ExitStack, suppress
from errno import ENODEV

from softhca.adapters.bus import PAGE_SHIFT, PAGE_SIZE
from softhca.adapters.infinihost.formats import registers
from softhca.adapters.infinihost.formats.commands import (
    AdapterInfo,
    ArbelFirmware,
    Ddr,
    HcrOpcode,
    PageMapping,
    TavorFirmware,
)
from softhca.adapters.infinihost.formats.limits import DeviceLimits
from softhca.adapters.infinihost.formats.registers import CONTROL_BAR, DDR_BAR, UAR_BAR
from softhca.adapters.mthca.hcr import CommandFailed, HcrCommands
from softhca.adapters.mthca.tables import CardMemory, ContextTable, Icm, TableLayout
from softhca.adapters.pci import PciFunction
from softhca.verbs.errors import VerbError
from softhca.verbs.numbers import NumberPool, log2, power_of_two
from softhca.verbs.pci import BAR_PAIR_SIZE, MELLANOX_VENDOR, ConfigSpace, PciCommand, bar_register
from softhca.wire.headers import WORD_SIZE

BAR_ADDRESSES = {CONTROL_BAR: 0xD000_0000, UAR_BAR: 0xD080_0000, DDR_BAR: 0xE000_0000}


class IndexAllocator:
    """Allocates indexes that are valid in several tables at once, and memory behind those entries."""

    def __init__(self, memory: CardMemory, first: int, *tables: ContextTable) -> None:
        self.memory = memory
        self.tables = tables
        self.numbers = NumberPool(first, tables[0].count)

    def take(self) -> int:
        index = self.numbers.take()
        self.acquire(index)
        return index

    def give_back(self, index: int) -> None:
        self.release(index)
        self.numbers.give_back(index)

    def acquire(self, index: int) -> None:
        for table in self.tables:
            self.memory.acquire(table.address(index), table.entry_size)

    def release(self, index: int) -> None:
        for table in self.tables:
            self.memory.release(table.address(index), table.entry_size)


class Hardware:
    """A card that runs. `cleanup` collects the steps that stop it, and runs them in reverse order."""

    firmware: ArbelFirmware | TavorFirmware
    memory: CardMemory

    def __init__(self, pci: PciFunction) -> None:
        self.pci, self.bus = pci, pci.bus
        self.config = ConfigSpace.parse(pci.read_config(0, ConfigSpace.SIZE))
        devices = (registers.ARBEL_DEVICE, registers.TAVOR_DEVICE)
        if self.config.vendor != MELLANOX_VENDOR or self.config.device not in devices:
            raise VerbError(ENODEV, f"{self.config.vendor:04x}:{self.config.device:04x} is no InfiniHost III")
        self.is_memfree = self.config.device == registers.ARBEL_DEVICE
        self.cleanup = ExitStack()
        self.enable()
        self.commands = HcrCommands(pci)
        self.cleanup.callback(self.bus.revoke, self.commands.mailboxes)
        if self.is_memfree:
            self.start_arbel()
        else:
            self.start_tavor()
        self.commands.run(HcrOpcode.INIT_HCA, given=self.tables.init_hca_mailbox())
        self.cleanup.callback(self.commands.run, HcrOpcode.CLOSE_HCA)
        self.adapter_info = self.commands.query(AdapterInfo, HcrOpcode.QUERY_ADAPTER)

    def enable(self) -> None:
        for bar, address in BAR_ADDRESSES.items():  # in a real machine the boot firmware does this
            self.pci.write_config(bar_register(bar), address.to_bytes(BAR_PAIR_SIZE, "little"))
        self.pci.write_config_field(ConfigSpace.command, PciCommand.MEMORY | PciCommand.BUS_MASTER)
        self.write_register(registers.RESET, registers.RESET_VALUE)

    def write_register(self, address: int, value: int) -> None:
        """Takes an offset in BAR 0, or a bus address as QUERY_FW gives them."""
        self.pci.write(CONTROL_BAR, address % BAR_ADDRESSES[CONTROL_BAR], value.to_bytes(WORD_SIZE))

    def read_register(self, offset: int) -> int:
        return int.from_bytes(self.pci.read(CONTROL_BAR, offset, WORD_SIZE))

    def start_tavor(self) -> None:
        commands = self.commands
        commands.run(HcrOpcode.SYS_EN)
        self.cleanup.callback(commands.run, HcrOpcode.SYS_DIS)
        self.firmware = commands.query(TavorFirmware, HcrOpcode.QUERY_FW)
        start = commands.query(Ddr, HcrOpcode.QUERY_DDR).start
        self.limits = commands.query(DeviceLimits, HcrOpcode.QUERY_DEV_LIM)
        self.tables = TableLayout(self.limits, False, start, self.firmware.start - start)
        self.memory = CardMemory(commands, start)

    def start_arbel(self) -> None:
        commands = self.commands
        self.firmware = commands.query(ArbelFirmware, HcrOpcode.QUERY_FW)
        with suppress(CommandFailed):  # a mem-free card may have no local memory, and needs none
            commands.run(HcrOpcode.ENABLE_LAM)
        self.map_area(HcrOpcode.MAP_FA, HcrOpcode.UNMAP_FA, self.firmware.pages)
        commands.run(HcrOpcode.RUN_FW)
        self.limits = commands.query(DeviceLimits, HcrOpcode.QUERY_DEV_LIM)
        self.tables = TableLayout(self.limits, True, 0, self.limits.max_icm_size)
        self.map_area(
            HcrOpcode.MAP_ICM_AUX,
            HcrOpcode.UNMAP_ICM_AUX,
            commands.run(HcrOpcode.SET_ICM_SIZE, given=self.tables.size),
        )
        self.memory = Icm(commands)
        self.cleanup.callback(self.memory.unmap_all)

    def map_area(self, opcode: HcrOpcode, unmap: HcrOpcode, pages: int) -> None:
        """Gives the card host pages for its own use, and arranges to take them back with `unmap`."""
        log_pages = log2(power_of_two(pages))
        window = self.bus.allocate(PAGE_SIZE << log_pages)
        self.cleanup.callback(self.bus.revoke, window)
        self.commands.run(opcode, 1, PageMapping(bus_page=window.start >> PAGE_SHIFT, log_pages=log_pages))
        self.cleanup.callback(self.commands.run, unmap)
