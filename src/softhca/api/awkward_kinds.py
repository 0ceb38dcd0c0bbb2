"""The kinds of `--awkward`. docs/awkward.md describes them, and awkward/ makes their choices."""

from enum import Enum
from typing import NamedTuple


class AwkwardKind(Enum):
    LARGE_NUMBERS = "large-numbers"
    STRICT_ARMING = "strict-arming"
    EMPTY_EVENTS = "empty-events"
    LATE_COMPLETIONS = "late-completions"
    UNORDERED_CQS = "unordered-cqs"
    OVERTAKING_WRITES = "overtaking-writes"
    RELAXED_ORDERING = "relaxed-ordering"
    EXACT_SIZES = "exact-sizes"
    CM_RACES = "cm-races"


class Lack(NamedTuple):
    """The adapters on which a kind can do nothing."""

    adapters: set[str]
    reason: str


AWKWARD_KINDS = {kind.value: kind for kind in AwkwardKind}
# Stock programs fail under the kinds that are left out here. docs/awkward.md says why.
DEFAULT_KINDS = frozenset(AwkwardKind) - {
    AwkwardKind.STRICT_ARMING,
    AwkwardKind.EMPTY_EVENTS,
    AwkwardKind.UNORDERED_CQS,
    AwkwardKind.CM_RACES,
}
RANDOM_KINDS = {
    AwkwardKind.LARGE_NUMBERS,
    AwkwardKind.EMPTY_EVENTS,
    AwkwardKind.LATE_COMPLETIONS,
    AwkwardKind.UNORDERED_CQS,
    AwkwardKind.OVERTAKING_WRITES,
    AwkwardKind.RELAXED_ORDERING,
}
LACKING = {
    AwkwardKind.RELAXED_ORDERING: Lack(
        {"infinihost", "infinihost-tavor"},
        "an InfiniHost has no relaxed ordering",
    ),
    AwkwardKind.EXACT_SIZES: Lack({"connectx"}, "a ConnectX's provider library chooses all sizes itself"),
}
