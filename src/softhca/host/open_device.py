"""A device file that a program has opened, and the shim's connections to it.

As in Linux, the file stays open until the last descriptor for it is closed, and a forked child has its own
copies of the descriptors. Before its first call a child makes a connection of its own, and names the open
file by its token. So the daemon always knows which process asks, and whose memory a new region is in.
"""

from collections.abc import Callable
from errno import ENOTTY, errorcode
from typing import NamedTuple

from softhca.host.connection import Session, ShimConnection
from softhca.host.device_file import Caller, DeviceFile
from softhca.host.process import Process
from softhca.host.protocol import IoctlRequest, RequestKind, ShimReply, ShimRequest, StepKind, wrong_version
from softhca.native import Buffer
from softhca.scheduler import TaskQueue
from softhca.verbs.device import Device
from softhca.verbs.errors import RoutineRefusal, VerbError


class DeviceNode(NamedTuple):
    """An entry of /dev/infiniband."""

    device: Device | None
    """The adapter that it belongs to. rdma_cm belongs to none."""
    open: Callable[[Caller], DeviceFile]


class OpenDevice:
    """The result of one `open`, which Linux calls an open file description."""

    def __init__(
        self, node: DeviceNode, process: Process, reply: ShimReply, explain: Callable[[str], None]
    ) -> None:
        self.device = node.device
        self.explain = explain
        self.pid = process.pid
        """The process that has used the file last."""
        self.connections: dict[ShimConnection, Process] = {}
        self.installed: dict[int, DeviceFile] = {}
        self.on_release: list[Callable[[], object]] = []
        self.file = node.open(self.new_caller(process, reply))

    def new_caller(self, process: Process, reply: ShimReply) -> Caller:
        return Caller(process, reply, self.installed, self.is_in_use)

    def is_in_use(self) -> bool:
        return not all(connection.has_hung_up() for connection in self.connections)

    def close(self) -> None:
        """Takes the file away from all processes that have it."""
        for connection in list(self.connections):
            connection.close()

    def release(self) -> None:
        for callback in self.on_release:
            callback()
        self.file.close()


class DeviceSession(Session):
    """Serves one process's calls on an open device file, of whatever kind."""

    def __init__(
        self, connection: ShimConnection, device: OpenDevice, process: Process, descriptors: list[int]
    ) -> None:
        self.connection = connection
        self.device = device
        self.file = device.file
        self.process = process
        self.caller = device.new_caller(process, ShimReply())
        self.file.admit(self.caller, descriptors)
        device.connections[connection] = process
        process.device_connections.add(connection)

    def task_queue(self) -> TaskQueue | None:
        return self.file.task_queue()

    def serve(self, request: ShimRequest, reply: ShimReply) -> None:
        self.device.pid = self.process.pid
        self.caller.reply = reply
        match request.kind:
            case RequestKind.WRITE | RequestKind.SHARED_WRITE:
                self.caller.can_pause = request.kind == RequestKind.SHARED_WRITE
                self.caller.populated = request.value
                data = Buffer(len(request.data))
                data.write(0, request.data)
                self.file.write(self.caller, data)
            case RequestKind.IOCTL:
                self.caller.populated = request.value
                self.ioctl(request.parse(IoctlRequest), reply)
            case RequestKind.INSTALLED:
                self.caller.on_installed(request.value)
            case RequestKind.DRAIN:
                pass  # The shim waits for room in the doorbell ring, which `task_queue` has emptied already.
            case _:
                raise wrong_version()

    def ioctl(self, call: IoctlRequest, reply: ShimReply) -> None:
        self.file.drain()
        try:
            reply.add(StepKind.COPY, call.address, self.file.ioctl(self.caller, call))
        except RoutineRefusal:
            raise
        except VerbError as error:
            if error.errno != ENOTTY:  # Libraries try an ioctl in order to learn whether it exists.
                self.device.explain(f"process {self.process.pid}: {errorcode[error.errno]}: {error}")
            raise

    def take_steps(self) -> bytes:
        own = self.caller.unconditional.steps
        steps = self.process.take_steps() + own
        own.clear()
        return steps

    def close(self) -> None:
        self.file.dismiss(self.caller)
        self.process.device_connections.remove(self.connection)
        del self.device.connections[self.connection]
        if not self.device.connections:
            self.device.release()
