"""The InfiniHost, through its registers."""

import random
from contextlib import suppress

import pytest
from harness import SHARED
from rig import Rig, join

from softhca.adapters.infinihost.formats import registers
from softhca.adapters.infinihost.formats.commands import CommandStatus, HcrOpcode, InitIb
from softhca.adapters.infinihost.formats.contexts import EqContext, EqState
from softhca.adapters.infinihost.formats.entries import CommandEqe, Cqe, EventType
from softhca.adapters.infinihost.formats.limits import DeviceLimits
from softhca.adapters.infinihost.formats.registers import CONTROL_BAR, HCR, UAR_BAR, Hcr
from softhca.adapters.mthca.hcr import CommandFailed
from softhca.adapters.pci import MsixControl
from softhca.fabric.port_states import PortState
from softhca.native import Buffer, LocalSpace
from softhca.scheduler import MILLISECOND
from softhca.transport.codes import Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.pci import ConfigSpace, bar_register
from softhca.wire.opcodes import Service

PAGE = 4096
MIB = 1 << 20
SEEDS = range(25)


@pytest.fixture(params=["infinihost", "infinihost-tavor"])
def adapter(request):
    return request.param


@pytest.fixture
def hardware(rig):
    return rig.devices[0].hardware


def status_of(hardware, opcode, *arguments):
    try:
        hardware.commands.run(opcode, *arguments)
    except CommandFailed as failure:
        return failure.status
    return CommandStatus.OK


def test_the_bars_report_their_sizes(hardware):
    sizes = []
    for bar in (0, 2, 4):
        hardware.pci.write_config(bar_register(bar), b"\xff" * 8)
        sizes.append(
            -(int.from_bytes(hardware.pci.read_config(bar_register(bar), 8), "little") & ~0xF) % (1 << 64)
        )
    assert sizes == [MIB, 8 * MIB, 0 if hardware.is_memfree else 128 * MIB]


@pytest.mark.skipif(not SHARED.exists(), reason="the manual's table is not part of this project")
def test_query_dev_lim_has_every_field_of_the_manual():
    for name, *place in map(str.split, (SHARED / "data/query-dev-lim.tsv").read_text().splitlines()[1:]):
        offset, lowest, width = (int(number, 0) for number in place)
        word = bytearray(DeviceLimits.SIZE)
        word[offset : offset + 4] = ((1 << width) - 1 << lowest).to_bytes(4)
        if name.startswith("max_icm_size"):
            assert DeviceLimits.parse(bytes(word)).max_icm_size.bit_count() == width
        else:
            assert bytes(DeviceLimits(**{name: (1 << width) - 1})) == word, name


@pytest.mark.parametrize(
    ("opcode", "modifier", "status", "reason"),
    [
        (HcrOpcode.INIT_HCA, 0, CommandStatus.BAD_SYS_STATE, "INITIALISED"),
        (HcrOpcode.INIT_IB, 3, CommandStatus.BAD_PARAM, "no port 3"),
        (HcrOpcode.INIT_IB, 1, CommandStatus.BAD_RES_STATE, "open already"),
        (HcrOpcode.RTR2RTS_QP, 0x500, CommandStatus.BAD_QP_STATE, "is in RESET"),
        (HcrOpcode.HW2SW_CQ, 0x100, CommandStatus.BAD_RES_STATE, "0x100"),
        (HcrOpcode.READ_MGM, 1 << 20, CommandStatus.BAD_INDEX, "beyond the table"),
    ],
)
def test_a_bad_command_gets_a_status_and_a_reason(rig, hardware, opcode, modifier, status, reason):
    assert status_of(hardware, opcode, modifier, bytes(512)) is status
    assert rig.explained(opcode.name, status.name, reason)


