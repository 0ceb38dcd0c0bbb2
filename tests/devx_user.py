"""A user of DevX, apart from how its commands reach the device: correct commands, and mutations of them."""

from mmap import PAGESIZE
from typing import NamedTuple

from softhca.adapters.connectx.devx import formats as f
from softhca.adapters.connectx.devx.formats import DevxOpcode
from softhca.adapters.connectx.formats import Klm
from softhca.native import Field
from softhca.wire.headers import QPN_MASK
from softhca.wire.layout import Nested

UMEM_SIZE = 32 * PAGESIZE
LOG_DEPTH = 4
DC_KEY = 0x1234
MAX_OBJECTS = 40
STEPS = (DevxOpcode.RST2INIT_QP, DevxOpcode.INIT2RTR_QP, DevxOpcode.RTR2RTS_QP)
ALL_RIGHTS = {"remote_read": 1, "remote_write": 1, "remote_atomic": 1}


class Refusal(Exception):
    def __init__(self, errno, output):
        super().__init__(errno, f.DevxOutput.parse(output))
        self.errno, self.output = self.args


class Created(NamedTuple):
    handle: int
    number: int
    offset: int = 0
    """Where its buffer lies in the UMEM. Its doorbell record is at the end of that page."""

    @property
    def record(self):
        return self.offset + PAGESIZE - 8


