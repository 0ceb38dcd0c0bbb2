"""Reads a method's attributes from the program's memory, checks them, and writes the outputs back."""

from errno import EBADF, EFAULT, ENOTTY, EPROTONOSUPPORT

from softhca.host.uverbs.ioctl.abi import INLINE_SIZE, MANDATORY, VALID_OUTPUT, IoctlAttribute
from softhca.host.uverbs.ioctl.channels import ChannelFile
from softhca.host.uverbs.ioctl.table import IoctlCall
from softhca.host.uverbs.resources import wrong_handle
from softhca.native import Buffer
from softhca.verbs.errors import RoutineRefusal, VerbError, check_range, invalid
from softhca.verbs.methods import (
    BytesIn,
    BytesOut,
    ChannelIn,
    EventChannel,
    FlagsIn,
    HandleIn,
    MethodAttribute,
    Output,
    SizedAttribute,
    VerbsMethod,
)


class AttributeList:
    """The attributes of one call, which lie at `address` in the program."""

    def __init__(self, call: IoctlCall, address: int, count: int) -> None:
        self.call = call
        self.address = address
        self.buffer = self.read(address, count * IoctlAttribute.SIZE)
        self.offsets: dict[int, int] = {}
        """Where each attribute that the method knows lies in `buffer`, by its id."""
        self.outputs: list[tuple[IoctlAttribute, Output]] = []

    def copy(self, buffer: Buffer, address: int, write: bool) -> None:
        memory = self.call.caller.process.memory
        if not buffer.size or memory.space.copy(buffer, address, write) == buffer.size:
            return
        try:
            memory.check_reachable()
        except VerbError:
            # libibverbs then uses only the `write` ABI, whose commands need no access to the program.
            raise RoutineRefusal(ENOTTY, "the program's memory is out of reach") from None
        raise VerbError(
            EFAULT, f"{buffer.size} bytes at {address:#x} cannot be {'written' if write else 'read'}"
        )

    def read(self, address: int, length: int) -> Buffer:
        buffer = Buffer(length)
        self.copy(buffer, address, False)
        return buffer

    def __getitem__(self, number: int) -> IoctlAttribute:
        return IoctlAttribute.at(self.buffer, self.offsets[number])

    def address_of_data(self, number: int) -> int:
        return self.address + self.offsets[number] + IoctlAttribute.data.offset

    def arguments_for(self, method: VerbsMethod) -> dict[str, object]:
        """An attribute that the method does not know is ignored, unless the program calls it mandatory."""
        arguments: dict[str, object] = {}
        for offset in range(0, self.buffer.size, IoctlAttribute.SIZE):
            given = IoctlAttribute.at(self.buffer, offset)
            if given.number not in method.attributes:
                if given.flags & MANDATORY:
                    raise RoutineRefusal(EPROTONOSUPPORT, f"attribute {given.number:#x} is unknown")
                continue
            name, declared = method.attributes[given.number]
            if given.number in self.offsets:
                raise invalid(f"the attribute {name} is given twice")
            self.offsets[given.number] = offset
            arguments[name] = self.convert(name, declared, given)
        for name, declared in method.attributes.values():
            if name not in arguments and not declared.is_optional:
                raise invalid(f"the attribute {name} is missing")
            arguments.setdefault(name, None)
        return arguments

    def convert(self, name: str, declared: MethodAttribute, given: IoctlAttribute) -> object:
        check_range(f"the reserved field of {name}", given.reserved, 0, 0)
        if isinstance(declared, SizedAttribute):
            check_range(f"the size of {name}", given.length, declared.shortest, declared.longest)
            return self.convert_sized(name, declared, given)
        check_range(f"the size of {name}", given.length, 0, 0)
        if isinstance(declared, HandleIn):
            return self.find_object(given.data, declared.kind)
        return self.find_channel(given.data) if isinstance(declared, ChannelIn) else None

    def convert_sized(self, name: str, declared: SizedAttribute, given: IoctlAttribute) -> object:
        if isinstance(declared, BytesOut):
            self.outputs.append((given, output := Output(given.length)))
            return output
        if given.length <= INLINE_SIZE:
            data = given.read(IoctlAttribute.data.offset, given.length)
        else:
            data = self.read(given.data, given.length).read(0, given.length)
        if isinstance(declared, BytesIn):
            return data
        number = int.from_bytes(data, "little")
        if isinstance(declared, FlagsIn):
            if given.length not in (declared.shortest, declared.longest):
                raise invalid(f"the size of {name} is {given.length}, expected 4 or 8")
            if unknown := number & ~declared.allowed:
                raise invalid(f"the bits {unknown:#x} of {name} are unknown")
        return number

    def find_object(self, handle: int, kind: type) -> object:
        everything = self.call.resources.everything
        if handle in everything and isinstance(resource := everything[handle].resource, kind):
            return resource
        raise wrong_handle(everything, handle, getattr(kind, "KIND", "verbs object"))

    def find_channel(self, descriptor: int) -> EventChannel:
        file = self.call.caller.files.get(descriptor)
        if not isinstance(file, ChannelFile) or not file.is_open:
            raise VerbError(EBADF, f"descriptor {descriptor} is no event channel of this context")
        return file.channel

    def write_back(self) -> None:
        """Stores the outputs, and then the attributes, which say which outputs are valid."""
        for given, output in self.outputs:
            if output.data is not None:
                buffer = Buffer(len(output.data))
                buffer.write(0, output.data)
                self.copy(buffer, given.data, True)
                given.flags |= VALID_OUTPUT
        self.copy(self.buffer, self.address, True)
