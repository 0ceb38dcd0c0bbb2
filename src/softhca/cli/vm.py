"""`softhca vm`: runs QEMU, and passes on the streams and the exit status of the guest's command."""

import errno
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Set
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple, TypeVar

from softhca.api.client import Fabric
from softhca.api.environment import FABRIC_VARIABLE, find_tool, tools_path, without_node
from softhca.api.options import Options, parse_size
from softhca.api.scripts import SHELL
from softhca.cli.programs import CannotRun, is_static, print_message
from softhca.cli.supervisor import ENDING_SIGNALS, KILLED_BY_SIGNAL, Supervisor
from softhca.host.addresses import PORT_NETWORK
from softhca.native import create_memfd
from softhca.support.errors import FabricError
from softhca.vm import debian, qemu
from softhca.vm.initramfs import Job, pack
from softhca.vm.programs import Kernel, find_busybox, find_qemu

T = TypeVar("T")

STDIN, STDOUT, STDERR = STREAMS = range(3)
CHANNELS = ("stdin", "stdout", "stderr", "status")
CHUNK = 1 << 16
PANIC = "Kernel panic"
EXEC_ERRORS = {"ENOENT": errno.ENOENT, "EACCES": errno.EACCES}


class VmOptions(NamedTuple):
    command: tuple[str, ...]
    node: str | None
    qemu: str | None
    kernel: Path | None
    append: str
    memory: str
    cpus: int
    emulate: bool
    fetch: bool
    socket: Path | None

    @property
    def memory_bytes(self) -> int:
        return parse_size(self.memory) or 0

    def check(self) -> None:
        if self.socket is not None and self.command:
            raise FabricError("--socket only serves the card, so it takes no command")
        if self.memory_bytes < qemu.LEAST_MEMORY:
            least = qemu.LEAST_MEMORY // qemu.MEBIBYTE
            raise FabricError(f"--memory is {self.memory!r}, expected a size like 2G, of at least {least}M")
        if not 1 <= self.cpus <= qemu.MOST_CPUS:
            raise FabricError(f"--cpus is {self.cpus}, expected 1 to {qemu.MOST_CPUS}")


def run_vm(vm_options: VmOptions, options: dict[str, Any]) -> int:
    vm_options.check()
    if vm_options.fetch:
        debian.fetch(print_message)
        if not vm_options.command and vm_options.socket is None:
            return 0
    guest = None if vm_options.socket else Guest(vm_options)
    asked = Options(**options)
    defaults: dict[str, Any] = {} if asked.is_roce else {"adapter": "infinihost"}
    with fabric_to_join(asked, options.keys()) or Fabric(**defaults | options) as fabric:
        loan = fabric.lend_cards(vm_options.node, asked.adapters[0] if len(asked.adapters) == 1 else None)
        return serve(vm_options, loan) if guest is None else guest.run(fabric, loan)


def fabric_to_join(asked: Options, given: Set[str]) -> Fabric | None:
    """One kind of adapter describes only the guest, and so does a link layer that the current fabric has."""
    if len(asked.adapters) > 1 or given - {"quiet", "adapter", "link"} or not (current := Fabric.current()):
        return None
    if "link" in given:
        node = current.status(counters=False)["nodes"][0]
        return current if node["devices"][0]["ports"][0]["link"] == asked.link else None
    return current


def device_arguments(vm_options: VmOptions, loan: dict[str, Any], sockets: list[str]) -> list[str]:
    if loan["ethernet"]:
        return qemu.ethernet_arguments(sockets, loan["ethernet"], vm_options.memory_bytes)
    return qemu.card_arguments(sockets, vm_options.memory_bytes)


def serve(vm_options: VmOptions, loan: dict[str, Any]) -> int:
    """Links the chosen path to the card's socket until a signal comes. Further cards get a number."""
    assert vm_options.socket is not None
    names = [f"{vm_options.socket.absolute()}{number or ''}" for number in range(len(loan["sockets"]))]
    links = dict(zip(names, loan["sockets"], strict=True))
    if loan["ethernet"]:
        links |= {link + qemu.CARRIER_SUFFIX: target + qemu.CARRIER_SUFFIX for link, target in links.items()}
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    with ExitStack() as stack:
        for link, target in links.items():
            try:
                os.symlink(target, link)
            except OSError as error:
                raise FabricError(f"cannot make the socket {link!r}: {error.strerror}") from None
            stack.callback(Path(link).unlink, missing_ok=True)
        print(shlex.join(device_arguments(vm_options, loan, names)), flush=True)
        return KILLED_BY_SIGNAL + signal.sigwait(ENDING_SIGNALS)


def when_ready(descriptor: int, event: int, call: Callable[[], T]) -> T:
    """Makes a call as if it blocked. Any process that shares a stream can have made that non-blocking."""
    while True:
        with suppress(BlockingIOError):
            return call()
        poller = select.poll()
        poller.register(descriptor, event)
        poller.poll()


