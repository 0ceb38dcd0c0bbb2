"""The failures of softhca itself, as opposed to those of the programs that run on it."""

from softhca.support.text import printable


class FabricError(Exception):
    """softhca itself cannot do what was asked. The text is one line that names the cause."""

    def __init__(self, text: str) -> None:
        super().__init__(printable(text))


class InternalError(FabricError):
    """The fabric's daemon has hit a bug in softhca, or has died. The notes hold its tracebacks."""
