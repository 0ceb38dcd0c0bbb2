"""Shared memory through which one process hands its notes over while the daemon is awake.

The program waits for the answer to a note after each post. Over the socket, that would take about as long as
sending 64 KiB does. If the daemon does not answer soon, the shim asks for that over the socket after all.
"""

from collections.abc import Callable

from softhca.host.doorbell_area import MAILBOX_OFFSET, MailboxArea
from softhca.host.uverbs.resources import FileResources
from softhca.loop import PolledSource
from softhca.native import fence, order
from softhca.scheduler import Task
from softhca.verbs.errors import VerbError


class Mailbox(PolledSource):
    def __init__(self, resources: FileResources, pid: int, take_note: Callable[[int, bytes], None]) -> None:
        """`pid` is the one by which the process knows itself."""
        super().__init__()
        self.resources = resources
        self.loop = resources.loop
        self.shared = MailboxArea.at(resources.doorbells.area, MAILBOX_OFFSET)
        self.take_note = take_note
        self.taken = self.shared.answered = self.shared.posted
        self.reader = MailboxReader(self)
        self.is_closed = False
        self.shared.pid = pid

    def start_polling(self) -> None:
        self.shared.is_polled = True
        self.loop.start_polling(self)

    def has_note(self) -> bool:
        return not self.is_closed and self.shared.posted != self.taken

    def fetch(self) -> bool:
        """A note waits behind the work that was posted before it, as one from the socket does."""
        if not self.has_note():
            return False
        self.loop.scheduler.enqueue(self.reader, self.resources.doorbells.task_queue)
        return True

    def request_wakeup(self) -> bool:
        if not self.is_closed:
            self.shared.is_polled = False
        return True

    def close(self) -> None:
        """Another process may get the same pid, and must not take the mailbox for its own."""
        self.is_closed = True
        self.shared.pid = 0

    def answer(self) -> None:
        if not self.has_note():
            return
        shared = self.shared
        self.taken = shared.posted
        order()
        self.resources.doorbells.fetch()  # The note may be about work whose doorbell we have not seen yet.
        if self.resources.provider_queues is not None:
            self.resources.provider_queues.source.catch_up()
        try:
            self.take_note(shared.kind, shared.note[: shared.length])
            shared.error = 0
        except VerbError as refusal:
            shared.error = refusal.errno
        fence()
        shared.answered = self.taken


class MailboxReader(Task):
    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()
        self.mailbox = mailbox

    def run(self) -> None:
        self.mailbox.answer()
