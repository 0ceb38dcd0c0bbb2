import importlib
import pkgutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import softhca
from softhca.native import Buffer, Field
from softhca.wire.burst import Burst, psn_distance
from softhca.wire.headers import Grh
from softhca.wire.layout import Layout
from softhca.wire.opcodes import OPCODES
from softhca.wire.packet import decode, encode


def all_layouts():
    for module in pkgutil.walk_packages(softhca.__path__, "softhca."):
        if not module.name.endswith(("__main__", "shim")):
            importlib.import_module(module.name)
    found = [Layout]
    for layout in found:
        found += layout.__subclasses__()
    return found[1:]


@pytest.mark.parametrize("layout", all_layouts(), ids=lambda layout: layout.__name__)
def test_each_field_lies_inside_its_layout_and_keeps_to_its_own_bits(layout):
    for name, field in layout.FIELDS.items():
        assert field.offset + field.size <= layout.SIZE, name
        if isinstance(field, Field):
            ones = (1 << field.width) - 1
            encoded = bytes(layout(**{name: ones}))
            assert int.from_bytes(encoded).bit_count() == field.width
            assert getattr(layout.parse(encoded), name) == ones
            cleared = layout.parse(b"\xff" * layout.SIZE)
            setattr(cleared, name, 0)
            assert bytes(cleared) == bytes(byte ^ 0xFF for byte in encoded)
            with pytest.raises(OverflowError):
                setattr(cleared, name, ones + 1)


def test_an_ack_from_a_real_adapter_decodes_and_encodes_again():
    frame = bytes.fromhex("0002000400070001 1140ffff0087040800d40a55 1f000001")
    ack = decode(frame)
    assert (ack.head.name, ack.dlid, ack.slid, ack.dest_qp) == ("RC_ACKNOWLEDGE", 4, 1, 0x870408)
    assert (ack.psn, ack.migrated, ack.ack_kind, ack.ack_code, ack.msn) == (0xD40A55, True, 0, 0x1F, 1)
    assert encode(ack) == frame


@given(st.sampled_from(list(OPCODES.values())), st.binary(max_size=70), st.booleans(), st.randoms())
def test_every_opcode_survives_the_wire(opcode, payload, is_global, random):
    packet = Burst(opcode, opcode)
    values = {
        "dlid": random.getrandbits(16),
        "psn": random.getrandbits(24),
        "dest_qp": random.getrandbits(24),
    }
    for header in opcode.headers:
        values |= {name: random.getrandbits(field.width) for name, field in header.FIELDS.items()}
    for name, value in values.items():
        setattr(packet, name, value)
    packet.payload, packet.length = Buffer(len(payload)), len(payload)
    packet.payload.write(0, payload)
    packet.grh = Grh(dgid=random.randbytes(16)) if is_global else None
    copy = decode(encode(packet))
    assert {name: getattr(copy, name) for name in values} == values
    assert (copy.head, copy.payload.read(0, copy.length)) == (opcode, payload)
    assert (copy.grh and copy.grh.dgid) == (packet.grh and packet.grh.dgid)


@given(st.binary(max_size=80), st.sampled_from([2, 3]))
def test_garbage_is_a_packet_or_is_refused_with_a_cause(body, next_header):
    body = body[: len(body) // 4 * 4]
    frame = bytes([0, next_header, 0, 1, 0, len(body) // 4 + 3, 0, 2]) + body
    try:
        outcome = decode(frame).length <= len(body)
    except ValueError as error:
        outcome = str(error)
    assert outcome


@given(st.integers(0, 0xFFFFFF), st.integers(-(1 << 23), (1 << 23) - 1))
def test_psns_compare_across_the_wrap(psn, step):
    assert psn_distance((psn + step) & 0xFFFFFF, psn) == step


def test_a_part_of_a_burst_keeps_every_header_field():
    burst = Burst(OPCODES[0x06], OPCODES[0x09])
    burst.count, burst.mtu, burst.length = 3, 256, 768
    headers = {header for opcode in OPCODES.values() for header in opcode.headers}
    names = {name for header in headers for name in header.FIELDS} | {"vl", "sl", "dlid", "slid", "pkey"}
    values = {name: number for number, name in enumerate(sorted(names), 1)} | {"extended": True}
    for name, value in values.items():
        setattr(burst, name, value)
    assert [{name: getattr(part, name) for name in values} for part in burst.packets()] == [values] * 3
