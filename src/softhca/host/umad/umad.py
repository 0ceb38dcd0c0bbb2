"""The umad device, through which a program sends and receives management datagrams (MADs) on one port.

libibumad opens it for OpenSM and the diagnostic tools. The program registers agents with `ioctl`. Then each
`write` is one message to send, behind a header that names the agent and the peer. Each `read` gives a message
that has arrived, or the header of a request that has failed, with an errno as its status.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from errno import EINVAL, ENOMEM, EPROTONOSUPPORT, ETIMEDOUT
from typing import Final, final

from softhca.host.device_file import Caller
from softhca.host.ib_mad.port import MadPort
from softhca.host.protocol import IoctlRequest
from softhca.host.stream import StreamFile
from softhca.host.umad.abi import (
    MAX_AGENTS,
    OLD_HEADER_SIZE,
    USER_RMPP,
    AgentId,
    AgentRegistration,
    AgentRegistration2,
    UmadHeader,
    UmadIoctl,
)
from softhca.mad.dispatch import Agent, MadError, Transaction
from softhca.mad.messages import RMPP_DATA_OFFSETS, MadAddress, first_packet, has_oui, is_smp
from softhca.mad.rmpp import RMPP_VERSION
from softhca.native import Buffer
from softhca.scheduler import MILLISECOND
from softhca.verbs.errors import VerbError, check_range, invalid
from softhca.wire.headers import GSI_QPN, SMI_QPN
from softhca.wire.mad import MAD_HEADER_SIZE, RESPONSE_BIT, SMP_CLASSES
from softhca.wire.route import GlobalRoute

MEBIBYTE: Final = 1 << 20


@final
class UserAgent(Agent):
    """An agent of a program, which knows it by `handle`."""

    def __init__(self, file: UmadFile, handle: int, qpn: int, uses_rmpp: bool) -> None:
        Agent.__init__(self, uses_rmpp)
        self.file = file
        self.handle = handle
        self.qpn = qpn

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        self.file.post_message(self.handle, 0, message, peer)

    def time_out(self, transaction: Transaction) -> None:
        self.file.post_message(
            self.handle, ETIMEDOUT, transaction.head.part(0, MAD_HEADER_SIZE), transaction.peer
        )


@final
class UmadFile(StreamFile):
    def __init__(self, opener: Caller, port: MadPort, explain: Callable[[str], None]) -> None:
        StreamFile.__init__(self, opener)
        self.port = port
        self.explain = explain
        self.agents: dict[int, UserAgent] = {}
        self.header_size: int = OLD_HEADER_SIZE
        self.has_had_agent = False
        self.has_dropped = False

    def close(self) -> None:
        StreamFile.close(self)
        while self.agents:
            self.port.dispatcher.unregister(self.agents.popitem()[1])

    def ioctl(self, caller: Caller, call: IoctlRequest) -> bytes:
        request, argument = call.request, call.argument
        if request == UmadIoctl.ENABLE_PKEY:
            if self.has_had_agent:
                raise invalid("the P_Key index must be enabled before the first agent is registered")
            self.header_size = UmadHeader.SIZE
            return b""
        if request == UmadIoctl.UNREGISTER_AGENT:
            handle = AgentId.parse(argument).agent
            self.port.dispatcher.unregister(self.find_agent(handle))
            del self.agents[handle]
            return b""
        if request == UmadIoctl.REGISTER_AGENT:
            old = AgentRegistration.parse(argument)
            return self.register(old, int.from_bytes(old.oui, "big"), 0)
        if request == UmadIoctl.REGISTER_AGENT2:
            new = AgentRegistration2.parse(argument)
            check_range("flags", new.flags, 0, USER_RMPP)
            if not self.has_had_agent:
                self.header_size = UmadHeader.SIZE
            return self.register(new, new.oui, new.flags)
        return StreamFile.ioctl(self, caller, call)

    def register(self, registration: AgentRegistration | AgentRegistration2, oui: int, flags: int) -> bytes:
        check_registration(registration, oui)
        if registration.qpn == SMI_QPN and self.port.qp0 is None:
            raise VerbError(EPROTONOSUPPORT, "a RoCE port has no QP0, and no subnet to manage")
        free = set(range(MAX_AGENTS)) - self.agents.keys()
        if not free:
            raise VerbError(ENOMEM, f"an open umad device has at most {MAX_AGENTS} agents")
        uses_rmpp = registration.rmpp_version != 0 and not flags & USER_RMPP
        agent = UserAgent(self, min(free), registration.qpn, uses_rmpp)
        mask = int.from_bytes(registration.methods, sys.byteorder) if registration.mad_class else 0
        # The mask has 128 bits. Taken from a list, `method` stays a Python integer in compiled code too.
        methods = [method for method in list(range(RESPONSE_BIT)) if mask >> method & 1]
        try:
            self.port.dispatcher.serve(
                agent, registration.mad_class, registration.class_version, methods, oui
            )
        except MadError as error:
            raise invalid(str(error)) from None
        self.port.dispatcher.register(agent)
        self.agents[agent.handle] = agent
        self.has_had_agent = True
        return bytes(AgentId(agent=agent.handle))

    def find_agent(self, handle: int) -> UserAgent:
        agent: UserAgent | None = self.agents.get(handle)
        if agent is None:
            raise invalid(f"there is no agent {handle}")
        return agent

    def write(self, caller: Caller, data: Buffer) -> None:
        """The program's `write` has returned already, so it learns of a bad send from its next `read`."""
        if data.size < self.header_size + MAD_HEADER_SIZE:
            self.explain(f"umad_send: {data.size} bytes are too few for the headers")
            return
        message = Buffer(data.size - self.header_size)
        message.copy(0, data, self.header_size, message.size)
        header: UmadHeader = self.copy_header(data)
        peer = peer_of(header)
        try:
            agent = self.find_agent(header.agent)
            if is_smp(first_packet(message)) != (agent.qpn == SMI_QPN):
                raise invalid("SMPs, and only SMPs, are sent by agents of QP0")
            self.port.check_address(peer)
            timeout = header.timeout_ms * MILLISECOND
            self.port.dispatcher.send(agent, message, peer, timeout, header.retries)
        except (MadError, VerbError) as error:
            self.explain(f"umad_send: EINVAL: {error}")
            self.post_message(header.agent, EINVAL, message.part(0, MAD_HEADER_SIZE), peer)

    def copy_header(self, data: Buffer) -> UmadHeader:
        """The old, shorter header is padded, which makes its P_Key index 0."""
        header = Buffer(UmadHeader.SIZE)
        header.copy(0, data, 0, self.header_size)
        return UmadHeader.at(header)

    def post_message(self, handle: int, status: int, message: Buffer, peer: MadAddress) -> None:
        """Queues a message for the program to read."""
        header: UmadHeader = header_of(peer)
        header.agent = handle
        header.status = status
        header.length = self.header_size + message.size
        if not self.post(header.part(0, self.header_size), message):
            self.count_drop()

    def count_drop(self) -> None:
        port = self.port
        port.device.port_counters[port.number].dropped_mads += 1
        if not self.has_dropped:
            self.has_dropped = True
            self.explain(
                f"port {port.number} dropped a MAD for process {self.records.opener.process.pid}: it has "
                f"left {len(self.records.outgoing) // MEBIBYTE} MiB unread; call umad_recv, or unregister "
                "the agent"
            )


