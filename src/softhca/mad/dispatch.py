"""Agents and transactions: who gets each management datagram (MAD) that reaches a port (IBA 13.4.6).

Many programs share a port's two management queue pairs. Each registers an agent with the port's dispatcher.
A request goes to the one agent that serves its class and method. A response goes to the agent that sent the
request, because the dispatcher has written that agent's number into the upper half of the transaction id.

MADs can be lost. So an agent may give a request a timeout and a number of retries, and then it hears either
the response or that there was none. A message that is longer than one MAD goes through rmpp.py.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.mad.messages import (
    MadAddress,
    first_packet,
    has_oui,
    is_get_or_set,
    is_response,
    is_rmpp,
    turn_into_refusal,
)
from softhca.mad.rmpp import RmppPort, RmppSender
from softhca.mad.tracing import trace_sent
from softhca.native import U64, Buffer
from softhca.scheduler import Scheduler, Timer
from softhca.trace import TRACE_MAD
from softhca.wire.mad import BASE_VERSION, MAD_HEADER_SIZE, MAD_SIZE, Mad, RmppMad, VendorMad

AGENT_SHIFT: Final = 32
TRANSACTION_MASK: Final = 0xFFFFFFFF  # The half of a transaction id that the agent itself chooses.
MAX_TRANSACTIONS: Final = 65536  # One agent waits for at most this many responses.


class MadError(Exception):
    """An agent asks for what cannot be done. The text is the reason."""


class Agent:
    """A client or a server of management. A subclass overrides what it wants to hear.

    With `uses_rmpp` the dispatcher cuts and joins its long messages. Without, it sees each segment.
    """

    def __init__(self, uses_rmpp: bool) -> None:
        self.uses_rmpp = uses_rmpp
        self.number = 0
        # These wait for a response. The key is their `transaction_key`.
        self.transactions: dict[int, Transaction] = {}

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        """Gets a request of a method that the agent serves, or the response to a request of its own."""

    def time_out(self, transaction: Transaction) -> None:
        """Hears that a request got no response, or that the transfer of a long message failed."""


@final
class Transaction:
    """A message that an agent has sent. It lasts until the response, or until the last RMPP ACK."""

    def __init__(self, dispatcher: Dispatcher, agent: Agent, message: Buffer, peer: MadAddress) -> None:
        self.dispatcher = dispatcher
        self.agent = agent
        self.message = message
        self.head: Mad = first_packet(message)  # The headers are sent from this copy.
        self.peer = peer
        self.timeout = 0
        self.retries = 0
        self.sender: RmppSender | None = None
        self.timer: Timer | None = None

    def needs_segmenting(self) -> bool:
        return self.agent.uses_rmpp and is_rmpp(self.head)

    def transmit(self) -> None:
        if self.needs_segmenting():
            self.sender = self.dispatcher.rmpp.send(self.head, self.message, self.peer, self.end_transfer)
        else:
            self.start_timer()
            # The port changes a directed-route packet, and a retry needs the original.
            self.dispatcher.transmit(first_packet(self.head), self.peer)

    def start_timer(self) -> None:
        if self.timeout:
            if self.timer is None:
                self.timer = Timer(self.dispatcher.scheduler, self.expire)
            self.timer.start(self.timeout)

    def end_transfer(self, is_delivered: bool) -> None:
        if not is_delivered:
            self.give_up()
        elif self.timeout:
            self.start_timer()
        else:
            self.finish()

    def expire(self) -> None:
        self.retries -= 1
        if TRACE_MAD.is_on:
            action = "gets no response and " + ("gives up on" if self.retries < 0 else "retransmits")
            trace_sent(self.dispatcher.place, action, self.head, self.peer)
        if self.retries < 0:
            self.give_up()
        else:
            self.transmit()

    def give_up(self) -> None:
        self.finish()
        self.agent.time_out(self)

    def finish(self) -> None:
        if self.timeout:
            self.agent.transactions.pop(transaction_key(self.head), None)
        if self.timer is not None:
            self.timer.cancel()
        if self.sender is not None:
            self.sender.cancel()
        # Both refer back to the transaction, and such a cycle would wait for the garbage collector.
        self.timer = None
        self.sender = None


def transaction_key(mad: Mad) -> int:
    """It is the same for a request and its response, and unique among one agent's transactions."""
    return mad.mad_class << AGENT_SHIFT | mad.transaction & TRANSACTION_MASK


