"""The part of a packet that is the same on every link layer, from the base transport header (BTH) on.

The BTH's opcode says which extended headers follow it. Their fields have the same names in a burst. After
them comes the payload, which is padded to whole words.
"""

from __future__ import annotations

from typing import Final

from softhca.native import U64, Buffer, Field
from softhca.wire.burst import Burst
from softhca.wire.headers import PSN_MASK, WORD_SIZE, Bth
from softhca.wire.opcodes import OPCODES, Opcode


def list_fields(opcode: Opcode) -> tuple[tuple[str, int, Field], ...]:
    """The name of each field in the extended headers, where its header begins, and the field itself."""
    found: list[tuple[str, int, Field]] = []
    offset: int = Bth.SIZE
    for header in opcode.headers:
        found += [(name, offset, field) for name, field in header.FIELDS.items() if isinstance(field, Field)]
        offset += header.SIZE
    return tuple(found)


EXTENDED_FIELDS: Final[dict[Opcode, tuple[tuple[str, int, Field], ...]]] = {
    opcode: list_fields(opcode) for opcode in OPCODES.values()
}


def payload_size(burst: Burst, index: int) -> int:
    return burst.mtu if index < burst.count - 1 else burst.length - index * burst.mtu


def padding_for(length: int) -> int:
    return -length % WORD_SIZE


def transport_size(burst: Burst, index: int) -> int:
    """The size of one of a burst's packets."""
    length = payload_size(burst, index)
    return Bth.SIZE + burst.opcode_at(index).header_size + length + padding_for(length)


def write_transport(buffer: Buffer, at: int, burst: Burst, index: int) -> None:
    """Writes one of a burst's packets."""
    field: Field
    opcode = burst.opcode_at(index)
    is_last: bool = index == burst.count - 1
    length = payload_size(burst, index)
    start: int = at + Bth.SIZE + opcode.header_size
    buffer.clear(at, start - at)
    buffer.put(at, Bth.opcode, opcode.code)
    buffer.put(at, Bth.solicited, burst.solicited and is_last)
    buffer.put(at, Bth.migrated, burst.migrated)
    buffer.put(at, Bth.pad_count, padding_for(length))
    buffer.put(at, Bth.pkey, burst.pkey)
    buffer.put(at, Bth.extended, burst.extended)
    buffer.put(at, Bth.dest_qp, burst.dest_qp)
    buffer.put(at, Bth.ack_request, burst.ack_request and is_last)
    buffer.put(at, Bth.psn, (burst.psn + index) & PSN_MASK)
    if opcode.header_size:
        for name, offset, field in EXTENDED_FIELDS[opcode]:
            value: U64 = getattr(burst, name)
            buffer.put(at + offset, field, value)
    buffer.copy(start, burst.payload, burst.offset + index * burst.mtu, length)
    buffer.clear(start + length, padding_for(length))


def write_next_middle(buffer: Buffer, at: int, previous: int, burst: Burst, index: int) -> None:
    """A shortcut for a MIDDLE packet that follows another, which lies at `previous`. Only its PSN is new."""
    headers: int = Bth.SIZE + burst.head.middle_header_size
    buffer.copy(at, buffer, previous, headers)
    buffer.put(at, Bth.psn, (burst.psn + index) & PSN_MASK)
    buffer.copy(at + headers, burst.payload, burst.offset + index * burst.mtu, burst.mtu)


def read_opcode(buffer: Buffer, at: int, size: int) -> Opcode:
    """Raises ValueError, with the cause, if these bytes are no packet."""
    if size < Bth.SIZE:
        raise ValueError(f"{max(size, 0)} bytes are too few for a base transport header")
    code: int = buffer.get(at, Bth.opcode)
    opcode: Opcode | None = OPCODES.get(code)
    if opcode is None:
        raise ValueError(f"opcode {code:#x} is not supported")
    if size < Bth.SIZE + opcode.header_size + buffer.get(at, Bth.pad_count):
        raise ValueError(f"{size} bytes are too few for the headers and the padding of {opcode.name}")
    return opcode


def read_packet(buffer: Buffer, at: int, size: int, payload: Buffer, offset: int) -> Burst:
    """Makes a burst of one, whose payload it copies to `offset` in `payload`."""
    opcode = read_opcode(buffer, at, size)
    burst = Burst(opcode, opcode)
    burst.migrated = buffer.get(at, Bth.migrated) != 0
    burst.pkey = buffer.get(at, Bth.pkey)
    burst.extended = buffer.get(at, Bth.extended) != 0
    burst.dest_qp = buffer.get(at, Bth.dest_qp)
    burst.psn = buffer.get(at, Bth.psn)
    burst.payload = payload
    burst.offset = offset
    read_tail(burst, buffer, at, size)
    burst.mtu = burst.length
    return burst


def append_packet(burst: Burst, buffer: Buffer, at: int, size: int) -> bool:
    """Adds a packet to a burst from `read_packet`, if the longer burst means exactly the same as the two."""
    opcode = read_opcode(buffer, at, size)
    length: int = size - Bth.SIZE - opcode.header_size - buffer.get(at, Bth.pad_count)
    head = burst.head
    if burst.tail.ends or burst.solicited or burst.ack_request or opcode.starts:
        return False
    if opcode.service is not head.service or opcode.operation is not head.operation:
        return False
    if burst.length != burst.count * burst.mtu or not 0 < length <= burst.mtu:
        return False
    if not has_same_headers(burst, opcode, buffer, at):
        return False
    burst.tail = opcode
    burst.count += 1
    read_tail(burst, buffer, at, size)
    return True


def has_same_headers(burst: Burst, opcode: Opcode, buffer: Buffer, at: int) -> bool:
    """A burst has each field only once, so a packet must not contradict a field that the first one has."""
    field: Field
    if (
        buffer.get(at, Bth.psn) != (burst.psn + burst.count) & PSN_MASK
        or buffer.get(at, Bth.dest_qp) != burst.dest_qp
        or buffer.get(at, Bth.pkey) != burst.pkey
        or buffer.get(at, Bth.migrated) != burst.migrated
        or buffer.get(at, Bth.extended) != burst.extended
    ):
        return False
    if opcode.header_size:
        for name, offset, field in EXTENDED_FIELDS[opcode]:
            is_shared: bool = (name, offset, field) in EXTENDED_FIELDS[burst.head]
            if is_shared and buffer.get64(at + offset, field) != getattr(burst, name):
                return False
    return True


def read_tail(burst: Burst, buffer: Buffer, at: int, size: int) -> None:
    """Takes the flags, the extended headers and the payload of the burst's last packet."""
    field: Field
    opcode = burst.tail
    burst.solicited = buffer.get(at, Bth.solicited) != 0
    burst.ack_request = buffer.get(at, Bth.ack_request) != 0
    if opcode.header_size:
        for name, offset, field in EXTENDED_FIELDS[opcode]:
            setattr(burst, name, buffer.get64(at + offset, field))
    headers: int = Bth.SIZE + opcode.header_size
    length: int = size - headers - buffer.get(at, Bth.pad_count)
    burst.payload.copy(burst.offset + burst.length, buffer, at + headers, length)
    burst.length += length