def peer_of(header: UmadHeader) -> MadAddress:
    peer = MadAddress(header.lid, header.qpn)
    peer.qkey = header.qkey
    peer.sl = header.sl
    peer.path_bits = header.path_bits
    peer.pkey_index = header.pkey_index
    if header.has_grh:
        peer.route = GlobalRoute(
            header.gid, header.gid_index, header.flow_label, header.hop_limit, header.traffic_class
        )
    return peer


def header_of(peer: MadAddress) -> UmadHeader:
    header = UmadHeader()
    header.lid = peer.lid
    header.qpn = peer.qpn
    header.sl = peer.sl
    header.path_bits = peer.path_bits
    header.pkey_index = peer.pkey_index
    route = peer.route
    if route is not None:
        header.has_grh = True
        header.gid = route.dgid
        header.gid_index = route.sgid_index
        header.flow_label = route.flow_label
        header.hop_limit = route.hop_limit
        header.traffic_class = route.traffic_class
    return header


def check_registration(registration: AgentRegistration | AgentRegistration2, oui: int) -> None:
    check_range("qpn", registration.qpn, SMI_QPN, GSI_QPN)
    check_range("rmpp_version", registration.rmpp_version, 0, RMPP_VERSION)
    if not registration.mad_class:
        return
    if (registration.mad_class in SMP_CLASSES) != (registration.qpn == SMI_QPN):
        raise invalid(f"class {registration.mad_class:#x} does not use QP{registration.qpn}")
    if registration.rmpp_version and registration.mad_class not in RMPP_DATA_OFFSETS:
        raise invalid(f"class {registration.mad_class:#x} has no RMPP")
    if has_oui(registration.mad_class) and not oui:
        raise invalid(f"class {registration.mad_class:#x} needs its vendor's OUI")
