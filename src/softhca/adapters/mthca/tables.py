"""The card's context tables: how large they are, where they lie, and the memory behind them.

The card keeps one context for each queue, memory region and multicast group, in arrays that the driver lays
out. A Tavor has them in its own memory. An Arbel has them in InfiniHost context memory (ICM), an address
space that the driver backs with host pages, and only where entries are in use.
"""

from collections import Counter
from dataclasses import dataclass
from errno import ENOMEM

from softhca.adapters.bus import PAGE_SHIFT, PAGE_SIZE, BusWindow
from softhca.adapters.infinihost.formats.commands import HcrOpcode, InitHca, PageMapping
from softhca.adapters.infinihost.formats.contexts import Mpt, Mtt
from softhca.adapters.infinihost.formats.limits import DeviceLimits
from softhca.adapters.infinihost.formats.registers import DDR_BAR
from softhca.adapters.mthca.hcr import HcrCommands
from softhca.native import Buffer
from softhca.verbs.errors import VerbError
from softhca.verbs.numbers import log2

RDB_PER_QP = 4  # READs and atomics that a responder can hold
RDB_SIZE = 32
MGM_SIZE = 256
UARC_SIZE = 1 << 18
LOG_UAR_BAR_UNIT = 20
LOG_QPS, LOG_CQS, LOG_EQS = 16, 16, 5
LOG_GROUPS, LOG_MPTS, LOG_MTTS = 13, 17, 23


@dataclass
class ContextTable:
    count: int
    entry_size: int
    base: int = 0

    @property
    def size(self) -> int:
        return max(self.count * self.entry_size, PAGE_SIZE)

    @property
    def log_count(self) -> int:
        return log2(self.count)

    def address(self, index: int) -> int:
        return self.base + index * self.entry_size


class TableLayout:
    """Each table is as large as Linux makes it by default, unless the card allows less."""

    def __init__(self, limits: DeviceLimits, is_memfree: bool, base: int, room: int) -> None:
        def table(log_wanted: int, log_max: int, entry_size: int) -> ContextTable:
            return ContextTable(1 << min(log_wanted, log_max), entry_size)

        self.qps = table(LOG_QPS, limits.log_max_qp, limits.qpc_entry_sz)
        self.extended_qps = ContextTable(self.qps.count, limits.eqpc_entry_sz)
        self.rdbs = ContextTable(self.qps.count, RDB_PER_QP * RDB_SIZE)
        self.srqs = ContextTable(1 << limits.log_max_srqs, limits.srq_entry_sz)
        self.cqs = table(LOG_CQS, limits.log_max_cq, limits.cqc_entry_sz)
        self.eqs = table(LOG_EQS, limits.log_max_eq, limits.eqc_entry_sz)
        self.groups = table(LOG_GROUPS, limits.log_max_mcg, MGM_SIZE)
        self.mpts = table(LOG_MPTS, limits.log_max_mpts, Mpt.SIZE)
        self.mtts = table(LOG_MTTS, limits.log_max_mtts, Mtt.SIZE)
        self.uars = ContextTable(
            1 << LOG_UAR_BAR_UNIT + limits.uar_sz - PAGE_SHIFT, limits.uar_scratch_entry_sz
        )
        self.uar_contexts = ContextTable(self.uars.count, UARC_SIZE if is_memfree else 0)
        self.size = 0
        # Largest first, so that each is aligned to its size.
        for one in sorted(
            (one for one in vars(self).values() if isinstance(one, ContextTable)), key=lambda one: -one.size
        ):
            one.base = base + self.size
            self.size += one.size
        if self.size > room:
            raise VerbError(ENOMEM, f"the tables need {self.size} bytes, and the card has {room}")

    def init_hca_mailbox(self) -> InitHca:
        return InitHca(
            checks_av_port=1,
            qpc_base=self.qps.base,
            log_qps=self.qps.log_count,
            srqc_base=self.srqs.base,
            log_srqs=self.srqs.log_count,
            cqc_base=self.cqs.base,
            log_cqs=self.cqs.log_count,
            eqpc_base=self.extended_qps.base,
            eqc_base=self.eqs.base,
            log_eqs=self.eqs.log_count,
            rdb_base=self.rdbs.base,
            mc_base=self.groups.base,
            log_mc_entry_size=log2(MGM_SIZE),
            mc_hash_size=self.groups.count // 2,
            log_mc_entries=self.groups.log_count,
            mpt_base=self.mpts.base,
            log_mpts=self.mpts.log_count,
            mtt_base=self.mtts.base,
            log_uarc_pages=log2(UARC_SIZE >> PAGE_SHIFT),
            log_uars=self.uars.log_count,
            uar_scratch_base=self.uars.base,
            uarc_base=self.uar_contexts.base,
        )


def pages_of(address: int, size: int) -> range:
    return range(address >> PAGE_SHIFT, (address + size + PAGE_SIZE - 1) >> PAGE_SHIFT)


class CardMemory:
    """A Tavor keeps its tables in its own memory, so there is nothing to map or unmap."""

    def __init__(self, commands: HcrCommands, start: int) -> None:
        self.commands = commands
        self.start = start

    def acquire(self, address: int, size: int) -> None:
        """Makes sure that memory is behind a range, until `release`."""

    def release(self, address: int, size: int) -> None:
        pass

    def write(self, address: int, data: bytes) -> None:
        self.commands.pci.write(DDR_BAR, address - self.start, data)


class Icm(CardMemory):
    """An Arbel's context memory. Each page is mapped for as long as it has an entry in use."""

    def __init__(self, commands: HcrCommands) -> None:
        super().__init__(commands, 0)
        self.bus = commands.pci.bus
        self.pages: dict[int, BusWindow] = {}
        self.users: Counter[int] = Counter()

    def map_page(self, page: int, buffer: Buffer) -> None:
        window = self.pages[page] = self.bus.grant_buffer(buffer)
        self.commands.run(
            HcrOpcode.MAP_ICM, 1, PageMapping(icm_page=page, bus_page=window.start >> PAGE_SHIFT)
        )

    def unmap_page(self, page: int) -> None:
        self.commands.run(HcrOpcode.UNMAP_ICM, 1, page << PAGE_SHIFT)
        self.bus.revoke(self.pages.pop(page))

    def unmap_all(self) -> None:
        for page in list(self.pages):
            self.unmap_page(page)

    def acquire(self, address: int, size: int) -> None:
        for page in pages_of(address, size):
            if page not in self.pages:
                self.map_page(page, Buffer(PAGE_SIZE))
            self.users[page] += 1

    def release(self, address: int, size: int) -> None:
        for page in pages_of(address, size):
            self.users[page] -= 1
            if not self.users[page]:
                del self.users[page]
                self.unmap_page(page)

    def write(self, address: int, data: bytes) -> None:
        for page in pages_of(address, len(data)):
            start, end = max(address, page << PAGE_SHIFT), min(address + len(data), page + 1 << PAGE_SHIFT)
            view = self.bus.view(self.pages[page].start, PAGE_SIZE)
            view.write(start % PAGE_SIZE, data[start - address : end - address])
