"""How a program tells its adapter that there is work, without a command."""

from typing import Final

from softhca.native import U64

SEND_POSTED: Final[U64] = 1
RECEIVE_POSTED: Final[U64] = 2


class Doorbell:
    def ring(self, value: U64) -> None:
        """For a QP's own doorbell, `value` is SEND_POSTED or RECEIVE_POSTED."""
        raise NotImplementedError
