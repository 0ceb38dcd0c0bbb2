"""Finds the method that an ioctl names, runs its handler, and gives the program what that has made."""

from collections.abc import Callable
from errno import EINVAL, EPROTONOSUPPORT
from mmap import PAGESIZE

from softhca.host.device_file import Caller
from softhca.host.events import EventFile
from softhca.host.protocol import IoctlRequest
from softhca.host.uverbs.ioctl import device, memory  # noqa: F401 (they fill METHODS)
from softhca.host.uverbs.ioctl.abi import DeviceMethod, IoctlAttribute, IoctlHeader
from softhca.host.uverbs.ioctl.attributes import AttributeList
from softhca.host.uverbs.ioctl.channels import ChannelFile
from softhca.host.uverbs.ioctl.table import METHODS, IoctlCall
from softhca.host.uverbs.resources import FileResources
from softhca.support.shortages import cause_of
from softhca.verbs.errors import RoutineRefusal, VerbError, invalid
from softhca.verbs.methods import EventChannel, NewChannel, NewHandle, ObjectType, VerbsMethod
from softhca.verbs.objects import Resource


def execute_method(resources: FileResources, caller: Caller, request: IoctlRequest) -> None:
    header = IoctlHeader.parse(request.argument)
    method = find_method(resources, header)
    call = IoctlCall(resources, caller)
    try:
        opens = (header.object_type, header.method) == (ObjectType.DEVICE, DeviceMethod.GET_CONTEXT)
        if (resources.context is None) != opens:
            raise invalid("a device takes GET_CONTEXT once, before any other method")
        attributes = AttributeList(call, request.address + IoctlHeader.SIZE, header.attribute_count)
        run_method(call, method, attributes)
    except RoutineRefusal:
        raise
    except VerbError as error:
        subject = "" if call.subject is None else f"{call.subject}: "
        resources.explain(f"{subject}{method.name} failed: {error}")
        raise RoutineRefusal(error.errno, "it has been explained") from None


def find_method(resources: FileResources, header: IoctlHeader) -> VerbsMethod:
    count = header.attribute_count
    if header.length > PAGESIZE or header.length != IoctlHeader.SIZE + count * IoctlAttribute.SIZE:
        raise invalid(f"an ioctl of {header.length} bytes cannot have {count} attributes")
    if header.reserved or header.reserved_too:
        raise RoutineRefusal(EPROTONOSUPPORT, "the header is of a later ABI")
    if header.driver_id != (own_id := resources.device.user_interface.driver_id):
        raise invalid(f"an ioctl has the driver id {header.driver_id}, expected {own_id}")
    ids = header.object_type, header.method
    method = METHODS.get(ids) or resources.device.find_method(*ids)
    if method is None and resources.device.has_relaxed_ordering:
        from softhca.host.uverbs.ioctl.context import OPENING_METHODS  # Few fabrics need them.

        method = OPENING_METHODS.get(ids)
    if method is None:
        raise RoutineRefusal(EPROTONOSUPPORT, "the method is unknown, so libibverbs writes a command")
    return method


def run_method(call: IoctlCall, method: VerbsMethod, attributes: AttributeList) -> None:
    arguments = attributes.arguments_for(method)
    if method.handler is None:
        assert method.result is not None
        destroy(call.resources, attributes[method.result.number].data)
        return
    if method.result is not None:
        del arguments[method.attributes[method.result.number][0]]
    try:
        made = method.handler(call, **arguments)
        if isinstance(method.result, NewHandle):
            hand_out_object(call, attributes, method.result, made)
        elif isinstance(method.result, NewChannel):
            hand_out_channel(call, attributes, method.result, made)
        else:
            attributes.write_back()
    except OSError as error:
        raise VerbError(error.errno or EINVAL, f"in the fabric's daemon, {cause_of(error)}") from None
    except VerbError:
        attributes.write_back()
        raise


def destroy(resources: FileResources, handle: int) -> None:
    resource = resources.everything[handle].resource
    resources.table_for(resource).destroy(handle)
    resources.forget_pages(resource)


def hand_out_object(call: IoctlCall, attributes: AttributeList, result: NewHandle, made: Resource) -> None:
    handle = attributes[result.number].data = call.resources.table_for(made).add(made).handle
    if call.pinning is not None:
        call.pinning.give_to(made)
    try:
        attributes.write_back()
    except VerbError:
        destroy(call.resources, handle)
        raise


def hand_out_channel(
    call: IoctlCall,
    attributes: AttributeList,
    result: NewChannel,
    channel: EventChannel | Callable[[], EventFile],
) -> None:
    """The file is opened last, so that a failure leaves no descriptor behind."""
    attributes[result.number].data = 0  # The shim fills in only the low half.
    attributes.write_back()
    file = ChannelFile(call.resources, channel) if isinstance(channel, EventChannel) else channel()
    call.caller.install(file, file.reader, attributes.address_of_data(result.number))
