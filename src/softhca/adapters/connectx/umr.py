"""User-mode memory registration (UMR): the request by which a program changes a key without a system call.

A ConnectX has no opcode for binding or invalidating a memory window. A window is a key whose context a UMR
request overwrites. The request has a mask of the fields to set, the new context, and the range of another
key that the window is to cover. Marking the context as free takes the window's memory away.
"""

from softhca.adapters.connectx.formats import ControlSegment, KeyContext, Klm, UmrControl
from softhca.native import Buffer
from softhca.transport.codes import Access, Status, WorkOpcode
from softhca.transport.keys import KeyTable
from softhca.transport.windows import TAG_MASK
from softhca.transport.work import WORK_KINDS, Binding, SendWqe, WorkError

CONTEXT_OFFSET = ControlSegment.SIZE + UmrControl.SIZE
KLM_OFFSET = CONTEXT_OFFSET + KeyContext.SIZE
RIGHTS = {
    Access.LOCAL_WRITE: KeyContext.local_write,
    Access.REMOTE_READ: KeyContext.remote_read,
    Access.REMOTE_WRITE: KeyContext.remote_write,
    Access.REMOTE_ATOMIC: KeyContext.remote_atomic,
}


def read_umr(wqe: SendWqe, entry: Buffer, size: int, keys: KeyTable) -> None:
    """Turns the first `size` bytes of `entry` into a BIND_MW or a LOCAL_INV."""
    key = entry.get(0, ControlSegment.immediate)
    control, context = UmrControl.at(entry, ControlSegment.SIZE), KeyContext.at(entry, CONTEXT_OFFSET)
    wqe.kind = WORK_KINDS[WorkOpcode.BIND_MW]
    if size < KLM_OFFSET + (0 if context.is_free else Klm.SIZE) or not control.sets_free:
        raise WorkError(Status.LOC_QP_OP_ERR, "this UMR neither binds nor invalidates a memory window")
    if context.is_free and control.sets_qpn:
        wqe.kind, wqe.invalidate_rkey = WORK_KINDS[WorkOpcode.LOCAL_INV], key
        return
    # The provider does not follow the tags of a type 2 window, so the key's index alone names the window.
    if (window := keys.find(key)) is not None:
        key = window.key
    if context.is_free:
        wqe.binding = Binding(key, context.tag, 0, 0, 0, 0)
        return
    klm = Klm.at(entry, KLM_OFFSET)
    if context.start not in (0, klm.address) or context.length != klm.length:
        raise WorkError(Status.MW_BIND_ERR, "a window covers one range, at that range's address or at 0")
    access: int = sum(right for right, field in RIGHTS.items() if field.read(context))
    access |= 0 if context.start == klm.address else Access.ZERO_BASED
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
    for right, field in RIGHTS.items():
        field.write(context, bool(binding.access & right))
    entry.write(KLM_OFFSET, Klm(length=binding.length, key=binding.lkey, address=binding.address))
    return KLM_OFFSET + Klm.SIZE
