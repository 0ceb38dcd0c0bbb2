"""Targets: uverbs commands, and the entries of shared queues."""

from contextlib import contextmanager
from functools import cache
from itertools import count
from mmap import PAGESIZE

from fuzz import connectx
from fuzz.draw import Draw
from fuzz.lab import ARENA_SIZE, Lab
from softhca.adapters.infinihost.formats import entries, registers
from softhca.adapters.mthca import abi as mthca
from softhca.adapters.soft import abi as rxe
from softhca.api.options import ADAPTERS
from softhca.host.doorbell_area import RING_ENTRIES, DoorbellEntry, DoorbellHeader
from softhca.host.protocol import RequestKind
from softhca.host.uverbs import abi
from softhca.host.uverbs.qp import MASK_BITS, SERVICES
from softhca.host.uverbs.table import COMMANDS
from softhca.scheduler import MILLISECOND
from softhca.transport.codes import QpState, QpType, WorkOpcode
from softhca.transport.states import TRANSITIONS, attributes_of
from softhca.verbs.commands import EXTENDED, UverbsOpcode
from softhca.verbs.doorbell import RECEIVE_POSTED, SEND_POSTED
from softhca.verbs.user import QUEUE_HANDLES
from softhca.wire.roce import gid_of

DEPTH = 8
IPV4_GID_INDEX = 1  # on the soft adapter
ALL_ACCESS = 0x1F
PROVIDER_ROOM = 64
DATA_SIZE = ARENA_SIZE // 2
QUEUE_SIZE = 2 * PAGESIZE
PROVIDER_DATA = {
    UverbsOpcode.CREATE_CQ: mthca.MthcaCreateCq,
    UverbsOpcode.CREATE_CQ_EX: mthca.MthcaCreateCq,
    UverbsOpcode.RESIZE_CQ: mthca.MthcaResizeCq,
    UverbsOpcode.CREATE_QP: mthca.MthcaCreateQp,
    UverbsOpcode.CREATE_QP_EX: mthca.MthcaCreateQp,
    UverbsOpcode.CREATE_SRQ: mthca.MthcaCreateSrq,
    UverbsOpcode.MODIFY_SRQ: rxe.ModifySrqCommand,
}
SIZES = [0, 1, 8, 8, 64, 300, 3000, 70_000]
HINTS = {
    **dict.fromkeys(("entries", "max_wr", "max_send_wr", "max_recv_wr", "max_sge"), (1, 2, DEPTH)),
    **dict.fromkeys(("max_send_sge", "max_recv_sge", "num_sge", "kind"), (1, 1, 2)),
    **dict.fromkeys(("port", "alt_port"), (1,)),
    **dict.fromkeys(("access", "access_flags", "window_access"), (ALL_ACCESS, ALL_ACCESS, 0, 1)),
    **dict.fromkeys(("length", "window_length"), SIZES),
    **dict.fromkeys(("has_srq", "is_global", "signals_all", "signaled", "limit", "flags"), (0, 0, 1)),
    **dict.fromkeys(("state", "path_mtu", "max_qp_rd_atomic", "max_dest_rd_atomic"), range(1, 5)),
    "comp_channel": [abi.NO_CHANNEL],
    "qp_type": list(SERVICES),
    "dlid": [1, 1, 1, 2, 0xC001],
    "lid": [0xC001],
    "gid": [b"\xff\x12", b"\xff\x13"],
    "mask": [1, 2, 3]
    + [
        sum(MASK_BITS[name] for name in {"state", *names.split()})
        for required, allowed in TRANSITIONS.values()
        for names in (*required.values(), *allowed.values())
    ],
}


@cache
def lab_for(adapter, **options):
    """A card takes long to boot, so the inputs of a test or a run share a lab. Each must leave it clean."""
    return Lab(adapter=adapter, **options)


