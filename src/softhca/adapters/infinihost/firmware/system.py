"""Commands that start and stop the card, and that report what it is.

A Tavor starts with SYS_EN. A mem-free Arbel first needs host pages for its firmware (MAP_FA, then RUN_FW),
and auxiliary pages with which it manages its context memory, the ICM (SET_ICM_SIZE, then MAP_ICM_AUX). In
both modes INIT_HCA then tells the card where its tables are.
"""

from softhca.adapters.bus import PAGE_SHIFT, PAGE_SIZE, SLOT_SHIFT
from softhca.adapters.infinihost.core import CardCore, Stage
from softhca.adapters.infinihost.errors import CommandError, require
from softhca.adapters.infinihost.firmware.command import ANY_STAGE, WITH_FIRMWARE, HcrRequest, command
from softhca.adapters.infinihost.formats.commands import (
    MAILBOX_SIZE,
    AdapterInfo,
    ArbelFirmware,
    CommandStatus,
    Ddr,
    HcrOpcode,
    InitHca,
    PageMapping,
    TavorFirmware,
    swap_words,
)
from softhca.adapters.infinihost.formats.contexts import MgmHeader, MgmMember, Mpt
from softhca.adapters.infinihost.formats.limits import DeviceLimits
from softhca.adapters.infinihost.formats.registers import CLEAR_INTERRUPT, CONTROL_BAR, DDR_BAR
from softhca.adapters.infinihost.profile import (
    BOARD_ID,
    EQ_ARM,
    EQ_SET_CI,
    ERROR_BUFFER,
    ERROR_WORDS,
    INTA_PIN,
)

FIRMWARE_PAGES = 16
FIRMWARE_DDR = 2 << 20
LOG_MAX_COMMANDS = 4
ICM_PER_AUX_PAGE = 64 << 20
MAX_TABLE_BASE = 1 << 62
BOOT, FIRMWARE_RUNS = (Stage.BOOT,), (Stage.FIRMWARE_RUNS,)


@command(HcrOpcode.NOP, stages=ANY_STAGE)
def do_nothing(card: CardCore, request: HcrRequest) -> None:
    """Drivers give this command to test that its completion event interrupts them."""


@command(HcrOpcode.QUERY_FW, stages=ANY_STAGE)
def query_firmware(card: CardCore, request: HcrRequest) -> None:
    bar = card.bar_address(CONTROL_BAR)
    reply: ArbelFirmware | TavorFirmware
    if card.profile.is_memfree:
        reply = ArbelFirmware(pages=FIRMWARE_PAGES, clear_interrupt=bar + CLEAR_INTERRUPT)
        reply.eq_arm, reply.eq_set_ci = bar + EQ_ARM, bar + EQ_SET_CI
    else:
        end = card.bar_address(DDR_BAR) + card.bars[DDR_BAR].size
        reply = TavorFirmware(start=end - FIRMWARE_DDR, end=end - 1)
    reply.major, reply.minor, reply.subminor = card.profile.firmware
    reply.log_max_commands = LOG_MAX_COMMANDS
    reply.error_buffer, reply.error_words = bar + ERROR_BUFFER, ERROR_WORDS
    request.reply(reply)


@command(HcrOpcode.QUERY_DEV_LIM, stages=WITH_FIRMWARE)
def query_limits(card: CardCore, request: HcrRequest) -> None:
    limits = DeviceLimits.parse(bytes(card.profile.limits))
    limits.num_ports = len(card.adapter.ports)
    request.reply(limits)


@command(HcrOpcode.QUERY_ADAPTER, stages=WITH_FIRMWARE)
def query_adapter(card: CardCore, request: HcrRequest) -> None:
    node = card.adapter
    reply = AdapterInfo(inta_pin=INTA_PIN, board_id=swap_words(BOARD_ID))
    reply.vendor_id, reply.device_id, reply.revision = node.vendor_id, node.device_id, node.revision
    request.reply(reply)


@command(HcrOpcode.SYS_EN, stages=BOOT, memfree=False)
def enable_system(card: CardCore, request: HcrRequest) -> None:
    start = card.bar_address(DDR_BAR)
    require(0 < start < MAX_TABLE_BASE, "BAR 4 has no address", CommandStatus.BAD_SYS_STATE)
    card.enable_ddr(start)
    card.stage, request.out_param = Stage.FIRMWARE_RUNS, 0


@command(HcrOpcode.QUERY_DDR, stages=WITH_FIRMWARE, memfree=False)
def query_ddr(card: CardCore, request: HcrRequest) -> None:
    request.reply(Ddr(start=card.memory.ddr_start, end=card.memory.ddr_start + card.memory.ddr_size - 1))


@command(HcrOpcode.SYS_DIS, stages=FIRMWARE_RUNS, memfree=False)
def disable_system(card: CardCore, request: HcrRequest) -> None:
    card.stop_firmware()


@command(HcrOpcode.ENABLE_LAM, HcrOpcode.DISABLE_LAM, stages=ANY_STAGE, memfree=True)
def use_local_memory(card: CardCore, request: HcrRequest) -> None:
    raise CommandError(CommandStatus.LAM_NOT_PRESENT, "a mem-free card has no memory of its own")


def read_mappings(card: CardCore, request: HcrRequest) -> list[PageMapping]:
    require(
        request.modifier * PageMapping.SIZE <= MAILBOX_SIZE, f"{request.modifier} entries exceed a mailbox"
    )
    mappings = [request.read(PageMapping, index * PageMapping.SIZE) for index in range(request.modifier)]
    for mapping in mappings:
        require(PAGE_SHIFT + mapping.log_pages < SLOT_SHIFT, f"2 ** {mapping.log_pages} pages are too many")
        require(mapping.bus_page % (1 << mapping.log_pages) == 0, "a block is not aligned to its size")
        card.bus.view(mapping.bus_page << PAGE_SHIFT, PAGE_SIZE << mapping.log_pages)
    return mappings


