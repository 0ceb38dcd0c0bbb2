"""The opcode table (IBA 9.2.1): what each opcode means, and which headers follow the base transport header.

An opcode gives a packet's service, its operation, and its place in its message. A message that fits one
packet is sent as ONLY. A longer one is sent as FIRST, any number of MIDDLE, and LAST.

The specification leaves the opcodes from 0xC0 on to manufacturers. Those of DC and of masked atomics lie
there. A ConnectX's are not public, so ours are our own, and docs/xrc_dc.md describes them.
"""

from __future__ import annotations

from enum import Enum, IntEnum, auto
from typing import Final, final

from softhca.wire.headers import (
    Aeth,
    AtomicAckEth,
    AtomicEth,
    DcEth,
    Deth,
    Ieth,
    ImmDt,
    MaskedAtomicEth,
    Reth,
    XrcEth,
)
from softhca.wire.layout import Layout


class Service(IntEnum):
    """The transport service, as the top three bits of an opcode."""

    RC = 0x00  # Reliable connection
    UC = 0x20  # Unreliable connection
    UD = 0x60  # Unreliable datagram
    XRC = 0xA0  # Extended reliable connection
    DC = 0xC0  # Dynamically connected


class Operation(Enum):
    SEND = auto()
    RDMA_WRITE = auto()
    RDMA_READ = auto()
    COMPARE_SWAP = auto()
    FETCH_ADD = auto()
    MASKED_COMPARE_SWAP = auto()
    MASKED_FETCH_ADD = auto()
    ATOMIC_WRITE = auto()
    READ_RESPONSE = auto()
    ACKNOWLEDGE = auto()
    ATOMIC_ACKNOWLEDGE = auto()
    CONNECT = auto()
    ACCEPT = auto()
    KEEP_ALIVE = auto()
    DISCONNECT = auto()


MASKED_ATOMICS = (Operation.MASKED_COMPARE_SWAP, Operation.MASKED_FETCH_ADD)
ATOMICS = (Operation.COMPARE_SWAP, Operation.FETCH_ADD, *MASKED_ATOMICS)
"""These return the value that the memory had before."""
NEED_RESPONSE = (Operation.RDMA_READ, *ATOMICS, Operation.ATOMIC_WRITE)
"""Each of these requests gets a response of its own. A plain acknowledgement does not complete it."""
RESPONSES = (Operation.READ_RESPONSE, Operation.ACKNOWLEDGE, Operation.ATOMIC_ACKNOWLEDGE, Operation.ACCEPT)

# A service may have a header that comes first in each of its requests, or in each of its responses.
REQUEST_HEADERS: dict[Service, type[Layout]] = {Service.UD: Deth, Service.XRC: XrcEth, Service.DC: DcEth}
RESPONSE_HEADERS: dict[Service, type[Layout]] = {Service.DC: DcEth}


@final
class Opcode:
    def __init__(
        self, service: Service, code: int, name: str, operation: Operation, headers: tuple[type[Layout], ...]
    ) -> None:
        self.service = service
        self.code: int = code
        self.name: str = f"{service.name}_{name}"
        self.operation = operation
        self.is_response: bool = operation in RESPONSES
        common = (RESPONSE_HEADERS if self.is_response else REQUEST_HEADERS).get(service)
        self.headers: tuple[type[Layout], ...] = headers if common is None else (common, *headers)
        self.header_size: int = sum(header.SIZE for header in self.headers)
        self.middle_header_size: int = 0 if common is None else common.SIZE
        self.starts: bool = "MIDDLE" not in name and "LAST" not in name
        self.ends: bool = "MIDDLE" not in name and "FIRST" not in name
        self.has_immediate: bool = ImmDt in headers
        self.has_invalidate: bool = Ieth in headers
        self.is_atomic: bool = operation in ATOMICS
        self.is_masked: bool = operation in MASKED_ATOMICS
        self.needs_response: bool = operation in NEED_RESPONSE
        self.middle: Opcode | None = None  # A FIRST or a MIDDLE has the MIDDLE of its operation.

    def __repr__(self) -> str:
        return self.name


