"""Target: what a process says about its memory, among registrations and DMA."""

from mmap import PAGESIZE

from fuzz.draw import Draw
from fuzz.verbs import ALL_ACCESS, User, lab_for
from softhca.host.protocol import Change, MemoryRequest, RequestKind
from softhca.host.uverbs import abi
from softhca.native import Transfer
from softhca.verbs.commands import UverbsOpcode

PAGES = 8
REQUESTS = [kind for kind in RequestKind if RequestKind.FIND_PINNED <= kind <= RequestKind.CHECK_PINNED]
REQUESTS += [RequestKind.ALLOCATED, RequestKind.FREED]


def memory_changes(data):
    draw, lab = Draw(data), lab_for("soft")
    try:
        user = User(lab, draw)
        places = [user.program.arena + page * PAGESIZE for page in range(PAGES)]
        draw.hints |= dict.fromkeys(MemoryRequest.FIELDS, places)
        regions = {}
        while draw:
            start, length = draw.choice(places) + draw.below(2), 1 + draw.below(3 * PAGESIZE)
            made = user.must(UverbsOpcode.REG_MR, start=start, length=length, iova=start, access=ALL_ACCESS)
            regions[abi.MrResponse.parse(made).handle] = start, length
            for _ in range(draw.below(6)):
                value = draw.below(256) if draw.is_unusual() else draw.choice(Change)
                user.program.process.call(
                    draw.choice(REQUESTS), draw.mangle(draw.layout(MemoryRequest)), value
                )
            handle, transfer = draw.choice(regions), Transfer()
            transfer.add(user.file.pins[user.file.mrs[handle]], *regions[handle])
            transfer.read()
            if draw.below(2):
                user.must(UverbsOpcode.DEREG_MR, handle=handle)
                del regions[handle]
    finally:
        lab.end_programs()
