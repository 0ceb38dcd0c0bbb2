"""The vfio-user server, with a client of our own that need not behave."""

import errno
import fcntl
import os
import random
import socket
from contextlib import suppress

import pytest
from harness import scenario, verify, wait_for, watched_fabric
from rig import Rig

from softhca import FabricError
from softhca.adapters.infinihost.formats.commands import ArbelFirmware, CommandStatus, HcrOpcode
from softhca.adapters.infinihost.formats.registers import HCR, Hcr
from softhca.loop import Loop
from softhca.vm.interrupts import Interrupts
from softhca.vm.protocol import (
    CONFIG_REGION,
    DmaMap,
    DmaUnmap,
    Header,
    RegionAccess,
    SetFlags,
    SetInterrupts,
    VfioCommand,
)

PAGE = 4096
RAM = 0x1_0000_0000


class Client:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(30)
        self.socket.connect(path)

    def ask(self, command, body=b"", descriptors=()):
        """Returns the errno and the reply."""
        message = bytes(Header(command=command, length=Header.SIZE + len(bytes(body)))) + bytes(body)
        socket.send_fds(self.socket, [message], descriptors)
        reply = self.socket.recv(1 << 16)
        return Header.parse(reply[: Header.SIZE]).error, reply[Header.SIZE :]

    def write(self, region, offset, data):
        access = RegionAccess(region=region, offset=offset, count=len(data))
        assert self.ask(VfioCommand.REGION_WRITE, bytes(access) + data)[0] == 0

    def query_firmware(self, mailbox):
        self.write(CONFIG_REGION, 4, b"\x06\0")
        self.write(0, HCR, bytes(Hcr(opcode=HcrOpcode.QUERY_FW, out_param=mailbox, go=1)))
        reply = self.ask(VfioCommand.REGION_READ, RegionAccess(offset=HCR, count=Hcr.SIZE))[1]
        return Hcr.parse(reply[RegionAccess.SIZE :]).status

    def is_dropped(self):
        with suppress(ConnectionResetError):
            return self.socket.recv(1) == b""
        return True


@pytest.fixture
def fabric():
    with watched_fabric(nodes=3) as fabric:
        yield fabric


@pytest.fixture
def path(fabric):
    return fabric.lend_cards("node3")["sockets"][0]


@pytest.fixture
def ram():
    with open(os.memfd_create("ram", os.MFD_ALLOW_SEALING), "r+b", buffering=0) as file:
        file.truncate(3 * PAGE)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        yield file.fileno()


def test_dma_reaches_mapped_memory_and_nothing_else(path, ram):
    client, mapping = Client(path), DmaMap(flags=3, offset=PAGE, address=RAM, length=PAGE)
    assert client.ask(VfioCommand.DMA_MAP, mapping, [ram])[0] == 0
    for outside in (RAM - 16, RAM + PAGE - 16, RAM + PAGE, 0, (1 << 64) - 16):
        assert client.query_firmware(outside) == CommandStatus.INTERNAL_ERR
    assert not any(os.pread(ram, 3 * PAGE, 0))
    assert client.query_firmware(RAM) == CommandStatus.OK
    assert ArbelFirmware.parse(os.pread(ram, ArbelFirmware.SIZE, PAGE)).major == 5
    assert client.ask(VfioCommand.DMA_UNMAP, DmaUnmap(address=RAM, length=PAGE))[0] == 0
    assert client.query_firmware(RAM) == CommandStatus.INTERNAL_ERR


