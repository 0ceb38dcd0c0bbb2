"""Uses DevX through libmlx5. `devx.py NAME` runs one of the functions at the end.

It needs the tests' folder in PYTHONPATH, and the interpreter that has softhca, for the commands' layouts.
"""

import ctypes
import errno
import mmap
import os
import random
import select
import signal
import struct
import sys
import time
from contextlib import contextmanager
from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p

from devx_user import DC_KEY, STEPS, UMEM_SIZE, Created, DevxUser, Refusal, changed
from fuzz.draw import Draw

from softhca.adapters.connectx import formats as q
from softhca.adapters.connectx.devx import formats as f
from softhca.adapters.connectx.devx.events import DevxEqe, DevxEvent
from softhca.adapters.connectx.devx.formats import DevxOpcode
from softhca.adapters.connectx.devx.table import DevxStatus
from softhca.transport.codes import Access, QpState

LIBRARIES = {
    "ibv": ctypes.CDLL("libibverbs.so.1", use_errno=True),
    "mlx5dv": ctypes.CDLL("libmlx5.so.1", use_errno=True),
}
ALL_ACCESS = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ
PATIENCE, LIFETIME, PAUSE = 30, 3600, 0.2  # in seconds
OUTPUT_ROOM = 0x200
PD_OBJECT = 1 << 6
USERS = []  # Their memory must stay mapped for as long as their queues exist.


def call(name, *arguments, returns=c_void_p):
    function = getattr(LIBRARIES[name.partition("_")[0]], name)
    function.restype = returns
    return function(*(c_uint64(one) if isinstance(one, int) else one for one in arguments))


