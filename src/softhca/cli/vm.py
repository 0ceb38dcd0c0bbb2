"""`softhca vm`: runs QEMU, and passes on the streams and the exit status of the guest's command."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

from softhca.api.client import Fabric
from softhca.api.environment import FABRIC_VARIABLE, tools_path, without_node
from softhca.api.options import Options
from softhca.cli.programs import is_static, print_message
from softhca.cli.supervisor import ENDING_SIGNALS, KILLED_BY_SIGNAL, Supervisor
from softhca.native import create_memfd
from softhca.support.errors import FabricError
from softhca.vm import debian, qemu
from softhca.vm.initramfs import Job, pack
from softhca.vm.programs import Kernel, find_busybox, find_qemu

STDIN, STDOUT, STDERR = STREAMS = range(3)
CHANNELS = ("stdin", "stdout", "stderr", "status")
PREFIX_LENGTH = 15
CHUNK = 1 << 16
PANIC = "Kernel panic"


class VmOptions(NamedTuple):
    command: tuple[str, ...]
    node: str | None
    qemu: str | None
    kernel: Path | None
    append: str
    emulate: bool
    fetch: bool
    socket: Path | None


def run_vm(vm_options: VmOptions, options: dict[str, Any]) -> int:
    if vm_options.socket is not None and vm_options.command:
        raise FabricError("--socket only serves the card, so it takes no command")
    if vm_options.fetch:
        debian.fetch(print_message)
        if not vm_options.command and vm_options.socket is None:
            return 0
    guest = None if vm_options.socket else Guest(vm_options)
    kinds = Options(**options).adapters
    is_new = len(kinds) > 1 or options.keys() - {"quiet", "adapter"}
    with (None if is_new else Fabric.current()) or Fabric(**{"adapter": "infinihost"} | options) as fabric:
        loan = fabric.lend_cards(vm_options.node, kinds[0] if len(kinds) == 1 else None)
        if guest is not None:
            return guest.run(fabric, loan)
        assert vm_options.socket is not None
        return serve(vm_options.socket, loan["sockets"])


def serve(path: Path, sockets: list[str]) -> int:
    """Links `path` to the card's socket until a signal comes. Further cards get a number after it."""
    links = [f"{path.absolute()}{number or ''}" for number in range(len(sockets))]
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    with ExitStack() as stack:
        for link, target in zip(links, sockets, strict=True):
            try:
                os.symlink(target, link)
            except OSError as error:
                raise FabricError(f"cannot make the socket {link!r}: {error.strerror}") from None
            stack.callback(Path(link).unlink, missing_ok=True)
        print(shlex.join(qemu.card_arguments(links)), flush=True)
        return KILLED_BY_SIGNAL + signal.sigwait(ENDING_SIGNALS)


def copy(source: int, target: int, end: Callable[[], None]) -> None:
    with suppress(OSError):
        while data := os.read(source, CHUNK):
            while data:
                data = data[os.write(target, data) :]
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
        command = self.vm_options.command or [os.environ.get("SHELL", "/bin/sh")]
        terminal = os.get_terminal_size(STDIN) if self.has_terminal else None
        address = f"{loan['address']}/{PREFIX_LENGTH}"
        return Job(loan["name"], address, command, os.getcwd(), environment, loan["is_managed"], terminal)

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
                *qemu.machine_arguments(not self.vm_options.emulate),
                *qemu.card_arguments([Path(path).name for path in loan["sockets"]]),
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
                return int(status)
            if supervisor.interruption is not None:
                return KILLED_BY_SIGNAL + supervisor.interruption
            log.seek(0)
            raise FabricError(
                f"the guest stopped early: {reason_for_stop(log.read().decode(errors='replace'))}"
            )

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
