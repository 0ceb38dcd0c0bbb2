"""A port's questions to the subnet administrator, and its multicast memberships, which its users share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from errno import EINVAL, ENETRESET, ETIMEDOUT
from functools import partial
from typing import Any, TypeVar

from softhca.mad.dispatch import OWN_HALF, Agent, Dispatcher, Transaction
from softhca.mad.messages import MadAddress
from softhca.native import Buffer
from softhca.scheduler import SECOND
from softhca.wire.mad import BASE_VERSION, MadClass, Method
from softhca.wire.sa import SA_CLASS_VERSION, McMemberRecord, SaMad, SaRecord

R = TypeVar("R", bound=SaRecord)
RecordCallback = Callable[[R | int], None]
"""Takes the record, or an errno."""
ATTEMPTS = 4
JOIN_TIMEOUT = 4 * SECOND


@dataclass(eq=False)
class Group:
    record: McMemberRecord
    is_joined: bool = False
    members: list[RecordCallback[McMemberRecord]] = field(default_factory=list)


class SaClient(Agent):
    def __init__(self, dispatcher: Dispatcher, find_administrator: Callable[[], MadAddress]) -> None:
        super().__init__(False)
        self.dispatcher = dispatcher
        self.find_administrator = find_administrator
        self.asked = 0
        self.waiting: dict[int, tuple[type[SaRecord], RecordCallback[Any]]] = {}
        self.groups: list[Group] = []
        dispatcher.register(self)

    def close(self) -> None:
        self.dispatcher.unregister(self)

    def query(
        self, method: Method, kind: type[R], components: dict[str, Any], timeout: int, done: RecordCallback[R]
    ) -> None:
        self.asked = self.asked + 1 & OWN_HALF
        mad = SaMad(
            base_version=BASE_VERSION,
            mad_class=MadClass.SUBNET_ADMINISTRATION,
            class_version=SA_CLASS_VERSION,
            method=method,
            transaction=self.asked,
            attribute=kind.ATTRIBUTE,
            component_mask=sum(1 << bit for bit, name in enumerate(kind.COMPONENTS) if name in components),
            payload=bytes(kind(**components)),
        )
        self.dispatcher.send(self, mad, self.find_administrator(), max(timeout // ATTEMPTS, 1), ATTEMPTS - 1)
        self.waiting[self.asked] = kind, done

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        mad = SaMad.at(message)
        if waiting := self.waiting.pop(mad.transaction & OWN_HALF, None):
            kind, done = waiting
            done(EINVAL if mad.status else kind.parse(mad.payload))

    def time_out(self, request: Transaction) -> None:
        self.waiting.pop(SaMad.at(request.message).transaction & OWN_HALF)[1](ETIMEDOUT)

    def join(self, components: dict[str, Any], member: RecordCallback[McMemberRecord]) -> Callable[[], None]:
        """Returns the way to leave. A member hears the record, or an errno if it fails or is put out."""
        asked = McMemberRecord(**components)
        group = self.find_group(asked)
        if group is None:
            group = Group(asked)
            self.query(Method.SET, McMemberRecord, components, JOIN_TIMEOUT, partial(self.joined, group))
            self.groups.append(group)
        group.members.append(member)
        if group.is_joined:
            member(group.record)
        return partial(self.leave, group, member)

    def find_group(self, asked: McMemberRecord) -> Group | None:
        """An MGID of zero asks the administrator for a new group."""
        for group in self.groups if any(asked.mgid) else ():
            if (group.record.mgid, group.record.join_state) == (asked.mgid, asked.join_state):
                return group
        return None

    def joined(self, group: Group, outcome: McMemberRecord | int) -> None:
        if isinstance(outcome, int):
            self.dissolve(group, outcome)
            return
        outcome.join_state = group.record.join_state  # the answer has all that the port holds
        group.record, group.is_joined = outcome, True
        for member in list(group.members):
            member(outcome)
        self.leave_if_empty(group)

    def leave(self, group: Group, member: RecordCallback[McMemberRecord]) -> None:
        if member in group.members:
            group.members.remove(member)
            self.leave_if_empty(group)

    def leave_if_empty(self, group: Group) -> None:
        if group.is_joined and not group.members:
            group.is_joined = False
            self.groups.remove(group)
            components = {name: getattr(group.record, name) for name in ("mgid", "port_gid", "join_state")}
            self.query(Method.DELETE, McMemberRecord, components, JOIN_TIMEOUT, lambda outcome: None)

    def dissolve(self, group: Group, error: int) -> None:
        self.groups.remove(group)
        members, group.members, group.is_joined = group.members, [], False
        for member in members:
            member(error)

    def forget_groups(self) -> None:
        """The administrator has: the port went down, or a new manager has taken over."""
        for group in [group for group in self.groups if group.is_joined]:
            self.dissolve(group, ENETRESET)
