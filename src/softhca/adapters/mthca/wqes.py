"""Builds the segments of WQEs, and the address vectors that they name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from softhca.adapters.infinihost.formats.addresses import write_address
from softhca.adapters.infinihost.formats.entries import (
    END_OF_LIST,
    AddressVectorEntry,
    AtomicSegment,
    DatagramSegment,
    DataSegment,
    InlineSegment,
    RemoteSegment,
)
from softhca.native import Buffer
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import WorkOpcode
from softhca.transport.work import WORK_KINDS, Path
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.objects import AddressHandle
from softhca.verbs.qp import SpecialQp
from softhca.verbs.requests import Segment, SendRequest
from softhca.wire.burst import Burst
from softhca.wire.headers import ICRC_SIZE, MANAGEMENT_VL, PERMISSIVE_LID, SMI_QPN, WORD_SIZE
from softhca.wire.opcodes import Operation, Service
from softhca.wire.packet import encode

if TYPE_CHECKING:
    from softhca.adapters.mthca.device import MthcaDevice, MthcaPd


class MthcaAh(AddressHandle):
    """Tavor reads the vector by DMA, each time that a WQE points to it."""

    device: MthcaDevice

    def __init__(self, device: MthcaDevice, pd: MthcaPd, av: AddressVector) -> None:
        super().__init__(device)
        self.av = av
        vector = AddressVectorEntry(pd=pd.number)
        write_address(vector, av)
        vector.gid_index += (av.port - 1) << device.hardware.limits.log_max_gid
        self.window = None if device.hardware.is_memfree else device.bus.grant_buffer(vector)
        if self.window is None:
            self.segment = bytes(DatagramSegment(av=vector))
        else:
            self.segment = bytes(DatagramSegment(av_lkey=pd.physical_key(), av_address=self.window.start))

    def query(self) -> AddressVector:
        return self.av

    def _destroy(self) -> None:
        if self.window is not None:
            self.device.bus.revoke(self.window)


def pointers(segments: Sequence[Segment], max_sge: int) -> bytes:
    check_range("num_sge", len(segments), 0, max_sge)
    return b"".join(
        bytes(DataSegment(address=address, length=length, lkey=lkey)) for address, length, lkey in segments
    )


def scatter_list(segments: Sequence[Segment], max_sge: int, room: int) -> bytes:
    """Where the card does not know how long the list is, a special key ends it."""
    data = pointers(segments, max_sge)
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


def packet_headers(device: MthcaDevice, special: SpecialQp, request: SendRequest, length: int) -> bytes:
    """An MLX send brings its own headers. The card fills in the port's LID and the ICRC."""
    if request.opcode not in (WorkOpcode.SEND, WorkOpcode.SEND_WITH_IMM) or length % WORD_SIZE:
        raise invalid("QP0 and QP1 can only send, and only whole words")
    av, opcode = address_handle(request).av, WORK_KINDS[request.opcode].sequences[Service.UD].only
    packet = Burst(opcode, opcode)
    packet.payload, packet.length = Buffer(length), length
    packet.dlid, packet.sl = av.dlid, av.sl
    packet.slid = PERMISSIVE_LID if av.dlid == PERMISSIVE_LID else av.source_path_bits
    packet.vl = MANAGEMENT_VL if special.number == SMI_QPN else 0
    if av.route is not None:
        path = Path(av)
        path.build_grh(device.query_gid(special.port, av.route.sgid_index))
        packet.grh = path.grh
    packet.pkey = device.query_pkey(special.port, request.pkey_index)
    packet.dest_qp, packet.qkey, packet.source_qp = request.remote_qpn, request.qkey, special.number
    packet.immediate = request.immediate
    return encode(packet)[: -length or None]


ICRC_PLACE = inline(bytes(ICRC_SIZE))
