"""Finds the destination of a datagram.

A send on an unreliable datagram (UD) queue pair carries an address vector, or on a Tavor a pointer to one.
QP0 and QP1 instead use the card's raw "MLX" service, in which the driver builds all the headers of the
packet. The model parses those headers back into an address, so that transport/ sends every datagram in the
same way.
"""

from softhca.adapters.infinihost.formats.addresses import AddressFormat
from softhca.adapters.infinihost.formats.entries import AddressVectorEntry, DatagramSegment
from softhca.fabric.port import Port
from softhca.native import Buffer, Transfer
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Access, Status, WorkOpcode
from softhca.transport.context import TransportContext
from softhca.transport.errors import describe_fault
from softhca.transport.keys import AccessError
from softhca.transport.path import Path
from softhca.transport.work import WORK_KINDS, SendWqe, WorkError, Wqe
from softhca.wire.headers import ICRC_SIZE
from softhca.wire.opcodes import Service
from softhca.wire.packet import decode
from softhca.wire.route import GlobalRoute

MAX_CACHED_PATHS = 256
MAX_HEADERS = 128


def gather(qp: TransportContext, wqe: Wqe) -> bytes:
    """Reads the bytes that the gather list of a work queue element (WQE) points to."""
    transfer = Transfer()
    try:
        qp.keys.map_list(transfer, wqe, qp.pd, Access.LOCAL_READ, 0, wqe.length)
    except AccessError as error:
        raise WorkError(Status.LOC_PROT_ERR, str(error)) from None
    data = transfer.read()
    if transfer.error:
        raise WorkError(Status.LOC_PROT_ERR, describe_fault(transfer.error))
    return data.read(0, data.size)


class AddressReader:
    """Reads address vectors. It caches the result, since most datagrams go to a few destinations."""

    def __init__(self, address_format: AddressFormat, checks_port: bool) -> None:
        self.format = address_format
        self.checks_port = checks_port
        self.cache: dict[bytes, tuple[int, Path]] = {}

    def read(self, qp: TransportContext, page: Buffer, at: int) -> Path:
        if self.format.is_memfree:
            vector = page.read(at, AddressVectorEntry.SIZE)
        else:
            segment, pointer = DatagramSegment.at(page, at), Wqe()
            pointer.add_sge(segment.av_address, AddressVectorEntry.SIZE, segment.av_lkey)
            vector = gather(qp, pointer)
        if vector not in self.cache:
            if len(self.cache) >= MAX_CACHED_PATHS:
                self.cache.clear()
            entry = AddressVectorEntry.parse(vector)
            self.cache[vector] = entry.pd, Path(self.format.read(entry, qp.port.number))
        pd, path = self.cache[vector]
        if pd != qp.pd:
            raise WorkError(Status.LOC_QP_OP_ERR, "its address handle is of another protection domain")
        if self.checks_port and path.av.port != qp.port.number:
            reason = f"its address handle is for port {path.av.port}, and the QP is on port {qp.port.number}"
            raise WorkError(Status.LOC_QP_OP_ERR, reason)
        return path


def flatten(qp: TransportContext, wqe: SendWqe, inline: bytes) -> None:
    """Reads the payload so far, appends `inline`, and makes the result the WQE's inline data.

    The card allows inline segments and pointers in one WQE, but transport/ takes only one or the other.
    """
    if wqe.length + len(inline) > qp.port.mtu_cap + MAX_HEADERS:
        raise WorkError(Status.LOC_LEN_ERR, "an MLX send, or inline data among pointers, must fit one packet")
    before = b"" if wqe.inline is None else wqe.inline.read(0, wqe.inline.size)
    wqe.length -= len(before)
    data = before + gather(qp, wqe) + inline
    wqe.sges, wqe.length, wqe.inline = [], len(data), Buffer(len(data))
    wqe.inline.write(0, data)


def read_mlx_packet(qp: TransportContext, wqe: SendWqe) -> None:
    """Turns an MLX send into a datagram. Its data is a whole packet, with room for the ICRC at the end."""
    flatten(qp, wqe, b"")
    assert wqe.inline is not None
    try:
        packet = decode(wqe.inline.read(0, wqe.length)[:-ICRC_SIZE])
    except ValueError as error:
        raise WorkError(Status.LOC_QP_OP_ERR, f"the MLX send is no packet: {error}") from None
    if packet.head.service is not Service.UD:
        raise WorkError(Status.LOC_QP_OP_ERR, f"the MLX send is {packet.head.name}, expected a datagram")
    route = None
    if (grh := packet.grh) is not None:
        route = GlobalRoute(
            grh.dgid, gid_index(qp.port, grh.sgid), grh.flow_label, grh.hop_limit, grh.traffic_class
        )
    wqe.path = Path(AddressVector(packet.dlid, qp.port.number, packet.sl, packet.slid, route=route))
    wqe.kind = WORK_KINDS[WorkOpcode.SEND_WITH_IMM if packet.head.has_immediate else WorkOpcode.SEND]
    wqe.inline, wqe.length, wqe.immediate = packet.payload, packet.length, packet.immediate
    wqe.remote_qpn, wqe.qkey, wqe.pkey = packet.dest_qp, packet.qkey, packet.pkey


def gid_index(port: Port, gid: bytes) -> int:
    return port.gids.index(gid) if gid in port.gids else 0
