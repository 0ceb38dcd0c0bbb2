"""User-mode memory registration (UMR): the request by which a program changes a key without a system call.

A ConnectX has no opcode for binding or invalidating a memory window. A window is a key whose context a UMR
request overwrites. The request has a mask of the fields to set, the new context, and the range of another
key that the window is to cover. Marking the context as free takes the window's memory away. An indirect key,
which DevX creates, gets its parts in the same way.
"""

from softhca.adapters.connectx.formats import (
    REPEAT_OPCODE,
    UNIT,
    ControlSegment,
    KeyContext,
    Klm,
    RepeatEntry,
    RepeatHeader,
    UmrControl,
)
from softhca.native import Buffer
from softhca.transport.codes import Access, Status, WorkOpcode
from softhca.transport.indirect import MAX_PARTS, IndirectRegion
from softhca.transport.keys import KeyTable
from softhca.transport.windows import TAG_MASK
from softhca.transport.work import WORK_KINDS, Binding, KeyPart, SendWqe, WorkError
from softhca.wire.layout import U64_LIMIT, Layout

CONTEXT_OFFSET = ControlSegment.SIZE + UmrControl.SIZE
KLM_OFFSET = CONTEXT_OFFSET + KeyContext.SIZE
RIGHTS = {
    "local_write": Access.LOCAL_WRITE,
    "remote_read": Access.REMOTE_READ,
    "remote_write": Access.REMOTE_WRITE,
    "remote_atomic": Access.REMOTE_ATOMIC,
}


def read_rights(context: Layout) -> int:
    """Each context of the card has a bit for each right that it can grant."""
    return int(sum(right for name, right in RIGHTS.items() if getattr(context, name, False)))


def write_rights(context: Layout, access: int) -> None:
    for name in RIGHTS.keys() & context.FIELDS.keys():
        setattr(context, name, bool(access & RIGHTS[name]))


def read_parts(entry: Buffer, end: int, max_entries: int) -> list[KeyPart]:
    """Reads the list that follows the context. Empty entries pad it."""
    header = RepeatHeader.at(entry, KLM_OFFSET)
    is_repeated = header.opcode == REPEAT_OPCODE
    offsets = range(KLM_OFFSET + RepeatHeader.SIZE * is_repeated, end, UNIT)
    if is_repeated:
        turn = [RepeatEntry.at(entry, at) for at in offsets[: header.entries]]
        count, repeats = header.entries, header.repeats if turn else 0
    else:
        klms = [klm for at in offsets if (klm := Klm.at(entry, at)).length]
        count, repeats = len(klms), 1
    if count > min(max_entries, len(offsets)) or count * repeats > MAX_PARTS:
        reason = f"{count} entries, {repeats} times over, are too many: the key has room for {max_entries}"
        raise WorkError(Status.MW_BIND_ERR, f"{reason}, and can have {MAX_PARTS} parts in all")
    if not is_repeated:
        return [KeyPart(klm.key, klm.address, klm.length) for klm in klms]
    return [
        KeyPart(one.key, (one.address + index * one.stride) % U64_LIMIT, one.length)
        for index in range(repeats)
        for one in turn
    ]


def read_change(entry: Buffer, size: int, key: int, region: IndirectRegion) -> Binding:
    """What the request does not set stays as it is."""
    control, context = UmrControl.at(entry, ControlSegment.SIZE), KeyContext.at(entry, CONTEXT_OFFSET)
    end = KLM_OFFSET + control.list_units * UNIT
    if end > size or not control.is_inline:
        raise WorkError(Status.LOC_QP_OP_ERR, "a UMR must hold the whole list of a key's parts inline")
    start = context.start if control.sets_start else region.start
    length = context.length if control.sets_length else region.length
    binding = Binding(
        key, key, 0, start, length, read_rights(context) if control.sets_rights else region.access
    )
    binding.parts = read_parts(entry, end, region.max_parts) if control.list_units else region.parts
    return binding


def read_umr(wqe: SendWqe, entry: Buffer, size: int, keys: KeyTable) -> None:
    """Turns the first `size` bytes of `entry` into a BIND_MW or a LOCAL_INV."""
    key = entry.get(0, ControlSegment.immediate)
    control, context = UmrControl.at(entry, ControlSegment.SIZE), KeyContext.at(entry, CONTEXT_OFFSET)
    wqe.kind = WORK_KINDS[WorkOpcode.BIND_MW]
    if isinstance(region := keys.find(key), IndirectRegion) and size >= KLM_OFFSET:
        if control.sets_free and context.is_free:
            wqe.kind, wqe.invalidate_rkey = WORK_KINDS[WorkOpcode.LOCAL_INV], key
        else:
            wqe.binding = read_change(entry, size, key, region)
        return
    if size < KLM_OFFSET + (0 if context.is_free else Klm.SIZE) or not control.sets_free:
        raise WorkError(Status.LOC_QP_OP_ERR, "this UMR neither binds nor invalidates a memory window")
    if context.is_free and control.sets_qpn:
        wqe.kind, wqe.invalidate_rkey = WORK_KINDS[WorkOpcode.LOCAL_INV], key
        return
    # The provider does not follow the tags of a type 2 window, so the key's index alone names the window.
    if region is not None:
        key = region.key
    if context.is_free:
        wqe.binding = Binding(key, context.tag, 0, 0, 0, 0)
        return
    klm = Klm.at(entry, KLM_OFFSET)
    if context.start not in (0, klm.address) or context.length != klm.length:
        raise WorkError(Status.MW_BIND_ERR, "a window covers one range, at that range's address or at 0")
    access = read_rights(context) | (0 if context.start == klm.address else Access.ZERO_BASED)
    wqe.binding = Binding(key, context.tag, klm.key, klm.address, klm.length, access)


def write_umr(entry: Buffer, binding: Binding | None, invalidate_rkey: int) -> int:
    """Writes what the provider would for BIND_MW or, with no binding, for LOCAL_INV. Returns the size."""
    control, context = UmrControl.at(entry, ControlSegment.SIZE), KeyContext.at(entry, CONTEXT_OFFSET)
    entry.put(0, ControlSegment.immediate, invalidate_rkey if binding is None else binding.rkey)
    control.sets_free, control.sets_qpn = True, binding is None
    context.is_free = binding is None or not binding.length
    if binding is None:
        return KLM_OFFSET
    context.tag, context.length = binding.new_rkey & TAG_MASK, binding.length
    context.start = 0 if binding.access & Access.ZERO_BASED else binding.address
    write_rights(context, binding.access)
    entry.write(KLM_OFFSET, Klm(length=binding.length, key=binding.lkey, address=binding.address))
    return KLM_OFFSET + Klm.SIZE
