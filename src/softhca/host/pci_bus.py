"""Where a node's adapters sit on the PCI bus, and what sysfs shows of that.

A PCI function's address is DOMAIN:BUS:DEVICE.FUNCTION. A domain is a set of buses, which form a tree: the
processor's bus 0 has bridges called root ports, and each of those leads to the bus of one slot. The folders
in /sys/devices nest in the same way. hwloc, UCX and NCCL follow them to learn which processors and GPUs are
near an adapter, and how fast its link to them is.

Our adapters have a domain of their own, so that the machine's real PCI devices stay visible beside them.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from softhca.host.tree import Files, Tree
from softhca.verbs.pci import (
    BAR_FLAGS,
    BAR_PREFETCHABLE,
    ConfigSpace,
    PciClass,
    PciIdentity,
    SofthcaProduct,
    bar_register,
    decode_link,
    encode_link,
    plain_config,
)
from softhca.wire.layout import Layout, u8, u16

DOMAIN = "1b00"  # The table in shim/paths.c has it too.
ROOT_BUS = f"{DOMAIN}:00"
ROOT_FOLDER = f"sys/devices/pci{ROOT_BUS}"
BUS_TYPE_FOLDER = "sys/bus/pci"
BUS_CLASS_FOLDER = "sys/class/pci_bus"
GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}  # a second, for each generation
NO_NUMA_NODE = -1
MASK_WORD_SIZE = 4  # Linux puts a comma between the 32-bit words of a mask.
RESOURCES = 7  # six BARs and a ROM
# Linux's flags for a range of memory, which stand beside the BAR's own flags
RESOURCE_MEMORY_64, RESOURCE_PREFETCHABLE = 0x140200, 0x2000
BRIDGE_HEADER = 1
ROOT_PORT_TYPE = 0x40  # in the word that also has the version of the PCI Express capability
WINDOW_SHIFT, WINDOW_BITS = 16, 0xFFF0
CLOSED_IO_WINDOW = 0xF0


class BridgeHeader(Layout, size=0x28):
    """A bridge passes on what is for its buses and its windows. A base above the limit closes a window."""

    secondary_bus = u8(0x19)
    subordinate_bus = u8(0x1A)
    io_base = u8(0x1C)
    memory_base = u16(0x20)
    memory_limit = u16(0x22)
    prefetchable_base = u16(0x24)


class Locality(NamedTuple):
    numa_node: int
    cpu_list: str
    cpu_mask: str


def format_cpu_mask(cpu_list: str) -> str:
    """Turns a list such as "0-3,8" into the hexadecimal mask that Linux shows for it."""
    mask = 0
    for span in cpu_list.split(","):
        first, _, last = span.partition("-")
        mask |= (2 << int(last or first)) - (1 << int(first))
    return mask.to_bytes(len(f"{mask:x}")).hex(",", MASK_WORD_SIZE).lstrip("0,")


def read_online(kind: str) -> str:
    with suppress(OSError):
        return Path(f"/sys/devices/system/{kind}/online").read_text().strip()
    return ""


@cache
def locality() -> Locality:
    """An adapter is equally near to all processors, so it has a NUMA node only if there is just one."""
    nodes, cpus = read_online("node"), read_online("cpu") or f"0-{(os.cpu_count() or 1) - 1}"
    return Locality(int(nodes) if nodes.isdecimal() else NO_NUMA_NODE, cpus, format_cpu_mask(cpus))


def bar_ranges(function: PciIdentity) -> dict[int, range]:
    starts = {number: function.config.bar_address(number) for number in function.bars}
    return {number: range(start, start + function.bars[number].size) for number, start in starts.items()}


def root_port_for(adapter: PciIdentity, bus: int) -> PciIdentity:
    link = encode_link(*decode_link(adapter.config.link_status))
    config = plain_config(SofthcaProduct.ROOT_PORT, PciClass.BRIDGE, link)
    config.header_type = BRIDGE_HEADER
    config.express_version |= ROOT_PORT_TYPE
    bridge = BridgeHeader.at(config)
    bridge.secondary_bus = bridge.subordinate_bus = bus
    bridge.io_base = CLOSED_IO_WINDOW
    bridge.memory_base = bridge.prefetchable_base = WINDOW_BITS
    if ranges := bar_ranges(adapter).values():
        bridge.memory_base = min(one[0] for one in ranges) >> WINDOW_SHIFT & WINDOW_BITS
        bridge.memory_limit = max(one[-1] for one in ranges) >> WINDOW_SHIFT & WINDOW_BITS
    return PciIdentity(config, driver="")


def describe_resources(function: PciIdentity) -> str:
    rows = [(0, 0, 0)] * RESOURCES
    for number, addresses in bar_ranges(function).items():
        flags = function.config.get(bar_register(number), u8(0)) & BAR_FLAGS
        flags |= RESOURCE_MEMORY_64 | (RESOURCE_PREFETCHABLE if flags & BAR_PREFETCHABLE else 0)
        rows[number] = (addresses[0], addresses[-1], flags)
    return "\n".join(" ".join(f"{value:#018x}" for value in row) for row in rows)


def pci_modalias(config: ConfigSpace) -> str:
    ids = f"v{config.vendor:08X}d{config.device:08X}sv{config.subsystem_vendor:08X}sd{config.subsystem:08X}"
    base_class, subclass = config.class_code.to_bytes(ConfigSpace.class_code.size)
    return f"pci:{ids}bc{base_class:02X}sc{subclass:02X}i00"


def function_files(function: PciIdentity, address: str, modalias: str | None) -> Files:
    config, near = function.config, locality()
    modalias = modalias or pci_modalias(config)
    yield "config", bytes(config)
    yield "vendor", f"{config.vendor:#06x}"
    yield "device", f"{config.device:#06x}"
    yield "subsystem_vendor", f"{config.subsystem_vendor:#06x}"
    yield "subsystem_device", f"{config.subsystem:#06x}"
    yield "class", f"{config.class_code:#06x}00"
    yield "revision", f"{config.revision:#04x}"
    yield "modalias", modalias
    yield "irq", config.interrupt_line
    yield "resource", describe_resources(function)
    yield "numa_node", near.numa_node
    yield "local_cpus", near.cpu_mask
    yield "local_cpulist", near.cpu_list
    for kind, register in (("max", config.link_capabilities), ("current", config.link_status)):
        generation, lanes = decode_link(register)
        yield f"{kind}_link_speed", f"{GIGATRANSFERS[generation]} GT/s PCIe"
        yield f"{kind}_link_width", lanes
    variables = {
        "DRIVER": function.driver,
        "PCI_CLASS": f"{config.class_code:X}00",
        "PCI_ID": f"{config.vendor:04X}:{config.device:04X}",
        "PCI_SUBSYS_ID": f"{config.subsystem_vendor:04X}:{config.subsystem:04X}",
        "PCI_SLOT_NAME": address,
        "MODALIAS": modalias,
    }
    yield "uevent", "\n".join(f"{name}={value}" for name, value in variables.items() if value)


def add_function(tree: Tree, folder: str, function: PciIdentity, modalias: str | None = None) -> None:
    address = os.path.basename(folder)
    tree.update(folder, function_files(function, address, modalias))
    tree.link(f"{folder}/subsystem", BUS_TYPE_FOLDER)
    tree.link(f"{BUS_TYPE_FOLDER}/devices/{address}", folder)


def add_bus(tree: Tree, name: str, bridge_folder: str) -> None:
    folder, near = f"{bridge_folder}/pci_bus/{name}", locality()
    tree.update(folder, {"cpuaffinity": near.cpu_mask, "cpulistaffinity": near.cpu_list})
    tree.link(f"{folder}/device", bridge_folder)
    tree.link(f"{BUS_CLASS_FOLDER}/{name}", folder)


def add_root_bus(tree: Tree) -> None:
    add_bus(tree, ROOT_BUS, ROOT_FOLDER)


class PciSlot:
    """A root port, and the adapter on the bus behind it. Bus 0 has room for 32, which are numbered from 0."""

    def __init__(self, tree: Tree, number: int, adapter: PciIdentity) -> None:
        self.tree = tree
        self.number = number
        self.adapter = adapter
        self.bus_number = number + 1
        self.bus = f"{DOMAIN}:{self.bus_number:02x}"
        self.port_address, self.address = f"{ROOT_BUS}:{number:02x}.0", f"{self.bus}:00.0"
        self.port_folder = f"{ROOT_FOLDER}/{self.port_address}"
        self.folder = f"{self.port_folder}/{self.address}"
        self.driver_folder = f"{BUS_TYPE_FOLDER}/drivers/{adapter.driver}"

    def add(self, modalias: str | None) -> None:
        tree, bus = self.tree, self.bus_number
        add_function(tree, self.port_folder, root_port_for(self.adapter, bus))
        tree.update(self.port_folder, {"secondary_bus_number": bus, "subordinate_bus_number": bus})
        add_bus(tree, self.bus, self.port_folder)
        add_function(tree, self.folder, self.adapter, modalias)
        tree.link(f"{self.driver_folder}/{self.address}", self.folder)
        tree.link(f"{self.folder}/driver", self.driver_folder)

    def remove(self) -> None:
        for address in (self.address, self.port_address):
            self.tree.remove(f"{BUS_TYPE_FOLDER}/devices/{address}")
        self.tree.remove(f"{self.driver_folder}/{self.address}")
        self.tree.remove(f"{BUS_CLASS_FOLDER}/{self.bus}")
        self.tree.remove(self.port_folder)
