"""A node's /sys and /dev, as a real folder. The shim shows it to programs at the usual paths."""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path

from softhca.fabric.counters import Counters
from softhca.fabric.port import NO_GID, PhysicalState
from softhca.fabric.rates import describe_rate
from softhca.verbs.device import Device
from softhca.wire.headers import GUID_SIZE

NETDEV = "lo"  # where a node's address is; programs ask the real kernel about the name
READ_ONLY = 0o444
WRITABLE = 0o644
DEVICE_STAND_IN = stat.S_ISVTX | 0o666  # see shim/files.c
PHYSICAL_STATES = {
    PhysicalState.POLLING: "Polling",
    PhysicalState.DISABLED: "Disabled",
    PhysicalState.LINK_UP: "LinkUp",
}
COUNTERS = {
    "port_xmit_data": "xmit_data",
    "port_rcv_data": "rcv_data",
    "port_xmit_packets": "xmit_packets",
    "port_rcv_packets": "rcv_packets",
    "unicast_xmit_packets": "unicast_xmit_packets",
    "unicast_rcv_packets": "unicast_rcv_packets",
    "multicast_xmit_packets": "multicast_xmit_packets",
    "multicast_rcv_packets": "multicast_rcv_packets",
    "port_xmit_discards": "xmit_discards",
    "port_rcv_errors": "rcv_errors",
    "port_rcv_switch_relay_errors": "rcv_switch_relay_errors",
    "link_downed": "link_downed",
    "symbol_error": "symbol_errors",
    "link_error_recovery": "link_error_recovery",
    "port_rcv_remote_physical_errors": "rcv_remote_physical_errors",
    "port_xmit_constraint_errors": "xmit_constraint_errors",
    "port_rcv_constraint_errors": "rcv_constraint_errors",
    "local_link_integrity_errors": "local_link_integrity_errors",
    "excessive_buffer_overrun_errors": "excessive_buffer_overrun_errors",
    "VL15_dropped": "vl15_dropped",
    "port_xmit_wait": "xmit_wait",
}
read_counters = attrgetter(*COUNTERS.values())

Files = Iterator[tuple[str, object]]


def format_guid(guid: int) -> str:
    return guid.to_bytes(GUID_SIZE).hex(":", 2)


def device_files(device: Device) -> Files:
    attributes = device.attributes
    yield "node_type", "1: CA"
    yield "node_desc", device.description
    yield "node_guid", format_guid(attributes.node_guid)
    yield "sys_image_guid", format_guid(attributes.sys_image_guid)
    yield "fw_ver", attributes.firmware
    yield "device/modalias", device.user_interface.modalias
    yield "device/numa_node", -1
    yield f"device/net/{NETDEV}/dev_port", 0
    yield from device.user_interface.sysfs.items()
    for port in range(1, attributes.phys_port_cnt + 1):
        yield from ((f"ports/{port}/{name}", value) for name, value in port_files(device, port))


def port_files(device: Device, number: int) -> Files:
    port, is_roce = device.query_port(number), device.protocol(number).is_roce
    yield "state", f"{port.state.value}: {port.state.name}"
    yield "phys_state", f"{port.phys_state.value}: {PHYSICAL_STATES[port.phys_state]}"
    yield "link_layer", "Ethernet" if is_roce else "InfiniBand"
    yield "rate", describe_rate(port.active_width, port.active_speed)
    yield "lid", hex(port.lid)
    yield "lid_mask_count", port.lmc
    yield "sm_lid", hex(port.sm_lid)
    yield "sm_sl", port.sm_sl
    yield "cap_mask", f"{port.port_cap_flags:#010x}"
    for index in range(port.pkey_tbl_len):
        yield f"pkeys/{index}", f"{device.query_pkey(number, index):#06x}"
    for index in range(port.gid_tbl_len):
        gid = device.query_gid(number, index)
        is_address = is_roce and gid != NO_GID
        yield f"gids/{index}", gid.hex(":", 2)
        yield f"gid_attrs/types/{index}", "RoCE v2" if is_address else "IB/RoCE v1"
        if is_address:
            yield f"gid_attrs/ndevs/{index}", NETDEV


def counter_files(ports: Mapping[int, Counters]) -> Files:
    for port, counters in ports.items():
        for name, counter in COUNTERS.items():
            yield f"ports/{port}/counters/{name}", getattr(counters, counter)


class Tree:
    """Writes only what has changed, and in place, so that a reader never finds a file missing or empty."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.texts: dict[str, str] = {}
        self.folders: set[str] = set()

    def prepare(self, name: str) -> str:
        path = f"{self.root}/{name}"
        folder = os.path.dirname(path)
        if folder not in self.folders:
            os.makedirs(folder, exist_ok=True)
            self.folders.add(folder)
        return path

    def update(self, folder: str, files: Files | Mapping[str, object]) -> None:
        for name, value in files.items() if isinstance(files, Mapping) else files:
            self.write(f"{folder}/{name}", f"{value}\n")

    def write(self, name: str, text: str) -> None:
        if self.texts.get(name) == text:
            return
        path = self.prepare(name)
        if name in self.texts:
            os.chmod(path, WRITABLE)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, READ_ONLY), "wb", 0) as file:
            file.truncate(file.write(text.encode()))
            os.chmod(file.fileno(), READ_ONLY)
        self.texts[name] = text

    def remove(self, name: str) -> None:
        path = self.root / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
        self.texts = {known: text for known, text in self.texts.items() if not known.startswith(f"{name}/")}
        self.folders.clear()

    def link(self, name: str, target: str) -> None:
        os.symlink(target, self.prepare(name))

    def add_device_node(self, name: str, number: int) -> None:
        with open(self.prepare(f"dev/infiniband/{name}"), "wb") as file:
            file.truncate(number)
            os.chmod(file.fileno(), DEVICE_STAND_IN)
