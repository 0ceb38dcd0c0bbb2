"""A port's client of the subnet administrator (SA), as Linux's ib_sa module is.

It sends the queries of the host's own modules, such as those of rdma_cm for a path to a peer, and it joins
multicast groups. To the SA, the member of a group is a whole port. So the first user of a group on the port
joins it, later users share that membership, and the port leaves when the last of them does.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from errno import EINVAL, ENETRESET, ETIMEDOUT
from functools import partial
from typing import Any, TypeVar

from softhca.mad.dispatch import TRANSACTION_MASK, Agent, Dispatcher, Transaction
from softhca.mad.messages import MadAddress
from softhca.native import Buffer
from softhca.scheduler import SECOND
from softhca.wire.mad import BASE_VERSION, MadClass, Method
from softhca.wire.sa import SA_CLASS_VERSION, McMemberRecord, SaMad, SaRecord

R = TypeVar("R", bound=SaRecord)
RecordCallback = Callable[[R | int], None]
"""Is called with the record, or with an errno if there is none."""
ATTEMPTS = 4
JOIN_TIMEOUT = 4 * SECOND


@dataclass(eq=False)
class PortMembership:
    """The port's membership of one group with one join state, and the users that share it."""

    record: McMemberRecord
    is_joined: bool = False
    members: list[RecordCallback[McMemberRecord]] = field(default_factory=list)


class SaClient(Agent):
    def __init__(self, dispatcher: Dispatcher, find_administrator: Callable[[], MadAddress]) -> None:
        super().__init__(uses_rmpp=False)
        self.dispatcher = dispatcher
        self.find_administrator = find_administrator
        self.last_transaction = 0
        self.waiting: dict[int, tuple[type[SaRecord], RecordCallback[Any]]] = {}
        self.groups: list[PortMembership] = []
        dispatcher.register(self)

    def close(self) -> None:
        self.dispatcher.unregister(self)

    def query(
        self,
        method: Method,
        kind: type[R],
        components: dict[str, Any],
        timeout: int,
        done: RecordCallback[R],
        attempts: int = ATTEMPTS,
    ) -> None:
        """Asks for one record with these components. `timeout`, in nanoseconds, covers all attempts."""
        self.last_transaction = self.last_transaction + 1 & TRANSACTION_MASK
        mad = SaMad(
            base_version=BASE_VERSION,
            mad_class=MadClass.SUBNET_ADMINISTRATION,
            class_version=SA_CLASS_VERSION,
            method=method,
            transaction=self.last_transaction,
            attribute=kind.ATTRIBUTE,
            component_mask=sum(1 << bit for bit, name in enumerate(kind.COMPONENTS) if name in components),
            payload=bytes(kind(**components)),
        )
        self.dispatcher.send(self, mad, self.find_administrator(), max(timeout // attempts, 1), attempts - 1)
        self.waiting[self.last_transaction] = kind, done

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        mad = SaMad.at(message)
        if waiting := self.waiting.pop(mad.transaction & TRANSACTION_MASK, None):
            kind, done = waiting
            done(EINVAL if mad.status else kind.parse(mad.payload))

    def time_out(self, transaction: Transaction) -> None:
        _, done = self.waiting.pop(transaction.head.transaction & TRANSACTION_MASK)
        done(ETIMEDOUT)

    def join(
        self, components: dict[str, Any], member: RecordCallback[McMemberRecord], attempts: int = ATTEMPTS
    ) -> Callable[[], None]:
        """Returns a function that leaves the group.

        `member` is called with the group's record. It is called with an errno if the join fails, or if the
        port later loses the membership.
        """
        asked = McMemberRecord(**components)
        group = self.find_group(asked)
        if group is None:
            group = PortMembership(asked)
            done = partial(self.on_join_response, group)
            self.query(Method.SET, McMemberRecord, components, JOIN_TIMEOUT, done, attempts)
            self.groups.append(group)
        group.members.append(member)
        if group.is_joined:
            member(group.record)
        return partial(self.leave, group, member)

    def find_group(self, asked: McMemberRecord) -> PortMembership | None:
        """A multicast GID (MGID) of zero asks the administrator for a new group, so it matches none."""
        for group in self.groups if any(asked.mgid) else ():
            if (group.record.mgid, group.record.join_state) == (asked.mgid, asked.join_state):
                return group
        return None

    def on_join_response(self, group: PortMembership, outcome: McMemberRecord | int) -> None:
        if isinstance(outcome, int):
            self.fail_group(group, outcome)
            return
        outcome.join_state = group.record.join_state  # The response has all of the port's join states.
        group.record, group.is_joined = outcome, True
        for member in list(group.members):
            member(outcome)
        self.leave_if_empty(group)

    def leave(self, group: PortMembership, member: RecordCallback[McMemberRecord]) -> None:
        if member in group.members:
            group.members.remove(member)
            self.leave_if_empty(group)

    def leave_if_empty(self, group: PortMembership) -> None:
        if group.is_joined and not group.members:
            group.is_joined = False
            self.groups.remove(group)
            components = {name: getattr(group.record, name) for name in ("mgid", "port_gid", "join_state")}
            self.query(Method.DELETE, McMemberRecord, components, JOIN_TIMEOUT, lambda outcome: None)

    def fail_group(self, group: PortMembership, error: int) -> None:
        self.groups.remove(group)
        members, group.members, group.is_joined = group.members, [], False
        for member in members:
            member(error)

    def forget_groups(self) -> None:
        """Ends the memberships. The administrator loses them if the port goes down or the manager is new."""
        for group in [group for group in self.groups if group.is_joined]:
            self.fail_group(group, ENETRESET)
