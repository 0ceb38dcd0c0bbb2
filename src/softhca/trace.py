"""What a fabric says about its work, through `logging`: explanations, and the topics of `--trace`.

An explanation is a warning of the logger `softhca.explanation`. It gives the reason for a failure.

Each topic has a logger, `softhca.trace.NAME`, which gets one debug record for each step.
Code asks `is_on` before it builds a line, so a topic that is off costs one comparison:

    if TRACE_STATE.is_on:
        TRACE_STATE.log("node1: softhca0", "QP 0x11: INIT to RTR")
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Final, final

from softhca.scheduler import SECOND

HANG_SECONDS: Final = 3  # A wait that has lasted this long is explained as a hang.
HANG_TIME: Final[int] = HANG_SECONDS * SECOND
EXPLANATIONS: Final[logging.Logger] = logging.getLogger("softhca.explanation")
TRACE: Final[logging.Logger] = logging.getLogger("softhca.trace")


def explain(node: str, text: str) -> None:
    EXPLANATIONS.warning("%s: %s", node, text, extra={"node": node})


@final
class Topic:
    def __init__(self, name: str) -> None:
        self.name = name
        self.is_on = False
        self.logger: logging.Logger = TRACE.getChild(name)

    def log(self, place: str, text: str) -> None:
        """`place` is a switch's name, or a node's name with that of its device."""
        self.logger.debug("%s: %s", place, text)


TRACE_WORK: Final[Topic] = Topic("work")
TRACE_PACKET: Final[Topic] = Topic("packet")
TRACE_ACK: Final[Topic] = Topic("ack")
TRACE_TIMER: Final[Topic] = Topic("timer")
TRACE_RETRY: Final[Topic] = Topic("retry")
TRACE_COMPLETION: Final[Topic] = Topic("completion")
TRACE_STATE: Final[Topic] = Topic("state")
TRACE_MAD: Final[Topic] = Topic("mad")
TRACE_CM: Final[Topic] = Topic("cm")
TRACE_CARD: Final[Topic] = Topic("card")
TRACE_OPFN: Final[Topic] = Topic("opfn")

TOPICS: Final[tuple[Topic, ...]] = (
    *(TRACE_WORK, TRACE_PACKET, TRACE_ACK, TRACE_TIMER, TRACE_RETRY, TRACE_COMPLETION, TRACE_STATE),
    *(TRACE_MAD, TRACE_CM, TRACE_CARD, TRACE_OPFN),
)


def select_topics(names: Collection[str]) -> None:
    """Turns these topics on, and all others off."""
    topic: Topic
    for topic in TOPICS:
        topic.is_on = topic.name in names
        topic.logger.setLevel(logging.DEBUG if topic.is_on else logging.NOTSET)