def test_malformed_commands_are_refused_one_by_one(path, ram, tmp_path):
    client = Client(path)
    with open(tmp_path / "could shrink", "w+b") as plain:
        plain.truncate(PAGE)
        for expected, *message in (
            (errno.ENOTSUP, 99),
            (errno.EINVAL, VfioCommand.DMA_MAP, b"short"),
            (errno.EINVAL, VfioCommand.DMA_MAP, DmaMap(flags=3, length=4 * PAGE), [ram]),
            (errno.EINVAL, VfioCommand.DMA_MAP, DmaMap(flags=3, length=PAGE), [plain.fileno()]),
            (errno.EINVAL, VfioCommand.REGION_READ, RegionAccess(offset=1 << 20, count=4)),
            (errno.EINVAL, VfioCommand.REGION_READ, RegionAccess(region=3, count=4)),
            (errno.EINVAL, VfioCommand.REGION_WRITE, RegionAccess(count=4)),
            (errno.EINVAL, VfioCommand.DEVICE_SET_IRQS, SetInterrupts(flags=0x24, kind=2, start=32, count=1)),
            (errno.EINVAL, VfioCommand.DEVICE_SET_IRQS, SetInterrupts(flags=0x24, count=1), [plain.fileno()]),
        ):
            assert client.ask(*message)[0] == expected, message
    identity = client.ask(VfioCommand.REGION_READ, RegionAccess(region=CONFIG_REGION, count=4))[1]
    assert identity.endswith(bytes.fromhex("b3158262"))


def test_one_guest_at_a_time_and_a_broken_one_is_dropped(fabric, path):
    first = Client(path)
    assert Client(path).is_dropped()
    with pytest.raises(FabricError, match="is a guest already"):
        fabric.lend_cards("node3")
    first.socket.send(bytes(Header(length=1 << 30)))
    assert first.is_dropped()
    assert Client(path).ask(VfioCommand.DEVICE_RESET)[0] == 0
    assert "dropped QEMU: it sent no vfio-user command" in fabric.log()


def test_a_card_is_lent_only_when_idle_and_then_leaves_its_node(fabric, tmp_path):
    node = fabric.node("node3")
    with node.popen(scenario("idle", tmp_path)) as program:
        try:
            wait_for((tmp_path / "idle").exists)
            with pytest.raises(FabricError, match="programs use the adapter of node3"):
                fabric.lend_cards("node3")
        finally:
            program.kill()
    wait_for(lambda: not fabric.status()["nodes"][2]["devices"][0]["objects"])
    fabric.lend_cards("node3")
    assert [*node.sysfs.glob("class/infiniband/*"), *node.sysfs.glob("class/infiniband_*/u*")] == []


def test_intx_masks_itself_and_fires_again_when_kvm_resamples_it():
    rig = Rig("infinihost")
    card, loop = rig.devices[0].hardware.pci, Loop(rig.scheduler)
    interrupts, trigger, resampler = Interrupts(card, loop), os.eventfd(0), os.eventfd(0)
    interrupts.set(SetInterrupts(flags=SetFlags.EVENTFD | SetFlags.TRIGGER, count=1), [trigger])
    interrupts.set(SetInterrupts(flags=SetFlags.EVENTFD | SetFlags.UNMASK, count=1), [resampler])
    for level in (True, False, True):
        card.set_intx(level)
    assert os.eventfd_read(trigger) == 1
    os.eventfd_write(resampler, 1)
    loop.poll(0)
    assert os.eventfd_read(trigger) == 1
    interrupts.close()


def test_random_messages_leave_the_fabric_working(fabric, path, ram, tmp_path):
    chance, client = random.Random(5), Client(path)
    descriptors = len(os.listdir(f"/proc/{fabric.pid}/fd"))
    for _ in range(3000):
        words = [
            chance.choice([0, 0, 0, 1, 2, 3, 4, 7, 0x24, PAGE, HCR, 0xFFFFFFFF])
            for _ in range(chance.randrange(10))
        ]
        body = b"".join(word.to_bytes(4, "little") for word in words)
        client.ask(chance.randrange(15), body, [ram] * chance.choice([0, 0, 1, 2]))
    assert len(os.listdir(f"/proc/{fabric.pid}/fd")) <= descriptors + 1
    verify(fabric.node("node1"), fabric.node("node2"), tmp_path)
