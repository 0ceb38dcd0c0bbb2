"""What the ConnectX keeps for a program that has it open.

A program rings its doorbells by stores to pages of the card, which are called user access regions (UARs).
Each UAR has a doorbell for arming CQs, and BlueFlame registers for sends. Several QPs share a register, so
one store can hide another. This adapter therefore reads the doorbell records alone, and takes a store to a
UAR only as a sign that it should look at them.

A provider allocates its UARs one by one, with an ioctl. Before rdma-core 29 it mapped a fixed set instead.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from mmap import PAGESIZE

from softhca.adapters.connectx.abi import (
    CLOCK_INFO_VERSIONS,
    CQE_VERSION,
    MMAP_INDEX_BITS,
    ClockInfo,
    CommandsWithData,
    ContextFlags,
    LibraryCapabilities,
    Mlx5ContextRequest,
    Mlx5ContextResponse,
    MmapCommand,
    mmap_page,
)
from softhca.adapters.connectx.formats import MAX_QUEUE_LENGTH, MAX_RECEIVE_WQE_SIZE, MAX_SEND_WQE_SIZE
from softhca.native import Buffer
from softhca.verbs.device import Device
from softhca.verbs.doorbell import RecordWatcher
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import Resource, UserContext
from softhca.verbs.queue_memory import QueueMemory
from softhca.verbs.user import RECORD_SIZE, UserCall

LOG_UAR_SIZE = 12
UARS_PER_PAGE = PAGESIZE >> LOG_UAR_SIZE
REGISTER_SIZE = 512
REGISTERS_PER_UAR = 4  # Programs may use only the first two.
USABLE_REGISTERS_PER_UAR = 2
REGISTERS_PER_PAGE = UARS_PER_PAGE * USABLE_REGISTERS_PER_UAR
MAX_REGISTERS = 512
CQ_DOORBELL, FIRST_REGISTER = 0x20, 0x800  # These are offsets in a UAR.
# Sends use the two halves of a register in turn.
DOORBELL_OFFSETS = [
    uar + offset
    for uar in range(0, PAGESIZE, 1 << LOG_UAR_SIZE)
    for offset in (CQ_DOORBELL, *range(FIRST_REGISTER, 1 << LOG_UAR_SIZE, REGISTER_SIZE // 2))
]
DYNAMIC_PAGES = (1 << MMAP_INDEX_BITS) - 1
DYNAMIC_REGISTERS = DYNAMIC_PAGES * REGISTERS_PER_PAGE
CACHE_LINE_SIZE = 64
NO_REGISTER = 1 << 31


class ConnectXContext(UserContext):
    def __init__(self, device: Device, user: UserCall) -> None:
        super().__init__(device)
        # Older providers send a shorter request.
        request = Mlx5ContextRequest.parse(user.request.ljust(Mlx5ContextRequest.SIZE, b"\0"))
        self.has_devx = bool(request.flags & ContextFlags.DEVX)
        if request.max_cqe_version < CQE_VERSION:
            raise invalid(f"the provider does not know CQE version {CQE_VERSION}")
        self.watcher = user.process.watch_records()
        self.uar_indexes = NumberPool(0, DYNAMIC_PAGES)
        self.shared_registers = cycle([0])
        allocates_uars = request.library_capabilities & LibraryCapabilities.ALLOCATES_UARS
        user.response = bytes(self.describe(0 if allocates_uars else self.add_fixed_uars(request)))
        user.process.fixed_page(mmap_page(MmapCommand.CLOCK_INFO)).write(0, self.describe_clock())

    def add_fixed_uars(self, request: Mlx5ContextRequest) -> int:
        """Returns how many registers they have."""
        check_range("the number of BlueFlame registers", request.registers, 1, MAX_REGISTERS)
        pages = -(-request.registers // REGISTERS_PER_PAGE)
        registers = pages * REGISTERS_PER_PAGE
        check_range("the number of low-latency registers", request.low_latency_registers, 0, registers - 1)
        # The provider uses register 0 only as a plain doorbell, and has no lock for the low-latency ones.
        self.shared_registers = cycle(range(1, registers - request.low_latency_registers) or [0])
        for index in range(pages):
            for command in (MmapCommand.UAR, MmapCommand.UNCACHED_UAR):
                self.watcher.add_uar(mmap_page(command, index), DOORBELL_OFFSETS, is_initial=True)
        return registers

    def describe_clock(self) -> ClockInfo:
        """The card's clock is the machine's monotonic one, in nanoseconds."""
        mask = self.device.attributes.timestamp_mask
        return ClockInfo(
            nanoseconds=time.time_ns(),
            cycles=time.monotonic_ns(),
            multiplier=1,
            mask=mask,
            overflow_period=mask // 2,
        )

    def describe(self, registers: int) -> Mlx5ContextResponse:
        return Mlx5ContextResponse(
            qp_table_size=self.device.attributes.max_qp,
            register_size=REGISTER_SIZE,
            registers=registers,
            cache_line_size=CACHE_LINE_SIZE,
            max_send_wqe_size=MAX_SEND_WQE_SIZE,
            max_receive_wqe_size=MAX_RECEIVE_WQE_SIZE,
            max_send_blocks=MAX_QUEUE_LENGTH,
            max_recv_wr=MAX_QUEUE_LENGTH,
            max_srq_recv_wr=MAX_QUEUE_LENGTH,
            ports=self.device.attributes.phys_port_cnt,
            response_length=Mlx5ContextResponse.SIZE,
            cqe_version=CQE_VERSION,
            commands_with_data=CommandsWithData.QUERY_DEVICE | CommandsWithData.CREATE_AH,
            clock_info_versions=CLOCK_INFO_VERSIONS,
            log_uar_size=LOG_UAR_SIZE,
            uars_per_page=UARS_PER_PAGE,
            dynamic_registers=DYNAMIC_REGISTERS,
        )

    def assign_register(self) -> int:
        """Chooses the BlueFlame register of a new QP. The provider numbers the unusable ones too."""
        uar, index = divmod(next(self.shared_registers), USABLE_REGISTERS_PER_UAR)
        return uar * REGISTERS_PER_UAR + index

    def use_dynamic_register(self, index: int) -> None:
        """A QP of a thread domain has a register of its own, in a page that is mapped for it."""
        check_range("the BlueFlame register", index, 0, DYNAMIC_REGISTERS - 1)
        self.watcher.add_uar(
            mmap_page(MmapCommand.DYNAMIC_UAR, index // REGISTERS_PER_PAGE), DOORBELL_OFFSETS
        )


class DynamicUar(Resource):
    """A UAR that a provider has allocated. `page` is its place in the device file, and also its id."""

    KIND = "UAR"

    def __init__(self, context: ConnectXContext) -> None:
        super().__init__(context.device)
        self.indexes = context.uar_indexes
        self.index = self.indexes.take()
        self.page = mmap_page(MmapCommand.DYNAMIC_UAR, self.index)
        context.watcher.add_uar(self.page, DOORBELL_OFFSETS)

    def _destroy(self) -> None:
        self.indexes.give_back(self.index)


@dataclass(kw_only=True)
class TranslatedCall(UserCall):
    """A DevX command in the form of a verb. In the place of addresses, its request has offsets in UMEMs."""

    find_queue: Callable[[int, int], QueueMemory]
    find_record: Callable[[int, int], QueueMemory]


def context_of(user: UserCall) -> ConnectXContext:
    assert isinstance(user.context, ConnectXContext)
    return user.context


def watcher_of(user: UserCall | None) -> RecordWatcher | None:
    return None if user is None else context_of(user).watcher


def take_queue(cleanup: ExitStack, user: UserCall | None, address: int, length: int) -> QueueMemory:
    """The memory of a queue, which `cleanup` releases. A kernel user's lies in the daemon."""
    if user is None or not length:
        return QueueMemory(Buffer(length))
    if isinstance(user, TranslatedCall):
        return user.find_queue(address, length)
    memory = user.process.queue_memory(address, length)
    cleanup.callback(memory.release)
    return memory


def take_record(cleanup: ExitStack, user: UserCall | None, address: int) -> QueueMemory:
    if user is None:
        return QueueMemory(Buffer(RECORD_SIZE))
    if isinstance(user, TranslatedCall):
        return user.find_record(address, RECORD_SIZE)
    memory = user.process.record_memory(address)
    cleanup.callback(memory.release)
    return memory
