"""Explains a program that sleeps on a completion channel while completions wait in a CQ that is not armed.

A completion queue (CQ) sends one event to its channel each time that it is armed. A program that forgets to
arm it, or to arm it again, sleeps for ever. Going to sleep is no command, so the daemon has to look:

1. After any work it looks for *suspects*: CQs that have a channel and unpolled entries, and are not armed.
2. While there are suspects, it looks at their programs' threads each second (host/threads.py).
3. If a program has slept on the channel for a few seconds, and has polled nothing meanwhile, it says so.

A program may leave a CQ like that for as long as it pleases. So the daemon gives up on a suspect after a
while, so that an idle fabric keeps no timer. Further work, or `softhca status`, makes it look again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakSet

from softhca.daemon.cluster import Cluster
from softhca.daemon.machines import Machine
from softhca.daemon.objects import engine_of_cq, verbs_files
from softhca.host.events import EventFile
from softhca.host.open_device import OpenDevice
from softhca.host.process import Process
from softhca.host.threads import AwaitedFiles, Thread, list_threads, pipe_name
from softhca.host.uverbs.ioctl.channels import ChannelFile
from softhca.host.uverbs.resources import FileResources, UserObject
from softhca.scheduler import MICROSECOND, MILLISECOND, NEVER, SECOND, Scheduler, Timer
from softhca.trace import HANG_SECONDS, HANG_TIME
from softhca.transport.queues import Arming
from softhca.verbs.qp import VerbsQp
from softhca.verbs.queues import VerbsCq

LOOK_INTERVAL = SECOND
# A suspect keeps the timer running for so long after it has last changed. If its program only waits for
# input, it does so for HANG_TIME.
PATIENCE = 20 * SECOND
SHORTEST_PAUSE = 100 * MILLISECOND
PAUSE_FOR_EACH_CQ = 500 * MICROSECOND  # With many CQs we look less often, so as not to slow a busy fabric.


class ChannelCq(NamedTuple):
    """A CQ that has a completion channel, as it is at one moment."""

    entry: UserObject[VerbsCq]
    channels: list[EventFile]
    is_armed: bool
    is_armed_too_late: bool
    """Under `--awkward=strict-arming`, its entries have come before the arming, and so give no event."""
    unpolled: int
    progress: tuple[int, int]
    """It changes when the program polls, or when the CQ sends an event."""


@dataclass
class Suspect:
    progress: tuple[int, int]
    changed_at: int
    patience: int = PATIENCE
    asleep_since: dict[int, int] = field(default_factory=dict)
    """The key is a process id."""


class SleeperWatch:
    def __init__(self, scheduler: Scheduler, cluster: Cluster) -> None:
        self.scheduler = scheduler
        self.cluster = cluster
        self.suspects: dict[VerbsCq, Suspect] = {}
        self.explained: WeakSet[VerbsCq] = WeakSet()
        self.pause_until = 0
        self.timer = Timer(scheduler, self.look)

    def look_soon(self) -> None:
        self.look_at(self.scheduler.now)

    def look_at(self, time: int) -> None:
        self.timer.start(max(time, self.pause_until) - self.scheduler.now)

    def look(self) -> None:
        now, earlier, cq_count, has_channels = self.scheduler.now, self.suspects, 0, False
        self.suspects = {}
        for machine in (self.cluster.machines[host.name] for host in self.cluster.hosts):
            for opened, file in verbs_files(machine):
                cq_count += len(file.cqs.entries)
                if cqs := list(cqs_with_channels(machine, file)):
                    has_channels = True
                    self.examine(opened, file, cqs, earlier)
        self.pause_until = now + max(
            cq_count * PAUSE_FOR_EACH_CQ, LOOK_INTERVAL if self.suspects else SHORTEST_PAUSE
        )
        if any(one.asleep_since or now - one.changed_at < one.patience for one in self.suspects.values()):
            self.look_soon()
        elif has_channels and self.scheduler.next_alarm() != NEVER:
            # A timer can add a completion without any other work, as when a request's retries run out.
            self.look_at(max(self.scheduler.next_alarm(), now))

    def examine(
        self, opened: OpenDevice, file: FileResources, cqs: list[ChannelCq], earlier: dict[VerbsCq, Suspect]
    ) -> None:
        now, unchanged = self.scheduler.now, []
        for cq in cqs:
            is_covered = cq.is_armed and not cq.is_armed_too_late
            if is_covered or not cq.unpolled or cq.entry.resource in self.explained:
                continue
            suspect = earlier.get(cq.entry.resource)
            if suspect is None or suspect.progress != cq.progress:
                suspect = Suspect(cq.progress, now)
            else:
                unchanged.append(cq)
            self.suspects[cq.entry.resource] = suspect
        if unchanged:
            sleepers = Sleepers(opened, cqs)
            for cq in unchanged:
                self.follow(file, cq, sleepers)

    def follow(self, file: FileResources, cq: ChannelCq, sleepers: "Sleepers") -> None:
        now, suspect, calls = self.scheduler.now, self.suspects[cq.entry.resource], sleepers.stuck_on(cq)
        suspect.patience = HANG_TIME if sleepers.await_input else PATIENCE
        suspect.asleep_since = {pid: suspect.asleep_since.get(pid, now) for pid in calls}
        for pid, since in suspect.asleep_since.items():
            if now - since >= HANG_TIME:
                file.explain(describe_hang(cq, pid, calls[pid]))
                self.explained.add(cq.entry.resource)
                del self.suspects[cq.entry.resource]
                return


class Sleeper(NamedTuple):
    pid: int
    thread: Thread
    files: set[str]


class Sleepers:
    """The sleeping threads of the processes that have a device open."""

    def __init__(self, opened: OpenDevice, cqs: list[ChannelCq]) -> None:
        by_process = [sleepers_of(process) for process in set(opened.connections.values())]
        self.sleepers = [sleeper for sleepers in by_process for sleeper in sleepers]
        self.await_input = all(by_process) and all(one.thread.call for one in self.sleepers)
        """Whether all threads wait for something else to wake them, so that none computes or pauses."""
        self.armed_channels = {pipe_name(one.writer) for cq in cqs if cq.is_armed for one in cq.channels}

    def stuck_on(self, cq: ChannelCq) -> dict[int, str]:
        """Returns the system call of each process that sleeps on the CQ's channel.

        Many programs arm only the CQ of their receives, and poll their sends when they happen to wake. So a
        CQ that serves no receives does not count against a thread that another CQ can wake.
        """
        if not self.sleepers or any(channel.has_unread() for channel in cq.channels):
            return {}
        names, is_wanted = (
            {pipe_name(channel.writer) for channel in cq.channels},
            serves_receives(cq.entry.resource),
        )
        return {
            one.pid: one.thread.call
            for one in self.sleepers
            if names & one.files and (is_wanted or not self.armed_channels & one.files)
        }


def sleepers_of(process: Process) -> list[Sleeper]:
    """A process has none while any of its threads is busy, because that one may yet poll and arm the CQ."""
    threads = list_threads(process.pid)
    if not all(thread.is_asleep for thread in threads):
        return []
    awaited = AwaitedFiles(process.memory)
    return [Sleeper(process.pid, thread, awaited.of(thread)) for thread in threads]


def cqs_with_channels(machine: Machine, file: FileResources) -> Iterator[ChannelCq]:
    for entry in file.cqs.entries.values():
        if entry.resource.on_completion is None or (queue := engine_of_cq(machine, entry.resource)) is None:
            continue
        unpolled = queue.inspect() or 0
        progress = queue.newest - unpolled, queue.newest_notified
        if channels := [one for one in channels_of(file, entry) if one.is_open]:
            is_late = queue.arming is Arming.ANY and queue.newest > queue.newest_notified
            yield ChannelCq(entry, channels, queue.arming is not Arming.DISARMED, is_late, unpolled, progress)


def channels_of(file: FileResources, entry: UserObject[VerbsCq]) -> list[EventFile]:
    if entry.completion_events is not None:
        return [entry.completion_events.file]
    subscribed = entry.resource.driver_channels()
    return [one for one in file.event_files if isinstance(one, ChannelFile) and one.channel in subscribed]


def serves_receives(cq: VerbsCq) -> bool:
    """A user that is no QP is an XRC SRQ."""
    return any(not isinstance(user, VerbsQp) or user.init.recv_cq is cq for user in cq.users)


def describe_hang(cq: ChannelCq, pid: int, call: str) -> str:
    numbers = sorted(user.number for user in cq.entry.resource.users if isinstance(user, VerbsQp))
    users = "".join(f" of QP {number:#x}" for number in numbers[:1]) + " and others" * (len(numbers) > 1)
    waiting = f"1 completion{users} waits" if cq.unpolled == 1 else f"{cq.unpolled} completions{users} wait"
    if cq.entry.completion_events is None:
        arming = "arm it"
    else:
        arming, call = "call ibv_req_notify_cq", "ibv_get_cq_event" if call == "read" else call
    cause = "the CQ was armed only afterwards" if cq.is_armed_too_late else "the CQ is not armed"
    return (
        f"CQ {cq.entry.handle:#x}: process {pid} has slept {HANG_SECONDS} s in {call} on the CQ's "
        f"channel: {waiting}, but {cause}; before each sleep, {arming} and then poll the CQ "
        "until it is empty"
    )