class DevxUser:
    """A subclass has `general`, `create`, `modify`, `query` and `destroy`, which raise Refusal.

    It sets `pd`, `uar`, `eqn`, `lid`, `umem`, and `lkey`, which is a region at `address`.
    """

    def __init__(self):
        self.pages = 0
        self.objects = []

    def place(self):
        self.pages += 1
        offset = self.pages * PAGESIZE % UMEM_SIZE
        return {"umem_id": self.umem, "umem_offset": offset}, {
            "dbr_umem_id": self.umem,
            "dbr_addr": Created(0, 0, offset).record,
        }

    def make(self, request, rest=b""):
        handle, output = self.create(bytes(request) + rest)
        offset = getattr(request, "umem_offset", getattr(request.context, "umem_offset", 0))
        self.objects.append(Created(handle, f.CreateOutput.parse(output).number, offset))
        return self.objects[-1]

    def cq_input(self, log_size=LOG_DEPTH):
        buffer, record = self.place()
        context = f.DevxCqContext(log_cq_size=log_size, uar_page=self.uar, eqn=self.eqn, **record)
        return f.CreateCqInput(opcode=DevxOpcode.CREATE_CQ, context=context, **buffer)

    def rmp_input(self, **fields):
        buffer, record = self.place()
        context = f.WqContext(wq_type=f.WqType.CYCLIC, log_wq_sz=LOG_DEPTH, log_wq_stride=5, pd=self.pd)
        request = f.CreateRmpInput(opcode=DevxOpcode.CREATE_RMP, state=f.RMP_READY, context=context)
        return changed(request, **buffer, **record, **fields)

    def qp_input(self, cq, rmp=None, **fields):
        buffer, record = self.place()
        context = f.DevxQpContext(pd=self.pd, uar_page=self.uar, log_sq_size=LOG_DEPTH, **record)
        context.cqn_snd = context.cqn_rcv = cq.number
        context.rq_type, context.srqn = (f.RqType.NONE, 0) if rmp is None else (f.RqType.SHARED, rmp.number)
        return changed(f.CreateQpInput(opcode=DevxOpcode.CREATE_QP, context=context, **buffer), **fields)

    def dct_input(self, cq, rmp):
        context = f.DctContext(pd=self.pd, cqn=cq.number, srqn=rmp.number, port=1, mtu=3, **ALL_RIGHTS)
        context.dc_access_key = DC_KEY
        return f.CreateDctInput(opcode=DevxOpcode.CREATE_DCT, context=context)

    def mkey_input(self, *offsets, **fields):
        """A key at address 0, whose parts are the 256 bytes at each of these offsets of the region."""
        context = f.MkeyContext(access_mode_1_0=f.KeyMode.KSM, log_entity_size=8, pd=self.pd, qpn=QPN_MASK)
        context.length, context.max_entries = len(offsets) << 8, len(offsets)
        request = f.CreateMkeyInput(opcode=DevxOpcode.CREATE_MKEY, context=context, entries=len(offsets))
        entries = b"".join(bytes(Klm(key=self.lkey, address=self.address + offset)) for offset in offsets)
        return changed(request, local_write=1, **ALL_RIGHTS, **fields), entries

    def step_input(self, opcode, qp, peer):
        path = f.DevxPath(vhca_port_num=1, rlid=self.lid, ack_timeout=14)
        context = f.DevxQpContext(path=path, mtu=3, remote_qpn=peer.number, retry_count=2, **ALL_RIGHTS)
        return f.ModifyQpInput(opcode=opcode, number=qp.number, context=context)

    def connect(self, qp, peer):
        for opcode in STEPS:
            self.modify(qp.handle, bytes(self.step_input(opcode, qp, peer)))

    def prepare_to_misbehave(self):
        self.cq, self.rmp = self.make(self.cq_input()), self.make(self.rmp_input())
        self.qp = self.make(self.qp_input(self.cq, self.rmp))
        self.objects.clear()

    def misbehave(self, draw):
        """Gives one command that is correct or nearly so. Returns whether the device has accepted it."""
        try:
            draw.choice([self.try_creating, self.try_changing] * 3 + [self.try_asking, self.try_destroying])(
                draw
            )
        except Refusal:
            return False
        return True

    def try_creating(self, draw):
        if len(self.objects) >= MAX_OBJECTS:
            return self.try_destroying(draw)
        mkey, entries = self.mkey_input(0, PAGESIZE, umr_en=1, en_rinval=draw.below(2))
        request = draw.choice(
            [
                self.cq_input(),
                self.rmp_input(),
                self.qp_input(self.cq, self.rmp),
                self.qp_input(self.cq, rq_type=f.RqType.OWN, log_rq_size=2),
                self.qp_input(self.cq, service=f.DevxService.DC),
                self.dct_input(self.cq, self.rmp),
                mkey,
            ]
        )
        handle, output = self.create(mutated(request, draw) + draw.mangle(entries))
        return self.objects.append(Created(handle, f.CreateOutput.parse(output).number))

    def try_changing(self, draw):
        qp = draw.choice([self.qp, *self.objects])
        for opcode in (draw.choice([DevxOpcode.TO_RST_QP] * 3 + [DevxOpcode.TO_ERR_QP]), *STEPS):
            self.modify(qp.handle, mutated(self.step_input(opcode, qp, qp), draw))

    def try_asking(self, draw):
        subject, opcode = draw.choice([self.qp, *self.objects]), draw.choice(DevxOpcode)
        if draw.below(2):
            self.query(
                subject.handle, mutated(f.DevxInput(opcode=DevxOpcode.QUERY_QP, number=subject.number), draw)
            )
        else:
            self.general(mutated(f.QueryVportInput(opcode=opcode, op_mod=draw.below(8)), draw))

    def try_destroying(self, draw):
        if self.objects:
            self.destroy((doomed := draw.choice(self.objects)).handle)
            self.objects.remove(doomed)


def fields_of(layout):
    """Each number in a layout and in those inside it, as the layout that has it and its name."""
    for name, field in layout.FIELDS.items():
        if isinstance(field, Nested):
            yield from fields_of(getattr(layout, name))
        elif isinstance(field, Field):
            yield layout, name


def changed(request, **values):
    for layout, name in fields_of(request):
        if name in values:
            setattr(layout, name, values[name])
    return request


def mutated(request, draw):
    for _ in range(draw.choice([0, 0, 1, 1, 2])):
        layout, name = draw.choice(list(fields_of(request)))
        setattr(layout, name, draw.unusual(getattr(layout, name), layout.FIELDS[name].width))
    return draw.mangle(request)