def member(address, offset, kind=c_uint32):
    """A member of one of the libraries' structures."""
    return kind.from_address(address + offset).value


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class LibraryUser(DevxUser):
    def __init__(self):
        super().__init__()
        USERS.append(self)
        device = ctypes.cast(call("ibv_get_device_list", 0), POINTER(c_void_p))[0]
        self.context = call("mlx5dv_open_device", device, struct.pack("=IxxxxQ", 1, 0))
        self.verbs_pd, described = call("ibv_alloc_pd", self.context), (c_uint64 * 2)()
        objects = (c_uint64 * 16)(*[0] * 12, self.verbs_pd, ctypes.addressof(described))
        assert call("mlx5dv_init_obj", objects, PD_OBJECT, returns=c_int) == 0
        self.pd = described[0]
        self.queues, self.data = mmap.mmap(-1, UMEM_SIZE), mmap.mmap(-1, UMEM_SIZE)
        self.address = address_of(self.data)
        self.mr = call("ibv_reg_mr", self.verbs_pd, self.address, UMEM_SIZE, ALL_ACCESS)
        self.lkey = member(self.mr, 36)
        self.umem_object = call("mlx5dv_devx_umem_reg", self.context, address_of(self.queues), UMEM_SIZE, 1)
        self.umem = member(self.umem_object, 0)
        uar = call("mlx5dv_devx_alloc_uar", self.context, 0)
        self.register, self.uar = c_uint64.from_address(member(uar, 0, c_uint64)), member(uar, 16)
        eqn = (c_uint32 * 1)()
        assert call("mlx5dv_devx_query_eqn", self.context, 0, eqn, returns=c_int) == 0
        self.eqn = eqn[0]
        port = self.general(bytes(f.DevxInput(opcode=DevxOpcode.QUERY_HCA_VPORT_CONTEXT)))
        self.lid = f.QueryVportOutput.parse(port).context.lid
        self.channel = call("mlx5dv_devx_create_event_channel", self.context, 0)

    def command(self, name, subject, data):
        output = ctypes.create_string_buffer(OUTPUT_ROOM)
        if error := call(f"mlx5dv_devx_{name}", subject, data, len(data), output, OUTPUT_ROOM, returns=c_int):
            raise Refusal(error, output.raw)
        return output.raw

    def general(self, data):
        return self.command("general_cmd", self.context, data)

    def modify(self, handle, data):
        return self.command("obj_modify", handle, data)

    def query(self, handle, data):
        return self.command("obj_query", handle, data)

    def create(self, data):
        output = ctypes.create_string_buffer(OUTPUT_ROOM)
        if not (handle := call("mlx5dv_devx_obj_create", self.context, data, len(data), output, OUTPUT_ROOM)):
            raise Refusal(ctypes.get_errno(), output.raw)
        return handle, output.raw

    def destroy(self, handle, function="mlx5dv_devx_obj_destroy"):
        if error := call(function, handle, returns=c_int):
            raise Refusal(error, bytes(OUTPUT_ROOM))

    def context_of(self, qp):
        output = self.query(qp.handle, bytes(f.DevxInput(opcode=DevxOpcode.QUERY_QP, number=qp.number)))
        return f.QueryQpOutput.parse(output).context

    def subscribe(self, subject, *events):
        numbers = struct.pack(f"={len(events)}H", *events)
        arguments = (self.channel, subject.handle, len(numbers), numbers, subject.handle)
        assert call("mlx5dv_devx_subscribe_devx_event", *arguments, returns=c_int) == 0

    def expect_event(self, subject, event):
        descriptor = member(self.channel, 0)
        assert select.select([descriptor], [], [], PATIENCE)[0]
        record = os.read(descriptor, mmap.PAGESIZE)
        eqe = DevxEqe.parse(record, 8)
        found = (int.from_bytes(record[:8], sys.byteorder), eqe.kind, eqe.number or eqe.failed_cqn)
        assert (found, len(record)) == ((subject.handle, event, subject.number), 8 + DevxEqe.SIZE), eqe

    def write(self, offset, *layouts):
        data = b"".join(map(bytes, layouts))
        self.queues[offset : offset + len(data)] = data

    def post(self, qp, opcode, *segments):
        count = q.QueueRecord.parse(self.queues, qp.record).send_blocks
        units = 1 + sum(segment.SIZE for segment in segments) // q.UNIT
        control = q.ControlSegment(opcode=opcode, units=units, completion=q.ALWAYS_COMPLETE)
        self.write(qp.offset + count * q.BLOCK_SIZE, control, *segments)
        self.write(qp.record, q.QueueRecord(send_blocks=count + -(-units * q.UNIT // q.BLOCK_SIZE)))
        self.register.value = 1

    def pointer(self, offset, length):
        return q.PointerSegment(length=length, lkey=self.lkey, address=self.address + offset)

    def cqe(self, cq, index):
        """Waits for an entry of the first pass. The buffer starts as zeros, which no entry has as its QP."""
        deadline = time.monotonic() + PATIENCE
        while not (entry := q.Cqe64.parse(self.queues, cq.offset + index * q.Cqe64.SIZE)).qpn:
            assert time.monotonic() < deadline
            os.sched_yield()
        return q.Cqe64.parse(self.queues, cq.offset + index * entry.SIZE)


@contextmanager
def refused(status, error=errno.EREMOTEIO):
    answer = "acceptance"
    try:
        yield
    except Refusal as refusal:
        answer = refusal.errno, refusal.output.status, bool(refusal.output.syndrome)
    assert answer == (error, status, bool(status)), answer


def give_wrong_commands():
    user = LibraryUser()
    cq = user.make(user.cq_input())
    qp, other = user.make(user.qp_input(cq)), user.make(user.qp_input(cq))
    with refused(DevxStatus.BAD_OP):
        user.create(bytes(f.DevxInput(opcode=0x930)))  # It would create a flow table.
    with refused(DevxStatus.BAD_INPUT_LENGTH):
        user.create(bytes(user.cq_input())[:-4])
    with refused(0, errno.EINVAL):
        user.general(bytes(user.cq_input()))
    with refused(0, errno.EINVAL):
        user.modify(qp.handle, bytes(user.step_input(STEPS[0], other, qp)))
    with refused(DevxStatus.BAD_QP_STATE):
        user.modify(qp.handle, bytes(user.step_input(STEPS[1], qp, qp)))
    for request in (
        changed(user.cq_input(), is_collapsed=1),
        changed(user.cq_input(), umem_offset=UMEM_SIZE - q.Cqe64.SIZE),
        user.qp_input(cq, dbr_addr=UMEM_SIZE - 4),
    ):
        with refused(DevxStatus.BAD_PARAM):
            user.make(request)
    with refused(0, errno.EBUSY):
        user.destroy(cq.handle)
    with refused(0, errno.EBUSY):
        user.destroy(user.umem_object, "mlx5dv_devx_umem_dereg")
    for created in (qp, other, cq):
        user.destroy(created.handle)
    user.destroy(user.umem_object, "mlx5dv_devx_umem_dereg")


def name_foreign_objects():
    user, stranger = LibraryUser(), LibraryUser()
    cq, rmp = user.make(user.cq_input()), user.make(user.rmp_input())
    their_cq, their_rmp = stranger.make(stranger.cq_input()), stranger.make(stranger.rmp_input())
    their_uar = member(call("mlx5dv_devx_alloc_uar", stranger.context, 1), 16) + 1
    foreign = {
        "pd": stranger.pd,
        "umem_id": stranger.umem,
        "dbr_umem_id": stranger.umem,
        "uar_page": their_uar,
    }
    foreign |= dict.fromkeys(("cqn", "cqn_snd", "cqn_rcv"), their_cq.number) | {"srqn": their_rmp.number}
    for name, number in foreign.items():
        for request in (user.cq_input(), user.rmp_input(), user.qp_input(cq, rmp), user.dct_input(cq, rmp)):
            if bytes(request) != bytes(changed(request, **{name: number})):
                with refused(DevxStatus.BAD_RESOURCE):
                    user.make(request)
    with refused(DevxStatus.BAD_RESOURCE):
        user.make(user.mkey_input(0)[0], stranger.mkey_input(0)[1])
    with refused(DevxStatus.BAD_RESOURCE):
        user.make(*stranger.mkey_input(0))


def write_through_an_indirect_key():
    """The parts are in reverse order. Once their region is gone, the key gives an access error."""
    user = LibraryUser()
    cq, key = user.make(user.cq_input()), user.make(*user.mkey_input(0x2000, 0x1000)).number << 8
    sender, target = user.make(user.qp_input(cq)), user.make(user.qp_input(cq))
    user.connect(sender, target)
    user.connect(target, sender)
    user.subscribe(target, DevxEvent.QP_ACCESS_ERR)
    user.data[:300] = payload = random.randbytes(300)
    user.post(
        sender, q.Mlx5Opcode.RDMA_WRITE, q.RemoteAddressSegment(address=100, rkey=key), user.pointer(0, 300)
    )
    assert user.cqe(cq, 0).kind == q.CqeKind.SEND
    assert user.data[0x2000 + 99 : 0x2101] == b"\0" + payload[:156] + b"\0"
    assert user.data[0x1000 : 0x1000 + 145] == payload[156:] + b"\0"
    user.destroy(user.mr, "ibv_dereg_mr")
    inline = q.RemoteAddressSegment.parse(bytes(q.InlineHeader(is_inline=1, length=8)).ljust(q.UNIT))
    user.post(sender, q.Mlx5Opcode.RDMA_WRITE, q.RemoteAddressSegment(rkey=key), inline)
    assert user.cqe(cq, 1).syndrome == 0x13
    user.expect_event(target, DevxEvent.QP_ACCESS_ERR)
    assert (user.context_of(sender).state, user.context_of(sender).remote_qpn) == (QpState.ERR, target.number)
    user.modify(sender.handle, bytes(f.DevxInput(opcode=DevxOpcode.TO_RST_QP, number=sender.number)))
    assert user.context_of(sender).state == QpState.RESET


def wait_for_events():
    user = LibraryUser()
    cq, tiny = user.make(user.cq_input()), user.make(user.cq_input(log_size=0))
    rmp = user.make(user.rmp_input(limit=1))
    qp, doomed = user.make(user.qp_input(cq, rmp)), user.make(user.qp_input(tiny))
    for subject, event in (
        (cq, DevxEvent.COMPLETION),
        (tiny, DevxEvent.CQ_ERR),
        (rmp, DevxEvent.SRQ_LIMIT_REACHED),
        (qp, DevxEvent.QP_LAST_WQE_REACHED),
        (doomed, DevxEvent.QP_FATAL),
    ):
        user.subscribe(subject, event)
    user.connect(qp, qp)
    user.connect(doomed, doomed)
    user.write(rmp.offset, q.LinkSegment(), user.pointer(8, 8))
    user.write(rmp.record, q.QueueRecord(receives=1))
    user.write(cq.record, q.CqRecord(arming=0))
    user.post(qp, q.Mlx5Opcode.SEND, user.pointer(0, 8))
    user.expect_event(rmp, DevxEvent.SRQ_LIMIT_REACHED)
    user.expect_event(cq, DevxEvent.COMPLETION)
    user.modify(qp.handle, bytes(f.DevxInput(opcode=DevxOpcode.TO_ERR_QP, number=qp.number)))
    user.expect_event(qp, DevxEvent.QP_LAST_WQE_REACHED)
    for _ in range(2):
        user.post(doomed, q.Mlx5Opcode.NOP)
    user.expect_event(tiny, DevxEvent.CQ_ERR)
    user.expect_event(doomed, DevxEvent.QP_FATAL)


def send_to_a_dct():
    user = LibraryUser()
    cq, rmp = user.make(user.cq_input()), user.make(user.rmp_input())
    dct = user.make(changed(user.dct_input(cq, rmp), user_index=7))
    dci = user.make(user.qp_input(cq, service=f.DevxService.DC))
    user.connect(dci, Created(0, 0))
    user.write(rmp.offset, q.LinkSegment(), user.pointer(8, 8))
    user.write(rmp.record, q.QueueRecord(receives=1))
    user.data[:8] = b"dynamic!"
    destination = q.CompactAv(dc_key=DC_KEY, remote_qpn=dct.number, dlid=user.lid)
    user.post(dci, q.Mlx5Opcode.SEND, destination, user.pointer(0, 8))
    received = user.cqe(cq, 0)
    assert (received.kind, received.qpn, received.user_index) == (q.CqeKind.RECEIVED_SEND, dct.number, 7)
    assert user.data[8:16] == b"dynamic!"


def begin():
    signal.alarm(LIFETIME)
    print("ready", flush=True)


def hold_objects():
    user = LibraryUser()
    user.prepare_to_misbehave()
    user.make(*user.mkey_input(0))
    user.make(user.dct_input(user.cq, user.rmp))
    user.connect(user.qp, user.qp)
    begin()
    signal.pause()


def sleep_without_arming():
    """The second CQ is armed but has no channel. The third cannot overrun, so its index need not be kept."""
    user = LibraryUser()
    cq, armed = user.make(user.cq_input()), user.make(user.cq_input())
    endless, rmp = user.make(changed(user.cq_input(), ignores_overrun=1)), user.make(user.rmp_input())
    qp, other = user.make(user.qp_input(cq, rmp)), user.make(user.qp_input(endless))
    user.subscribe(cq, DevxEvent.COMPLETION)
    user.connect(qp, qp)
    user.connect(other, other)
    user.write(armed.record, q.CqRecord(arming=0))
    user.write(rmp.offset, q.LinkSegment(), user.pointer(8, 8))
    user.write(rmp.record, q.QueueRecord(receives=3))
    user.post(qp, q.Mlx5Opcode.SEND, user.pointer(0, 8))
    user.post(other, q.Mlx5Opcode.NOP)
    begin()
    select.select([member(user.channel, 0)], [], [])


def mutate_commands(seed):
    """Until it is killed. It prints how many commands of each hundred were accepted."""
    user, chance = LibraryUser(), random.Random(int(seed))
    user.prepare_to_misbehave()
    begin()
    while True:
        print(sum(user.misbehave(Draw(chance.randbytes(256))) for _ in range(100)), flush=True)
        time.sleep(PAUSE)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    os._exit(0)
