"""Indirect keys: a region that consists of parts of other regions, one after the other.

This is a feature of Mellanox's adapters. The specification has only its simplest case, the memory window.
Each part is a key, an address and a length. The adapter looks a part's key up at each access, so a region can
be deregistered while it is a part, and an access to that part then fails.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from softhca.native import U64, Transfer
from softhca.transport.codes import Access
from softhca.transport.keys import ANY_QP, AccessError, KeyTable, Region
from softhca.transport.work import KeyPart
from softhca.wire.layout import U64_LIMIT

MAX_PARTS = 1024  # An access looks at each part that it touches, and this keeps that short.
WRITING = int(Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)


def find_direct(keys: KeyTable, key: int, pd: int) -> Region:
    """The region of a part. It must not be indirect itself, or parts could form a loop."""
    region = keys.find(key)
    if region is None or region.key != key or region.pd != pd or region.is_window or region.is_indirect:
        raise AccessError(f"one part has the key {key:#x}, which no memory region of the same PD has")
    return region


class IndirectRegion(Region):
    """It has room for `max_parts` parts. While it is free, it allows no access."""

    def __init__(self, keys: KeyTable, key: int, pd: int, max_parts: int) -> None:
        super().__init__(key, pd, 0, 0, 0)
        self.is_indirect = True
        self.keys = keys
        self.max_parts = max_parts
        self.is_free = True
        self.is_changeable = False
        """Whether work requests may assign its parts, and invalidate it."""
        self.allows_remote_invalidation = False
        self.parts: list[KeyPart] = []
        self.offsets = [0]
        """Where each part begins, and then where the last one ends."""

    def assign(self, parts: list[KeyPart], start: int, length: int, access: int) -> None:
        self.parts, self.start, self.length, self.access = parts, start, length, access
        self.offsets = [0, *accumulate(part.length for part in parts)]
        self.is_free = False

    def check_changeable(self, key: int, pd: int) -> None:
        if self.key != key or self.pd != pd:
            raise AccessError(f"key {key:#x} is stale, or belongs to another protection domain than the QP")
        if not self.is_changeable:
            raise AccessError(f"key {key:#x} was created without umr_en, so no work request can change it")

    def unbind(self) -> None:
        self.is_free = True

    def pieces(self, offset: int, length: int) -> Iterator[KeyPart]:
        """The parts behind a range, cut to that range."""
        end = offset + length
        for index in range(bisect_right(self.offsets, offset) - 1, len(self.parts)):
            part, first = self.parts[index], max(offset, self.offsets[index])
            if first >= end:
                break
            if size := min(end, self.offsets[index + 1]) - first:
                yield KeyPart(part.key, (part.address + first - self.offsets[index]) % U64_LIMIT, size)

    def check_parts(self, access: int, address: U64, length: U64) -> None:
        offset, needed = address - self.start, Access.LOCAL_WRITE if access & WRITING else Access.LOCAL_READ
        try:
            if self.is_free:
                raise AccessError("it is free: it has been invalidated, or has no parts yet")
            if offset + length > self.offsets[-1]:
                raise AccessError(f"its parts have only {self.offsets[-1]} bytes")
            for piece in self.pieces(offset, length):
                find_direct(self.keys, piece.key, self.pd)
                self.keys.check(piece.key, self.pd, ANY_QP, needed, piece.address, piece.length)
        except AccessError as error:
            raise AccessError(f"indirect key {self.key:#x}: {error}") from None

    def map(self, transfer: Transfer, offset: U64, length: int) -> None:
        for piece in self.pieces(offset, length):
            region = find_direct(self.keys, piece.key, self.pd)
            region.map(transfer, piece.address - region.start, piece.length)
