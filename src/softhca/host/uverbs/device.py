"""Commands on the device itself and its ports."""

from softhca.host.uverbs import abi
from softhca.host.uverbs.table import UverbsCall, command
from softhca.verbs import Speed
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.device import Device
from softhca.verbs.errors import invalid
from softhca.verbs.user import COMPLETION_VECTORS
from softhca.wire.headers import MTU_CODES

EXTENDED_ATTRIBUTES = (
    "timestamp_mask",
    "hca_core_clock",
    "max_cq_moderation_count",
    "max_cq_moderation_period",
    "max_dm_size",
)


@command(UverbsOpcode.GET_CONTEXT, abi.Nothing, abi.ContextResponse)
def open_device(call: UverbsCall, request: abi.Nothing, response: abi.ContextResponse) -> None:
    resources = call.resources
    resources.context = call.device.open_context(call.user)
    call.event_file = resources.async_file = resources.open_event_file(abi.AsyncEvent.SIZE)
    response.num_comp_vectors = COMPLETION_VECTORS


@command(UverbsOpcode.QUERY_DEVICE, abi.Nothing, abi.DeviceResponse)
def query_device(call: UverbsCall, request: object, response: abi.DeviceResponse) -> None:
    for name in abi.DeviceResponse.FIELDS:
        setattr(response, name, getattr(call.device.attributes, name))


@command(UverbsOpcode.QUERY_DEVICE_EX, abi.QueryDeviceEx, abi.DeviceResponseEx)
def query_device_ex(call: UverbsCall, request: abi.QueryDeviceEx, response: abi.DeviceResponseEx) -> None:
    if request.comp_mask:
        raise invalid(f"comp_mask is {request.comp_mask:#x}, expected 0")
    query_device(call, request, response)
    call.device.describe_to_provider(call.user)
    for name in EXTENDED_ATTRIBUTES:
        setattr(response, name, getattr(call.device.attributes, name))
    response.device_cap_flags_ex = response.device_cap_flags
    if call.device.attributes.has_on_demand_paging:
        response.odp_general = abi.ODP_EXPLICIT | abi.ODP_IMPLICIT
        response.odp_ud = abi.OdpOperation.SEND | abi.OdpOperation.RECEIVE | abi.OdpOperation.SRQ_RECEIVE
        response.odp_uc = response.odp_ud | abi.OdpOperation.WRITE
        response.odp_rc = sum(abi.OdpOperation)
        response.odp_xrc = 0 if call.device.xrc is None else response.odp_rc & ~abi.OdpOperation.RECEIVE


@command(UverbsOpcode.QUERY_PORT, abi.QueryPort, abi.PortResponse)
def query_port(call: UverbsCall, request: abi.QueryPort, response: abi.PortResponse) -> None:
    describe_port(call.device, request.port, response)


def describe_port(device: Device, number: int, response: abi.PortResponse) -> None:
    port, protocol = device.query_port(number), device.protocol(number)
    coded = {
        "max_mtu": MTU_CODES[port.max_mtu],
        "active_mtu": MTU_CODES[port.active_mtu],
        # The field has eight bits, too few for speeds above NDR. Linux reports NDR for those too.
        "active_speed": min(port.active_speed, Speed.NDR),
        "active_speed_ex": port.active_speed,
        "link_layer": abi.LINK_LAYER_ETHERNET if protocol.is_roce else abi.LINK_LAYER_INFINIBAND,
        "needs_grh": protocol.needs_grh,
    }
    values = vars(port) | coded
    for name in response.FIELDS:
        setattr(response, name, values[name])