def test_a_link_stays_down_for_the_training_time_after_its_port_is_opened(rig, hardware):
    port, limits = rig.subnet.adapters[0].ports[1], hardware.limits
    hardware.commands.run(HcrOpcode.CLOSE_IB, 1)
    hardware.pci.training_time = 10 * MILLISECOND
    hardware.commands.run(HcrOpcode.INIT_IB, 1, InitIb(mtu_cap=limits.max_mtu, vl_cap=limits.max_vl))
    rig.run(9 * MILLISECOND)
    assert port.state is PortState.DOWN
    rig.run(2 * MILLISECOND)
    assert port.state is PortState.INIT


def test_a_reset_forgets_the_firmware(hardware):
    hardware.write_register(registers.RESET, registers.RESET_VALUE)
    assert status_of(hardware, HcrOpcode.QUERY_DEV_LIM) is CommandStatus.BAD_SYS_STATE
    other_modes = HcrOpcode.SYS_EN if hardware.is_memfree else HcrOpcode.RUN_FW
    assert status_of(hardware, other_modes) is CommandStatus.BAD_OP


@pytest.mark.parametrize("vector", [None, 2])
def test_a_command_by_event_returns_its_token_and_interrupts_once(hardware, vector):
    card, eqn, interrupts = hardware.pci, hardware.limits.num_rsvd_eqs + 1, []
    card.on_intx, card.on_msix = lambda: interrupts.append(None), interrupts.append
    card.write_config(ConfigSpace.msix_control.offset, MsixControl.ENABLED.to_bytes(2, "little"))
    card.mask_vector(2, False)
    page = card.bus.allocate(PAGE)
    context = EqContext(state=EqState.ARMED, log_size=4, start=page.start)
    context.interrupt = hardware.adapter_info.inta_pin if vector is None else 0x80 + vector
    hardware.commands.run(HcrOpcode.SW2HW_EQ, eqn, context)
    hardware.commands.run(HcrOpcode.MAP_EQ, eqn, 1 << EventType.COMMAND)
    for token, opcode in ((7, HcrOpcode.NOP), (8, 0x777)):
        card.write(CONTROL_BAR, HCR, bytes(Hcr(opcode=opcode, token=token, by_event=1, go=1)))
    entries = [CommandEqe.at(page.buffer, at) for at in (0, CommandEqe.SIZE)]
    assert [(entry.token, entry.status) for entry in entries] == [(7, 0), (8, CommandStatus.BAD_OP)]
    assert interrupts == [vector]
    assert hardware.read_register(registers.ECR + 4) == (0 if hardware.is_memfree else 1 << eqn)


def test_a_real_cards_error_cqe_reads_as_ours_do(rig):
    real = Cqe.parse(bytes.fromhex("00350406 00000000 00000000 00000000 02702711 00000000 00000883 ff100000"))
    a, _ = rig.connect()
    a.post(Op.SEND, 8, lkey=0x7777)
    rig.run()
    ours = a.send_cq.entry(0)
    assert (real.qpn, ours.qpn) == (0x350406, a.qp.number)
    assert (real.opcode, real.hardware_owns) == (ours.opcode, ours.hardware_owns) == (0xFF, 0)
    assert (real.read(16, 1), ours.read(16, 1)) == (b"\x02", b"\x04")  # QP operation and protection errors