class User:
    """A program with a PD, a region, a CQ, an SRQ, and a QP of each service that is connected to itself.

    With a `peer`, the QPs are connected to that RoCE address instead.
    """

    def __init__(self, lab, draw, peer=None):
        self.lab, self.draw, self.program = lab, draw, lab.open("node1", "uverbs0")
        self.file, arena = self.program.device.file.resources, self.program.arena
        self.av = {"dlid": 1, "port": 1}
        if peer is not None:
            self.av |= {"is_global": 1, "sgid_index": IPV4_GID_INDEX, "dgid": gid_of(peer)}
        self.queues = count(arena + DATA_SIZE, QUEUE_SIZE)
        self.record_page = arena + ARENA_SIZE - PAGESIZE
        self.is_connectx = self.file.device.user_interface.provider == "mlx5"
        self.handles = {}  # by the names of the fields that take them
        self.must(UverbsOpcode.GET_CONTEXT, connectx.CONTEXT)
        self.handles["pd"] = self.create(UverbsOpcode.ALLOC_PD)
        self.keys = [self.register(arena, DATA_SIZE)]
        self.buffers = []  # on a card, the keys of the provider's queues
        self.handles["send_cq"] = self.handles["recv_cq"] = self.create(
            UverbsOpcode.CREATE_CQ,
            self.queue(UverbsOpcode.CREATE_CQ, 0),
            entries=63,
            comp_channel=abi.NO_CHANNEL,
        )
        self.handles["srq"] = self.create(
            UverbsOpcode.CREATE_SRQ, self.queue(UverbsOpcode.CREATE_SRQ, 1), max_wr=DEPTH - 1, max_sge=2
        )
        numbers = [self.create_qp(*pair) for pair in enumerate((QpType.RC, QpType.UC, QpType.UD))]
        self.command(
            UverbsOpcode.CREATE_AH, abi.CreateAh(pd=self.handles["pd"], av=abi.AhAttributes(**self.av))
        )
        if window := self.command(UverbsOpcode.ALLOC_MW, abi.AllocMw(pd=self.handles["pd"], kind=2)):
            self.keys.append(abi.MwResponse.parse(window).rkey)
        addresses = ("start", "iova", "address", "remote_address", "window_address", "av_address")
        draw.hints = HINTS | dict.fromkeys(addresses, (arena, arena + PAGESIZE))
        draw.hints |= dict.fromkeys(("qpn", "dest_qpn", "remote_qpn", "number"), numbers)
        draw.hints |= {name: [handle] for name, handle in self.handles.items()}
        draw.hints["handle"] = [*self.file.qps.entries, *self.file.everything]

    def command(self, opcode, request, private=b"", mangle=bytes):
        body, response = bytes(request), COMMANDS[opcode].details.response
        room = 0 if response is None else response.SIZE
        if opcode & EXTENDED:
            header = abi.UverbsHeader(command=opcode, in_words=len(body) // 8, out_words=room // 8)
            address = abi.ExtendedHeader(provider_out_words=PROVIDER_ROOM // 8)
        else:
            header = abi.UverbsHeader(command=opcode, out_words=(room + PROVIDER_ROOM) // 4)
            address = b"" if response is None else abi.ResponseAddress()
        return self.program.call(
            RequestKind.WRITE, mangle(bytes(header) + bytes(address) + body + bytes(private))
        )

    def must(self, opcode, private=b"", **fields):
        layout = COMMANDS[opcode].details.request
        handles = {name: handle for name, handle in self.handles.items() if name in layout.FIELDS}
        response = self.command(opcode, layout(**handles | fields), private)
        assert response is not None, opcode
        return response

    def create(self, opcode, private=b"", **fields):
        return abi.Handle.parse(self.must(opcode, private, **fields)).handle

    def register(self, address, size, iova=None, access=ALL_ACCESS):
        iova = address if iova is None else iova
        response = self.must(UverbsOpcode.REG_MR, start=address, length=size, iova=iova, access=access)
        return abi.MrResponse.parse(response).lkey

    def queue(self, opcode, record):
        """What libmlx5 or libmthca sends for a new queue, with the index of its record. rxe sends nothing."""
        if self.is_connectx:
            return connectx.usual_data(opcode, next(self.queues), self.record_page, record)
        self.buffers.append(self.register(next(self.queues), QUEUE_SIZE, 0))
        kind = PROVIDER_DATA[opcode]
        pages = {name: self.record_page for name in kind.FIELDS if "page" in name}
        records = {name: record for name in ("record", "receive_record") if name in kind.FIELDS}
        return kind(lkey=self.buffers[-1], **pages, **records)

    def create_qp(self, index, qp_type):
        capacity = abi.Capacity(max_send_wr=DEPTH, max_recv_wr=DEPTH, max_send_sge=2, max_recv_sge=2)
        private = self.queue(UverbsOpcode.CREATE_QP, 2 + index)
        created = self.must(
            UverbsOpcode.CREATE_QP, private, qp_type=qp_type, capacity=capacity, has_srq=index == 1
        )
        self.connect(abi.CreateQpResponse.parse(created).handle)
        return abi.CreateQpResponse.parse(created).qpn

    def connect(self, handle):
        qp = self.file.qps[handle]
        self.must(UverbsOpcode.MODIFY_QP, handle=handle, mask=MASK_BITS["state"])
        values = abi.QpValues(
            port=1, path_mtu=3, dest_qpn=qp.number, access_flags=ALL_ACCESS & 0xE, timeout=8
        )
        values.max_qp_rd_atomic = values.max_dest_rd_atomic = values.retry_cnt = values.rnr_retry = 2
        for state in (QpState.INIT, QpState.RTR, QpState.RTS):
            names = attributes_of(qp.init.type, QpState(state - 1), state)[0]
            values.state, mask = state, sum(MASK_BITS[name] for name in {"state", *names})
            self.must(
                UverbsOpcode.MODIFY_QP,
                handle=handle,
                mask=mask,
                values=values,
                av=abi.QpDestination(**self.av),
            )

    def revive_qps(self):
        for handle, entry in self.file.qps.entries.items():
            if entry.resource.query().state is not QpState.RTS and self.draw.below(2):
                self.connect(handle)

    def post_some_work(self):
        keys = ("lkey", "rkey", "av_lkey", "rdma_rkey", "atomic_rkey", "invalidate_rkey")
        self.draw.hints |= dict.fromkeys(keys, self.keys[:1] * 4 + self.keys)
        posters = {"rxe": post_in_a_ring, "mthca": post_on_a_card, "mlx5": connectx.post_on_a_connectx}
        posters[self.file.device.user_interface.provider](self, self.draw)

    def ring(self, target, value):
        doorbells = self.file.doorbells
        header = DoorbellHeader.at(doorbells.area)
        at = DoorbellHeader.SIZE + header.produced % RING_ENTRIES * DoorbellEntry.SIZE
        doorbells.area.write(at, DoorbellEntry(target=target, value=value))
        header.produced += 1
        doorbells.fetch()


@contextmanager
def user_for(draw):
    lab = lab_for(draw.choice(ADAPTERS))
    try:
        yield User(lab, draw)
    finally:
        lab.end_programs()


def uverbs(data):
    with user_for(draw := Draw(data)) as user:
        pages = ("arm_page", "consumer_page", "send_page", "receive_page", "record_page")
        draw.hints |= dict.fromkeys(pages, (user.record_page,))
        provider_data = connectx.PROVIDER_DATA if user.is_connectx else PROVIDER_DATA
        if user.is_connectx:
            draw.hints |= connectx.command_hints(next(user.queues), user.record_page)
        draw.hints |= dict.fromkeys(("lkey", "value"), user.buffers + user.keys)
        while draw:
            opcode = draw.choice([*COMMANDS, *[UverbsOpcode.MODIFY_QP] * 8])
            private = draw.layout(provider_data.get(opcode, abi.Nothing))
            user.command(opcode, draw.layout(COMMANDS[opcode].details.request), private, draw.mangle)
            user.lab.run()


def queue_entries(data):
    with user_for(draw := Draw(data)) as user:
        while draw:
            user.post_some_work()
            user.lab.run(MILLISECOND)
            user.revive_qps()


def post_in_a_ring(user, draw):
    keys, (handle, entry) = user.keys, draw.choice(user.file.qps.entries.items())
    draw.hints |= {
        "opcode": list(WorkOpcode),
        "ah_num": user.file.pds[user.handles["pd"]].paths or [0],
    }
    draw.hints |= {"window_lkey": keys[:1], "window_rkey": keys[1:], "flags": [0, 1, 2, 2, 10]}
    queues = entry.resource.engine.queues
    for queue, kind in ((queues.receive_ring, rxe.ReceiveEntry), (queues.send_ring, rxe.SendEntry)):
        ring, header = queue.ring, rxe.RingHeader.at(queue.ring.memory)
        parts = [draw.layout(kind), draw.layout(rxe.SgeEntry), draw.layout(rxe.SgeEntry)]
        ring.memory.write(ring.slot(header.producer), b"".join(map(bytes, parts)))
        draw.hints["producer"] = [header.producer + 1]
        header.producer = draw.number("producer", 32)
    completions = rxe.RingHeader.at(queues.send_cq.ring.memory)
    draw.hints["consumer"] = [completions.producer]
    completions.consumer = draw.number("consumer", 32)
    scribble_on_slots(user.file.context.slots.shared, handle, draw)
    header.send_limit = draw.layout(rxe.SendLimit).whole
    user.ring(handle, draw.choice([SEND_POSTED, SEND_POSTED, SEND_POSTED, RECEIVE_POSTED]))


def scribble_on_slots(table, handle, draw):
    """The daemon reads these counts when it resets the QP."""
    table.write(handle * rxe.QpSlots.SIZE, draw.layout(rxe.QpSlots))
    receive_queues = table.size - 2 * QUEUE_HANDLES * rxe.ReceiveSlots.SIZE
    for index in (handle, QUEUE_HANDLES):
        table.write(receive_queues + index * rxe.ReceiveSlots.SIZE, draw.layout(rxe.ReceiveSlots))


def post_on_a_card(user, draw):
    device, entry = user.file.device, draw.choice(user.file.qps.entries.values())
    qp, codes = entry.resource, list(entries.WqeOpcode)
    draw.hints |= {
        "opcode": codes,
        "next_opcode": codes,
        "qpn": [qp.number],
        "pd": [qp.context.pd],
        "count": [1],
    }
    draw.hints |= {"cqn": list(device.cqs), "command": range(1, 5), "wqe": [0, 0, 8], "counter": [0, 0, 1]}
    operands = [
        [],
        [entries.RemoteSegment],
        [entries.RemoteSegment, entries.AtomicSegment],
        [entries.DatagramSegment],
    ]
    kinds = [
        entries.Control,
        *draw.choice(operands),
        draw.choice([entries.DataSegment] * 3 + [entries.InlineSegment]),
    ]
    wqe = b"".join(bytes(draw.layout(kind)) for kind in kinds)
    draw.hints |= dict.fromkeys(("wqe_size", "next_size"), (-(-len(wqe) // entries.Control.SIZE),))
    memory = device.regions.mrs[qp.context.wqe_lkey].shared
    memory.write(qp.context.sq_base, wqe)
    memory.write(8 << entries.WQE_SHIFT if not device.hardware.is_memfree else 0, receive_wqe(draw))
    device.regions.mrs[user.buffers[1]].shared.write(0, receive_wqe(draw))
    for page in user.file.context.uar.pages.values():
        record = registers.DoorbellRecord.at(page, draw.below(8) * registers.DoorbellRecord.SIZE)
        draw.hints["records"] = [record.counter + 1]
        record.counter = draw.number("records", 32)
    send = registers.ArbelSendDoorbell if device.hardware.is_memfree else registers.TavorSendDoorbell
    for offset, kind in (
        (registers.RECEIVE_DOORBELL, registers.ReceiveDoorbell),
        (registers.SEND_DOORBELL, send),
        (registers.CQ_DOORBELL, registers.CqDoorbell),
    ):
        user.ring(offset, int.from_bytes(bytes(draw.layout(kind))))


def receive_wqe(draw):
    return bytes(draw.layout(entries.Control)) + bytes(draw.layout(entries.DataSegment))
