"""CREATE_MKEY: a memory key that is indirect, which means that it consists of parts of other keys.

UCX makes such keys to give a region a second key that it can revoke alone, and to show a region at another
address. `mlx5dv_create_mkey` makes one that is free, to which a work request later gives its parts.
"""

from functools import partial

from softhca.adapters.connectx.device import ConnectXDevice
from softhca.adapters.connectx.devx.events import DevxObject
from softhca.adapters.connectx.devx.formats import CreateMkeyInput, DevxOpcode, KeyMode, MkeyContext
from softhca.adapters.connectx.devx.table import (
    DevxCall,
    DevxError,
    DevxFunction,
    DevxStatus,
    command,
    refuse_features,
)
from softhca.adapters.connectx.formats import Klm
from softhca.adapters.connectx.umr import read_rights
from softhca.adapters.direct.memory import DirectPd
from softhca.transport.indirect import MAX_PARTS, IndirectRegion, find_direct
from softhca.transport.keys import KEY_TAG_BITS, AccessError
from softhca.transport.work import KeyPart
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.objects import MemoryRegion
from softhca.wire.headers import QPN_MASK


class DevxMkey(MemoryRegion, DevxObject):
    device: ConnectXDevice

    def __init__(self, device: ConnectXDevice, context: MkeyContext, parts: list[KeyPart]) -> None:
        super().__init__(device)
        self.number = device.keys.indexes.take()
        self.lkey = self.rkey = self.number << KEY_TAG_BITS | context.tag
        self.length = context.length
        self.region = IndirectRegion(device.keys.table, self.lkey, context.pd, context.max_entries)
        self.region.is_changeable = bool(context.umr_en)
        self.region.allows_remote_invalidation = bool(context.en_rinval)
        self.region.assign(parts, context.start, context.length, read_rights(context))
        self.region.is_free = bool(context.is_free)
        device.keys.table.add(self.region)

    def _destroy(self) -> None:
        self.device.keys.revoke(self.region)


def read_parts(call: DevxCall, request: CreateMkeyInput) -> list[KeyPart]:
    context, size = request.context, request.entries * Klm.SIZE
    if len(call.rest) < size:
        reason = f"{request.entries} entries take {size} bytes, and the input has {len(call.rest)} for them"
        raise DevxError(DevxStatus.BAD_INPUT_LENGTH, reason)
    parts = []
    for offset in range(0, size, Klm.SIZE):
        entry = Klm.parse(call.rest, offset)
        try:
            find_direct(call.device.keys.table, entry.key, context.pd)
        except AccessError as error:
            raise DevxError(DevxStatus.BAD_RESOURCE, str(error)) from None
        length = 1 << context.log_entity_size if context.access_mode_1_0 == KeyMode.KSM else entry.length
        parts.append(KeyPart(entry.key, entry.address, length))
    return parts


@command(DevxFunction.CREATE, CreateMkeyInput, DevxOpcode.CREATE_MKEY)
def create_mkey(call: DevxCall, request: CreateMkeyInput) -> DevxMkey:
    device, context = call.device, request.context
    refuse_features(request, "number", "pg_access")
    refuse_features(context, "access_mode_4_2", "length64", "bsf_en")
    check_range("access_mode_1_0", context.access_mode_1_0, min(KeyMode), max(KeyMode))
    check_range("qpn", context.qpn, QPN_MASK, QPN_MASK)
    check_range("translations_octword_size", context.max_entries, 0, MAX_PARTS)
    check_range("translations_octword_actual_size", request.entries, 0, context.max_entries)
    pd = call.find(DirectPd, "pd", context.pd)
    parts = read_parts(call, request)
    if not context.is_free and context.length > (room := sum(part.length for part in parts)):
        raise invalid(f"len is {context.length}, and the entries have only {room} bytes")
    make = partial(DevxMkey, device, context, parts)
    return device.objects.create(DevxMkey.KIND, device.attributes.max_mr, make, pd)
