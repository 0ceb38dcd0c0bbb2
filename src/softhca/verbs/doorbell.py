"""Doorbells: how a program tells its adapter that it has posted work.

On hardware a doorbell is a store to a register of the adapter, so that posting needs no system call.
"""

from typing import Final

from softhca.native import U64

SEND_POSTED: Final[U64] = 1
RECEIVE_POSTED: Final[U64] = 2


class Doorbell:
    def ring(self, value: U64) -> None:
        """`value` is what the program stored. For a QP's own doorbell it is SEND_POSTED or RECEIVE_POSTED."""
        raise NotImplementedError
