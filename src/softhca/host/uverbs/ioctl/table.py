"""The table of the methods that all adapters have, and what each handler is given."""

from collections.abc import Iterator

from softhca.host.device_file import Caller
from softhca.host.uverbs.pinning import Pinning
from softhca.host.uverbs.process import CallingProcess
from softhca.host.uverbs.resources import FileResources
from softhca.verbs.device import Memory
from softhca.verbs.errors import invalid
from softhca.verbs.methods import MethodCall, MethodTable, R
from softhca.verbs.user import UserCall
from softhca.wire.layout import U64_LIMIT

METHODS = MethodTable()


class IoctlCall(MethodCall):
    def __init__(self, resources: FileResources, caller: Caller) -> None:
        self.resources = resources
        self.caller = caller
        self.device = resources.device
        self.user = UserCall(CallingProcess(resources, caller), resources.context)
        self.pinning: Pinning | None = None

    def pin(self, address: int, length: int, writable: bool) -> Memory:
        if not length or address + length >= U64_LIMIT:
            raise invalid(f"{length} bytes at {address:#x} are no range of an address space")
        self.pinning = Pinning(self.resources, self.caller, address, length)
        self.user.process.check_memory(address, length, writable)
        return self.pinning.memory

    def objects_of(self, kind: type[R]) -> Iterator[R]:
        entries = reversed(self.resources.table_for(kind).entries.values())
        return (entry.resource for entry in entries if isinstance(entry.resource, kind))
