"""Answers the commands of vfio-user for one PCI function."""

import json
from errno import EINVAL, ENOTSUP
from typing import TypeVar

from softhca.adapters.pci import PciFunction
from softhca.loop import Loop
from softhca.verbs.pci import ConfigSpace
from softhca.vm import protocol
from softhca.vm.interrupts import Interrupts
from softhca.vm.memory import GuestMemory
from softhca.vm.protocol import (
    CONFIG_REGION,
    DeviceInfo,
    DmaMap,
    DmaUnmap,
    InterruptFlags,
    InterruptInfo,
    InterruptKind,
    RegionAccess,
    RegionInfo,
    SetInterrupts,
    Version,
    VfioAccess,
    VfioCommand,
    VfioDeviceFlags,
    VfioError,
)
from softhca.wire.layout import Layout

L = TypeVar("L", bound=Layout)
EXPRESS_CONFIG_SIZE = 4096
CAPABILITIES = {"max_msg_fds": protocol.MAX_DESCRIPTORS, "max_data_xfer_size": protocol.MAX_TRANSFER}


def parse(layout: type[L], body: bytes) -> L:
    if len(body) < layout.SIZE:
        raise VfioError(EINVAL, f"it has {len(body)} bytes, expected {layout.SIZE}")
    return layout.parse(body[: layout.SIZE])


class VfioDevice:
    """It offers QEMU no region to map, so each access to a register arrives as a message."""

    def __init__(self, card: PciFunction, loop: Loop) -> None:
        self.card = card
        self.memory = GuestMemory(card.bus)
        self.interrupts = Interrupts(card, loop)
        self.sizes = {number: bar.size for number, bar in card.bars.items()} | {
            CONFIG_REGION: EXPRESS_CONFIG_SIZE
        }

    def close(self) -> None:
        self.reset()
        self.interrupts.close()
        self.memory.close()

    def reset(self) -> None:
        self.card.reset()
        self.card.write_config_field(ConfigSpace.command, 0)

    def answer(self, command: int, body: bytes, descriptors: list[int]) -> bytes:
        match command:
            case VfioCommand.REGION_WRITE | VfioCommand.REGION_READ:
                return self.access(command == VfioCommand.REGION_WRITE, body)
            case VfioCommand.VERSION:
                if parse(Version, body).major != protocol.MAJOR:
                    raise VfioError(ENOTSUP, f"we speak version {protocol.MAJOR} only")
                version = Version(major=protocol.MAJOR, minor=protocol.MINOR)
                return bytes(version) + json.dumps({"capabilities": CAPABILITIES}).encode() + b"\0"
            case VfioCommand.DEVICE_GET_INFO:
                info = DeviceInfo(argsz=DeviceInfo.SIZE, flags=VfioDeviceFlags.RESET | VfioDeviceFlags.PCI)
                info.regions, info.interrupt_kinds = protocol.REGIONS, protocol.INTERRUPT_KINDS
                return bytes(info)
            case VfioCommand.DEVICE_GET_REGION_INFO:
                return bytes(self.describe_region(parse(RegionInfo, body).index))
            case VfioCommand.DEVICE_GET_IRQ_INFO:
                return bytes(self.describe_interrupts(parse(InterruptInfo, body).kind))
            case VfioCommand.DEVICE_SET_IRQS:
                self.interrupts.set(parse(SetInterrupts, body), descriptors)
            case VfioCommand.DMA_MAP:
                self.memory.map(parse(DmaMap, body), descriptors)
            case VfioCommand.DMA_UNMAP:
                self.memory.unmap(parse(DmaUnmap, body))
                return body[: DmaUnmap.SIZE]
            case VfioCommand.DEVICE_RESET:
                self.reset()
            case _:
                raise VfioError(ENOTSUP, "there is no such command")
        return b""

    def describe_region(self, index: int) -> RegionInfo:
        flags = VfioAccess.READ | VfioAccess.WRITE if index in self.sizes else 0
        return RegionInfo(argsz=RegionInfo.SIZE, flags=flags, index=index, length=self.sizes.get(index, 0))

    def describe_interrupts(self, kind: int) -> InterruptInfo:
        if kind >= protocol.INTERRUPT_KINDS:  # QEMU asks for error reporting, and warns of a count of 0
            raise VfioError(EINVAL, "")
        flags = InterruptFlags.EVENTFD
        if kind == InterruptKind.INTX:
            flags |= InterruptFlags.MASKABLE | InterruptFlags.AUTOMASKED
        return InterruptInfo(
            argsz=InterruptInfo.SIZE, flags=flags, kind=kind, count=self.interrupts.counts.get(kind, 0)
        )

    def access(self, is_write: bool, body: bytes) -> bytes:
        request, head, data = parse(RegionAccess, body), body[: RegionAccess.SIZE], body[RegionAccess.SIZE :]
        region, offset, count = request.region, request.offset, request.count
        if (
            count > protocol.MAX_TRANSFER
            or offset + count > self.sizes.get(region, 0)
            or len(data) != count * is_write
        ):
            raise VfioError(EINVAL, f"{count} bytes at {offset:#x} do not fit region {region} or the message")
        if not is_write:
            is_config = region == CONFIG_REGION
            return head + (
                self.card.read_config(offset, count) if is_config else self.card.read(region, offset, count)
            )
        if region != CONFIG_REGION:
            self.card.write(region, offset, data)
        elif offset < ConfigSpace.SIZE:
            self.card.write_config(offset, data)
        return head
