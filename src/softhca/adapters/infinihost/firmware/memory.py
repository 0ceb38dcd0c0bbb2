"""Commands for the memory protection table (MPT) and the memory translation table (MTT). translation.py
explains both. The card's manual calls the two together the TPT.
"""

from softhca.adapters.infinihost.core import CardCore
from softhca.adapters.infinihost.errors import require
from softhca.adapters.infinihost.firmware.command import HcrRequest, command
from softhca.adapters.infinihost.formats.commands import MAILBOX_SIZE, NO_OUTPUT, HcrOpcode, MttHeader
from softhca.adapters.infinihost.formats.contexts import SOFTWARE_OWNS, Mpt, Mtt
from softhca.wire.layout import U64_LIMIT


@command(HcrOpcode.SW2HW_MPT)
def accept_region(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.mpts.claim(request.modifier, card.keys.owned)
    entry = request.read(Mpt)
    require(entry.is_region, "the card has no memory windows")
    require(
        entry.key & card.keys.index_mask == index, f"key {entry.key:#x} does not belong to entry {index:#x}"
    )
    entry.owner = 0
    card.tables.mpts.store(index, entry)
    card.keys.owned[index] = True


@command(HcrOpcode.QUERY_MPT)
def query_region(card: CardCore, request: HcrRequest) -> None:
    request.reply(Mpt.at(card.tables.mpts.entry(card.tables.mpts.find(request.modifier, card.keys.owned))))


@command(HcrOpcode.HW2SW_MPT)
def release_region(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.mpts.find(request.modifier, card.keys.owned)
    entry = Mpt.at(card.tables.mpts.entry(index))
    entry.owner = SOFTWARE_OWNS
    del card.keys.owned[index]
    forget_translations(card, request)
    if not request.op_modifier & NO_OUTPUT:
        request.reply(entry)


@command(HcrOpcode.WRITE_MTT)
def write_translations(card: CardCore, request: HcrRequest) -> None:
    size = MttHeader.SIZE + request.modifier * Mtt.SIZE
    require(size <= MAILBOX_SIZE, f"{request.modifier} entries exceed a mailbox")
    address, mailbox = request.read(MttHeader).address, request.mailbox(request.in_param, size)
    require(
        address % Mtt.SIZE == 0 and address + size < U64_LIMIT, f"{address:#x} is no address of an MTT entry"
    )
    for offset in range(0, size - MttHeader.SIZE, Mtt.SIZE):
        card.memory.entry(address + offset, Mtt.SIZE).copy(0, mailbox, MttHeader.SIZE + offset, Mtt.SIZE)
    forget_translations(card, request)


@command(HcrOpcode.SYNC_TPT)
def forget_translations(card: CardCore, request: HcrRequest) -> None:
    card.bus.epoch += 1
