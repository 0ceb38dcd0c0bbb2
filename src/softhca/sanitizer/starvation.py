"""Tells whether a process is waiting for a processor, so that a busy machine does not shorten a hold."""

import os
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

# Linux names the clock of a process's processor time by the complement of its pid, and these low bits.
CLOCK_TYPE_BITS, SCHEDULER_CLOCK = 3, 2
MAX_THREADS = 64
RUNNABLE = b"R"


class StarvationCheck:
    def __init__(self) -> None:
        self.processor_time = 0

    def is_starved(self, pid: int) -> bool:
        """Whether it has not run since the last call, although one of its threads could have."""
        with suppress(OSError):
            earlier = self.processor_time
            self.processor_time = time.clock_gettime_ns(~pid << CLOCK_TYPE_BITS | SCHEDULER_CLOCK)
            threads = islice(
                os.listdir(f"/proc/{pid}/task") if self.processor_time == earlier else (), MAX_THREADS
            )
            return any(state_of(Path(f"/proc/{pid}/task/{thread}/stat")) == RUNNABLE for thread in threads)
        return False


def state_of(stat: Path) -> bytes:
    """The state follows the thread's name, which is in parentheses and may itself hold any character."""
    return stat.read_bytes().rpartition(b") ")[2][: len(RUNNABLE)]
