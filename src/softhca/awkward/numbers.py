"""Large and scattered QP numbers, keys and local identifiers (LIDs).

Adapters and subnet managers count up from small values. So a program that keeps a QP number in 16 bits, uses
it as an index, or keeps a key or a LID in a signed variable, works until a machine has been up for long
enough. Here each number is drawn from the upper half of its range, which sets its highest bit.
"""

from collections import defaultdict
from collections.abc import Iterator
from random import Random

from softhca.adapters.direct.device import DirectDevice
from softhca.adapters.direct.memory import NUMBER_LIMIT
from softhca.adapters.infinihost.formats.keys import KEY_ROTATION
from softhca.adapters.mthca.device import MthcaDevice
from softhca.adapters.mthca.hardware import IndexAllocator
from softhca.api.awkward_kinds import AwkwardKind
from softhca.awkward.chance import stream
from softhca.fabric.port import Port
from softhca.transport.keys import KEY_TAG_BITS
from softhca.verbs.numbers import NumberPool
from softhca.wire.headers import FIRST_MULTICAST_LID, MULTICAST_QPN

KEY_BITS = 32
LARGE_QPN = (MULTICAST_QPN + 1) // 2
LARGE_LID = 0x8000
LID_TRIES = 16


class ScatteredPool(NumberPool):
    """Each search for a free number begins at a random place. That also gives a key a random tag."""

    def __init__(self, first: int, limit: int, random: Random) -> None:
        super().__init__(first, limit)
        self.random = random

    def take(self) -> int:
        self.turns = self.random.randrange(NUMBER_LIMIT << KEY_TAG_BITS)
        return super().take()


def scattered(pool: NumberPool, random: Random) -> ScatteredPool:
    """A pool with the same range, in which the same numbers are taken."""
    new = ScatteredPool(pool.first, pool.first + pool.size, random)
    new.taken = pool.taken
    return new


class TaggedQpSlots(IndexAllocator):
    """An InfiniHost finds a QP by the low bits of its number, so the driver may choose the other bits."""

    def __init__(self, plain: IndexAllocator, random: Random) -> None:
        super().__init__(plain.memory, plain.numbers.first, *plain.tables)
        self.numbers = scattered(plain.numbers, random)
        self.random = random
        self.count = plain.tables[0].count

    def take(self) -> int:
        tag = self.random.randrange(LARGE_QPN // self.count, MULTICAST_QPN // self.count)
        return tag * self.count + super().take()

    def give_back(self, index: int) -> None:
        super().give_back(index % self.count)


def scatter_direct(device: DirectDevice, qps: Random, keys: Random) -> None:
    device.qp_numbers = ScatteredPool(LARGE_QPN, MULTICAST_QPN, qps)
    # The last index is left out, because libraries take a key of all ones for no key.
    device.keys.indexes = ScatteredPool(NUMBER_LIMIT // 2, NUMBER_LIMIT - 1, keys)


def scatter_mthca(device: MthcaDevice, qps: Random, keys: Random) -> None:
    regions, count = device.regions, device.hardware.tables.mpts.count
    # An Arbel's driver rotates its keys, so another bit becomes the highest.
    highest = 1 << KEY_BITS - 1 - (KEY_ROTATION if device.hardware.is_memfree else 0)
    device.qp_slots = TaggedQpSlots(device.qp_slots, qps)
    regions.slots.numbers = scattered(regions.slots.numbers, keys)
    regions.next_tags = defaultdict(lambda: (keys.getrandbits(KEY_BITS) | highest) // count)


def propose_lids(seed: int, port: Port) -> Iterator[int]:
    """The subnet manager takes the first of these that is free."""
    random = stream(seed, AwkwardKind.LARGE_NUMBERS, port.node.guid, f"LID of port {port.number}")
    return (random.randrange(LARGE_LID, FIRST_MULTICAST_LID, 1 << port.lmc) for _ in range(LID_TRIES))
