"""The checks of a queue pair's (QP's) sends: when each is posted, when it is read and when it ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final, final

from softhca.api.findings import BUFFER_CHANGED, INLINE_TOO_LONG, PEER_NOT_READY, UNSIGNALED_QUEUE
from softhca.native import U64, Buffer, Transfer
from softhca.sanitizer.memory import RegionKeys
from softhca.sanitizer.peers import End
from softhca.sanitizer.stacks import Stack
from softhca.transport.codes import Access, SendFlags, Status
from softhca.transport.keys import AccessError
from softhca.transport.qp import QueuePair
from softhca.transport.retries import RETRY_FOR_EVER
from softhca.transport.work import SendWqe, Sge
from softhca.wire.burst import Burst, psn_distance
from softhca.wire.headers import PSN_MASK
from softhca.wire.opcodes import Operation

MAX_COPIED: Final = 64 << 20  # A QP's buffers are not compared beyond this many outstanding bytes.


@final
class PostedSend:
    def __init__(self, wqe: SendWqe) -> None:
        self.wqe = wqe
        self.stack: Stack = ()
        self.payload: Buffer | None = None  # Its first `copied` bytes are what the buffers held at the post.
        self.copied = 0
        self.unreadiness = ""  # This says why the peer could not have taken it then.
        self.is_announced = False
        self.is_reported = False
        # A doorbell can come before the note that says where the request was posted. This waits for that.
        self.report: Callable[[Stack], None] | None = None

    def announce(self, stack: Stack) -> None:
        report = self.report
        self.stack = stack
        self.is_announced = True
        self.report = None
        if report is not None:
            report(stack)


@final
class SendChecks:
    def __init__(self, end: End) -> None:
        self.end = end
        self.qp: QueuePair = end.qp
        self.keys: RegionKeys = end.keys
        self.unfinished: dict[SendWqe, PostedSend] = {}
        self.copied = 0
        self.fetching = 0  # So many of the unfinished requests are READs and atomics.
        self.unsignaled = 0  # So many requests have been posted since the last that was signaled.
        self.transfer = Transfer()

    def reset(self) -> None:
        self.unfinished = {}
        self.copied = self.fetching = self.unsignaled = 0

    def name(self, wqe: SendWqe) -> str:
        return self.qp.queues.send_cq.name_request(wqe.kind.opcode.name, wqe.wr_id)

    def on_posted(self, wqe: SendWqe) -> PostedSend:
        sge: Sge
        send = PostedSend(wqe)
        self.unfinished[wqe] = send
        self.fetching += wqe.kind.fetches
        self.unsignaled = 0 if self.qp.signals_all or wqe.flags & SendFlags.SIGNALED else self.unsignaled + 1
        for sge in wqe.sges:
            if sge.space is None:
                self.check_key(send, self.keys, sge.lkey, sge.address, sge.length)
        if wqe.kind.operation is not None and self.qp.rules.has_fixed_peer:
            self.check_peer(send)
        # A fenced request waits for earlier READs, which may rightly fill its buffer.
        is_fenced: bool = self.fetching > 0 and wqe.flags & SendFlags.FENCE != 0
        if (
            wqe.sges
            and wqe.status is Status.SUCCESS
            and not (wqe.kind.fetches or is_fenced or send.is_reported)
        ):
            self.copy_payload(send)
        return send

    def check_key(self, send: PostedSend, keys: RegionKeys, key: int, iova: U64, length: int) -> None:
        region = keys.find_stale(key, iova, length)
        if region is not None:
            request = f"QP {self.qp.number:#x}: {self.name(send.wqe)}"
            send.is_reported = True
            send.report = partial(keys.report_stale, region, self.end.owner, request, iova, length)

    def check_peer(self, send: PostedSend) -> None:
        """A sender that retries for ever may rightly count on that until its peer has posted a receive."""
        qp, wqe = self.qp, send.wqe
        peer = self.end.find_peer()
        if not (qp.completer.has_succeeded and self.end.are_sends_compared):
            retries_for_ever: bool = qp.rules.is_reliable and qp.rnr_retry == RETRY_FOR_EVER
            send.unreadiness = self.end.describe_unreadiness(wqe.kind.may_solicit and not retries_for_ever)
            if peer is not None:
                self.end.compare_with(peer)
        if peer is not None and wqe.kind.operation is not Operation.SEND:
            self.check_key(send, peer.keys, wqe.rkey, wqe.remote_address, wqe.length)

    def copy_payload(self, send: PostedSend) -> None:
        length: int = min(send.wqe.length, MAX_COPIED - self.copied)
        send.wqe.join_inline()
        try:
            self.qp.keys.map_list(self.transfer, send.wqe, self.qp.pd, Access.LOCAL_READ, 0, length)
        except AccessError:  # The requester will fail the request for that.
            return
        send.payload = self.transfer.read()
        send.copied = self.transfer.moved
        self.copied += send.copied

    def check_capacity(self, depth: int, max_inline: U64, refused_inline: U64, stack: Stack) -> None:
        """The program's call to post has ended. `refused_inline` is 0 unless that call has failed."""
        if refused_inline > max_inline:
            message = f"a request has {refused_inline} inline bytes, and the QP was granted {max_inline}"
            self.end.report(INLINE_TOO_LONG, message, ("posted", stack))
        if self.unsignaled >= depth:
            self.unsignaled = 0
            message = f"all {depth} slots of the send queue hold requests that are not signaled"
            self.end.report(UNSIGNALED_QUEUE, message, ("posted", stack))

    def on_payload(self, wqe: SendWqe, burst: Burst) -> None:
        send: PostedSend | None = self.unfinished.get(wqe)
        if send is None or send.payload is None or send.is_reported:
            return
        start: int = ((burst.psn - wqe.first_psn) & PSN_MASK) * self.qp.mtu
        length: int = min(burst.length, send.copied - start)
        if length <= 0:
            return
        equal: int = send.payload.count_equal(start, burst.payload, burst.offset, length)
        if equal < length and not self.is_duplicate(burst):
            send.is_reported = True
            region = self.keys.current.get(wqe.sges[-1].lkey)
            calls = ("posted", send.stack), ("registered", () if region is None else region.registered)
            message = f"byte {start + equal} of {self.name(wqe)} changed before the adapter had sent it"
            self.end.report(BUFFER_CHANGED, message, *calls)

    def is_duplicate(self, burst: Burst) -> bool:
        """If only the acknowledgement was lost, the program may know from an answer that the peer has it."""
        if self.qp.outstanding.unwrap(burst.psn) >= self.qp.outstanding.sent_psn:
            return False
        peer = self.end.find_peer()
        return peer is None or psn_distance(burst.psn, peer.qp.responder.expected_psn) < 0

    def on_finished(self, wqe: SendWqe) -> None:
        send: PostedSend | None = self.unfinished.pop(wqe, None)
        if send is None:
            return
        self.copied -= send.copied
        self.fetching -= wqe.kind.fetches
        send.announce(send.stack)
        # A request that has failed needs no finding, since hardware shows that too.
        peer = self.end.find_peer() if send.unreadiness and wqe.status is Status.SUCCESS else None
        if peer is not None:
            message = f"{self.name(wqe)} was posted while its peer, {peer}, {send.unreadiness}"
            calls = (
                ("posted", send.stack),
                ("its peer reached RTR", () if peer.rtr is None else peer.rtr.stack),
            )
            self.end.report(PEER_NOT_READY, message, *calls)
            self.end.compare_with(peer)
