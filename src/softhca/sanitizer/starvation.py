"""Tells whether a process is waiting for a processor, so that a busy machine does not shorten a hold."""

import time
from contextlib import suppress
from itertools import islice

from softhca.host.threads import RUNNABLE, thread_states

# Linux names the clock of a process's processor time by the complement of its pid, and these low bits.
CLOCK_TYPE_BITS, SCHEDULER_CLOCK = 3, 2
THREADS_LOOKED_AT = 64


class StarvationCheck:
    def __init__(self) -> None:
        self.processor_time = 0

    def is_starved(self, pid: int) -> bool:
        """Whether it has not run since the last call, although one of its threads could have."""
        earlier = self.processor_time
        with suppress(OSError):  # The process has ended, or a sandbox has no such clock.
            self.processor_time = time.clock_gettime_ns(~pid << CLOCK_TYPE_BITS | SCHEDULER_CLOCK)
            threads = islice(thread_states(pid), THREADS_LOOKED_AT)
            return self.processor_time == earlier and any(state == RUNNABLE for _, state in threads)
        return False
