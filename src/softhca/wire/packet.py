"""Single packets as bytes, from the local route header (LRH) to the padded payload. frames.py adds the CRCs.

Inside the fabric a packet is only a burst's fields. It becomes bytes where something outside needs them:
in a capture, in a socket, or in a queue whose driver builds its own headers.
"""

from softhca.native import Buffer
from softhca.wire.burst import Burst
from softhca.wire.headers import ICRC_SIZE, WORD_SIZE, Grh, Lrh, NextHeader
from softhca.wire.transport_headers import read_packet, transport_size, write_transport

_LRH_FIELDS = ("vl", "sl", "dlid", "slid")


def global_header(packet: Burst, route: Grh) -> Grh:
    """The packet's GRH with its length filled in."""
    grh = route.parse(bytes(route))
    grh.payload_length = packet.words() * WORD_SIZE - Lrh.SIZE - Grh.SIZE
    return grh


def encode(packet: Burst) -> bytes:
    """The bytes of a burst of one."""
    lrh = Lrh(**{name: getattr(packet, name) for name in _LRH_FIELDS}, words=packet.words())
    lrh.next_header = NextHeader.BTH if packet.grh is None else NextHeader.GRH
    grh = b"" if packet.grh is None else bytes(global_header(packet, packet.grh))
    return bytes(lrh) + grh + encode_transport(packet)


def encode_transport(packet: Burst) -> bytes:
    """From the BTH on, which is the same on every link layer."""
    data = Buffer(transport_size(packet, 0))
    write_transport(data, 0, packet, 0)
    return data.read(0, data.size)


def decode(data: bytes) -> Burst:
    """Raises ValueError, with the cause, for bytes that are no packet."""
    lrh = Lrh.parse(data)
    if lrh.next_header not in (NextHeader.BTH, NextHeader.GRH):
        raise ValueError("raw packets are not supported")
    if lrh.words * WORD_SIZE != len(data) + ICRC_SIZE:
        raise ValueError(f"the LRH gives {lrh.words * WORD_SIZE} bytes for {len(data) + ICRC_SIZE}")
    grh = Grh.parse(data, Lrh.SIZE) if lrh.next_header == NextHeader.GRH else None
    packet = decode_transport(data[Lrh.SIZE if grh is None else Lrh.SIZE + Grh.SIZE :])
    packet.grh = grh
    for name in _LRH_FIELDS:
        setattr(packet, name, getattr(lrh, name))
    return packet


def decode_transport(data: bytes) -> Burst:
    buffer = Buffer(len(data))
    buffer.write(0, data)
    return read_packet(buffer, 0, buffer.size, buffer, 0)