class Target:
    """A card with live connections, and memory of which the card was granted only the middle."""

    def __init__(self, adapter, seed):
        self.generator, self.rig = random.Random(seed), Rig(adapter, nodes=3)
        self.ends = [self.rig.connect(service, size=PAGE) for service in (Service.RC, Service.UC, Service.UD)]
        self.device = self.rig.devices[0]
        self.card = self.device.hardware.pci
        self.card.on_intx = self.card.on_msix = lambda *vector: None  # bad events would confuse the driver
        self.memory = Buffer(3 * PAGE)
        self.window = self.card.bus.grant(LocalSpace(self.memory, 0), PAGE, PAGE)
        self.keys = [self.device.get_dma_mr(a.pd, 0xF).lkey for a, _ in self.ends] + [self.ends[0][0].mr.lkey]

    def word(self):
        choose = self.generator.choice
        numbers = [0, 0, 1, choose(range(64)), 0x400 + choose(range(8)), 0x80 + choose(range(8))]
        addresses = [self.window.start >> 32, choose([-8, 8, PAGE - 4]) % (1 << 32)]
        others = [choose(self.keys), 1 << choose(range(32)), self.generator.getrandbits(32), 0xFFFFFFFF]
        return choose(numbers + addresses + others)

    def words(self, count):
        return b"".join(self.word().to_bytes(4) for _ in range(count))

    def mutate(self, memory, start, size, count):
        for _ in range(count):
            memory.write(start + self.generator.randrange(size // 4) * 4, self.words(1))

    def check(self):
        self.rig.run(100 * MILLISECOND)
        assert not any(self.memory.read(0, PAGE) + self.memory.read(2 * PAGE, PAGE))
        b, c = self.rig.end(1), self.rig.end(2)
        join(b, c)
        assert b.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS


@pytest.mark.parametrize("seed", SEEDS)
def test_random_register_writes_harm_nothing(adapter, seed):
    target = Target(adapter, seed)
    generator, card = target.generator, target.card
    for _ in range(300):
        bar, offset = generator.choice(
            [(UAR_BAR, target.device.uar.index * PAGE + 8 * generator.randrange(7))] * 4
            + [
                (CONTROL_BAR, base + 4 * generator.randrange(8))
                for base in (HCR, registers.ECR, 0x80800, 0x80A00)
            ]
            + [(generator.randrange(6), generator.getrandbits(generator.choice([12, 20, 28])))]
        )
        size = generator.choice([1, 4, 8, 8, 8, 28])
        card.write(bar, offset, target.words(7)[:size])
        assert len(card.read(bar, offset, size)) == size
        target.rig.run(1000)
    target.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_mailboxes_get_a_status(adapter, seed):
    """Most mailboxes are ones that the driver really sent, with a few words changed."""
    target, sent = Target(adapter, seed), []
    generator, commands = target.generator, target.device.hardware.commands
    run = commands.run

    def record(opcode, modifier=0, given=0, op_modifier=0):
        sent.append((opcode, modifier, given if isinstance(given, int) else bytes(given)))
        return run(opcode, modifier, given, op_modifier)

    commands.run = record
    target.device.create_srq(target.ends[0][0].pd, 4, 1)
    target.rig.connect(size=PAGE)
    for turn in range(200):
        opcode, modifier, given = sent[turn % len(sent)]
        modifier += 1 + turn // len(sent)
        if generator.random() < 0.4:
            opcode, modifier = generator.choice(list(HcrOpcode)), target.word()
        if opcode is HcrOpcode.CLOSE_HCA and turn < 150:
            continue
        if not isinstance(given, int):
            original, given = given, Buffer(len(given))
            given.write(0, original)
            target.mutate(given, 0, given.size, generator.randrange(4))
        with suppress(CommandFailed):
            run(opcode, modifier, given, generator.choice([0, 0, 0, 1, 2, 15]))
        target.card.write(
            UAR_BAR, target.device.uar.index * PAGE + 0x10, (0x0A << 32 | modifier % MIB << 8 | 2).to_bytes(8)
        )
        target.rig.run(1000)
    target.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_wqes_complete_or_fail(adapter, seed):
    target = Target(adapter, seed)
    generator = target.generator
    for a, b in target.ends:
        opcodes = {
            Service.RC: [Op.RDMA_READ, Op.ATOMIC_FETCH_AND_ADD, Op.RDMA_WRITE],
            Service.UC: [Op.RDMA_WRITE],
        }
        for _ in range(8):
            for end in (a, b):
                end.receive(64)
            a.post(generator.choice([Op.SEND, *opcodes.get(a.service, [])]), 8)
        for ring in (a.qp.sends.ring, a.qp.receives.ring):
            target.mutate(a.qp.buffer.memory, ring.start, 8 * ring.stride, 12)
        b.post(Op.SEND, 8)
    target.check()
    assert any(list(a.send_cq.unpolled()) for a, _ in target.ends)
