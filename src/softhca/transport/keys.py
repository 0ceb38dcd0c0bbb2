"""Memory keys: every byte that an adapter moves passes these checks (IBA 10.6).

An adapter touches only memory that a program has registered. Registering gives a memory region, with access
rights and a key. The program's own work requests name the region by that key, which is then called the local
key (L_Key). A peer's READ, WRITE or atomic names it by the remote key (R_Key). The region and the queue pair
must also belong to the same protection domain (PD), so a key is of no use on another program's connection.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import U64, AddressSpace, Transfer
from softhca.transport.codes import Access, describe_access
from softhca.transport.errors import ACCESS_VIOLATION, TransportError
from softhca.transport.work import Sge, Wqe

KEY_TAG_BITS: Final = 8
REMOTE_ACCESS: Final = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
ANY_QP: Final = -1
NO_PD: Final = -1  # No region belongs to it.


class AccessError(TransportError):
    """A key does not allow an access. Whoever has checked a local key reports it as a local error instead."""

    def __init__(self, reason: str) -> None:
        super().__init__(ACCESS_VIOLATION, reason)


class Region:
    """`length` bytes that work requests address from `start`."""

    def __init__(self, key: int, pd: int, access: int, start: U64, length: U64) -> None:
        self.key = key
        self.pd = pd
        self.access = access
        self.start = start
        self.length = length
        self.is_window = False
        self.is_indirect = False  # See indirect.py.
        self.only_qpn: int = ANY_QP
        self.windows = 0  # So many memory windows are bound to it.

    def covers(self, address: U64, length: U64) -> bool:
        return (
            address >= self.start and length <= self.length and address - self.start <= self.length - length
        )

    def extent(self) -> str:
        return f"{self.length} bytes at {self.start:#x}"

    def check_parts(self, access: int, address: U64, length: U64) -> None:
        """An indirect region raises AccessError unless the regions behind this range allow the access."""
        raise NotImplementedError

    def map(self, transfer: Transfer, offset: U64, length: int) -> None:
        """Adds the memory behind a part of this region to a transfer."""
        raise NotImplementedError


@final
class LinearRegion(Region):
    """A region that is one range of an address space."""

    def __init__(
        self, key: int, pd: int, access: int, start: U64, length: U64, space: AddressSpace, address: U64
    ) -> None:
        Region.__init__(self, key, pd, access, start, length)
        self.space = space
        self.address = address

    def map(self, transfer: Transfer, offset: U64, length: int) -> None:
        transfer.add(self.space, self.address + offset, length)


class KeyTable:
    """An adapter's regions. The low bits of a key are a tag that tells a stale key from the current one."""

    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}
        self.recent: Region | None = None  # The next look-up is most often for the same key as the last.

    def add(self, region: Region) -> None:
        self.regions[region.key >> KEY_TAG_BITS] = region

    def remove(self, region: Region) -> None:
        del self.regions[region.key >> KEY_TAG_BITS]
        self.recent = None

    def find(self, key: int) -> Region | None:
        """The region in this key's slot, whatever its tag."""
        if self.recent is None or self.recent.key != key:
            self.recent = self.regions.get(key >> KEY_TAG_BITS)
        return self.recent

    def check(self, key: int, pd: int, qpn: int, access: int, address: U64, length: U64) -> Region:
        region = self.find(key)
        is_remote: bool = access & REMOTE_ACCESS != 0
        if region is None:
            problem = "is not registered"
        elif region.key != key:
            problem = f"is stale or mistyped: the current key is {region.key:#x}"
        elif region.is_window and not is_remote:
            problem = "belongs to a memory window"
        elif region.is_window and region.length == 0:
            problem = "belongs to a memory window that is not bound"
        elif region.pd != pd:
            problem = "belongs to another protection domain than the QP"
        elif region.only_qpn not in (ANY_QP, qpn):
            problem = f"belongs to a window that is bound to QP {region.only_qpn:#x}"
        elif region.access & access != access:
            problem = f"lacks {describe_access(access)}: it allows {describe_access(region.access)}"
        elif not region.covers(address, length):
            problem = f"covers {region.extent()}, not {length} bytes at {address:#x}"
        else:
            if region.is_indirect:
                region.check_parts(access, address, length)
            return region
        raise AccessError(f"{'R_Key' if is_remote else 'L_Key'} {key:#x} {problem}")

    def map_list(self, transfer: Transfer, wqe: Wqe, pd: int, access: int, offset: int, length: int) -> None:
        """Adds `length` bytes from `offset` of a scatter list to a transfer: all of them or none."""
        sge: Sge
        before = transfer.size
        try:
            for sge in wqe.sges:
                part: int = min(sge.length - offset, length)
                if part > 0:
                    if sge.space is None:
                        # As under Linux, a buffer may reach beyond its region where nothing is written.
                        used: int = offset + part if access & Access.LOCAL_WRITE else sge.length
                        region = self.check(sge.lkey, pd, ANY_QP, access, sge.address, used)
                        region.map(transfer, sge.address - region.start + offset, part)
                    else:
                        transfer.add(sge.space, offset, part)
                    length -= part
                offset = max(offset - sge.length, 0)
        except AccessError:
            transfer.truncate(before)
            raise
