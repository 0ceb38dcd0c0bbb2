"""The random streams from which awkward choices are drawn."""

from random import Random

from softhca.api.awkward_kinds import AwkwardKind


def stream(seed: int, kind: AwkwardKind, guid: int, subject: str = "") -> Random:
    """Each kind has its own stream on each adapter, so that one choice does not shift the others."""
    return Random(f"{seed} {kind.value} {guid} {subject}")
