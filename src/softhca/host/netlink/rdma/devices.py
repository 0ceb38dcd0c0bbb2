"""The answers about devices, their ports, and the settings of the node's whole RDMA stack."""

from softhca.host.netlink.dispatch import NetlinkRequest
from softhca.host.netlink.messages import NetlinkMessage
from softhca.host.netlink.rdma import abi
from softhca.host.netlink.rdma.abi import NldevCommand
from softhca.host.netlink.rdma.request import NldevRequest, identify
from softhca.host.node import Host
from softhca.verbs.device import Device
from softhca.wire.headers import GUID_SIZE

CHANNEL_ADAPTER = 1  # The type of node that an adapter is, as opposed to a switch or a router.


def describe_device(device: Device) -> NetlinkMessage:
    attributes = device.attributes
    parts = [
        identify(device),
        abi.PORT_INDEX(attributes.phys_port_cnt),
        abi.CAP_FLAGS(attributes.device_cap_flags),
        abi.FW_VERSION(attributes.firmware),
        abi.NODE_GUID(attributes.node_guid),
        abi.SYS_IMAGE_GUID(attributes.sys_image_guid),
        abi.DEV_NODE_TYPE(CHANNEL_ADAPTER),
        abi.DEV_DIM(False),
        abi.DEV_PROTOCOL("roce" if device.protocol(1).is_roce else "ib"),
    ]
    return NetlinkMessage(NldevCommand.GET, b"".join(parts))


def get_device(request: NetlinkRequest) -> NetlinkMessage:
    return describe_device(NldevRequest(request).device())


def dump_devices(request: NetlinkRequest) -> list[NetlinkMessage]:
    return [describe_device(device) for device in request.host.devices.values()]


def describe_port(host: Host, device: Device, number: int) -> bytes:
    """An InfiniBand port has addresses of its own. A RoCE port has those of its network interface."""
    port = device.query_port(number)
    parts = [identify(device), abi.PORT_INDEX(number)]
    if device.protocol(number).is_roce:
        if (interface := host.interfaces.of_port(device, number)) is not None:
            parts += [abi.NDEV_INDEX(interface.index), abi.NDEV_NAME(interface.name)]
    else:
        prefix = int.from_bytes(device.query_gid(number, 0)[:-GUID_SIZE])
        parts += [abi.CAP_FLAGS(port.port_cap_flags), abi.SUBNET_PREFIX(prefix)]
        parts += [abi.LID(port.lid), abi.SM_LID(port.sm_lid), abi.LMC(port.lmc)]
    return b"".join([*parts, abi.PORT_STATE(port.state), abi.PORT_PHYS_STATE(port.phys_state)])


def get_port(request: NetlinkRequest) -> NetlinkMessage:
    """Linux gives this answer the kind GET, although in a dump it has the kind PORT_GET."""
    asked = NldevRequest(request)
    return NetlinkMessage(NldevCommand.GET, describe_port(request.host, asked.device(), asked.port()))


def dump_ports(request: NetlinkRequest) -> list[NetlinkMessage]:
    device = NldevRequest(request).device()
    numbers = range(1, device.attributes.phys_port_cnt + 1)
    return [NetlinkMessage(request.kind, describe_port(request.host, device, number)) for number in numbers]


def get_system(request: NetlinkRequest) -> NetlinkMessage:
    parts = [
        abi.NETNS_MODE(True),  # A program sees the devices from any network namespace.
        abi.PRIVILEGED_QKEY_MODE(False),  # A controlled queue key needs CAP_NET_RAW.
        abi.MONITOR_MODE(False),  # No events are sent.
        # A region stays in the memory of the process that has registered it, whichever process writes to its
        # pages after a fork. So a program need not call ibv_fork_init.
        abi.COPY_ON_FORK(True),
    ]
    return NetlinkMessage(request.kind, b"".join(parts))
