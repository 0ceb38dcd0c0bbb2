"""Work requests, for code that uses a device from Python as a kernel module would."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from softhca.transport.codes import SendFlags, WorkOpcode
from softhca.transport.work import Binding

if TYPE_CHECKING:
    from softhca.verbs.objects import AddressHandle


class Segment(NamedTuple):
    address: int
    length: int
    lkey: int


@dataclass(frozen=True)
class ReceiveRequest:
    segments: Sequence[Segment] = ()
    wr_id: int = 0


@dataclass(frozen=True)
class SendRequest:
    opcode: WorkOpcode
    segments: Sequence[Segment] = ()
    wr_id: int = 0
    flags: int = SendFlags.SIGNALED
    inline: bytes | None = None
    immediate: int = 0
    invalidate_rkey: int = 0
    remote_address: int = 0
    rkey: int = 0
    swap_add: int = 0
    compare: int = 0
    binding: Binding | None = None
    ah: AddressHandle | None = None
    remote_qpn: int = 0
    qkey: int = 0
    pkey_index: int = 0
    """For QP1 only."""
