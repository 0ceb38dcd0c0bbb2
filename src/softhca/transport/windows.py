"""Memory windows: remote access to a part of a memory region, granted and revoked quickly (IBA 10.6.7).

Registering memory is slow, because it calls the kernel. A window has a remote key (R_Key) of its own, and
a work request binds it to a range of a region that is registered already. Each binding gives the key a new
tag, so a peer that holds an earlier key has lost its access.
"""

from enum import IntEnum

from softhca.native import U64, Transfer
from softhca.transport.codes import Access
from softhca.transport.indirect import IndirectRegion
from softhca.transport.keys import ANY_QP, KEY_TAG_BITS, REMOTE_ACCESS, AccessError, KeyTable, Region
from softhca.transport.work import Binding

TAG_MASK = (1 << KEY_TAG_BITS) - 1


class WindowType(IntEnum):
    TYPE_1 = 1
    """Serves every QP of its protection domain. Binding it again replaces the binding."""
    TYPE_2 = 2
    """Serves the QP that bound it, until it is invalidated."""


class Window(Region):
    def __init__(self, key: int, pd: int, kind: WindowType) -> None:
        super().__init__(key, pd, 0, 0, 0)
        self.is_window = True
        self.kind = kind
        self.parent: Region | None = None
        self.parent_offset = 0

    def map(self, transfer: Transfer, offset: U64, length: int) -> None:
        assert self.parent is not None
        self.parent.map(transfer, self.parent_offset + offset, length)

    def unbind(self) -> None:
        if self.parent is not None:
            self.parent.windows -= 1
        self.parent = None
        self.length = self.access = 0
        self.only_qpn = ANY_QP


def find_window(keys: KeyTable, rkey: int, pd: int) -> Window:
    window = keys.find(rkey)
    if not isinstance(window, Window) or window.key != rkey:
        raise AccessError(f"R_Key {rkey:#x} is not the current key of a memory window")
    if window.pd != pd:
        raise AccessError(f"window {rkey:#x} belongs to another protection domain than the QP")
    return window


def bind(keys: KeyTable, binding: Binding, pd: int, qpn: int) -> None:
    if binding.parts is not None and isinstance(region := keys.find(binding.rkey), IndirectRegion):
        region.check_changeable(binding.rkey, pd)
        region.assign(binding.parts, binding.address, binding.length, binding.access)
        return
    window = find_window(keys, binding.rkey, pd)
    if window.kind is WindowType.TYPE_2 and window.parent is not None:
        raise AccessError(f"type 2 window {window.key:#x} is bound already: invalidate it first")
    if window.kind is WindowType.TYPE_2 and binding.length == 0:
        raise AccessError(f"type 2 window {window.key:#x} cannot be bound to zero bytes")
    if window.kind is WindowType.TYPE_1 and binding.access & Access.ZERO_BASED:
        raise AccessError(f"type 1 window {window.key:#x} cannot be zero-based")
    parent = None
    if binding.length:
        writes = binding.access & (Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
        needed = Access.MW_BIND | (Access.LOCAL_WRITE if writes else 0)
        parent = keys.check(binding.lkey, pd, qpn, needed, binding.address, binding.length)
    window.unbind()
    window.key = window.key & ~TAG_MASK | binding.new_rkey & TAG_MASK
    if parent is not None:
        parent.windows += 1
        window.parent, window.parent_offset = parent, binding.address - parent.start
        window.start = 0 if binding.access & Access.ZERO_BASED else binding.address
        window.length, window.access = binding.length, binding.access & REMOTE_ACCESS
        window.only_qpn = qpn if window.kind is WindowType.TYPE_2 else ANY_QP


def find_invalidatable(
    keys: KeyTable, rkey: int, pd: int, qpn: int, is_remote: bool
) -> Window | IndirectRegion:
    if isinstance(region := keys.find(rkey), IndirectRegion):
        region.check_changeable(rkey, pd)
        if is_remote and not region.allows_remote_invalidation:
            raise AccessError(f"key {rkey:#x} was created without en_rinval, so no peer can invalidate it")
        return region
    window = find_window(keys, rkey, pd)
    if window.kind is not WindowType.TYPE_2:
        raise AccessError(f"window {rkey:#x} is of type 1, and only type 2 can be invalidated")
    if window.only_qpn not in (ANY_QP, qpn):
        raise AccessError(f"window {rkey:#x} is bound to QP {window.only_qpn:#x}")
    return window