def copy(source: int, target: int, end: Callable[[], None]) -> None:
    with suppress(OSError):
        while data := when_ready(source, select.POLLIN, partial(os.read, source, CHUNK)):
            while data:
                data = data[when_ready(target, select.POLLOUT, partial(os.write, target, data)) :]
    with suppress(OSError):
        end()


def reason_for_stop(log: str) -> str:
    """Returns the last line that QEMU or the guest's scripts printed, or else the kernel's panic message."""
    before, panic, cause = log.partition(PANIC)
    lines = [line for line in before.splitlines() if line and not line.startswith("[")]
    reason = lines[-1] if lines else panic + cause.partition("\n")[0]
    return repr(reason.strip()) if reason else "it gave no reason"


class Guest:
    def __init__(self, vm_options: VmOptions) -> None:
        self.vm_options = vm_options
        self.command = vm_options.command or [os.environ.get("SHELL") or SHELL]
        self.qemu, self.kernel, self.busybox = (
            find_qemu(vm_options.qemu),
            Kernel(vm_options.kernel),
            find_busybox(),
        )
        if not is_static(str(self.busybox)):
            raise FabricError(f"{self.busybox} is not static: sudo apt-get install busybox-static")
        self.has_terminal = all(map(os.isatty, STREAMS)) and os.tcgetpgrp(STDIN) == os.getpgrp()

    def job(self, loan: dict[str, Any]) -> Job:
        environment = without_node(os.environ)
        environment.pop(FABRIC_VARIABLE, None)
        environment["PATH"] = tools_path(environment)
        terminal = os.get_terminal_size(STDIN) if self.has_terminal else None
        if loan["ethernet"] and not find_tool("rdma"):
            raise FabricError("a guest on RoCE needs the program `rdma`: sudo apt-get install iproute2")
        addresses = [one["address"] for one in loan["ethernet"]] or [loan["address"]]
        return Job(
            loan["name"],
            [f"{address}/{PORT_NETWORK.prefixlen}" for address in addresses],
            bool(loan["ethernet"]),
            self.command,
            os.getcwd(),
            environment,
            loan["is_managed"],
            terminal,
        )

    def run(self, fabric: Fabric, loan: dict[str, Any]) -> int:
        with ExitStack() as stack:
            initramfs, log = (
                stack.enter_context(open(create_memfd(name), "a+b", 0)) for name in ("initramfs", "log")
            )
            initramfs.write(pack(self.job(loan), self.kernel, self.busybox))
            pairs = {name: socket.socketpair() for name in CHANNELS}
            ours = {name: stack.enter_context(pair[0]) for name, pair in pairs.items()}
            theirs = {name: pair[1].detach() for name, pair in pairs.items()}
            command = [
                *self.qemu,
                *qemu.machine_arguments(not self.vm_options.emulate, self.vm_options.cpus),
                *device_arguments(self.vm_options, loan, [Path(path).name for path in loan["sockets"]]),
                *qemu.linux_arguments(self.kernel.image, initramfs.fileno(), self.vm_options.append),
                *qemu.channel_arguments(theirs, log.fileno(), self.has_terminal),
            ]
            supervisor = stack.enter_context(Supervisor(fabric))
            supervisor.spawn(
                command,
                cwd=fabric.folder,  # The sockets have relative names, since a whole path may be too long.
                env=without_node(os.environ),
                stdin=None if self.has_terminal else subprocess.DEVNULL,
                stderr=log,
                pass_fds=[initramfs.fileno(), log.fileno(), *theirs.values()],
            )
            for descriptor in theirs.values():
                os.close(descriptor)
            outputs = self.connect_streams(ours)
            supervisor.finish()
            for thread in outputs:
                thread.join()
            if status := ours["status"].recv(CHUNK).strip():
                return self.exit_status(status.decode(errors="replace"))
            if supervisor.interruption is not None:
                return KILLED_BY_SIGNAL + supervisor.interruption
            log.seek(0)
            raise FabricError(
                f"the guest stopped early: {reason_for_stop(log.read().decode(errors='replace'))}"
            )

    def exit_status(self, report: str) -> int:
        """run.sh reports the command's status, or the name of the error for which it cannot be run."""
        if (number := EXEC_ERRORS.get(report)) is not None:
            raise CannotRun(self.command[0], OSError(number, os.strerror(number)))
        if not report.isdecimal():
            raise FabricError(f"the guest reported {report!r} as its exit status")
        return int(report)

    def connect_streams(self, channels: dict[str, socket.socket]) -> list[Thread]:
        """Returns the threads that copy the output."""
        # After a full shutdown QEMU would drop the input that it has not read yet.
        end_input = partial(channels["stdin"].shutdown, socket.SHUT_WR)
        if sys.stdin is None or os.isatty(STDIN):
            end_input()
        else:
            Thread(target=copy, args=(STDIN, channels["stdin"].fileno(), end_input), daemon=True).start()
        outputs = [
            Thread(target=copy, args=(channels[name].fileno(), stream, channels[name].close))
            for name, stream in (("stdout", STDOUT), ("stderr", STDERR))
        ]
        for thread in outputs:
            thread.start()
        return outputs
