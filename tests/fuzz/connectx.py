"""What the mlx5 provider gives a ConnectX: its part of commands, WQEs and doorbell records."""

from softhca.adapters.connectx import abi, formats
from softhca.adapters.connectx.formats import BLOCK_SIZE, UNIT, Mlx5Opcode
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.user import RECORD_SIZE
from softhca.wire.opcodes import Service

REGISTERS = 16
SEND_BLOCKS, RECEIVES, LOG_RECEIVE_SIZE = 16, 8, 5
PROVIDER_DATA = {
    UverbsOpcode.GET_CONTEXT: abi.Mlx5ContextRequest,
    UverbsOpcode.CREATE_CQ: abi.Mlx5CreateCq,
    UverbsOpcode.CREATE_CQ_EX: abi.Mlx5CreateCq,
    UverbsOpcode.RESIZE_CQ: abi.Mlx5ResizeCq,
    UverbsOpcode.CREATE_QP: abi.Mlx5CreateQp,
    UverbsOpcode.CREATE_QP_EX: abi.Mlx5CreateQp,
    UverbsOpcode.CREATE_SRQ: abi.Mlx5CreateSrq,
    UverbsOpcode.CREATE_XSRQ: abi.Mlx5CreateSrq,
}
USUAL_VALUES = {
    "registers": REGISTERS,
    "max_cqe_version": abi.CQE_VERSION,
    "cqe_size": formats.Cqe64.SIZE,
    "send_blocks": SEND_BLOCKS,
    "receives": RECEIVES,
    "log_receive_size": LOG_RECEIVE_SIZE,
}
CONTEXT = abi.Mlx5ContextRequest(
    registers=REGISTERS, max_cqe_version=abi.CQE_VERSION, flags=abi.ContextFlags.DEVX
)
DESTINATIONS = {
    Service.UD: formats.ExtendedAv,
    Service.DC: formats.ExtendedAv,
    Service.XRC: formats.XrcSegment,
}
OPERANDS = {
    Mlx5Opcode.RDMA_WRITE: [formats.RemoteAddressSegment],
    Mlx5Opcode.RDMA_WRITE_WITH_IMM: [formats.RemoteAddressSegment],
    Mlx5Opcode.RDMA_READ: [formats.RemoteAddressSegment],
    Mlx5Opcode.ATOMIC_CMP_AND_SWP: [formats.RemoteAddressSegment, formats.AtomicOperands],
    Mlx5Opcode.ATOMIC_FETCH_AND_ADD: [formats.RemoteAddressSegment, formats.AtomicOperands],
    Mlx5Opcode.MASKED_ATOMIC_CMP_AND_SWP: [formats.RemoteAddressSegment, formats.MaskedOperands],
    Mlx5Opcode.MASKED_ATOMIC_FETCH_AND_ADD: [formats.RemoteAddressSegment, formats.ShortOperands],
    Mlx5Opcode.UMR: [formats.UmrControl, formats.KeyContext, formats.Klm],
}


def usual_data(opcode, buffer, record_page, record):
    kind = PROVIDER_DATA[opcode]
    values = USUAL_VALUES | {"buffer": buffer, "record": record_page + record * RECORD_SIZE}
    return kind(**{name: value for name, value in values.items() if name in kind.FIELDS})


def command_hints(buffer, record_page):
    return {name: [value] for name, value in USUAL_VALUES.items()} | {
        "buffer": [buffer, buffer + BLOCK_SIZE],
        "record": [record_page, record_page + BLOCK_SIZE],
    }


def write(memory, at, data):
    memory.buffer.write(at, data)
    memory.store(at, len(data))


def change_record(memory, field, name, likely, draw):
    draw.hints[name] = likely
    memory.load(0, RECORD_SIZE)
    memory.buffer.put(0, field, draw.number(name, field.width))
    memory.store(0, RECORD_SIZE)


def draw_send(qp, draw):
    opcode = draw.choice(Mlx5Opcode)
    service = qp.init.service
    kinds = [DESTINATIONS[service]] if service in DESTINATIONS and opcode is not Mlx5Opcode.UMR else []
    kinds += OPERANDS.get(opcode, [])
    body = b"".join(bytes(draw.layout(kind)) for kind in kinds)
    for _ in range(0 if opcode is Mlx5Opcode.UMR else draw.choice([1, 1, 1, 0, 2])):
        inline = bytes(formats.InlineHeader(is_inline=1, length=draw.number("inline_length", 31))).ljust(UNIT)
        body += bytes(draw.layout(formats.PointerSegment)) if draw.below(4) else inline
    draw.hints |= {"opcode": [opcode], "units": [1 + len(body) // UNIT], "modifier": formats.MASKED_SIZES}
    return bytes(draw.layout(formats.ControlSegment)) + body


def post_on_a_connectx(user, draw):
    qp = draw.choice(user.file.qps.entries.values()).resource
    draw.hints |= {"key": user.keys[:1], "immediate": user.keys}
    post_receive(qp.queues.receive_queue, draw)
    post_send(qp, draw)


def post_receive(receive, draw):
    draw.hints["next_index"] = [receive.index + 1]
    wqe = bytes(draw.layout(formats.LinkSegment))[: receive.header_size]
    wqe += bytes(draw.layout(formats.PointerSegment)) + bytes(
        formats.PointerSegment(lkey=formats.END_OF_LIST)
    )
    write(receive.memory, receive.index * receive.wqe_size, wqe[: receive.wqe_size])
    change_record(receive.record, formats.QueueRecord.receives, "posted", [receive.counter + 1], draw)


def post_send(qp, draw):
    send = qp.queues.send_queue
    draw.hints |= dict.fromkeys(("is_extended", "sets_free"), (1,)) | {"inline_length": [0, 8, 12]}
    draw.hints |= {"completion": [0, 2, 2], "fence": range(5)}
    draw.hints |= dict.fromkeys(("is_free", "sets_qpn", "has_grh", "solicited"), (0, 0, 1))
    wqe, counter = draw_send(qp, draw), send.counter
    for start in range(0, len(wqe), BLOCK_SIZE):
        write(send.memory, send.offset + counter % send.blocks * BLOCK_SIZE, wqe[start : start + BLOCK_SIZE])
        counter += 1
    change_record(send.record, formats.QueueRecord.send_blocks, "posted", [counter], draw)

    cq = qp.init.send_cq.queue
    for field in (formats.CqRecord.consumer, formats.CqRecord.arming):
        change_record(cq.record, field, "polled", [cq.producer], draw)
    cq.check_arming()
    qp.engine.ring_send_doorbell()
    qp.engine.ring_receive_doorbell()
