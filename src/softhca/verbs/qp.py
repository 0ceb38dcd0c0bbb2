"""The queue pair (QP), as a user of a device sees it.

A QP is a send queue and a receive queue. Its service is reliable connected (RC), unreliable connected (UC) or
unreliable datagram (UD). Some devices also have XRC and DC, which transport/services.py explains.

A new QP is in the state RESET. `modify` takes it through INIT, where receives can be posted, and "ready to
receive" (RTR) to "ready to send" (RTS). Each step requires some attributes, such as the peer's address and QP
number. "Send queue drained" (SQD) pauses sending, and an error leads to "send queue error" (SQE) or to ERR,
where work requests complete without being executed. This module checks what the user asks for. transport/
executes the work.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from errno import EBUSY
from typing import TYPE_CHECKING, NamedTuple

from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import QpState, QpType
from softhca.transport.services import RECEIVING_TYPES, SENDING_TYPES
from softhca.transport.states import check_transition
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.errors import VerbError, check_range, invalid
from softhca.verbs.objects import Resource
from softhca.verbs.queues import VerbsCq, VerbsSrq
from softhca.verbs.requests import ReceiveRequest, SendRequest
from softhca.verbs.user import UserCall
from softhca.wire.headers import (
    FIRST_MULTICAST_LID,
    MTU_CODES,
    MULTICAST_GID_PREFIX,
    PERMISSIVE_LID,
    PSN_MASK,
    QPN_MASK,
)
from softhca.wire.opcodes import Service
from softhca.wire.roce import is_multicast_gid

if TYPE_CHECKING:  # A device and its objects own each other.
    from softhca.verbs.device import Device

TIMER_MASK = 31
RETRY_MASK = 7
# Linux's drivers cut these attributes to the width of the adapter's field, and programs rely on that.
TRUNCATED = {
    "rq_psn": PSN_MASK,
    "sq_psn": PSN_MASK,
    "dest_qpn": QPN_MASK,
    "retry_cnt": RETRY_MASK,
    "rnr_retry": RETRY_MASK,
    "timeout": TIMER_MASK,
    "min_rnr_timer": TIMER_MASK,
}
# In these states a QP accepts send work requests, even if it only holds or flushes them.
SENDING_STATES = (QpState.RTS, QpState.SQD, QpState.SQE, QpState.ERR)


@dataclass(frozen=True)
class QpCapacity:
    """The limits of each queue: work requests (WR), and scatter/gather entries (SGE) in one request."""

    max_send_wr: int = 16
    max_recv_wr: int = 16
    max_send_sge: int = 1
    max_recv_sge: int = 1
    max_inline_data: int = 0


class SpecialQp(NamedTuple):
    """QP0 or QP1 of a port, which carry management datagrams. The service is UD, and the port is fixed."""

    number: int
    port: int


@dataclass(frozen=True)
class QpInit:
    """What is fixed when a QP is created. With `signals_all`, every send gets a completion."""

    service: Service
    send_cq: VerbsCq | None
    recv_cq: VerbsCq | None
    """Only an XRC target has no CQs."""
    capacity: QpCapacity = QpCapacity()
    srq: VerbsSrq | None = None
    signals_all: bool = False
    special: SpecialQp | None = None
    is_target: bool = False
    """On XRC and DC, a QP is either an initiator, which only sends, or a target, which only receives."""
    dc_key: int = 0
    """A DC target serves only the initiators that know this key."""

    @property
    def type(self) -> QpType:
        return (RECEIVING_TYPES if self.is_target else SENDING_TYPES)[self.service]


class VerbsQp(Resource):
    KIND = "QP"
    number: int
    capacity: QpCapacity
    """What the QP really has, which is at least what was asked for."""

    def __init__(self, device: Device, init: QpInit) -> None:
        super().__init__(device)
        self.init = init
        self.groups: dict[tuple[bytes, int], int] = {}
        """The port on which the QP has attached to each multicast group, by the group's GID and LID."""
        self.repeated_groups: set[tuple[bytes, int]] = set()
        """The GID and LID of each attachment to a group that the QP was attached to already."""
        self.doorbell: Doorbell | None = None
        """A driver sets this if its provider library announces new work by the QP's handle."""
        self.on_state: Callable[[QpState], None] | None = None
        """A driver that sets `doorbell` calls this with each new state."""

    def __str__(self) -> str:
        return f"QP {self.number:#x}"

    def modify(self, change: QpAttributes, user: UserCall | None = None) -> None:
        """Sets the attributes that are given, and moves the QP to `change.state` if that is given."""
        present = self.query()
        assert present.state is not None
        if change.cur_state not in (None, present.state):
            raise invalid(f"cur_qp_state does not match: the QP is in {present.state.name}")
        target = present.state if change.state is None else change.state
        given = change.given()
        if self.init.special is not None and target is QpState.INIT:
            check_range("port_num", change.port, self.init.special.port, self.init.special.port)
            given.add("port")
        try:
            check_transition(self.init.type, present.state, target, given)
        except ValueError as error:
            raise invalid(str(error)) from None
        if self.is_draining() and target in (QpState.RTS, QpState.SQD) and change.given() - {"state"}:
            raise invalid("the send queue is still draining: wait for the SQ_DRAINED event")
        self.check_values(change, change.port or present.port or 1)
        values = {name: getattr(change, name) for name in given}
        values["state"] = target
        for name in given & TRUNCATED.keys():
            values[name] &= TRUNCATED[name]
        if change.alt_path is not None:
            values["alt_path"] = replace(change.alt_path, timeout=change.alt_path.timeout & TIMER_MASK)
        self._modify(QpAttributes(**values), present.state, user)

    def check_values(self, change: QpAttributes, port: int) -> None:
        device = self.device
        check_range("port_num", change.port, 1, device.attributes.phys_port_cnt)
        check_range("pkey_index", change.pkey_index, 0, device.attributes.max_pkeys - 1)
        check_range("max_rd_atomic", change.max_qp_rd_atomic, 0, device.attributes.max_qp_init_rd_atom)
        check_range("max_dest_rd_atomic", change.max_dest_rd_atomic, 0, device.attributes.max_qp_rd_atom)
        if change.path_mtu is not None:
            check_range("path_mtu", change.path_mtu, min(MTU_CODES), device.port_immutable(port).max_mtu)
            if change.path_mtu not in MTU_CODES:
                raise invalid(f"path_mtu is {change.path_mtu}, expected a power of two")
        if change.av is not None:
            check_range("ah_attr.port_num", change.av.port, port, port)
            is_destination = self.init.service is not Service.DC  # There each request has its own.
            (device.check_address if is_destination else device.check_source)(change.av)
        if (alternate := change.alt_path) is not None:
            if device.protocol(port).is_roce:
                raise invalid("a RoCE port has no alternate path")
            check_range("alt_ah_attr.port_num", alternate.av.port, alternate.port, alternate.port)
            check_range("alt_pkey_index", alternate.pkey_index, 0, device.attributes.max_pkeys - 1)
            device.check_address(alternate.av)

    def attach_multicast(self, gid: bytes, lid: int) -> None:
        """Makes the QP receive the packets of the group with this global and local identifier (GID, LID)."""
        if self.init.service is not Service.UD:
            raise invalid("only a UD QP can join a multicast group")
        port = self.query().port or 1
        if self.device.protocol(port).is_roce:
            if not is_multicast_gid(gid):
                raise invalid("a multicast GID begins with 0xff, or holds an IPv4 multicast address")
        elif gid[0] != MULTICAST_GID_PREFIX or not FIRST_MULTICAST_LID <= lid < PERMISSIVE_LID:
            raise invalid("a multicast GID begins with 0xff, and its LID lies from 0xc000 to 0xfffe")
        attachments, for_program = self.device.multicast, not self.device.objects.belongs_to_kernel(self)
        if attachments.is_attached(self, gid):
            self.repeated_groups.add((gid, lid))
            return
        attachments.check_room(gid, self.device.attributes, for_program)
        self._attach_multicast(gid, lid)
        self.groups[gid, lid] = port
        self.device.listen_to_group(port, lid, True)
        attachments.add(self, gid, for_program)

    def detach_multicast(self, gid: bytes, lid: int) -> None:
        """Undoes every attachment to the group.

        An adapter knows a group by its GID alone, so `lid` may be any of those that the QP was attached with.
        """
        if (gid, lid) not in self.groups and (gid, lid) not in self.repeated_groups:
            raise invalid("the QP is not attached to that multicast group")
        lid = next(first_lid for known, first_lid in self.groups if known == gid)
        self.repeated_groups = {group for group in self.repeated_groups if group[0] != gid}
        self._detach_multicast(gid, lid)
        self.device.listen_to_group(self.groups.pop((gid, lid)), lid, False)
        self.device.multicast.remove(self, gid, not self.device.objects.belongs_to_kernel(self))

    def destroy(self) -> None:
        if self.groups:
            raise VerbError(EBUSY, "the QP is still attached to a multicast group")
        super().destroy()
        self.on_state = None
        self.device.special_qps.discard(self.init.special)

    @abstractmethod
    def query(self) -> QpAttributes: ...

    @abstractmethod
    def is_draining(self) -> bool:
        """Whether the QP is in SQD, and has still to finish sends that it had begun."""

    @abstractmethod
    def post_send(self, *requests: SendRequest) -> None:
        """With no requests, this starts on those that a program has written into the queue itself."""

    @abstractmethod
    def post_receive(self, *requests: ReceiveRequest) -> None: ...

    @abstractmethod
    def _modify(self, change: QpAttributes, current: QpState, user: UserCall | None) -> None:
        """`change.state` is always given, even if the QP stays in its state."""

    @abstractmethod
    def _attach_multicast(self, gid: bytes, lid: int) -> None: ...

    @abstractmethod
    def _detach_multicast(self, gid: bytes, lid: int) -> None: ...
