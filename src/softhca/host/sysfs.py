"""What a node shows in /sys, where libibverbs and the management tools look for devices.

As in Linux, an adapter has a folder under /sys/devices (see pci_bus.py). Each of its interfaces is a folder
below that, sorted by class, such as `infiniband/softhca0` and `infiniband_verbs/uverbs0`. An interface has a
link in /sys/class, and a link called `device` that leads back to its adapter.
"""

from operator import attrgetter

from softhca.host.hw_counters import hw_counters
from softhca.host.network.interfaces import Interface, NodeInterfaces
from softhca.host.tree import NO_VALUE, Files
from softhca.scheduler import MILLISECOND
from softhca.verbs import NO_GID, PhysicalState, describe_rate
from softhca.verbs.device import Device
from softhca.wire.headers import GUID_SIZE
from softhca.wire.roce import GidType

PHYSICAL_STATES = {
    PhysicalState.POLLING: "Polling",
    PhysicalState.DISABLED: "Disabled",
    PhysicalState.LINK_UP: "LinkUp",
}
COUNTER_INTERVAL = 100 * MILLISECOND  # While a fabric is busy, its counter files are written this often.
# The name of each counter's file, and the attribute that holds its value.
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


def format_guid(guid: int) -> str:
    return guid.to_bytes(GUID_SIZE).hex(":", 2)


def device_files(device: Device, interfaces: NodeInterfaces) -> Files:
    attributes = device.attributes
    yield "node_type", "1: CA"
    yield "node_desc", device.description
    yield "node_guid", format_guid(attributes.node_guid)
    yield "sys_image_guid", format_guid(attributes.sys_image_guid)
    yield "fw_ver", attributes.firmware
    yield from device.user_interface.sysfs.items()
    for port in range(1, attributes.phys_port_cnt + 1):
        files = port_files(device, port, interfaces.of_port(device, port))
        yield from ((f"ports/{port}/{name}", value) for name, value in files)


def port_files(device: Device, number: int, interface: Interface | None) -> Files:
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
        gid_type = "RoCE v2" if device.gid_type(number, index) is GidType.ROCE_V2 else "IB/RoCE v1"
        yield f"gids/{index}", gid.hex(":", 2)
        yield f"gid_attrs/types/{index}", NO_VALUE if gid == NO_GID else gid_type
        has_interface = is_roce and gid != NO_GID
        yield f"gid_attrs/ndevs/{index}", interface.name if interface and has_interface else NO_VALUE


def counter_files(device: Device) -> Files:
    for port, counters in device.port_counters.items():
        for name, counter in COUNTERS.items():
            yield f"ports/{port}/counters/{name}", getattr(counters, counter)
        for name, value in hw_counters(device, port).items():
            yield f"ports/{port}/hw_counters/{name}", value
        yield f"ports/{port}/hw_counters/lifespan", COUNTER_INTERVAL // MILLISECOND  # how old a value may be
