"""Target: the methods of the ioctl ABI, with attributes that follow their declarations, more or less."""

from mmap import PAGESIZE

from fuzz.draw import Draw
from fuzz.verbs import ALL_ACCESS, user_for
from softhca.host.protocol import IoctlRequest, RequestKind
from softhca.host.uverbs.ioctl.abi import (
    INLINE_SIZE,
    MANDATORY,
    RDMA_VERBS_IOCTL,
    AdvisedRange,
    IoctlAttribute,
    IoctlHeader,
)
from softhca.host.uverbs.ioctl.table import METHODS
from softhca.host.uverbs.memory import ACCESS_ON_DEMAND
from softhca.native import Buffer
from softhca.verbs import Access
from softhca.verbs.methods import DRIVER_IDS, BytesIn, BytesOut, HandleIn, SizedAttribute

IDS = [*range(16), *range(DRIVER_IDS, DRIVER_IDS + 16)]
ROOM = 256


def methods_of(device):
    found = {(kind, method): device.find_method(kind, method) for kind in IDS for method in IDS}
    return METHODS | {ids: method for ids, method in found.items() if method is not None}


def store(user, address, data):
    buffer = Buffer(len(data))
    buffer.write(0, data)
    user.program.process.connection.session.memory.space.copy(buffer, address, True)
    return address


def draw_attribute(user, name, declared, place):
    """`place` is where the attribute's data can lie."""
    draw, length, data = user.draw, 0, [0]
    if isinstance(declared, HandleIn):
        entries = user.file.everything.values()
        data = [entry.handle for entry in entries if isinstance(entry.resource, declared.kind)] or data
    elif isinstance(declared, BytesIn | BytesOut):
        length = draw.choice([declared.shortest, min(declared.longest, ROOM)])
        content = bytes(draw.layout(AdvisedRange)) * (ROOM // AdvisedRange.SIZE)
        is_inline = isinstance(declared, BytesIn) and length <= INLINE_SIZE
        data = [draw.below(256) if is_inline else store(user, place, content)]
    elif isinstance(declared, SizedAttribute):
        length, data = declared.shortest, draw.hints.get(name, data)
    draw.hints |= {"attribute data": data, "attribute length": [length]}
    data, length = draw.number("attribute data", 64), draw.number("attribute length", 16)
    return IoctlAttribute(number=declared.number, length=length, flags=MANDATORY, data=data)


def call_method(user, ids, method):
    draw, start = user.draw, user.program.arena
    attributes = [
        draw_attribute(user, name, declared, start + PAGESIZE + index * ROOM)
        for index, (name, declared) in enumerate(method.attributes.values())
    ]
    header = IoctlHeader(
        length=IoctlHeader.SIZE + len(attributes) * IoctlAttribute.SIZE,
        object_type=ids[0],
        method=ids[1],
        attribute_count=len(attributes),
        driver_id=user.file.device.user_interface.driver_id,
    )
    whole = draw.mangle(bytes(header) + b"".join(map(bytes, attributes)))
    address = store(user, start, whole) if whole else 0
    request = IoctlRequest(request=RDMA_VERBS_IOCTL, address=address, argument=whole[: IoctlHeader.SIZE])
    user.program.call(RequestKind.IOCTL, request)


def ioctl_methods(data):
    with user_for(draw := Draw(data)) as user:
        if user.file.device.attributes.has_on_demand_paging:
            user.keys.append(user.register(user.program.arena, PAGESIZE, access=ACCESS_ON_DEMAND))
        draw.hints |= {"lkey": user.keys, "advice": range(3), "entry_size": [32], "kind": [0, 0, 1]}
        draw.hints["access"] = [ALL_ACCESS | Access.ZERO_BASED, 1]
        methods = methods_of(user.file.device)
        while draw:
            call_method(user, *draw.choice(methods.items()))
            user.lab.run()
