"""The checks of one queue pair (QP): of each send when it is posted, when it is read and when it ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from softhca.api.findings import (
    BUFFER_CHANGED,
    INLINE_TOO_LONG,
    PEER_NOT_READY,
    UNSIGNALED_QUEUE,
    FindingKind,
)
from softhca.sanitizer.holding import Holds
from softhca.sanitizer.log import Culprit, FindingLog
from softhca.sanitizer.memory import RegionKeys, Release
from softhca.sanitizer.peers import End, Mismatch, compare_direction, compare_paths, describe_unreadiness
from softhca.sanitizer.sends import HeldSendQueue, PostedSend
from softhca.sanitizer.stacks import Stack
from softhca.transport.codes import QpState, SendFlags, Status
from softhca.transport.observer import QpObserver
from softhca.transport.qp import QueuePair
from softhca.transport.queues import Arming
from softhca.transport.retries import RETRY_FOR_EVER
from softhca.transport.work import SendWqe, Sge
from softhca.verbs.qp import QpCapacity
from softhca.wire.burst import Burst, psn_distance
from softhca.wire.headers import PSN_MASK
from softhca.wire.opcodes import Operation

MAX_HELD_WRITES = 64


@dataclass
class QpOwner:
    """What the QPs of one open device share."""

    log: FindingLog
    holds: Holds
    keys: RegionKeys
    directory: defaultdict[int, list[WatchedQp]]
    """The watched QPs of the whole fabric, by their numbers."""
    find_receive_cq: Callable[[int], int | None]
    """Gives the handle of the receive CQ of the QP with this number."""
    culprit: Culprit
    command: Stack = ()
    """Where the program has given the command that is being served."""
    qps: dict[int, WatchedQp] = field(default_factory=dict)
    busy: set[WatchedQp] = field(default_factory=set)
    """Those that have had a send since they were last found to have none."""


class WatchedQp(QpObserver):
    def __init__(self, owner: QpOwner, qp: QueuePair) -> None:
        self.owner = owner
        self.qp = qp
        self.end = End(qp, owner.culprit)
        self.sends = HeldSendQueue(qp, owner.holds, self.on_posted, self.on_finished)
        self.capacity: QpCapacity | None = None
        self.unsignaled = 0
        """So many requests have been posted since the last that was signaled."""
        self.compared: set[str] = set()
        """Which of "paths" and "sends" have been compared with the peer's attributes."""
        qp.queues.send, qp.observer = self.sends, self
        owner.qps[qp.number] = self
        owner.directory[qp.number].append(self)

    def report(self, kind: FindingKind, message: str, *calls: tuple[str, Stack]) -> None:
        self.owner.log.report(kind, self.end.owner, f"QP {self.qp.number:#x}: {message}", *calls)

    def name(self, wqe: SendWqe) -> str:
        return self.qp.queues.send_cq.name_request(wqe.kind.opcode.name, wqe.wr_id)

    def before_state(self, state: QpState) -> None:
        """What has been acknowledged must be delivered, and not flushed."""
        if state is QpState.ERR and self in self.owner.holds.writes:
            self.owner.holds.forget_writes(self)
            self.release_writes()
        if state is QpState.RESET:
            self.unsignaled, self.compared = 0, set()
        if state is QpState.RTR and self.owner.keys.released:
            self.check_receives()
        self.end.enter(state, self.owner.command)

    def on_destroy(self) -> None:
        """A connection that has carried nothing is compared last, unless an end has moved on to another."""
        if (peer := self.find_peer()) is not None and peer.end.leads_to(self.end):
            self.compare_with(peer)
        self.owner.holds.forget_writes(self)
        self.owner.busy.discard(self)
        del self.owner.qps[self.qp.number]
        namesakes = self.owner.directory[self.qp.number]
        namesakes.remove(self)
        if not namesakes:
            del self.owner.directory[self.qp.number]
        self.qp.observer = None

    # The peer

    def find_peer(self) -> WatchedQp | None:
        """A guest's QP, or one on another machine, is not known. Two subnets may have the same addresses."""
        if not self.qp.rules.has_fixed_peer or self.end.rtr is None:
            return None
        found = [one for one in self.owner.directory.get(self.qp.dest_qpn, ()) if self.end.leads_to(one.end)]
        return found[0] if len(found) == 1 else None

    def compare_with(self, peer: WatchedQp) -> None:
        """This waits for the first send, because until then either end may still be connected anew."""
        if not (self.end.is_receiving() and peer.end.is_receiving()):
            return
        if "paths" not in self.compared:
            self.compared.add("paths")
            self.report_mismatches(compare_paths(self.end, peer.end))
        if peer.end.leads_to(self.end):
            peer.compared.add("paths")
            for sender, receiver in ((self, peer), (peer, self)):
                if "sends" not in sender.compared and sender.end.rts is not None:
                    sender.compared.add("sends")
                    sender.report_mismatches(compare_direction(sender.end, receiver.end))

    def report_mismatches(self, mismatches: Iterable[Mismatch]) -> None:
        for kind, message, own, peers in mismatches:
            self.report(kind, message, ("modified", own.stack), ("its peer was modified", peers.stack))

    def may_receive(self) -> bool:
        """Whether a message may still arrive."""
        if not self.qp.rules.has_fixed_peer:
            return self.end.is_receiving()
        peer = self.find_peer()
        return self.end.is_receiving() and peer is not None and peer.qp.state is not QpState.ERR

    # Sends

    def on_posted(self, send: PostedSend) -> None:
        wqe, qp = send.wqe, self.qp
        self.owner.busy.add(self)
        self.unsignaled = 0 if qp.signals_all or wqe.flags & SendFlags.SIGNALED else self.unsignaled + 1
        for sge in wqe.sges:
            if sge.space is None:
                self.check_buffer(send, self.owner.keys, sge.lkey, sge.address, sge.length)
        if wqe.kind.operation is None or not qp.rules.has_fixed_peer:
            return
        peer = self.find_peer()
        needs_receive = wqe.kind.may_solicit and not (qp.rules.is_reliable and qp.rnr_retry == RETRY_FOR_EVER)
        send.unreadiness = describe_unreadiness(None if peer is None else peer.end, needs_receive)
        if peer is not None:
            if "sends" not in self.compared:
                self.compare_with(peer)
            if wqe.kind.operation is not Operation.SEND:
                self.check_buffer(send, peer.owner.keys, wqe.rkey, wqe.remote_address, wqe.length)

    def check_buffer(self, send: PostedSend, keys: RegionKeys, key: int, iova: int, length: int) -> None:
        if (region := keys.find_stale(key, iova, length)) is not None:
            request = f"QP {self.qp.number:#x}: {self.name(send.wqe)}"
            send.is_reported = True
            send.reports.append(partial(keys.report_stale, region, self.end.owner, request, iova, length))

    def on_announced(self, stack: Stack, refused_inline: int) -> None:
        """The program's call to post has ended. A capacity of 0 requests stands for one that is unknown."""
        self.sends.announce(stack)
        assert self.capacity is not None
        depth, max_inline = self.capacity.max_send_wr, self.capacity.max_inline_data
        if depth and refused_inline > max_inline:
            message = f"a request has {refused_inline} inline bytes, and the QP was granted {max_inline}"
            self.report(INLINE_TOO_LONG, message, ("posted", stack))
        if 0 < depth <= self.unsignaled:
            self.unsignaled = 0
            message = f"all {depth} slots of the send queue hold requests that are not signaled"
            self.report(UNSIGNALED_QUEUE, message, ("posted", stack))

    def on_payload(self, request: SendWqe, burst: Burst) -> None:
        if (send := self.sends.unfinished.get(request)) is None or send.is_reported:
            return
        start = ((burst.psn - request.first_psn) & PSN_MASK) * self.qp.mtu
        if send.payload is None or (length := min(burst.length, send.copied - start)) <= 0:
            return
        equal = send.payload.count_equal(start, burst.payload, burst.offset, length)
        if equal == length or self.is_duplicate(burst):
            return
        send.is_reported = True
        offset = start + equal
        message = (
            f"byte {offset} of {self.name(request)} changed after the post, before the adapter had sent it"
        )
        region = next(filter(None, (self.owner.keys.current.get(sge.lkey) for sge in request.sges)), None)
        registered = () if region is None else region.registered
        self.report(BUFFER_CHANGED, message, ("posted", send.stack), ("registered", registered))

    def is_duplicate(self, burst: Burst) -> bool:
        """If only the acknowledgement was lost, the program may know from an answer that the peer has it."""
        if self.qp.outstanding.unwrap(burst.psn) >= self.qp.outstanding.sent_psn:
            return False
        peer = self.find_peer()
        return peer is None or psn_distance(burst.psn, peer.qp.responder.expected_psn) < 0

    def on_finished(self, send: PostedSend) -> None:
        """A request that has failed needs no finding, since hardware shows that too."""
        if send.unreadiness and send.wqe.status is Status.SUCCESS and (peer := self.find_peer()) is not None:
            message = f"{self.name(send.wqe)} was posted while its peer, {peer.end}, {send.unreadiness}"
            connected = () if peer.end.rtr is None else peer.end.rtr.stack
            self.report(PEER_NOT_READY, message, ("posted", send.stack), ("its peer reached RTR", connected))
            self.compare_with(peer)

    # Memory that is given up

    def check_sends(self, release: Release) -> None:
        for send in self.sends.unfinished.values():
            for sge in send.wqe.sges:
                if (
                    sge.lkey == release.region.key
                    and release.covers(sge.address, sge.length)
                    and not send.is_reported
                ):
                    send.is_reported = True
                    self.report_release(release, self.name(send.wqe), sge, send.stack)

    def check_receives(self) -> None:
        """A posted receive does no harm in a QP that no message can reach, so call this only if one can."""
        queues, released = self.qp.queues, self.owner.keys.released
        reported: set[Release] = set()
        for receive in queues.receive.peek_all():
            for sge in receive.sges:
                if (found := released.pop((sge.lkey, sge.address), None)) is not None and found[
                    0
                ] not in reported:
                    reported.add(found[0])
                    name = queues.receive_cq.name_request("a receive", receive.wr_id)
                    self.report_release(found[0], name, sge, posted=found[1])

    def report_release(self, release: Release, request: str, sge: Sge, posted: Stack) -> None:
        region, verb = release.region, release.verb
        region.is_reported = True
        message = (
            f"the buffer of {request}, at {sge.address:#x} in {region}, was {verb} before its completion"
        )
        calls = (verb, release.stack), ("posted", posted), ("registered", region.registered)
        self.report(release.kind, message, *calls)

    # Arriving messages

    def holds_writes(self) -> bool:
        """An RDMA WRITE has no completion here, and it must not pass the messages that came before it."""
        qp, holds = self.qp, self.owner.holds
        placements = qp.responder.receiver.scatter.placements
        if (
            0 < placements.count <= MAX_HELD_WRITES
            and qp.queues.receive_cq.arming is Arming.DISARMED
            and all(
                one.completion is not None or one.burst.head.operation is Operation.SEND for one in placements
            )
            and (handle := self.owner.find_receive_cq(qp.number)) is not None
        ):
            holds.hold_writes(self, handle)
            return True
        holds.forget_writes(self)
        return False

    def release_writes(self) -> None:
        if not self.qp.responder.write():
            self.qp.scheduler.soon(self.qp.responder)

    def has_armed_cq(self) -> bool:
        return self.sends.has_armed_cq()
