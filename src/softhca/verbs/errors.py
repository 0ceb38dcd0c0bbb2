"""How a verb fails."""

from errno import EINVAL, EOPNOTSUPP


class VerbError(Exception):
    """`errno` is what the program sees. The text is the reason, which hardware would not give."""

    def __init__(self, errno: int, reason: str) -> None:
        super().__init__(reason)
        self.errno = errno


class RoutineRefusal(VerbError):
    """A failure that libraries cause in normal operation and handle themselves, so it is not explained."""


class InlineLimitError(VerbError):
    """A queue pair cannot have that much inline data. No query gives this limit, so libraries try sizes."""


def invalid(reason: str) -> VerbError:
    return VerbError(EINVAL, reason)


def unsupported(what: str) -> VerbError:
    return VerbError(EOPNOTSUPP, f"this device does not support {what}")


def check_range(name: str, value: int | None, lowest: int, highest: int) -> None:
    """Both bounds are allowed. None stands for a value that was not given, and passes."""
    if value is not None and not lowest <= value <= highest:
        expected = lowest if lowest == highest else f"{lowest} to {highest}"
        raise invalid(f"{name} is {value}, expected {expected}")


def check_inline_limit(asked: int, limit: int) -> None:
    if asked > limit:
        raise InlineLimitError(EINVAL, f"max_inline_data is {asked}, expected 0 to {limit}")
