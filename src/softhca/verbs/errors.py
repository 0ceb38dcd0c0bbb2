"""How a verb fails."""

from errno import EINVAL, EOPNOTSUPP


class VerbError(Exception):
    """`errno` is what a program sees, and the text is the reason that hardware would keep to itself."""

    def __init__(self, errno: int, reason: str) -> None:
        super().__init__(reason)
        self.errno = errno


class RoutineRefusal(VerbError):
    """A provider brings it about by itself and ignores it, so it needs no explanation."""


def invalid(reason: str) -> VerbError:
    return VerbError(EINVAL, reason)


def unsupported(what: str) -> VerbError:
    return VerbError(EOPNOTSUPP, f"this device does not support {what}")


def check_range(name: str, value: int | None, lowest: int, highest: int) -> None:
    if value is not None and not lowest <= value <= highest:
        expected = lowest if lowest == highest else f"{lowest} to {highest}"
        raise invalid(f"{name} is {value}, expected {expected}")
