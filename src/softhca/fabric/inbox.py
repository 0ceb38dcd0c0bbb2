"""Where a packet waits between its arrival and its processing.

A link delivers a packet by a plain function call, so the packet arrives while its sender is still at work.
If the receiver answered at once, the answer would enter the sender a second time. So the packet waits here
until the sender has returned, and is processed later in the same turn of the scheduler.
"""

from __future__ import annotations

from softhca.fabric.port import Port
from softhca.native import Fifo
from softhca.scheduler import Scheduler, Task
from softhca.wire.burst import Burst


class Inbox(Task):
    """A subclass says what becomes of the packets. It gets them in the order of their arrival."""

    def __init__(self, scheduler: Scheduler) -> None:
        Task.__init__(self)
        self.scheduler = scheduler
        self.bursts: Fifo[Burst] = Fifo()
        self.ports: Fifo[Port] = Fifo()

    def put(self, burst: Burst, port: Port) -> None:
        self.bursts.push(burst)
        self.ports.push(port)
        self.scheduler.soon(self)

    def run(self) -> None:
        for _ in range(self.bursts.count):
            self.process(self.bursts.take(), self.ports.take())

    def process(self, burst: Burst, port: Port) -> None:
        raise NotImplementedError
