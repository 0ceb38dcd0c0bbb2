"""An open verbs device, /dev/infiniband/uverbsN."""

import os
import select
from collections.abc import Callable

from softhca.host.device_file import Caller, DeviceFile
from softhca.host.memlock import MemoryLocks
from softhca.host.network.interfaces import NodeInterfaces
from softhca.host.protocol import IoctlRequest, StepKind
from softhca.host.uverbs.dispatch import execute
from softhca.host.uverbs.ioctl.abi import RDMA_VERBS_IOCTL
from softhca.host.uverbs.ioctl.dispatch import execute_method
from softhca.host.uverbs.resources import FileResources
from softhca.native import Buffer
from softhca.scheduler import TaskQueue
from softhca.verbs.device import Device


class VerbsFile(DeviceFile):
    """Each `write` is one command, and each `ioctl` one method."""

    def __init__(
        self,
        opener: Caller,
        device: Device,
        locks: MemoryLocks,
        interfaces: NodeInterfaces,
        explain: Callable[[str], None],
    ) -> None:
        self.loop = opener.process.loop
        self.kick = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        """The shim writes to this after a doorbell, if the daemon has stopped polling the doorbell ring."""
        try:
            self.resources = FileResources(self.loop, device, locks, interfaces, explain)
        except BaseException:
            os.close(self.kick)
            raise
        self.doorbells = self.resources.doorbells
        self.queues = self.resources.provider_queues
        wake = self.doorbells.wake if self.queues is None else self.queues.source.wake
        # Edge-triggered, so that the eventfd's counter never has to be read.
        self.loop.watch(self.kick, wake, select.EPOLLIN | select.EPOLLET)
        opener.reply.add(StepKind.DOORBELLS, self.resources.doorbell_offset)
        opener.reply.descriptors += [self.resources.shared.memfd, self.kick]
        if self.queues is not None:
            opener.reply.add(StepKind.WATCH_PROVIDER, 0, f"lib{device.user_interface.provider}".encode())

    def admit(self, caller: Caller, descriptors: list[int]) -> None:
        if self.queues is not None:
            self.queues.admit(caller, descriptors)

    def dismiss(self, caller: Caller) -> None:
        if self.queues is not None:
            self.queues.dismiss(caller)

    def task_queue(self) -> TaskQueue:
        """Hardware would have seen the earlier doorbells first, so a command waits behind their work."""
        self.loop.poll_sources(self.loop.scheduler.now)
        self.doorbells.fetch()
        if self.queues is not None:
            self.queues.source.catch_up()
        return self.doorbells.task_queue

    def write(self, caller: Caller, data: Buffer) -> None:
        execute(self.resources, caller, data.read(0, data.size))

    def ioctl(self, caller: Caller, call: IoctlRequest) -> bytes:
        if call.request != RDMA_VERBS_IOCTL:
            return super().ioctl(caller, call)
        execute_method(self.resources, caller, call)
        return b""

    def close(self) -> None:
        self.loop.unwatch(self.kick)
        os.close(self.kick)
        self.resources.inline_search.release()
        self.resources.close()
