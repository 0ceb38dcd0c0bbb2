"""Tells a program that searches for the limit on inline data from one that has asked for too much.

A device does not report that limit. So a library such as libfabric creates and destroys queue pairs (QPs) of
several sizes, and the refusals that it meets are no failures. A refusal is taken as part of a search if the
program has just created and destroyed a QP, or if it goes on to create one.
"""

from collections.abc import Callable

from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.verbs.commands import UverbsOpcode

CREATIONS = (UverbsOpcode.CREATE_QP, UverbsOpcode.CREATE_QP_EX)
# The mthca provider registers a QP's queues before it creates the QP, and deregisters them afterwards.
SIDE_EFFECTS = (UverbsOpcode.REG_MR, UverbsOpcode.DEREG_MR)
LONGEST_WAIT = SECOND


class InlineSearch:
    def __init__(self, scheduler: Scheduler, explain: Callable[[str], None]) -> None:
        self.explain = explain
        self.has_new_qp = False
        self.is_searching = False
        self.held: str | None = None
        """The explanation of the first refusal, until we know whether a search has begun with it."""
        self.timer = Timer(scheduler, self.release)

    def on_refusal(self, explanation: str) -> None:
        if not self.is_searching and self.held is None:
            self.held = explanation
            self.timer.start(LONGEST_WAIT)

    def on_command(self, opcode: int) -> None:
        """A command has succeeded."""
        if opcode in SIDE_EFFECTS:
            return
        if opcode in CREATIONS:
            self.held = None
        self.release()
        self.is_searching = self.has_new_qp and opcode == UverbsOpcode.DESTROY_QP
        self.has_new_qp = opcode in CREATIONS

    def release(self) -> None:
        if self.held is not None:
            self.explain(self.held)
            self.held = None
        self.timer.stop()
