"""MAD agents: who gets each request, which request a response answers, timeouts and retries (IBA 13.4.6).

A dispatcher serves one port. It knows nothing of how packets travel, so a host's port and the built-in
manager's share it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.mad.messages import RMPP_DATA_OFFSETS, MadAddress, is_query, is_response, packet_of, refuse
from softhca.mad.rmpp import Engine, Sender
from softhca.native import U64, Buffer
from softhca.scheduler import Scheduler, Timer
from softhca.wire.mad import (
    BASE_VERSION,
    FIRST_OUI_CLASS,
    LAST_OUI_CLASS,
    MAD_HEADER_SIZE,
    MAD_SIZE,
    Mad,
    Rmpp,
    VendorMad,
)

AGENT_SHIFT: Final = 32  # the upper half of a request's transaction id is its agent's number
OWN_HALF: Final = 0xFFFFFFFF
MAX_REQUESTS: Final = 65536  # that one agent waits for


class MadError(Exception):
    """An agent asks for what cannot be done. The text is the reason."""


class Agent:
    """A client or a server of management. A subclass overrides what it wants to hear."""

    def __init__(self, uses_rmpp: bool) -> None:
        self.uses_rmpp = uses_rmpp
        self.number = 0
        self.requests: dict[int, Transaction] = {}

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        """A request of a method that it serves, or the response to a request of its own."""

    def time_out(self, request: Transaction) -> None:
        """The request got no response, or its RMPP transfer failed."""


class Transaction:
    """A message that waits for its response, or for its last ACK."""

    def __init__(self, dispatcher: Dispatcher, agent: Agent, message: Buffer, peer: MadAddress) -> None:
        self.dispatcher = dispatcher
        self.agent = agent
        self.message = message
        self.peer = peer
        self.timeout = 0
        self.retries = 0
        self.sender: Sender | None = None
        self.timer: Timer | None = None

    def transmit(self) -> None:
        if self.agent.uses_rmpp and is_segmented(self.message):
            self.sender = self.dispatcher.rmpp.send(self.message, self.peer, self.transferred)
        else:
            self.wait()
            self.dispatcher.transmit(packet_of(self.message, 0, self.message.size), self.peer)

    def wait(self) -> None:
        if self.timeout:
            if self.timer is None:
                self.timer = Timer(self.dispatcher.scheduler, self.expire)
            self.timer.start(self.timeout)

    def transferred(self, is_delivered: bool) -> None:
        if is_delivered:
            self.wait()
        else:
            self.give_up()

    def expire(self) -> None:
        self.retries -= 1
        if self.retries >= 0:
            self.transmit()
        else:
            self.give_up()

    def give_up(self) -> None:
        self.finish()
        self.agent.time_out(self)

    def finish(self) -> None:
        if self.timeout:
            self.agent.requests.pop(key_of(self.message), None)
        if self.timer is not None:
            self.timer.cancel()
        if self.sender is not None:
            self.sender.cancel()
        self.timer = None  # or only the collector could free us
        self.sender = None


def key_of(mad: Buffer) -> int:
    return mad.get(0, Mad.mad_class) << AGENT_SHIFT | mad.get64(0, Mad.transaction) & OWN_HALF


def is_segmented(mad: Buffer) -> bool:
    return (
        mad.get(0, Mad.mad_class) in RMPP_DATA_OFFSETS
        and mad.size >= Rmpp.extent.offset
        and mad.get(0, Rmpp.is_active) != 0
    )


@final
class Dispatcher:
    def __init__(
        self, scheduler: Scheduler, transmit: Callable[[Buffer, MadAddress], None], place: str
    ) -> None:
        self.scheduler = scheduler
        self.place = place  # What the trace calls the port's node.
        self.transmit = transmit
        self.rmpp = Engine(scheduler, transmit)
        self.agents: dict[int, Agent] = {}
        self.servers: dict[tuple[int, int, int, int], Agent] = {}  # by class, version, OUI and method
        self.registrations = 0

    def register(self, agent: Agent) -> None:
        self.registrations += 1
        agent.number = self.registrations
        self.agents[agent.number] = agent

    def serve(self, agent: Agent, mad_class: int, version: int, methods: list[int], oui: int = 0) -> None:
        """Makes a registered agent the one that gets these requests."""
        keys = [(mad_class, version, oui if has_oui(mad_class) else 0, method) for method in methods]
        for key in keys:
            if key in self.servers:
                raise MadError(
                    f"another agent serves method {key[-1]:#x} of class {mad_class:#x} on this port"
                )
        self.servers.update(dict.fromkeys(keys, agent))

    def unregister(self, agent: Agent) -> None:
        for request in list(agent.requests.values()):
            request.finish()
        self.servers = {key: server for key, server in self.servers.items() if server is not agent}
        del self.agents[agent.number]

    def send(
        self, agent: Agent, message: Buffer, peer: MadAddress, timeout: int = 0, retries: int = 0
    ) -> None:
        """With a timeout, in nanoseconds, the agent hears either the response or that there was none."""
        if message.size < MAD_HEADER_SIZE:
            raise MadError(f"a MAD of {message.size} bytes is shorter than its header")
        if message.size > MAD_SIZE and not (agent.uses_rmpp and is_segmented(message)):
            raise MadError(f"a MAD of {message.size} bytes needs an RMPP agent and the RMPP Active flag")
        request = Transaction(self, agent, message, peer)
        if not is_response(message):
            number: U64 = agent.number
            message.put(
                0, Mad.transaction, number << AGENT_SHIFT | message.get64(0, Mad.transaction) & OWN_HALF
            )
            if timeout:
                self.expect_response(request, timeout, retries)
        request.transmit()

    def expect_response(self, request: Transaction, timeout: int, retries: int) -> None:
        requests = request.agent.requests
        key = key_of(request.message)
        if key in requests:
            if request.agent.uses_rmpp or not is_segmented(request.message):
                raise MadError(f"transaction {key & OWN_HALF:#x} still waits for its response")
            requests[key].finish()  # the agent sends its own segments
        if len(requests) >= MAX_REQUESTS:
            raise MadError(f"{MAX_REQUESTS} requests wait for their responses already")
        request.timeout = timeout
        request.retries = retries
        requests[key] = request

    def server_of(self, mad: Buffer) -> Agent | None:
        mad_class = mad.get(0, Mad.mad_class)
        oui = mad.get(0, VendorMad.oui) if has_oui(mad_class) else 0
        return self.servers.get((mad_class, mad.get(0, Mad.class_version), oui, mad.get(0, Mad.method)))

    def is_addressed(self, mad: Buffer) -> bool:
        """Whether a packet is for one of these agents, where another dispatcher shares the port."""
        if is_response(mad):
            return mad.get64(0, Mad.transaction) >> AGENT_SHIFT in self.agents
        return self.server_of(mad) is not None

    def deliver(self, mad: Buffer, peer: MadAddress) -> None:
        """Takes a packet that has come to the port, and is not for its firmware."""
        if mad.get(0, Mad.base_version) != BASE_VERSION:
            return
        if is_segmented(mad) and self.rmpp.take_control(mad, peer):
            return
        if is_response(mad):
            self.deliver_response(mad, peer)
        else:
            self.deliver_request(mad, peer)

    def deliver_request(self, mad: Buffer, peer: MadAddress) -> None:
        agent = self.server_of(mad)
        if agent is not None:
            message = self.rmpp.assemble(mad, peer) if agent.uses_rmpp and is_segmented(mad) else mad
            if message is not None:
                agent.receive(message, peer)
        elif is_query(mad):
            refuse(mad)
            self.transmit(mad, peer)

    def deliver_response(self, mad: Buffer, peer: MadAddress) -> None:
        agent: Agent | None = self.agents.get(mad.get64(0, Mad.transaction) >> AGENT_SHIFT)
        if agent is None:
            return
        request: Transaction | None = agent.requests.get(key_of(mad))
        message: Buffer | None = mad
        if is_segmented(mad) and agent.uses_rmpp:
            if request is None:
                self.rmpp.acknowledge_again(mad, peer)
                return
            request.wait()
            message = self.rmpp.assemble(mad, peer)
        elif request is None and not is_segmented(mad):  # an agent that does its own RMPP gets every segment
            return
        if message is not None:
            if request is not None:
                request.finish()
            agent.receive(message, peer)


def has_oui(mad_class: int) -> bool:
    return FIRST_OUI_CLASS <= mad_class <= LAST_OUI_CLASS
