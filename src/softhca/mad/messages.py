"""The address of a management datagram (MAD), and the questions that decide who handles one.

A packet is exactly one MAD. A message is what an agent sends or receives: it is one packet, or part of one,
unless the reliable multi-packet transaction protocol (RMPP) carries it in several.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import Buffer
from softhca.wire.headers import GSI_QKEY
from softhca.wire.mad import (
    FIRST_OUI_CLASS,
    LAST_OUI_CLASS,
    MAD_SIZE,
    RESPONSE_BIT,
    Mad,
    MadClass,
    MadStatus,
    Method,
    RmppMad,
    Smp,
    SmpAttribute,
)
from softhca.wire.route import GlobalRoute
from softhca.wire.sa import SA_DATA_OFFSET

# Each hop tests for these classes. Compiled code compares a plain number faster than an enumeration's member.
LID_ROUTED_CLASS: Final = MadClass.SUBNET_LID_ROUTED.value
DIRECTED_CLASS: Final = MadClass.SUBNET_DIRECTED_ROUTE.value
DEVICE_DATA_OFFSET: Final = 64
VENDOR_DATA_OFFSET: Final = 40
RMPP_DATA_OFFSETS: Final[dict[int, int]] = {
    MadClass.SUBNET_ADMINISTRATION: SA_DATA_OFFSET,
    MadClass.DEVICE_MANAGEMENT: DEVICE_DATA_OFFSET,
    MadClass.DEVICE_ADMINISTRATION: DEVICE_DATA_OFFSET,
    MadClass.BOOT_INFORMATION: DEVICE_DATA_OFFSET,
    **dict.fromkeys(range(FIRST_OUI_CLASS, LAST_OUI_CLASS + 1), VENDOR_DATA_OFFSET),
}
"""The classes that may use RMPP, each with the size of the headers that every segment repeats."""


@final
class MadAddress:
    """The peer of a MAD: where it goes, or where it came from. A response goes to its request's address."""

    def __init__(self, lid: int, qpn: int) -> None:
        self.lid = lid
        self.qpn = qpn
        self.qkey: int = GSI_QKEY
        self.sl = 0
        self.path_bits = 0  # They choose among the LIDs of our own port.
        self.pkey_index = 0
        self.route: GlobalRoute | None = None  # Its `dgid` is the peer's GID, also for a received MAD.


def message_of(data: bytes) -> Buffer:
    message = Buffer(len(data))
    message.write(0, data)
    return message


def copy_packet(source: Buffer, offset: int, length: int) -> Mad:
    """Copies `length` bytes, and pads them with zeros to one MAD."""
    packet = Mad()
    Buffer.copy(packet, 0, source, offset, length)  # Compiled, naming the class makes this a direct call.
    return packet


def copy_smp(source: Buffer, offset: int) -> Smp:
    smp = Smp()
    Buffer.copy(smp, 0, source, offset, MAD_SIZE)
    return smp


def first_packet(message: Buffer) -> Mad:
    """A copy of the start of a message, which has its headers."""
    return copy_packet(message, 0, min(message.size, MAD_SIZE))


def is_smp(mad: Mad) -> bool:
    """Whether it is a subnet management packet (SMP)."""
    mad_class: int = mad.mad_class
    return mad_class in (LID_ROUTED_CLASS, DIRECTED_CLASS)


def is_directed(mad: Mad) -> bool:
    return mad.mad_class == DIRECTED_CLASS


def has_oui(mad_class: int) -> bool:
    """Whether MADs of this class name a vendor, by its organizationally unique identifier (OUI)."""
    return FIRST_OUI_CLASS <= mad_class <= LAST_OUI_CLASS


def is_rmpp(mad: Mad) -> bool:
    """Whether it is part of an RMPP transfer, as data or as a control packet."""
    return mad.mad_class in RMPP_DATA_OFFSETS and RmppMad.at(mad).is_active != 0


def is_get_or_set(mad: Mad) -> bool:
    return mad.method in (Method.GET, Method.SET)


def is_response(mad: Mad) -> bool:
    return mad.method & RESPONSE_BIT != 0 or mad.method == Method.TRAP_REPRESS


def is_for_firmware(mad: Mad) -> bool:
    """Whether the node's own agents take it. SMInfo is the one SMP that a subnet manager answers."""
    if is_smp(mad):
        if mad.method == Method.TRAP_REPRESS:
            return mad.attribute == SmpAttribute.NOTICE
        return is_get_or_set(mad) and mad.attribute != SmpAttribute.SM_INFO
    return is_get_or_set(mad) and mad.mad_class == MadClass.PERFORMANCE


def turn_into_response(mad: Mad) -> None:
    """A Get and a Set both get a GetResp. On a directed route, it retraces the request's path."""
    mad.method = Method.GET_RESPONSE
    mad.is_returning = is_directed(mad)


def turn_into_refusal(mad: Mad) -> None:
    """Turns a Get or a Set that no agent serves into the response that says so."""
    turn_into_response(mad)
    mad.status = MadStatus.UNSUPPORTED_ATTRIBUTE
