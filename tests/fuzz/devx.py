"""Target: DevX commands, and work requests on the queue pairs and indirect keys that they make."""

from errno import EINVAL
from mmap import PAGESIZE

from devx_user import DC_KEY, UMEM_SIZE, DevxUser, Refusal

from fuzz import connectx
from fuzz.draw import Draw
from fuzz.methods import store
from fuzz.verbs import DATA_SIZE, User, lab_for
from softhca.adapters.connectx.context import DynamicUar
from softhca.adapters.connectx.devx import methods
from softhca.adapters.connectx.devx.events import EVENT_QUEUE_NUMBER
from softhca.adapters.connectx.devx.mkey import DevxMkey
from softhca.adapters.connectx.formats import (
    REPEAT_OPCODE,
    ControlSegment,
    KeyContext,
    RepeatEntry,
    RepeatHeader,
    UmrControl,
)
from softhca.adapters.connectx.methods import METHODS
from softhca.adapters.connectx.umr import read_umr
from softhca.host.protocol import IoctlRequest, RequestKind
from softhca.host.uverbs.abi import Nothing
from softhca.host.uverbs.ioctl.abi import RDMA_VERBS_IOCTL, IoctlAttribute, IoctlHeader
from softhca.host.uverbs.table import COMMANDS
from softhca.native import Buffer, Transfer
from softhca.scheduler import MILLISECOND
from softhca.transport.codes import Access, QpState
from softhca.transport.keys import AccessError
from softhca.transport.windows import bind
from softhca.transport.work import SendWqe, WorkError
from softhca.verbs.methods import BytesOut, SizedAttribute

OUTPUT_ROOM = 0x110


