"""The daemon's log: the one `logging` handler that writes to its standard error.

It gets the explanations and the trace (see softhca/trace.py), and the daemon's own messages. The daemon has
one thread for the whole fabric, so a write that waits for its reader would stop every program on every node.

- Without `--trace`, the handler never waits. It drops what standard error has no room for.
- With `--trace`, it drops nothing, because a trace with gaps would mislead. What standard error has no room
  for goes into a backlog, and the fabric goes on. The daemon waits only while the backlog is full too.
"""

import logging
import os
import select
import sys
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress

from softhca.loop import Loop
from softhca.native import create_memfd
from softhca.support.text import printable, printable_traceback
from softhca.trace import select_topics

DAEMON_LOG = logging.getLogger("softhca.daemon")
MAX_BACKLOG_BYTES = 4 << 20
FINAL_WRITE_TIMEOUT = 2.0


class StderrHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.descriptor = sys.stderr.fileno()
        self.backlog: deque[bytes] = deque()
        self.backlog_size = 0
        self.loop: Loop | None = None
        """The loop that writes the backlog. It is None unless the trace is on."""
        self.stop_descriptors: Sequence[int] = ()

    def install(self) -> None:
        logging.getLogger("softhca").addHandler(self)

    def start_trace(self, topics: Collection[str], loop: Loop, stop_descriptors: Sequence[int]) -> None:
        """One of `stop_descriptors` becomes readable when the daemon must stop, which ends any wait."""
        self.loop, self.stop_descriptors = loop, stop_descriptors
        select_topics(topics)

    def redirect(self, descriptor: int) -> None:
        """Makes this descriptor's file our standard error. The backlog goes there too."""
        if self.loop is not None:
            self.loop.unwatch(self.descriptor)
        os.dup2(descriptor, self.descriptor)
        self.start_writing()

    def emit(self, record: logging.LogRecord) -> None:
        data = f"softhca: {printable(record.getMessage())}".encode()
        if self.loop is None:  # A pipe takes a line of this size whole, or not at all.
            data = data[: select.PIPE_BUF - 1]
        data += b"\n"
        if record.exc_info and (error := record.exc_info[1]) is not None:
            data += f"{printable_traceback(error)}\n".encode()
        is_reader_behind = bool(self.backlog)
        self.backlog.append(data)
        self.backlog_size += len(data)
        if not is_reader_behind:
            self.start_writing()
        while self.backlog_size > MAX_BACKLOG_BYTES and self.wait_for_room(None, self.stop_descriptors):
            self.write_what_fits()

    def start_writing(self) -> None:
        self.write_what_fits()
        if self.loop is None:
            self.drop_backlog()
        elif self.backlog:
            self.loop.watch(self.descriptor, self.on_writable, select.EPOLLOUT)

    def on_writable(self) -> None:
        self.write_what_fits()
        if self.loop is not None and not self.backlog:
            self.loop.unwatch(self.descriptor)

    def wait_for_room(self, seconds: float | None, stop_descriptors: Sequence[int] = ()) -> bool:
        return bool(select.select(stop_descriptors, [self.descriptor], [], seconds)[1])

    def write_what_fits(self) -> None:
        """Writes a line at a time, so that programs which share standard error cannot cut into a line."""
        try:
            while self.backlog and self.wait_for_room(0):
                written = os.write(self.descriptor, self.backlog[0][: select.PIPE_BUF])
                self.backlog_size -= written
                if rest := self.backlog.popleft()[written:]:
                    self.backlog.appendleft(rest)
        except BlockingIOError:  # A program has made the descriptor non-blocking, and has taken the room.
            pass
        except ConnectionError:  # The reader has gone for good, so the trace would only cost time.
            select_topics(())
            self.drop_backlog()
        except OSError:
            self.drop_backlog()

    def drop_backlog(self) -> None:
        self.backlog.clear()
        self.backlog_size = 0

    def finish(self) -> None:
        """Writes the backlog before the daemon exits.

        A reader such as a pager may take any time, and the fabric's owner must not wait for that. So after
        a short while, a `cat` process takes over the rest. It ends when the reader has read it, or has gone.
        """
        deadline = time.monotonic() + FINAL_WRITE_TIMEOUT
        while self.backlog and self.wait_for_room(max(deadline - time.monotonic(), 0)):
            self.write_what_fits()
        if self.backlog:
            import subprocess  # It is imported late, so that the daemon starts sooner.

            with suppress(OSError), open(create_memfd("softhca-trace"), "w+b") as rest:
                rest.writelines(self.backlog)
                rest.seek(0)
                subprocess.Popen(["/bin/cat"], stdin=rest, stdout=self.descriptor, stderr=subprocess.DEVNULL)
            self.drop_backlog()
