"""Builds the segments of work queue elements (WQEs). infinihost/formats/entries.py describes them."""

from collections.abc import Sequence

from softhca.adapters.infinihost.formats.entries import (
    END_OF_LIST,
    AtomicSegment,
    DatagramSegment,
    DataSegment,
    InlineSegment,
    RemoteSegment,
)
from softhca.adapters.mthca.ah import MthcaAh
from softhca.native import Buffer
from softhca.transport.codes import WorkOpcode
from softhca.transport.path import Path
from softhca.transport.work import WORK_KINDS
from softhca.verbs.device import Device
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.qp import SpecialQp
from softhca.verbs.requests import Segment, SendRequest
from softhca.wire.burst import Burst
from softhca.wire.headers import ICRC_SIZE, MANAGEMENT_VL, PERMISSIVE_LID, SMI_QPN, WORD_SIZE
from softhca.wire.opcodes import Operation, Service
from softhca.wire.packet import encode
from softhca.wire.roce import GidType


def data_segments(segments: Sequence[Segment], max_sge: int) -> bytes:
    check_range("num_sge", len(segments), 0, max_sge)
    return b"".join(
        bytes(DataSegment(address=address, length=length, lkey=lkey)) for address, length, lkey in segments
    )


def scatter_list(segments: Sequence[Segment], max_sge: int, room: int) -> bytes:
    """For queues whose WQEs carry no size. A list that does not fill the WQE ends with a special key."""
    data = data_segments(segments, max_sge)
    return data + bytes(DataSegment(lkey=END_OF_LIST)) * (len(data) < room)


def inline(data: bytes) -> bytes:
    segment = bytes(InlineSegment(is_inline=1, length=len(data))) + data
    return segment + bytes(-len(segment) % DataSegment.SIZE)


def address_handle(request: SendRequest) -> MthcaAh:
    if not isinstance(request.ah, MthcaAh):
        raise invalid("a datagram needs an address handle")
    return request.ah


def operands(request: SendRequest, service: Service) -> bytes:
    """The segments between the control segment and the data."""
    kind = WORK_KINDS[request.opcode]
    if service is Service.UD:
        segment = DatagramSegment.parse(address_handle(request).segment)
        segment.remote_qpn, segment.qkey = request.remote_qpn, request.qkey
        return bytes(segment)
    if kind.operation is Operation.SEND:
        return b""
    remote = bytes(RemoteSegment(address=request.remote_address, rkey=request.rkey))
    return remote + bytes(AtomicSegment(swap_add=request.swap_add, compare=request.compare)) * kind.is_atomic


def packet_headers(device: Device, special: SpecialQp, request: SendRequest, length: int) -> bytes:
    """The headers of a send on QP0 or QP1. The card fills in only the port's LID and the ICRC."""
    if request.opcode not in (WorkOpcode.SEND, WorkOpcode.SEND_WITH_IMM) or length % WORD_SIZE:
        raise invalid("QP0 and QP1 can only send, and only whole words")
    av, opcode = address_handle(request).av, WORK_KINDS[request.opcode].opcodes[Service.UD].only
    packet = Burst(opcode, opcode)
    packet.payload, packet.length = Buffer(length), length
    packet.dlid, packet.sl = av.dlid, av.sl
    packet.slid = PERMISSIVE_LID if av.dlid == PERMISSIVE_LID else av.source_path_bits
    packet.vl = MANAGEMENT_VL if special.number == SMI_QPN else 0
    if av.route is not None:
        path = Path(av)
        path.build_grh(device.query_gid(special.port, av.route.sgid_index), GidType.INFINIBAND)
        packet.grh = path.grh
    packet.pkey = device.query_pkey(special.port, request.pkey_index)
    packet.dest_qp, packet.qkey, packet.source_qp = request.remote_qpn, request.qkey, special.number
    packet.immediate = request.immediate
    return encode(packet)[: -length or None]


ICRC_PLACE = inline(bytes(ICRC_SIZE))
