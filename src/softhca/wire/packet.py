"""Single packets as bytes, from the local route header (LRH) to the padded payload. frames.py adds the CRCs.

Inside the fabric a packet is only a burst's fields. It becomes bytes where something outside needs them:
in a capture, in a socket, or in a queue whose driver builds its own headers.
"""

from softhca.native import Buffer
from softhca.wire.burst import Burst
from softhca.wire.headers import ICRC_SIZE, WORD_SIZE, Bth, Grh, Lrh, NextHeader
from softhca.wire.layout import Layout
from softhca.wire.opcodes import OPCODES

_LRH_FIELDS = ("vl", "sl", "dlid", "slid")
_BTH_FIELDS = ("solicited", "migrated", "pkey", "extended", "dest_qp", "ack_request", "psn")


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
    bth = Bth(**{name: getattr(packet, name) for name in _BTH_FIELDS}, opcode=packet.head.code)
    bth.pad_count = -packet.length % WORD_SIZE
    headers: list[Layout] = [bth]
    headers += [kind(**{name: getattr(packet, name) for name in kind.FIELDS}) for kind in packet.head.headers]
    payload = packet.payload.read(packet.offset, packet.length)
    return b"".join(map(bytes, headers)) + payload + bytes(bth.pad_count)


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
    bth = Bth.parse(data)
    offset = Bth.SIZE
    if bth.opcode not in OPCODES:
        raise ValueError(f"opcode {bth.opcode:#x} is not supported")
    packet = Burst(OPCODES[bth.opcode], OPCODES[bth.opcode])
    fields: list[tuple[Layout, tuple[str, ...]]] = [(bth, _BTH_FIELDS)]
    for kind in packet.head.headers:
        fields.append((kind.parse(data, offset), tuple(kind.FIELDS)))
        offset += kind.SIZE
    for header, names in fields:
        for name in names:
            setattr(packet, name, getattr(header, name))
    length = len(data) - offset - bth.pad_count
    if length < 0:
        raise ValueError("the padding is longer than the payload")
    packet.length = packet.mtu = length
    packet.payload = Buffer(length)
    packet.payload.write(0, data[offset : offset + length])
    return packet
