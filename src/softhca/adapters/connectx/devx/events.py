"""The events of DevX objects.

An object of the verbs reports to the files that it was created with. A DevX object reports nothing until the
program subscribes an event channel to one of its events, with a cookie of 8 bytes. For each event the program
then reads that cookie, followed by the card's own report, which is called an event queue entry (EQE).
"""

from enum import IntEnum
from errno import ENOMEM
from typing import NamedTuple

from softhca.transport.codes import Event
from softhca.verbs.errors import VerbError, invalid
from softhca.verbs.methods import EventChannel
from softhca.verbs.objects import Resource
from softhca.wire.layout import Layout, bits

MAX_SUBSCRIPTIONS = 64  # to one object
EVENT_QUEUE_NUMBER = 8  # of the one completion vector. On a card, the driver has the first queues for itself.
CQ_OVERRUN = 1


class DevxEvent(IntEnum):
    """The card's codes. Each but the first has the name of the verbs' event for the same."""

    COMPLETION = 0x00
    PATH_MIG = 0x01
    COMM_EST = 0x02
    SQ_DRAINED = 0x03
    CQ_ERR = 0x04
    QP_FATAL = 0x05
    PATH_MIG_ERR = 0x07
    QP_REQ_ERR = 0x10
    QP_ACCESS_ERR = 0x11
    SRQ_ERR = 0x12
    QP_LAST_WQE_REACHED = 0x13
    SRQ_LIMIT_REACHED = 0x14


class DevxEqe(Layout, size=64):
    kind = bits(0x00, 16, 8)
    failed_cqn = bits(0x20, 0, 24)
    cq_syndrome = bits(0x28, 0, 8)
    number = bits(0x38, 0, 24)


class DevxChannel(EventChannel):
    def __init__(self, omits_data: bool) -> None:
        self.omits_data = omits_data
        self.is_open = True

    def on_close(self) -> None:
        self.is_open = False


class Subscription(NamedTuple):
    event: int
    channel: DevxChannel
    cookie: bytes


class DevxObject(Resource):
    """What a DevX command has created. Each subclass also derives from the class of the verbs' object."""

    KIND = "DevX object"
    number: int
    subscriptions: tuple[Subscription, ...] = ()

    def subscribe(self, events: list[int], channel: DevxChannel, cookie: bytes) -> None:
        if unknown := set(events).difference(DevxEvent):
            raise invalid(f"this adapter has no event {min(unknown):#x} for an object")
        kept = [one for one in self.subscriptions if one.channel.is_open]
        if len(kept) + len(events) > MAX_SUBSCRIPTIONS:
            raise VerbError(ENOMEM, f"an object can have at most {MAX_SUBSCRIPTIONS} subscriptions")
        self.subscriptions = (*kept, *(Subscription(event, channel, cookie) for event in events))

    def raise_event(self, event: Event) -> None:
        self.report(DevxEvent[event.name])

    def report(self, event: DevxEvent) -> None:
        for wanted, channel, cookie in self.subscriptions:
            if wanted == event:
                channel.post(cookie if channel.omits_data else cookie + bytes(self.describe_event(event)))

    def describe_event(self, event: DevxEvent) -> DevxEqe:
        if event is DevxEvent.CQ_ERR:
            return DevxEqe(kind=event, failed_cqn=self.number, cq_syndrome=CQ_OVERRUN)
        return DevxEqe(kind=event, number=self.number)
