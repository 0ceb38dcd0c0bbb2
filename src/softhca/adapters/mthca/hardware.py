"""Brings the card from reset to the point where it takes queues, and back."""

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
from softhca.adapters.pci import BAR_PAIR_SIZE, ConfigSpace, PciCommand, PciFunction, bar_register
from softhca.verbs.errors import VerbError
from softhca.verbs.numbers import NumberPool
from softhca.wire.headers import WORD_SIZE

BAR_ADDRESSES = {CONTROL_BAR: 0xD000_0000, UAR_BAR: 0xD080_0000, DDR_BAR: 0xE000_0000}


class IndexAllocator:
    """The free entries of a table. One that is taken has memory behind it, in each of the tables."""

    def __init__(self, memory: CardMemory, first: int, *tables: ContextTable) -> None:
        self.memory = memory
        self.tables = tables
        self.numbers = NumberPool(first, tables[0].count)

    def take(self) -> int:
        index = self.numbers.take()
        self.hold(index)
        return index

    def give_back(self, index: int) -> None:
        self.release(index)
        self.numbers.give_back(index)

    def hold(self, index: int) -> None:
        for table in self.tables:
            self.memory.hold(table.address(index), table.entry_size)

    def release(self, index: int) -> None:
        for table in self.tables:
            self.memory.release(table.address(index), table.entry_size)


class Hardware:
    """`undo` has the steps that stop the card, to be taken in reverse."""

    firmware: ArbelFirmware | TavorFirmware
    memory: CardMemory

    def __init__(self, pci: PciFunction) -> None:
        self.pci, self.bus = pci, pci.bus
        self.config = ConfigSpace.parse(pci.read_config(0, ConfigSpace.SIZE))
        devices = (registers.ARBEL_DEVICE, registers.TAVOR_DEVICE)
        if self.config.vendor != registers.MELLANOX_PCI_VENDOR or self.config.device not in devices:
            raise VerbError(ENODEV, f"{self.config.vendor:04x}:{self.config.device:04x} is no InfiniHost III")
        self.is_memfree = self.config.device == registers.ARBEL_DEVICE
        self.undo = ExitStack()
        self.enable()
        self.commands = HcrCommands(pci)
        self.undo.callback(self.bus.revoke, self.commands.mailboxes)
        if self.is_memfree:
            self.start_arbel()
        else:
            self.start_tavor()
        self.commands.run(HcrOpcode.INIT_HCA, given=self.tables.describe())
        self.undo.callback(self.commands.run, HcrOpcode.CLOSE_HCA)
        self.adapter_info = self.commands.ask(AdapterInfo, HcrOpcode.QUERY_ADAPTER)

    def enable(self) -> None:
        for bar, address in BAR_ADDRESSES.items():  # in a real machine the boot firmware does this
            self.pci.write_config(bar_register(bar), address.to_bytes(BAR_PAIR_SIZE, "little"))
        self.pci.write_config(
            ConfigSpace.command.offset, (PciCommand.MEMORY | PciCommand.BUS_MASTER).to_bytes(2, "little")
        )
        self.write_register(registers.RESET, registers.RESET_VALUE)

    def write_register(self, address: int, value: int) -> None:
        """Takes an offset in BAR 0, or a bus address as QUERY_FW gives them."""
        self.pci.write(CONTROL_BAR, address % BAR_ADDRESSES[CONTROL_BAR], value.to_bytes(WORD_SIZE))

    def read_register(self, offset: int) -> int:
        return int.from_bytes(self.pci.read(CONTROL_BAR, offset, WORD_SIZE))

    def start_tavor(self) -> None:
        commands = self.commands
        commands.run(HcrOpcode.SYS_EN)
        self.undo.callback(commands.run, HcrOpcode.SYS_DIS)
        self.firmware = commands.ask(TavorFirmware, HcrOpcode.QUERY_FW)
        start = commands.ask(Ddr, HcrOpcode.QUERY_DDR).start
        self.limits = commands.ask(DeviceLimits, HcrOpcode.QUERY_DEV_LIM)
        self.tables = TableLayout(self.limits, False, start, self.firmware.start - start)
        self.memory = CardMemory(commands, start)

    def start_arbel(self) -> None:
        commands = self.commands
        self.firmware = commands.ask(ArbelFirmware, HcrOpcode.QUERY_FW)
        with suppress(CommandFailed):  # we need no memory on the card
            commands.run(HcrOpcode.ENABLE_LAM)
        self.lend(HcrOpcode.MAP_FA, HcrOpcode.UNMAP_FA, self.firmware.pages)
        commands.run(HcrOpcode.RUN_FW)
        self.limits = commands.ask(DeviceLimits, HcrOpcode.QUERY_DEV_LIM)
        self.tables = TableLayout(self.limits, True, 0, self.limits.max_icm_size)
        self.lend(
            HcrOpcode.MAP_ICM_AUX,
            HcrOpcode.UNMAP_ICM_AUX,
            commands.run(HcrOpcode.SET_ICM_SIZE, given=self.tables.size),
        )
        self.memory = Icm(commands)
        self.undo.callback(self.memory.take_all_back)

    def lend(self, opcode: HcrOpcode, undo: HcrOpcode, pages: int) -> None:
        log_pages = (pages - 1).bit_length()
        window = self.bus.allocate(PAGE_SIZE << log_pages)
        self.undo.callback(self.bus.revoke, window)
        self.commands.run(opcode, 1, PageMapping(bus_page=window.start >> PAGE_SHIFT, log_pages=log_pages))
        self.undo.callback(self.commands.run, undo)
