"""Masked atomics, which only the ConnectX has."""

import sys

import pytest
from bad_wire import seeds, spoil
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import Rig, noise
from xrc_dc_ends import COUNTER, LANDING, SLOTS, prepare

from softhca.scheduler import SECOND
from softhca.transport.codes import Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.opcodes import Service


def model(opcode, bits, old, swap_add, compare, swap_mask, compare_mask):
    """One bit at a time, so that it shares no formula with the adapter."""
    new = carry = 0
    matches = all(old >> bit & 1 == compare >> bit & 1 for bit in range(bits) if compare_mask >> bit & 1)
    for bit in range(bits):
        if opcode is Op.MASKED_ATOMIC_FETCH_AND_ADD:
            carry, value = divmod((old >> bit & 1) + (swap_add >> bit & 1) + carry, 2)
            carry = 0 if compare >> bit & 1 else carry
        else:
            value = (swap_add if matches and swap_mask >> bit & 1 else old) >> bit & 1
        new |= value << bit
    return new


words = st.one_of(st.sampled_from([0, 1, (1 << 64) - 1]), st.integers(0, (1 << 64) - 1))
masked = st.sampled_from([Op.MASKED_ATOMIC_CMP_AND_SWP, Op.MASKED_ATOMIC_FETCH_AND_ADD])
places = st.sampled_from([(0, 8), (0, 4), (4, 4)])


@pytest.mark.parametrize("service", [Service.RC, Service.XRC, Service.DC], ids=["rc", "xrc", "dc"])
@settings(max_examples=60)
@given(work=st.lists(st.tuples(masked, places, st.tuples(*[words] * 4)), max_size=SLOTS), seed=seeds)
def test_masked_atomics_are_executed_once_on_a_bad_wire(service, work, seed):
    rig = Rig("connectx", nodes=3)
    if service is Service.RC:
        sender, receiver = rig.connect(size=COUNTER + 8)
    else:
        sender, (receiver, *_) = prepare(rig, service)
    spoil(rig, seed, loss=0.05, duplication=0.1, reordering=0.05)
    expected, results = bytearray(noise(8, seed)), []
    receiver.memory.write(COUNTER, expected)
    for slot, (opcode, (offset, size), operands) in enumerate(work):
        fields = dict(zip(("swap_add", "compare", "swap_mask", "compare_mask"), operands, strict=True))
        arguments = opcode, size, LANDING + 8 * slot, COUNTER + offset
        sender.post(*arguments, **fields) if service is Service.RC else sender.post(
            receiver, *arguments, **fields
        )
        old = int.from_bytes(expected[offset : offset + size], sys.byteorder)
        expected[offset : offset + size] = model(opcode, 8 * size, old, *operands).to_bytes(
            size, sys.byteorder
        )
        results.append(old.to_bytes(size, sys.byteorder if size == 8 else "big").ljust(8, b"\0"))
    rig.run(10 * SECOND)
    assert receiver.memory.read(COUNTER, 8) == expected
    assert sender.memory.read(LANDING, 8 * len(work)) == b"".join(results)


@pytest.mark.parametrize(
    ("size", "to", "status", "cause"),
    [(4, 2, Status.REM_INV_REQ_ERR, "4 aligned bytes"), (16, 0, Status.LOC_QP_OP_ERR, "of 4 and 8 bytes")],
)
def test_a_masked_atomic_needs_a_known_size_and_an_aligned_address(size, to, status, cause):
    rig = Rig("connectx")
    a, _ = rig.connect()
    assert a.do(Op.MASKED_ATOMIC_FETCH_AND_ADD, size, to=to).status is status
    assert rig.explained(cause)


def test_the_soft_adapter_has_no_masked_atomics(soft):
    a, _ = soft.connect()
    assert a.do(Op.MASKED_ATOMIC_FETCH_AND_ADD, 8).status is Status.LOC_QP_OP_ERR
