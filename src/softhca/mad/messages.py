"""A management message, and where it goes or came from."""

from __future__ import annotations

from typing import Final, final

from softhca.native import Buffer
from softhca.wire.headers import GSI_QKEY
from softhca.wire.mad import (
    DIRECTED_CLASS,
    FIRST_OUI_CLASS,
    LAST_OUI_CLASS,
    LID_ROUTED_CLASS,
    MAD_SIZE,
    RESPONSE_BIT,
    Mad,
    MadClass,
    MadStatus,
    Method,
)
from softhca.wire.route import GlobalRoute

VENDOR_DATA_OFFSET: Final = 40
RMPP_DATA_OFFSETS: Final[dict[int, int]] = {
    MadClass.SUBNET_ADMINISTRATION: 56,
    MadClass.DEVICE_MANAGEMENT: 64,
    MadClass.DEVICE_ADMINISTRATION: 64,
    MadClass.BOOT_INFORMATION: 64,
    **dict.fromkeys(range(FIRST_OUI_CLASS, LAST_OUI_CLASS + 1), VENDOR_DATA_OFFSET),
}
"""The classes that may use RMPP, with the size of the headers that each segment repeats."""


@final
class MadAddress:
    """The peer of a MAD. A reply goes to the address that its request came from."""

    def __init__(self, lid: int, qpn: int) -> None:
        self.lid = lid
        self.qpn = qpn
        self.qkey: int = GSI_QKEY
        self.sl = 0
        self.path_bits = 0
        self.pkey_index = 0
        self.route: GlobalRoute | None = None


def message_of(data: bytes) -> Buffer:
    message = Buffer(len(data))
    message.write(0, data)
    return message


def packet_of(source: Buffer, offset: int, length: int) -> Buffer:
    """A copy of `length` bytes, padded to one MAD."""
    mad = Buffer(MAD_SIZE)
    mad.copy(0, source, offset, length)
    return mad


def is_smp(mad: Buffer) -> bool:
    mad_class = mad.get(0, Mad.mad_class)
    return mad_class in (LID_ROUTED_CLASS, DIRECTED_CLASS)


def is_query(mad: Buffer) -> bool:
    method = mad.get(0, Mad.method)
    return method in (Method.GET, Method.SET)


def is_response(mad: Buffer) -> bool:
    method = mad.get(0, Mad.method)
    return method & RESPONSE_BIT != 0 or method == Method.TRAP_REPRESS


def refuse(mad: Buffer) -> None:
    """Turns a Get or a Set that nobody serves into the response that says so."""
    mad.put(0, Mad.method, Method.GET_RESPONSE)
    mad.put(0, Mad.status, MadStatus.UNSUPPORTED_ATTRIBUTE)
    mad.put(0, Mad.is_returning, mad.get(0, Mad.mad_class) == MadClass.SUBNET_DIRECTED_ROUTE)
