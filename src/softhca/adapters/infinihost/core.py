"""The card's state, and its life cycle from reset to close.

A driver brings the card up in stages. It starts the firmware, tells it with INIT_HCA where the context tables
lie, and then opens each port with INIT_IB. After that it creates queues and memory regions, by handing their
contexts to the card. The firmware's commands and the registers all act on the state that is kept here.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial

from softhca.adapters.bus import PAGE_SHIFT, PAGE_SIZE, Bus, BusWindow
from softhca.adapters.infinihost.config import DDR_SIZE, MSIX_VECTORS, bars, config_space
from softhca.adapters.infinihost.doorbells import CardQueues
from softhca.adapters.infinihost.errors import require
from softhca.adapters.infinihost.events import CardEqs
from softhca.adapters.infinihost.flusher import ReceiveFlusher
from softhca.adapters.infinihost.formats import registers
from softhca.adapters.infinihost.formats.addresses import AddressFormat
from softhca.adapters.infinihost.formats.commands import InitHca
from softhca.adapters.infinihost.formats.contexts import (
    ArbelSrqContext,
    CqContext,
    QpContext,
    TavorSrqContext,
)
from softhca.adapters.infinihost.formats.entries import PORT_ACTIVE, PORT_DOWN, Eqe, EventType, PortEqe
from softhca.adapters.infinihost.formats.registers import UAR_BAR
from softhca.adapters.infinihost.icm import ContextMemory, RecordReader
from softhca.adapters.infinihost.multicast import MgmTable
from softhca.adapters.infinihost.profile import Profile
from softhca.adapters.infinihost.tables import CardTables
from softhca.adapters.infinihost.translation import MptTable
from softhca.adapters.pci import PciFunction
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import Port
from softhca.fabric.rates import Speed, Width, signalling_rate
from softhca.native import create_memfd, map_file
from softhca.scheduler import Scheduler, Timer
from softhca.trace import TRACE_CARD
from softhca.transport.codes import QpState
from softhca.transport.context import Resources
from softhca.transport.hca import Hca
from softhca.wire.layout import Layout

# The top byte of the error word is the kind of error, and kind 0 is an internal error. A driver notices an
# error only if the word is not 0, so the lowest bit is set.
INTERNAL_ERROR = 1


class Stage(IntEnum):
    """How far the driver has brought the card up. Most commands need the last stage."""

    BOOT = 0
    FIRMWARE_RUNS = 1
    INITIALISED = 2


class CardCore(PciFunction):
    """The card without the decoding of its registers, which `Card` adds. `explain` is given one line for each
    mistake that the driver makes.
    """

    def __init__(
        self,
        profile: Profile,
        adapter: ChannelAdapter,
        scheduler: Scheduler,
        explain: Callable[[str], None],
    ) -> None:
        super().__init__(Bus(), config_space(profile), bars(profile), MSIX_VECTORS)
        self.profile = profile
        self.addresses = AddressFormat(profile.is_memfree, 1 << profile.limits.log_max_gid, self.gigabits_of)
        self.adapter = adapter
        self.scheduler = scheduler
        self.explain = explain
        self.queues = CardQueues(profile.is_memfree, explain)
        self.flusher = ReceiveFlusher(scheduler)
        self.posted_write_flushers: dict[int, Callable[[], object]] = {}
        self.qp_contexts: dict[int, QpContext] = {}
        self.cq_contexts: dict[int, CqContext] = {}
        self.srq_contexts: dict[int, ArbelSrqContext | TavorSrqContext] = {}
        self.special_bases: dict[int, int] = {}
        self.open_ports: dict[Port, Timer] = {}
        self.training_time = 0
        """How long a link takes to come up after INIT_IB."""
        self.ddr: BusWindow | None = None
        self.memory = ContextMemory(self.bus)
        self.events = CardEqs(self, self.trace, self.fail)
        self.reset()
        adapter.report_ports_to(self.port_changed)

    def trace(self, text: str, fields: Layout | None = None) -> None:
        if TRACE_CARD.is_on:
            TRACE_CARD.log(self.adapter.place, text if fields is None else f"{text}: {fields}")

    def gigabits_of(self, number: int) -> float:
        """A port without a link, or one that the card does not have, counts at the card's best rate."""
        port = self.adapter.ports.get(number)
        if port is None or port.link is None:
            return signalling_rate(Width.X4, Speed.DDR)
        return signalling_rate(port.link.width, port.link.speed)

    # Life cycle

    def reset(self) -> None:
        self.close()
        self.stop_firmware()
        self.hcr = registers.Hcr()
        self.error_word = self.msix_pending = 0
        self.set_intx(False)

    def enable_ddr(self, start: int) -> None:
        """Shows the card's own memory on the bus. It is a memfd, so that unused pages cost nothing."""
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
        self.adapter.inbox, self.stage = None, Stage.FIRMWARE_RUNS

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
        """Raises a catastrophic error: the card sets its error buffer and takes its ports down."""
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
        """The doorbell record with this index, in the context of a user access region (UAR)."""
        size = PAGE_SIZE << self.setup.log_uarc_pages
        require(
            index * registers.DoorbellRecord.SIZE < size, f"doorbell record {index} is beyond its UAR context"
        )
        return RecordReader(
            self.memory, self.setup.uarc_base + uar * size + index * registers.DoorbellRecord.SIZE
        )

    def posted_writes(self, uar: int) -> Callable[[], object]:
        """A function that delivers the doorbells that are still on their way to this UAR."""
        return self.posted_write_flushers.get(uar, lambda: None)

    def expect_posted_writes(self, page: int, deliver: Callable[[], object] | None) -> None:
        if deliver is None:
            del self.posted_write_flushers[page]
        else:
            self.posted_write_flushers[page] = deliver
