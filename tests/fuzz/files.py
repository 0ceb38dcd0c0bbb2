"""Targets: vfio-user messages, and topology files."""

import fcntl
import io
import os
import re
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from fuzz.draw import Draw
from fuzz.lab import Lab
from softhca.adapters.infinihost.card import Card
from softhca.adapters.infinihost.formats import commands, registers
from softhca.adapters.kinds import PROFILES
from softhca.api.options import ADAPTERS
from softhca.daemon.guests import Guests
from softhca.daemon.injector import Injector
from softhca.daemon.status import describe
from softhca.support.errors import FabricError
from softhca.vm import protocol
from softhca.vm.protocol import Header, RegionAccess, VfioCommand
from softhca.vm.server import CardServer

PAGE = 4096
RAM_SIZE = 64 * PAGE
BODIES = {
    VfioCommand.VERSION: protocol.Version,
    VfioCommand.DMA_MAP: protocol.DmaMap,
    VfioCommand.DMA_UNMAP: protocol.DmaUnmap,
    VfioCommand.DEVICE_GET_REGION_INFO: protocol.RegionInfo,
    VfioCommand.DEVICE_GET_IRQ_INFO: protocol.InterruptInfo,
    VfioCommand.DEVICE_SET_IRQS: protocol.SetInterrupts,
}
REGISTERS = [value for name, value in vars(registers).items() if name.isupper() and isinstance(value, int)]
VFIO_HINTS = {
    **dict.fromkeys(("address", "in_param", "out_param"), (0, PAGE)),
    **dict.fromkeys(("region", "index"), (0, 0, 2, 4, protocol.CONFIG_REGION)),
    "flags": [3, 0x24, 0x21, 0x11, 0x09, 0x14],
    "length": [PAGE, RAM_SIZE],
    "kind": [0, 2],
    "count": [1, 4, 8],
    "opcode": list(commands.HcrOpcode),
    "in_modifier": [0, 1, 1],
    "go": [1],
}


def vfio_user(data):
    draw = Draw(data, VFIO_HINTS)
    kind = draw.choice(PROFILES)
    with Lab(adapter=kind, nodes=1) as lab, ExitStack() as stack:
        (adapter,) = lab.cluster.subnet.adapters
        server = CardServer(lab.loop, Card(PROFILES[kind], adapter, lab.scheduler, str), str)
        stack.callback(server.close)
        ram, event = os.memfd_create("ram", os.MFD_ALLOW_SEALING), os.eventfd(0)
        for descriptor in (ram, event):
            stack.callback(os.close, descriptor)
        os.ftruncate(ram, RAM_SIZE)
        fcntl.fcntl(ram, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)

        def send(command, body, descriptors=(), mangle=bytes):
            header = Header(command=command, length=Header.SIZE + len(bytes(body)))
            socket.send_fds(ours, [mangle(bytes(header) + bytes(body)) or b"\0"], descriptors)
            server.client.receive()
            with suppress(OSError):
                ours.recv(protocol.MAX_MESSAGE)

        def write(region, offset, data):
            send(
                VfioCommand.REGION_WRITE,
                bytes(RegionAccess(region=region, offset=offset, count=len(data))) + data,
            )

        while draw:
            ours, theirs = map(
                stack.enter_context, socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            )
            server.disconnect()
            server.admit(theirs, 0)
            write(protocol.CONFIG_REGION, 4, b"\x06\0")
            send(VfioCommand.DMA_MAP, protocol.DmaMap(flags=3, length=RAM_SIZE), [ram])
            while draw and server.client is not None:
                command = draw.choice([*VfioCommand, *[None] * 6])
                draw.hints["offset"] = [0] if command in BODIES else REGISTERS
                if command is None:
                    os.pwrite(ram, draw.bytes(draw.choice([0, 0, 16])), draw.below(64))
                    write(0, registers.HCR, bytes(draw.layout(registers.Hcr)))
                else:
                    body = draw.layout(BODIES.get(command, RegionAccess))
                    more = draw.bytes(min(body.count, 8)) if command is VfioCommand.REGION_WRITE else b""
                    send(
                        command,
                        bytes(body) + more,
                        draw.choice([[], [ram], [event], [event] * 4]),
                        draw.mangle,
                    )
                lab.run()


SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).parent.parent.glob("topologies/*.topo"))] + [
    b'Switch 8 "left"\n[1] "ann"[1]\n[2] "bob"[1] w=1 s=2\n\nHca 1 "ann"\nHca 2 "bob"\n',
    b"CA 2 1 0x0002c90300000011 4x QDR - SW 1 3 0x0002c90300000100 ( 'ann mlx4_0' - 'left' )\n"
    b"SW 1 4 0x0002c90300000100 4x SDR 'left'\n",
]
WORDS = [b"0", b"1", b"2", b"7", b"254", b"255", b"49151", b"65535", b"f" * 16, b"9" * 30, b"12x", b"NDR"]
WORDS += [b"Switch", b"Ca", b"Rt", b'"', b"#", b"..", b"\n", b"", "٣ſ".encode(), b"lmc 7", b"e=8"]


def topology(data):
    draw = Draw(data)
    tokens = re.findall(rb"\w+|\W", draw.choice(SAMPLES))
    numbers = [place for place, token in enumerate(tokens) if re.search(rb"\d", token)]
    for _ in range(1 + draw.below(4)):
        place = draw.choice(numbers if draw.below(3) else range(len(tokens)))
        tokens[place] = draw.choice([draw.choice(WORDS), tokens[draw.choice(numbers)], draw.bytes(2)])
    file = io.BytesIO(draw.mangle(b"".join(tokens)))
    with suppress(FabricError), Lab(file, topology="file", adapter=draw.choice(ADAPTERS)) as lab:
        describe(lab.cluster, Injector(lab.cluster, Guests(lab.loop, lab.cluster)))
