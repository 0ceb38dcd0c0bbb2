"""Runs the user's programs as if softhca were not in between: signals and exit status pass through."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from softhca.api.client import Fabric, Node
from softhca.api.scripts import launch
from softhca.cli.processes import process_tree
from softhca.cli.programs import CannotRun, print_message
from softhca.native import adopt_orphans, signal_when_orphaned

ENDING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
WATCHED_SIGNALS = {*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCHLD}
SI_KERNEL = 0x80
KILLED_BY_SIGNAL = 128
HAS_FINDINGS = 123
GRACE_PERIOD = 2.0
POLL_INTERVAL = 0.01
HEALTH_INTERVAL = 1.0
GRACE_AFTER_INTERNAL_ERROR = 5.0
STDIN = 0


def exit_status(process: subprocess.Popen[bytes]) -> int:
    return process.returncode if process.returncode >= 0 else KILLED_BY_SIGNAL - process.returncode


class Supervisor:
    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.children: list[subprocess.Popen[bytes]] = []
        self.failures: list[int] = []
        self.interruption: int | None = None
        self.has_given_up = False
        is_own_plain_fabric = fabric.pid is not None and not fabric.options.sanitize
        self.earlier_findings = None if is_own_plain_fabric else fabric.findings_so_far()

    def __enter__(self) -> Self:
        self.ignored = {number for number in WATCHED_SIGNALS if signal.getsignal(number) is signal.SIG_IGN}
        self.mask = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED_SIGNALS)
        adopt_orphans()
        return self

    def __exit__(self, *exception: object) -> None:
        """Ends all descendants after a signal or a failure. After a normal end, background ones stay."""
        if self.interruption or self.running():
            for number in (signal.SIGTERM, signal.SIGKILL):
                for pid in self.descendants():
                    with suppress(OSError):
                        os.kill(pid, number)
                self.wait_until(lambda: not self.descendants(), GRACE_PERIOD, POLL_INTERVAL)

    def descendants(self) -> list[int]:
        daemon = [] if self.fabric.pid is None else process_tree(self.fabric.pid)
        return [pid for pid in process_tree(os.getpid())[1:] if pid not in daemon]

    def prepare_child(self) -> None:
        signal_when_orphaned(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.mask)

    def start(self, node: Node, command: Sequence[str]) -> subprocess.Popen[bytes]:
        return self.spawn(command, env=node.environment(), close_fds=False)

    def spawn(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        try:
            self.children.append(launch(subprocess.Popen, command, preexec_fn=self.prepare_child, **options))
        except OSError as error:
            raise CannotRun(command[0], error) from None
        return self.children[-1]

    def running(self) -> list[subprocess.Popen[bytes]]:
        return [child for child in self.children if child.returncode is None]

    def reap(self) -> None:
        """Collects the children that have exited, adopted orphans too, and records failures in order."""
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                child = next((child for child in self.running() if child.pid == ended.si_pid), None)
                if ended.si_pid == self.fabric.pid:
                    self.fabric.reap_daemon()
                elif child is None:
                    os.waitpid(ended.si_pid, 0)
                elif child.wait():
                    self.failures.append(exit_status(child))

    def forward_signal(self, received: signal.struct_siginfo) -> None:
        if received.si_signo in self.ignored or received.si_signo == signal.SIGCHLD:
            return
        if received.si_signo in ENDING_SIGNALS:
            self.interruption = received.si_signo
        # The terminal sends Ctrl-C and Ctrl-\ to the whole process group, so the children have those already.
        # A hang-up does not reach them.
        if received.si_code != SI_KERNEL or received.si_signo not in (signal.SIGINT, signal.SIGQUIT):
            for child in self.running():
                os.kill(child.pid, received.si_signo)

    def wait_until(
        self, is_done: Callable[[], bool], limit: float | None = None, interval: float = GRACE_PERIOD
    ) -> bool:
        """Returns False if `limit` seconds pass first. The condition is tested whenever a child ends."""
        deadline = None if limit is None else time.monotonic() + limit
        while True:
            self.reap()
            if is_done():
                return True
            if deadline is None:
                self.forward_signal(signal.sigwaitinfo(WATCHED_SIGNALS))
            elif (left := deadline - time.monotonic()) <= 0:
                return False
            elif received := signal.sigtimedwait(WATCHED_SIGNALS, min(left, interval)):
                self.forward_signal(received)

    def watch_fabric(self, is_over: threading.Event) -> None:
        """Gives up soon after an internal error, since a program may wait for ever for work that was lost."""
        while not self.fabric.has_internal_error():
            if is_over.wait(HEALTH_INTERVAL):
                return
        if not is_over.wait(GRACE_AFTER_INTERNAL_ERROR):
            self.has_given_up = True
            os.kill(os.getpid(), signal.SIGCHLD)  # This makes `wait_until` test its condition.

    def finish(self) -> int:
        """Waits for all programs. Once one has failed, the wait is short, since its peer may never end."""
        is_over = threading.Event()
        watcher = threading.Thread(target=self.watch_fabric, args=(is_over,), daemon=True)
        if not os.isatty(STDIN):  # A user at a terminal sees the error, and may have unsaved work in a shell.
            with suppress(RuntimeError):  # A ulimit allows no thread. The error is still raised at the end.
                watcher.start()
        self.wait_until(lambda: bool(self.failures) or not self.running() or self.has_given_up)
        is_over.set()
        if watcher.is_alive():
            watcher.join()
        if self.has_given_up:
            self.fabric.check()
        self.wait_until(lambda: not self.running(), GRACE_PERIOD)
        status = HAS_FINDINGS if self.sum_up_findings() else 0
        return self.failures[0] if self.failures else status

    def sum_up_findings(self) -> bool:
        """Returns whether there are any. A fabric that we have only joined has printed them elsewhere."""
        findings = [] if self.earlier_findings is None else self.fabric.findings(self.earlier_findings)
        for finding in findings if self.fabric.pid is None else ():
            for line in finding.lines():
                print_message(line)
        for number, finding in enumerate(findings, start=1):
            print_message(f"finding {number} of {len(findings)}: {finding.summary()}")
        return bool(findings)