@final
class Dispatcher:
    """The agents of one port. The port gives it `transmit`, which sends one packet, and calls `deliver`."""

    def __init__(self, scheduler: Scheduler, transmit: Callable[[Mad, MadAddress], None], place: str) -> None:
        self.scheduler = scheduler
        self.place = place  # What the trace calls the port's node.
        self.transmit = transmit
        self.rmpp = RmppPort(scheduler, transmit, place)
        self.agents: dict[int, Agent] = {}
        self.servers: dict[tuple[int, int, int, int], Agent] = {}  # By class, version, vendor and method.
        self.last_agent_number = 0
        self.on_unserved: Callable[[Mad, MadAddress], None] | None = None  # It hears of each dropped request.

    def register(self, agent: Agent) -> None:
        self.last_agent_number += 1
        agent.number = self.last_agent_number
        self.agents[agent.number] = agent

    def serve(self, agent: Agent, mad_class: int, version: int, methods: list[int], oui: int = 0) -> None:
        """Makes an agent the one that gets these requests. `oui` names the vendor of a vendor class."""
        keys = [(mad_class, version, oui if has_oui(mad_class) else 0, method) for method in methods]
        for key in keys:
            if key in self.servers:
                raise MadError(
                    f"another agent serves method {key[-1]:#x} of class {mad_class:#x} on this port"
                )
        self.servers.update(dict.fromkeys(keys, agent))

    def unregister(self, agent: Agent) -> None:
        for transaction in list(agent.transactions.values()):
            transaction.finish()
        self.servers = {key: server for key, server in self.servers.items() if server is not agent}
        del self.agents[agent.number]

    # Sending

    def send(
        self, agent: Agent, message: Buffer, peer: MadAddress, timeout: int = 0, retries: int = 0
    ) -> None:
        """With a timeout, in nanoseconds, the agent hears either the response or that there was none."""
        if message.size < MAD_HEADER_SIZE:
            raise MadError(f"a MAD of {message.size} bytes is shorter than its header")
        transaction = Transaction(self, agent, message, peer)
        if message.size > MAD_SIZE and not transaction.needs_segmenting():
            raise MadError(f"a MAD of {message.size} bytes needs an RMPP agent and the RMPP Active flag")
        head: Mad = transaction.head
        if not is_response(head):
            number: U64 = agent.number
            head.transaction = number << AGENT_SHIFT | head.transaction & TRANSACTION_MASK
            if timeout:
                self.expect_response(transaction, timeout, retries)
        transaction.transmit()

    def expect_response(self, transaction: Transaction, timeout: int, retries: int) -> None:
        waiting = transaction.agent.transactions
        key = transaction_key(transaction.head)
        if key in waiting:
            if transaction.agent.uses_rmpp or not is_rmpp(transaction.head):
                raise MadError(f"transaction {key & TRANSACTION_MASK:#x} still waits for its response")
            waiting[key].finish()  # The agent sends its own segments, and each replaces the one before.
        if len(waiting) >= MAX_TRANSACTIONS:
            raise MadError(f"{MAX_TRANSACTIONS} requests wait for their responses already")
        transaction.timeout = timeout
        transaction.retries = retries
        waiting[key] = transaction

    # Receiving

    def server_of(self, request: Mad) -> Agent | None:
        oui = VendorMad.at(request).oui if has_oui(request.mad_class) else 0
        return self.servers.get((request.mad_class, request.class_version, oui, request.method))

    def requester_of(self, response: Mad) -> Agent | None:
        return self.agents.get(response.transaction >> AGENT_SHIFT)

    def has_agent_for(self, mad: Mad) -> bool:
        return (self.requester_of(mad) if is_response(mad) else self.server_of(mad)) is not None

    def deliver(self, mad: Mad, peer: MadAddress) -> None:
        """Takes a packet that has come to the port, and is not for the node's firmware."""
        if mad.base_version != BASE_VERSION:
            return
        if is_rmpp(mad) and self.rmpp.receive_control(RmppMad.at(mad), peer):
            return
        if is_response(mad):
            self.deliver_response(mad, peer)
        else:
            self.deliver_request(mad, peer)

    def deliver_request(self, mad: Mad, peer: MadAddress) -> None:
        agent = self.server_of(mad)
        if agent is None:
            if is_get_or_set(mad):
                turn_into_refusal(mad)
                self.transmit(mad, peer)
            elif self.on_unserved is not None:
                self.on_unserved(mad, peer)
        elif agent.uses_rmpp and is_rmpp(mad):
            message = self.rmpp.receive_segment(RmppMad.at(mad), peer)
            if message is not None:
                agent.receive(message, peer)
        else:
            agent.receive(mad, peer)

    def deliver_response(self, mad: Mad, peer: MadAddress) -> None:
        agent = self.requester_of(mad)
        if agent is None:
            return
        transaction: Transaction | None = agent.transactions.get(transaction_key(mad))
        if agent.uses_rmpp and is_rmpp(mad):
            self.deliver_response_segment(transaction, RmppMad.at(mad), peer)
        elif transaction is not None:
            transaction.finish()
            agent.receive(mad, peer)
        elif is_rmpp(mad):
            # The first segment has ended the transaction, and the agent joins the rest itself.
            agent.receive(mad, peer)

    def deliver_response_segment(
        self, transaction: Transaction | None, mad: RmppMad, peer: MadAddress
    ) -> None:
        if transaction is None:
            self.rmpp.receive_stray_segment(mad, peer)
            return
        transaction.start_timer()
        message = self.rmpp.receive_segment(mad, peer)
        if message is not None:
            transaction.finish()
            transaction.agent.receive(message, peer)
