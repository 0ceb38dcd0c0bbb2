"""Stands between the shim and the daemon's sessions: it takes the shim's notes, and passes on the rest."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.host.connection import Session
from softhca.host.node import Host
from softhca.host.open_device import DeviceSession, OpenDevice
from softhca.host.process import Process, parse_memory_request
from softhca.host.protocol import Change, RequestKind, ShimReply, ShimRequest, StepKind, wrong_version
from softhca.host.uverbs.file import VerbsFile
from softhca.native import allocate
from softhca.sanitizer.devices import WatchedDevice
from softhca.sanitizer.log import FindingLog, ProgramId
from softhca.sanitizer.mailbox import Mailbox
from softhca.sanitizer.memory import RegionKeys, Span
from softhca.sanitizer.notes import COMMAND_START, Note, NoteKind, parse_note
from softhca.sanitizer.peers import End
from softhca.sanitizer.stacks import Stack, StackReader
from softhca.scheduler import TaskQueue
from softhca.transport.hca import Hca
from softhca.verbs.device import Device

NOTES = (RequestKind.NOTE, RequestKind.AWAITED_NOTE)
HEAP_RESERVE = 16 << 20
HARMLESS_CHANGES = (Change.PROTECT, Change.REMAP)


class WatchedSession(Session):
    def __init__(self, inner: Session) -> None:
        self.inner = inner

    def task_queue(self) -> TaskQueue | None:
        return self.inner.task_queue()

    def take_steps(self) -> bytes:
        return self.inner.take_steps()

    def close(self) -> None:
        self.inner.close()


class WatchedProcess(WatchedSession):
    def __init__(self, process: Process, node: str) -> None:
        super().__init__(process)
        self.program = ProgramId(node, process.pid)
        self.stacks = StackReader(process.memory)
        self.devices: set[WatchedDevice] = set()
        self.unmapping: Stack | None = None
        """Where the program makes the call that is taking pages away."""

    def serve(self, request: ShimRequest, reply: ShimReply) -> None:
        if request.kind in NOTES:
            self.take_note(request.value, request.parse(Note))
            return
        if request.kind in (RequestKind.BEGIN_MOVE, RequestKind.BEGIN_LOSS) and self.unmapping is not None:
            pages, change = parse_memory_request(request)
            if change not in HARMLESS_CHANGES:
                self.on_freeing(Span(pages.start, pages.end), self.unmapping, loses_pages=True)
        elif request.kind == RequestKind.AWAIT_SENT:
            for device in self.devices:
                device.holds.release_all()
        self.inner.serve(request, reply)

    def take_note(self, kind: int, note: Note) -> None:
        match kind:
            case NoteKind.FREES:
                span = Span(note.address, note.address + note.length)
                self.on_freeing(span, self.stacks.read(note), loses_pages=False)
            case NoteKind.UNMAPS:
                self.unmapping = self.stacks.read(note)
            case NoteKind.REPLACES:
                self.unmapping = None
            case _:
                raise wrong_version()

    def on_freeing(self, span: Span, stack: Stack, loses_pages: bool) -> None:
        for device in self.devices:
            device.on_freeing(self.program.pid, span, stack, loses_pages)


class WatchedDeviceSession(WatchedSession):
    def __init__(self, inner: DeviceSession, process: WatchedProcess, device: WatchedDevice) -> None:
        super().__init__(inner)
        self.process = process
        self.device = device
        self.command: Stack = ()
        """Where the program gives its next command."""
        self.mailbox: Mailbox | None = None
        process.devices.add(device)

    def serve(self, request: ShimRequest, reply: ShimReply) -> None:
        if request.kind in NOTES:
            self.serve_note(request)
        elif request.kind in (RequestKind.WRITE, RequestKind.IOCTL):
            command = request.data.ljust(COMMAND_START, b"\0") if request.kind == RequestKind.WRITE else b""
            with self.device.serving(command, self.process.program, self.command):
                self.inner.serve(request, reply)
        else:
            self.inner.serve(request, reply)

    def serve_note(self, request: ShimRequest) -> None:
        """The mailbox of an open device goes to the first process that waits for the answer to a note."""
        if request.value != NoteKind.IN_MAILBOX:
            self.take_note(request.value, request.data)
            if request.kind == RequestKind.AWAITED_NOTE and not self.device.has_mailbox:
                self.device.has_mailbox = True
                self.mailbox = Mailbox(self.device.resources, Note.parse(request.data).pid, self.take_note)
        elif self.mailbox is not None:
            self.mailbox.answer()
            self.mailbox.start_polling()

    def take_note(self, kind: int, data: bytes) -> None:
        note, buffers = parse_note(data)
        device, holds = self.device, self.device.holds
        match kind:
            case NoteKind.SENDS:
                device.on_sends(note, self.process.stacks.read(note))
            case NoteKind.RECEIVES:
                device.on_receives(buffers, self.process.program, self.process.stacks.read(note))
            case NoteKind.FOUND_NOTHING:
                holds.on_empty_poll()
            case NoteKind.POLLS:
                holds.on_poll(note.handle)
            case NoteKind.SLEEPS:
                holds.on_sleep()
            case NoteKind.COMMAND:
                self.command = self.process.stacks.read(note)
                device.before_command(note.command, self.command)
            case NoteKind.METHOD:
                self.command = self.process.stacks.read(note)
                device.before_method(note.command)
            case NoteKind.CLOSES:
                holds.release_all()
            case _:
                raise wrong_version()

    def close(self) -> None:
        self.process.devices.discard(self.device)
        if self.mailbox is not None:
            self.mailbox.close()
        super().close()


class Sanitizer:
    def __init__(self, log: FindingLog, find_adapter: Callable[[str, str], ChannelAdapter]) -> None:
        """`find_adapter` takes the names of a node and of its device."""
        self.log = log
        self.find_adapter = find_adapter
        self.processes: dict[Process, WatchedProcess] = {}
        self.devices: dict[OpenDevice, WatchedDevice] = {}
        self.keys: WeakKeyDictionary[Device, RegionKeys] = WeakKeyDictionary()
        self.ends: dict[int, list[End]] = {}
        # Copies of buffers come and go by the megabyte. Once glibc has freed a block this large, it keeps
        # twice as much memory, and does not return it to the system after each batch.
        allocate(HEAP_RESERVE)

    def wrap_session(self, session: Session, host: Host, reply: ShimReply) -> Session:
        if isinstance(session, Process):
            reply.add(StepKind.SANITIZE, 0)
            session.resources.callback(self.processes.pop, session)
            self.processes[session] = WatchedProcess(session, host.name)
            return self.processes[session]
        if not isinstance(session, DeviceSession) or not isinstance(session.file, VerbsFile):
            return session
        process, opened = self.processes[session.process], session.device
        if opened not in self.devices:
            resources = session.file.resources
            hca = self.find_adapter(host.name, resources.device.name).inbox
            assert isinstance(hca, Hca), "a device is registered only while its driver runs the adapter"
            keys = self.keys.setdefault(resources.device, RegionKeys(self.log))
            self.devices[opened] = WatchedDevice(resources, hca, self.log, keys, self.ends, process.program)
            opened.on_release.append(partial(self.release, opened))
        return WatchedDeviceSession(session, process, self.devices[opened])

    def release(self, opened: OpenDevice) -> None:
        self.devices.pop(opened).close()
