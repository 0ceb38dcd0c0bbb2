"""Work requests, for code that uses a device from Python, as a kernel module would.

A program's provider library writes its requests straight into the queues, in the adapter's own format. In
both cases `wr_id` is the user's own number, which comes back in the completion.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from softhca.transport.codes import SendFlags, WorkOpcode
from softhca.transport.work import Binding
from softhca.verbs.objects import AddressHandle


class Segment(NamedTuple):
    """A scatter/gather entry: a range within the memory region that has this local key."""

    address: int
    length: int
    lkey: int


@dataclass(frozen=True)
class ReceiveRequest:
    segments: Sequence[Segment] = ()
    wr_id: int = 0


@dataclass(frozen=True)
class SendRequest:
    """Like `ibv_send_wr`. The opcode decides which of the fields count."""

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
    swap_mask: int = 0
    compare_mask: int = 0
    remote_srqn: int = 0
    binding: Binding | None = None
    ah: AddressHandle | None = None
    remote_qpn: int = 0
    qkey: int = 0
    dc_key: int = 0
    pkey_index: int = 0
    """Only QP1 chooses a partition key for each send. Other queue pairs have it as an attribute."""
