"""The card: its state, and its face as a PCI function."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from softhca.adapters.bus import PAGE_SHIFT, PAGE_SIZE, Bus, BusWindow
from softhca.adapters.infinihost import control
from softhca.adapters.infinihost.doorbells import CardQueues
from softhca.adapters.infinihost.events import CardEqs
from softhca.adapters.infinihost.firmware.dispatch import execute
from softhca.adapters.infinihost.firmware.slots import CardTables
from softhca.adapters.infinihost.firmware.table import Stage, require
from softhca.adapters.infinihost.flusher import ReceiveFlusher
from softhca.adapters.infinihost.formats import registers
from softhca.adapters.infinihost.formats.commands import InitHca
from softhca.adapters.infinihost.formats.contexts import (
    ArbelSrqContext,
    CqContext,
    QpContext,
    TavorSrqContext,
)
from softhca.adapters.infinihost.formats.entries import PORT_ACTIVE, PORT_DOWN, Eqe, EventType, PortEqe
from softhca.adapters.infinihost.formats.registers import CONTROL_BAR, DDR_BAR, DOORBELL_SIZE, UAR_BAR
from softhca.adapters.infinihost.icm import ContextMemory, RecordReader
from softhca.adapters.infinihost.multicast import MgmTable
from softhca.adapters.infinihost.profile import REVISION, Profile
from softhca.adapters.infinihost.translation import MptTable
from softhca.adapters.infinihost.uar import doorbell_at
from softhca.adapters.pci import Bar, ConfigSpace, PciCommand, PciFunction
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import Port
from softhca.native import create_memfd, map_file
from softhca.scheduler import Scheduler, Timer
from softhca.trace import TRACE_CARD
from softhca.transport.codes import QpState
from softhca.transport.context import Resources
from softhca.transport.hca import Hca
from softhca.verbs.doorbell import Doorbell
from softhca.wire.headers import WORD_SIZE
from softhca.wire.layout import Layout

MIB = 1 << 20
DDR_SIZE = 128 * MIB
MSIX_VECTORS = 32
INTERNAL_ERROR = 1  # the top byte, here 0, is the kind of catastrophe; the word must not be 0
KNOWN_DOORBELLS = 1024
INFINIBAND_CLASS = 0x0C06
# In the PCI Express capability
EXTENDED_TAGS = 0x20
READS_OF_512_BYTES = 0x2000
FIRST_GENERATION_X8 = 0x81
HAS_L0S = 0x400


def config_space(profile: Profile) -> ConfigSpace:
    return ConfigSpace(
        vendor=registers.MELLANOX_PCI_VENDOR,
        device=profile.device_id,
        revision=REVISION,
        class_code=INFINIBAND_CLASS,
        subsystem_vendor=registers.MELLANOX_PCI_VENDOR,
        subsystem=profile.device_id,
        power_version=2,
        express_version=1,
        device_capabilities=EXTENDED_TAGS,
        device_control=READS_OF_512_BYTES,
        link_capabilities=FIRST_GENERATION_X8 | HAS_L0S,
        link_status=FIRST_GENERATION_X8,
        msix_table=registers.MSIX_TABLE,
        msix_pending=registers.MSIX_PENDING,
    )


class Card(PciFunction):
    """`explain` hears of each mistake of the driver."""

    def __init__(
        self,
        profile: Profile,
        adapter: ChannelAdapter,
        scheduler: Scheduler,
        explain: Callable[[str], None],
    ) -> None:
        bars = {CONTROL_BAR: Bar(MIB, False), UAR_BAR: Bar(MIB << profile.limits.uar_sz, True)}
        if not profile.is_memfree:
            bars[DDR_BAR] = Bar(DDR_SIZE, True)
        super().__init__(Bus(), config_space(profile), bars, MSIX_VECTORS)
        self.profile = profile
        self.adapter = adapter
        self.scheduler = scheduler
        self.explain = explain
        self.queues = CardQueues(profile.is_memfree, explain)
        self.flusher = ReceiveFlusher(scheduler)
        self.doorbell_at = lru_cache(KNOWN_DOORBELLS)(partial(doorbell_at, self))
        self.high_halves: dict[int, bytes] = {}  # of doorbells that a 32-bit driver writes in two parts
        self.held_up: dict[int, Callable[[], object]] = {}
        self.qp_contexts: dict[int, QpContext] = {}
        self.cq_contexts: dict[int, CqContext] = {}
        self.srq_contexts: dict[int, ArbelSrqContext | TavorSrqContext] = {}
        self.special_bases: dict[int, int] = {}
        self.open_ports: dict[Port, Timer] = {}
        self.training_time = 0
        """How long a link takes to come up after INIT_IB."""
        self.idle_consumer = adapter.consumer
        self.ddr: BusWindow | None = None
        self.memory = ContextMemory(self.bus)
        self.events = CardEqs(self, self.trace, self.fail)
        self.reset()
        adapter.report_ports_to(self.port_changed)

    def trace(self, text: str, fields: Layout | None = None) -> None:
        if TRACE_CARD.is_on:
            TRACE_CARD.log(self.adapter.place, text if fields is None else f"{text}: {fields}")

    # Life cycle

    def reset(self) -> None:
        self.close()
        self.stop_firmware()
        self.hcr = registers.Hcr()
        self.error_word = self.msix_pending = 0
        self.set_intx(False)

    def enable_ddr(self, start: int) -> None:
        """A file in memory, so that only the pages in use cost anything."""
        with open(create_memfd("softhca-ddr"), "wb") as file:
            file.truncate(DDR_SIZE)
            self.ddr = self.bus.attach(start, map_file(file.fileno(), 0, DDR_SIZE))
        self.memory.ddr_start, self.memory.ddr_size = start, DDR_SIZE

    def stop_firmware(self) -> None:
        if self.ddr is not None:
            self.bus.revoke(self.ddr)
        self.ddr, self.memory = None, ContextMemory(self.bus)
        self.firmware_pages = self.aux_pages = self.aux_pages_needed = 0
        self.stage = Stage.BOOT

    def initialise(self, setup: InitHca) -> None:
        self.setup, self.tables = setup, CardTables(self.memory, setup, self.profile.limits)
        self.keys = MptTable(self.memory, self.profile.is_memfree)
        self.keys.base, self.keys.index_mask = setup.mpt_base, self.tables.mpts.count - 1
        self.queues.qp_mask, self.queues.cq_mask = self.tables.qps.count - 1, self.tables.cqs.count - 1
        self.queues.srq_mask = self.tables.srqs.count - 1
        self.groups = MgmTable(self.memory, self.queues, setup)
        self.hca = Hca(Resources(self.adapter, self.keys, self.scheduler, self.explain), self.groups)
        self.stage = Stage.INITIALISED

    def close(self) -> None:
        """Forgets every queue, and closes the ports that a driver opened."""
        for index in list(self.queues.qps):
            self.destroy_qp(index)
        for table in (
            self.queues.cqs,
            self.queues.srqs,
            self.cq_contexts,
            self.srq_contexts,
            self.special_bases,
        ):
            table.clear()
        self.events = CardEqs(self, self.trace, self.fail)
        self.close_ports(self.open_ports)
        self.adapter.consumer, self.stage = self.idle_consumer, Stage.FIRMWARE_RUNS

    def open_port(self, port: Port) -> None:
        training = self.open_ports[port] = Timer(self.scheduler, partial(port.power, True))
        if self.training_time:
            training.start(self.training_time)
        else:
            port.power(True)

    def close_ports(self, ports: Iterable[Port]) -> None:
        for port in list(ports):
            if port in self.open_ports:
                self.open_ports.pop(port).cancel()
            port.power(False)

    def destroy_qp(self, index: int) -> None:
        engine = self.queues.qps.pop(index).engine
        del self.qp_contexts[index]
        self.flusher.watch(engine, QpState.RESET)
        self.hca.destroy_qp(engine)

    def fail(self, reason: str) -> None:
        """A catastrophic error. The card reports it in its error buffer, and its ports go dark."""
        if not self.error_word:
            self.error_word = INTERNAL_ERROR
            self.explain(f"catastrophic error: {reason}")
            self.events.post(Eqe(kind=EventType.LOCAL_CATASTROPHE))
            self.close_ports(self.adapter.ports.values())

    def port_changed(self, port: Port, is_active: bool) -> None:
        subtype = PORT_ACTIVE if is_active else PORT_DOWN
        self.events.post(PortEqe(kind=EventType.PORT_CHANGE, subtype=subtype, port=port.number))

    # What the firmware needs of UARs

    def check_uar(self, uar: int) -> None:
        pages = self.bars[UAR_BAR].size >> PAGE_SHIFT
        require(self.profile.limits.num_rsvd_uars <= uar < pages, f"UAR {uar} is reserved or beyond BAR 2")

    def record(self, uar: int, index: int) -> RecordReader:
        size = PAGE_SIZE << self.setup.log_uarc_pages
        require(
            index * registers.DoorbellRecord.SIZE < size, f"doorbell record {index} is beyond its UAR context"
        )
        return RecordReader(
            self.memory, self.setup.uarc_base + uar * size + index * registers.DoorbellRecord.SIZE
        )

    def posted_writes(self, uar: int) -> Callable[[], object]:
        return self.held_up.get(uar, lambda: None)

    # The PCI function

    def execute_command(self) -> None:
        execute(self, self.hcr)

    def map_doorbell(self, offset: int) -> Doorbell:
        return self.doorbell_at(offset)

    def expect_posted_writes(self, page: int, deliver: Callable[[], object] | None) -> None:
        if deliver is None:
            del self.held_up[page]
        else:
            self.held_up[page] = deliver

    def decodes(self, bar: int, offset: int, size: int) -> bool:
        is_inside = bar in self.bars and 0 <= offset <= self.bars[bar].size - size
        is_whole = bar == DDR_BAR or offset % WORD_SIZE == size % WORD_SIZE == 0
        if not (is_inside and is_whole and self.config.command & PciCommand.MEMORY):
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
        """The second word rings."""
        if offset % DOORBELL_SIZE == 0:
            self.high_halves[offset] = word
        elif (high := self.high_halves.pop(offset - WORD_SIZE, None)) is not None:
            self.doorbell_at(offset - WORD_SIZE).ring(int.from_bytes(high + word))