def count_pages(card: CardCore, request: HcrRequest) -> int:
    return sum(1 << mapping.log_pages for mapping in read_mappings(card, request))


@command(HcrOpcode.MAP_FA, stages=BOOT, memfree=True)
def map_firmware_area(card: CardCore, request: HcrRequest) -> None:
    card.firmware_pages += count_pages(card, request)


@command(HcrOpcode.RUN_FW, stages=BOOT, memfree=True)
def run_firmware(card: CardCore, request: HcrRequest) -> None:
    reason = f"MAP_FA has given {card.firmware_pages} of {FIRMWARE_PAGES} pages"
    require(card.firmware_pages >= FIRMWARE_PAGES, reason, CommandStatus.BAD_SYS_STATE)
    card.stage = Stage.FIRMWARE_RUNS


@command(HcrOpcode.UNMAP_FA, stages=BOOT + FIRMWARE_RUNS, memfree=True)
def unmap_firmware_area(card: CardCore, request: HcrRequest) -> None:
    card.stop_firmware()


@command(HcrOpcode.SET_ICM_SIZE, stages=FIRMWARE_RUNS, memfree=True)
def set_icm_size(card: CardCore, request: HcrRequest) -> None:
    limit = card.profile.limits.max_icm_size
    require(request.in_param <= limit, f"{request.in_param} bytes exceed {limit}", CommandStatus.EXCEED_LIM)
    card.aux_pages_needed = request.out_param = request.in_param // ICM_PER_AUX_PAGE + 1


@command(HcrOpcode.MAP_ICM_AUX, stages=FIRMWARE_RUNS, memfree=True)
def map_aux(card: CardCore, request: HcrRequest) -> None:
    require(card.aux_pages_needed, "SET_ICM_SIZE must come first", CommandStatus.BAD_SYS_STATE)
    card.aux_pages += count_pages(card, request)


@command(HcrOpcode.UNMAP_ICM_AUX, stages=FIRMWARE_RUNS, memfree=True)
def unmap_aux(card: CardCore, request: HcrRequest) -> None:
    card.aux_pages = 0


def require_aux(card: CardCore) -> None:
    is_ready = 0 < card.aux_pages_needed <= card.aux_pages or not card.profile.is_memfree
    require(is_ready, "SET_ICM_SIZE and MAP_ICM_AUX must come first", CommandStatus.BAD_SYS_STATE)


@command(HcrOpcode.MAP_ICM, stages=WITH_FIRMWARE, memfree=True)
def map_icm(card: CardCore, request: HcrRequest) -> None:
    """The limit is the largest possible ICM, not the size given to SET_ICM_SIZE, because the iPXE boot loader
    maps its doorbell records beyond that size.
    """
    require_aux(card)
    mappings = read_mappings(card, request)
    for mapping in mappings:
        end = (mapping.icm_page + (1 << mapping.log_pages)) << PAGE_SHIFT
        require(
            end <= card.profile.limits.max_icm_size, f"ICM ends before {end:#x}", CommandStatus.EXCEED_LIM
        )
    for mapping in mappings:
        card.memory.map(mapping.icm_page, mapping.bus_page, 1 << mapping.log_pages)


@command(HcrOpcode.UNMAP_ICM, stages=WITH_FIRMWARE, memfree=True)
def unmap_icm(card: CardCore, request: HcrRequest) -> None:
    card.memory.unmap(request.in_param >> PAGE_SHIFT, request.modifier)


@command(HcrOpcode.INIT_HCA, stages=FIRMWARE_RUNS)
def initialise(card: CardCore, request: HcrRequest) -> None:
    require_aux(card)
    setup, limits = request.read(InitHca), card.profile.limits
    for name, asked, log_max in (
        ("QPs", setup.log_qps, limits.log_max_qp),
        ("SRQs", setup.log_srqs, limits.log_max_srqs),
        ("CQs", setup.log_cqs, limits.log_max_cq),
        ("EQs", setup.log_eqs, limits.log_max_eq),
        ("MPT entries", setup.log_mpts, limits.log_max_mpts),
        ("multicast groups", setup.log_mc_entries, limits.log_max_mcg),
        ("pages in a UAR context", setup.log_uarc_pages, PAGE_SHIFT),
    ):
        require(asked <= log_max, f"2 ** {asked} {name} exceed 2 ** {log_max}", CommandStatus.EXCEED_LIM)
    largest_group = MgmHeader.SIZE + (MgmMember.SIZE << limits.log_max_qp_mcg)
    require(
        MgmHeader.SIZE <= 1 << setup.log_mc_entry_size <= largest_group, "multicast entries have a bad size"
    )
    require(setup.mc_hash_size <= 1 << setup.log_mc_entries, "the multicast hash is larger than its table")
    require(
        not setup.is_big_endian and not setup.log_uar_pages,
        "the host must be little-endian, with 4 KiB pages",
    )
    bases = (getattr(setup, name) for name in setup.FIELDS if name.endswith("_base"))
    require(max(bases) < MAX_TABLE_BASE, "a table lies outside context memory")
    require(setup.mpt_base % Mpt.SIZE == setup.uarc_base % PAGE_SIZE == 0, "a table is not aligned")
    card.initialise(setup)


@command(HcrOpcode.QUERY_HCA)
def query_setup(card: CardCore, request: HcrRequest) -> None:
    request.reply(card.setup)


@command(HcrOpcode.CLOSE_HCA)
def close(card: CardCore, request: HcrRequest) -> None:
    card.close()