class LabUser(DevxUser):
    """It also has all the objects of the verbs that `User` makes."""

    def __init__(self, lab, draw):
        super().__init__()
        self.user = user = User(lab, draw)
        self.file, self.address = user.file, user.program.arena
        self.scratch = self.address + DATA_SIZE - 2 * PAGESIZE
        self.pd, self.lkey = self.file.pds[user.handles["pd"]].number, user.keys[0]
        self.eqn, self.lid = EVENT_QUEUE_NUMBER, 1
        self.call("allocating a UAR", kind=0, offset=8, length=4, page_id=4)
        umem = {"address": self.scratch - UMEM_SIZE, "length": UMEM_SIZE, "access": Access.LOCAL_WRITE}
        self.call("mlx5dv_devx_umem_reg", **umem, number=4)
        self.uar, self.umem = self.newest(DynamicUar).page, self.newest(methods.Umem).number

    def newest(self, kind):
        return next(
            one.resource for one in reversed(self.file.everything.values()) if isinstance(one.resource, kind)
        )

    def call(self, name, **values):
        """An output is given by its size. Returns what the first one holds."""
        tables = methods.DEVX_METHODS | METHODS
        ((ids, method),) = ((ids, method) for ids, method in tables.items() if method.name == name)
        attributes, output = [], self.scratch + PAGESIZE
        for parameter, declared in method.attributes.values():
            if parameter not in values and declared.is_optional:
                continue
            value = values.get(parameter, 0)
            length, data = declared.shortest if isinstance(declared, SizedAttribute) else 0, value
            if isinstance(declared, BytesOut):
                length, data = value, store(self.user, output, bytes(value))
            elif isinstance(value, bytes):
                length, data = len(value), store(self.user, output + PAGESIZE // 2, value or b"\0")
            attributes.append(IoctlAttribute(number=declared.number, length=length, data=data))
        header = IoctlHeader(object_type=ids[0], method=ids[1], attribute_count=len(attributes))
        header.length = IoctlHeader.SIZE + len(attributes) * IoctlAttribute.SIZE
        header.driver_id = self.file.device.user_interface.driver_id
        address = store(self.user, self.scratch, b"".join(map(bytes, (header, *attributes))))
        request = IoctlRequest(request=RDMA_VERBS_IOCTL, address=address, argument=bytes(header))
        has_failed = self.user.program.call(RequestKind.IOCTL, request) is None
        answer = Buffer(OUTPUT_ROOM)
        self.user.program.process.connection.session.memory.space.copy(answer, output, False)
        if has_failed:
            raise Refusal(EINVAL, answer.read(0, OUTPUT_ROOM))
        return answer.read(0, OUTPUT_ROOM)

    def general(self, data):
        return self.call("mlx5dv_devx_general_cmd", data=data, output=OUTPUT_ROOM)

    def create(self, data):
        output = self.call("mlx5dv_devx_obj_create", data=data, output=OUTPUT_ROOM)
        return next(reversed(self.file.everything)), output

    def modify(self, handle, data):
        return self.call("mlx5dv_devx_obj_modify", subject=handle, data=data, output=OUTPUT_ROOM)

    def query(self, handle, data):
        return self.call("mlx5dv_devx_obj_query", subject=handle, data=data, output=OUTPUT_ROOM)

    def destroy(self, handle):
        self.call("mlx5dv_devx_obj_destroy", handle=handle)


def interleave(user, draw):
    """Changes an indirect key as a work request would, and then maps a range that the key allows."""
    keys, region = user.file.device.keys.table, user.newest(DevxMkey).region
    draw.hints |= dict.fromkeys(("is_inline", "sets_length", "entries", "repeats"), (1, 1, 1, 2))
    draw.hints |= {"immediate": [region.key], "list_units": [0, 2, 3], "opcode": [REPEAT_OPCODE, user.lkey]}
    draw.hints |= {"key": [user.lkey, user.lkey, region.key], "stride": [0, 8, 300]}
    kinds = (ControlSegment, UmrControl, KeyContext, RepeatHeader, RepeatEntry, RepeatEntry)
    data, wqe = b"".join(bytes(draw.layout(kind)) for kind in kinds), SendWqe()
    entry = Buffer(len(data))
    entry.write(0, data)
    address, length = draw.number("offset", 64), draw.number("length", 31)
    try:
        read_umr(wqe, entry, entry.size, keys)
        if wqe.binding is not None:
            bind(keys, wqe.binding, user.pd, 0)
        keys.check(region.key, user.pd, 0, Access.LOCAL_READ, address, length)
    except (WorkError, AccessError):
        return
    region.map(transfer := Transfer(), address - region.start, length)
    assert transfer.size == length


def post(user, draw):
    """The connected QPs have the user's keys at hand, of which the last is indirect."""
    senders = [
        one.resource for one in user.file.qps.entries.values() if one.resource.queues.send_queue.blocks
    ]
    qp = draw.choice([one for one in senders if one.engine.state is QpState.RTS] or senders)
    draw.hints |= dict.fromkeys(("lkey", "rkey", "key", "immediate"), user.user.keys)
    draw.hints |= dict.fromkeys(("address", "offset"), (0, 200, user.address)) | {"dc_key": [DC_KEY]}
    if qp.queues.receive_queue.count:
        connectx.post_receive(qp.queues.receive_queue, draw)
    connectx.post_send(qp, draw)


def give_verb(user, draw):
    """The objects of DevX have handles, so the commands of the verbs can name them too."""
    draw.hints |= dict.fromkeys(
        ("handle", "send_cq", "recv_cq", "cq", "srq"), list(user.file.everything) or [0]
    )
    draw.hints |= connectx.command_hints(user.address + DATA_SIZE + UMEM_SIZE, user.user.record_page)
    draw.hints["pd"] = [user.user.handles["pd"]]
    opcode = draw.choice(COMMANDS)
    private = draw.layout(connectx.PROVIDER_DATA.get(opcode, Nothing))
    user.user.command(opcode, draw.layout(COMMANDS[opcode].details.request), private)


def devx(data):
    lab, draw = lab_for("connectx"), Draw(data)
    try:
        user = LabUser(lab, draw)
        user.user.keys.append(user.make(*user.mkey_input(0, PAGESIZE, umr_en=1)).number << 8)
        user.prepare_to_misbehave()
        while draw.at < len(data) * 3 // 4:
            for _ in range(4):
                user.misbehave(draw)
            draw.choice([interleave, post, post])(user, draw)
            lab.run(MILLISECOND)
        while draw:
            give_verb(user, draw)
            lab.run()
    finally:
        lab.end_programs()
