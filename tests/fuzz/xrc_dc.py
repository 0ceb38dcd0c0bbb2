"""Target: the commands, WQEs and packets of XRC and DC, mixed with each other."""

import os

from fuzz import connectx
from fuzz.draw import Draw
from fuzz.verbs import ALL_ACCESS, DEPTH, User, lab_for
from softhca.adapters.connectx.abi import Mlx5QpFlags
from softhca.host.uverbs import abi
from softhca.host.uverbs.qp import DRIVER_QP, MASK_BITS
from softhca.host.uverbs.table import COMMANDS
from softhca.scheduler import MILLISECOND, SECOND
from softhca.transport.codes import QpState, QpType
from softhca.transport.states import attributes_of, next_states
from softhca.verbs.commands import UverbsOpcode
from softhca.wire.headers import DEFAULT_PKEY, Bth, DcAccept, DcConnect
from softhca.wire.opcodes import OPCODES, Operation
from softhca.wire.packet import decode_transport

KEY = 0x1234_5678_9ABC
PAYLOADS = {Operation.CONNECT: DcConnect, Operation.ACCEPT: DcAccept}
XRC_COMMANDS = [
    UverbsOpcode[name]
    for name in ("OPEN_XRCD", "CLOSE_XRCD", "CREATE_XSRQ", "OPEN_QP", "DESTROY_SRQ", "MODIFY_QP", "QUERY_QP")
]


class XrcDcUser(User):
    """It also has an initiator and a target of XRC, which are connected, and a DCI and a DCT."""

    def __init__(self, lab, draw):
        super().__init__(lab, draw)
        self.handles["xrcd"] = self.create(UverbsOpcode.OPEN_XRCD, descriptor=abi.NO_FILE)
        self.handles["cq"] = self.handles["send_cq"]
        private = self.queue(UverbsOpcode.CREATE_SRQ, 8)
        srq = self.create(UverbsOpcode.CREATE_XSRQ, private, srq_type=abi.SrqType.XRC, max_wr=DEPTH - 1)
        self.xrc_srq = self.file.srqs[srq]
        self.qps = dict(
            [
                self.add_qp(QpType.XRC_INI, 9, 0),
                self.add_qp(QpType.XRC_TGT, 10, 0, pd=self.handles["xrcd"]),
                self.add_qp(DRIVER_QP, 11, Mlx5QpFlags.DCI),
                self.add_qp(DRIVER_QP, 12, Mlx5QpFlags.DCT, has_srq=True),
            ]
        )
        self.initiator, self.target, self.dci, self.dct = self.qps.values()
        for handle in self.qps:
            self.start(handle)
        draw.hints |= connectx.command_hints(next(self.queues), self.record_page)
        draw.hints |= {name: [handle] for name, handle in self.handles.items()}
        draw.hints |= dict.fromkeys(("lkey", "rkey"), self.keys[:1]) | {
            "handle": [srq, *self.file.everything]
        }
        draw.hints |= {"srqn": [self.xrc_srq.number], "qpn": [self.target.number], "srq_type": [1, 1, 0]}
        draw.hints |= {"remote_qpn": [self.dct.number], "dc_key": [KEY], "dlid": [1], "pkey": [DEFAULT_PKEY]}
        draw.hints |= {"descriptor": [abi.NO_FILE, 0, 1], "qp_type": [QpType.XRC_TGT], "ack_request": [0, 1]}
        draw.hints["length"] = [4, 8, 8, 8, 1024, 3000]
        draw.hints |= {"dma_length": [0, 4, 8, 1024, 1032], "ack_kind": [0, 1, 3], "ack_code": range(4)}

    def add_qp(self, qp_type, record, flags, **fields):
        private = self.queue(UverbsOpcode.CREATE_QP, record)
        private.flags, private.access_key, private.receives = flags, KEY, 0
        private.send_blocks *= flags != Mlx5QpFlags.DCT
        handle = self.create(UverbsOpcode.CREATE_QP, private, qp_type=qp_type, **fields)
        return handle, self.file.qps[handle]

    def start(self, handle):
        qp = self.qps[handle]
        peer = self.initiator if qp is self.target else self.target
        values = abi.QpValues(
            port=1, path_mtu=3, dest_qpn=peer.number, access_flags=ALL_ACCESS & 0xE, timeout=8
        )
        values.max_qp_rd_atomic = values.max_dest_rd_atomic = values.retry_cnt = values.rnr_retry = 2
        for state in (QpState.RESET, QpState.INIT, QpState.RTR, QpState.RTS):
            if state in next_states(qp.init.type, current := qp.query().state):
                names = {"state", *attributes_of(qp.init.type, current, state)[0]}
                values.state, mask = state, sum(MASK_BITS[name] for name in names)
                av = abi.QpDestination(**self.av)
                self.must(UverbsOpcode.MODIFY_QP, handle=handle, mask=mask, values=values, av=av)

    def post(self):
        self.draw.hints["key"] = self.keys[:1]
        for srq in self.file.srqs.entries.values():
            connectx.post_receive(srq.resource.queue, self.draw)
        connectx.post_send(self.draw.choice([self.initiator, self.dci]), self.draw)

    def give_command(self):
        draw, opcode = self.draw, self.draw.choice(XRC_COMMANDS)
        draw.hints["flags"] = [0, os.O_CREAT, os.O_CREAT | os.O_EXCL]
        private = draw.layout(connectx.PROVIDER_DATA.get(opcode, abi.Nothing))
        self.command(opcode, draw.layout(COMMANDS[opcode].details.request), private, draw.mangle)

    def forge_packet(self):
        draw, engines = self.draw, self.file.device.hca.qps
        engine = engines[draw.choice(self.qps.values()).number]
        connections = engines[self.dct.number].dct.connections
        opcode = draw.choice([one for one in OPCODES.values() if one.service is engine.service])
        psn = draw.choice([engine, *connections.values()]).responder.expected_psn
        psn = engine.outstanding.unacked_psn if opcode.is_response else psn
        draw.hints |= {"opcode": [opcode.code], "psn": [psn] * 4 + [psn - 1, psn + 1], "key": [KEY]}
        draw.hints |= {"dest_qp": [engine.number], "source_qp": [self.dci.number]}
        draw.hints["connection"] = [*connections, self.dci.engine.requester.dci.own_number]
        data = b"".join(bytes(draw.layout(kind)) for kind in (Bth, *opcode.headers))
        kind = PAYLOADS.get(opcode.operation)
        data += bytes(draw.choice([0, 0, 8, 1024]) if kind is None else draw.layout(kind))
        try:
            packet = decode_transport(draw.mangle(data))
        except ValueError:
            return
        packet.slid = packet.dlid = engine.port.lid
        engine.port.node.receive(packet, engine.port)


def xrc_and_dc(data):
    lab = lab_for("connectx")
    try:
        user = XrcDcUser(lab, draw := Draw(data))
        while draw:
            draw.choice([user.post, user.post, user.forge_packet, user.forge_packet, user.give_command])()
            lab.run(draw.choice([0, 0, MILLISECOND, SECOND]))
            for handle, qp in user.qps.items():
                if qp.query().state is QpState.ERR and draw.below(4):
                    user.start(handle)
    finally:
        lab.end_programs()
