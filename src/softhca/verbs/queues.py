"""Completion queues (CQs) and shared receive queues (SRQs)."""

from abc import abstractmethod
from collections.abc import Callable

from softhca.transport.work import Completion
from softhca.verbs.attributes import DeviceFlags
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.errors import check_range, invalid, unsupported
from softhca.verbs.methods import EventChannel
from softhca.verbs.objects import Resource
from softhca.verbs.requests import ReceiveRequest
from softhca.verbs.user import UserCall


class VerbsCq(Resource):
    """Holds a completion for each finished work request, until its user polls it."""

    KIND = "CQ"
    entries: int
    on_completion: Callable[[], None] | None = None

    def connect_channel(self, post_event: Callable[[], None]) -> None:
        """A program's CQ sends its completion events to the channel that it was created with, if any."""
        self.on_completion = post_event

    def make_doorbell(self, deliver_doorbells: Callable[[], object]) -> Doorbell | None:
        """The doorbell by which the shim arms the CQ, for a provider that would send a command for that.

        `deliver_doorbells` rings those that the program has announced, and that the daemon has yet to see.
        """
        return None

    def driver_channels(self) -> list[EventChannel]:
        """The channels of the driver's own kind that get this CQ's completion events."""
        return []

    def notify(self) -> None:
        """The driver calls this for the completion event that `request_notification` has asked for."""
        if self.on_completion is not None:
            self.on_completion()

    def resize(self, entries: int, user: UserCall | None = None) -> None:
        check_range("cqe", entries, 1, self.device.attributes.max_cqe)
        self._resize(entries, user)

    def moderate(self, count: int, period: int) -> None:
        """Holds each completion event back until `count` completions have come, or `period` microseconds."""
        limits = self.device.attributes
        if not limits.max_cq_moderation_count:
            raise unsupported("moderating a CQ's events")
        check_range("cq_count", count, 0, limits.max_cq_moderation_count)
        check_range("cq_period", period, 0, limits.max_cq_moderation_period)
        self._moderate(count, period)

    @abstractmethod
    def poll(self, count: int) -> list[Completion]:
        """Takes up to `count` completions, the oldest first."""

    @abstractmethod
    def request_notification(self, solicited_only: bool = False) -> None:
        """Arms the CQ, so that the next completion calls `on_completion` once.

        With `solicited_only`, only an error or a message that its sender has marked as solicited does so.
        """

    @abstractmethod
    def _resize(self, entries: int, user: UserCall | None) -> None: ...

    def _moderate(self, count: int, period: int) -> None:
        raise NotImplementedError


class VerbsSrq(Resource):
    """Receive work requests that several queue pairs take from, as their messages arrive."""

    KIND = "SRQ"
    number: int
    max_wr: int
    max_sge: int

    def modify(
        self, max_wr: int | None = None, limit: int | None = None, user: UserCall | None = None
    ) -> None:
        """Resizes the SRQ, or sets its limit.

        A limit arms the SRQ: the event SRQ_LIMIT_REACHED comes once, when fewer receives than that are left.
        """
        if max_wr is not None and DeviceFlags.SRQ_RESIZE not in self.device.attributes.device_cap_flags:
            raise invalid("this device cannot resize an SRQ")
        check_range("max_wr", max_wr, 1, self.device.attributes.max_srq_wr)
        check_range("srq_limit", limit, 0, self.max_wr if max_wr is None else max_wr)
        if max_wr is not None:
            self._resize(max_wr, user)
        if limit is not None:
            self._arm(limit)

    @abstractmethod
    def query_limit(self) -> int: ...

    @abstractmethod
    def post_receive(self, *requests: ReceiveRequest) -> None: ...

    @abstractmethod
    def _arm(self, limit: int) -> None: ...

    def _resize(self, max_wr: int, user: UserCall | None) -> None:
        raise unsupported("resizing an SRQ")