_RC = (Service.RC,)
_DC = (Service.DC,)
_RELIABLE = (Service.RC, Service.XRC, Service.DC)
_CONNECTED = (*_RELIABLE, Service.UC)
_ALL = (*_CONNECTED, Service.UD)
_TABLE: list[tuple[int, str, Operation, tuple[type[Layout], ...], tuple[Service, ...]]] = [
    (0x00, "SEND_FIRST", Operation.SEND, (), _CONNECTED),
    (0x01, "SEND_MIDDLE", Operation.SEND, (), _CONNECTED),
    (0x02, "SEND_LAST", Operation.SEND, (), _CONNECTED),
    (0x03, "SEND_LAST_WITH_IMMEDIATE", Operation.SEND, (ImmDt,), _CONNECTED),
    (0x04, "SEND_ONLY", Operation.SEND, (), _ALL),
    (0x05, "SEND_ONLY_WITH_IMMEDIATE", Operation.SEND, (ImmDt,), _ALL),
    (0x06, "RDMA_WRITE_FIRST", Operation.RDMA_WRITE, (Reth,), _CONNECTED),
    (0x07, "RDMA_WRITE_MIDDLE", Operation.RDMA_WRITE, (), _CONNECTED),
    (0x08, "RDMA_WRITE_LAST", Operation.RDMA_WRITE, (), _CONNECTED),
    (0x09, "RDMA_WRITE_LAST_WITH_IMMEDIATE", Operation.RDMA_WRITE, (ImmDt,), _CONNECTED),
    (0x0A, "RDMA_WRITE_ONLY", Operation.RDMA_WRITE, (Reth,), _CONNECTED),
    (0x0B, "RDMA_WRITE_ONLY_WITH_IMMEDIATE", Operation.RDMA_WRITE, (Reth, ImmDt), _CONNECTED),
    (0x0C, "RDMA_READ_REQUEST", Operation.RDMA_READ, (Reth,), _RELIABLE),
    (0x0D, "RDMA_READ_RESPONSE_FIRST", Operation.READ_RESPONSE, (Aeth,), _RELIABLE),
    (0x0E, "RDMA_READ_RESPONSE_MIDDLE", Operation.READ_RESPONSE, (), _RELIABLE),
    (0x0F, "RDMA_READ_RESPONSE_LAST", Operation.READ_RESPONSE, (Aeth,), _RELIABLE),
    (0x10, "RDMA_READ_RESPONSE_ONLY", Operation.READ_RESPONSE, (Aeth,), _RELIABLE),
    (0x11, "ACKNOWLEDGE", Operation.ACKNOWLEDGE, (Aeth,), _RELIABLE),
    (0x12, "ATOMIC_ACKNOWLEDGE", Operation.ATOMIC_ACKNOWLEDGE, (Aeth, AtomicAckEth), _RELIABLE),
    (0x13, "COMPARE_SWAP", Operation.COMPARE_SWAP, (AtomicEth,), _RELIABLE),
    (0x14, "FETCH_ADD", Operation.FETCH_ADD, (AtomicEth,), _RELIABLE),
    (0x16, "SEND_LAST_WITH_INVALIDATE", Operation.SEND, (Ieth,), _RELIABLE),
    (0x17, "SEND_ONLY_WITH_INVALIDATE", Operation.SEND, (Ieth,), _RELIABLE),
    (0x18, "CONNECT", Operation.CONNECT, (), _DC),
    (0x19, "ACCEPT", Operation.ACCEPT, (), _DC),
    (0x1A, "KEEP_ALIVE", Operation.KEEP_ALIVE, (), _DC),
    (0x1B, "DISCONNECT", Operation.DISCONNECT, (), _DC),
    (0x1D, "ATOMIC_WRITE", Operation.ATOMIC_WRITE, (Reth,), _RC),
]

# The rest of RC's and XRC's opcodes are reserved, so the top three bits of these do not give the service.
_MASKED_TABLE: list[tuple[int, Operation, Service]] = [
    (0xE0, Operation.MASKED_COMPARE_SWAP, Service.RC),
    (0xE1, Operation.MASKED_FETCH_ADD, Service.RC),
    (0xE2, Operation.MASKED_COMPARE_SWAP, Service.XRC),
    (0xE3, Operation.MASKED_FETCH_ADD, Service.XRC),
    (0xE4, Operation.MASKED_COMPARE_SWAP, Service.DC),
    (0xE5, Operation.MASKED_FETCH_ADD, Service.DC),
]

OPCODES: Final[dict[int, Opcode]] = {
    service | code: Opcode(service, service | code, name, operation, headers)
    for code, name, operation, headers, services in _TABLE
    for service in services
} | {
    code: Opcode(service, code, operation.name, operation, (MaskedAtomicEth,))
    for code, operation, service in _MASKED_TABLE
}

# A guest's Ethernet frame that is not RoCE has no opcode. This stands for one, and is never on the wire.
PLAIN_FRAME: Final[Opcode] = Opcode(Service.UC, -1, "PLAIN_FRAME", Operation.SEND, ())


@final
class OpcodeSequence:
    """The opcodes that the packets of one kind of message take. `trailer` is a header of its last packet."""

    def __init__(self, service: Service, operation: Operation, trailer: type[Layout] | None = None) -> None:
        places = {
            (opcode.starts, opcode.ends): opcode
            for opcode in OPCODES.values()
            if opcode.service is service
            and opcode.operation is operation
            and (not opcode.ends or trailer_of(opcode) is trailer)
        }
        self.only: Opcode = places[True, True]
        self.first: Opcode = places.get((True, False), self.only)
        self.middle: Opcode = places.get((False, False), self.only)
        self.last: Opcode = places.get((False, True), self.only)
        self.first.middle = self.middle.middle = self.middle

    def opcode(self, starts: bool, ends: bool) -> Opcode:
        if starts:
            return self.only if ends else self.first
        return self.last if ends else self.middle


def trailer_of(opcode: Opcode) -> type[Layout] | None:
    return ImmDt if opcode.has_immediate else Ieth if opcode.has_invalidate else None


SEQUENCES: Final[dict[tuple[Service, Operation, type[Layout] | None], OpcodeSequence]] = {
    key: OpcodeSequence(*key)
    for key in {(opcode.service, opcode.operation, trailer_of(opcode)) for opcode in OPCODES.values()}
}
