"""The umad device: a program's agents on one port."""

from __future__ import annotations

import sys
from collections.abc import Callable
from errno import EINVAL, ENOMEM, EPROTONOSUPPORT, ETIMEDOUT
from typing import Final

from softhca.host.device_file import Caller
from softhca.host.ib_mad.port import MadPort
from softhca.host.stream import StreamFile
from softhca.host.umad.abi import (
    MAX_AGENTS,
    OLD_HEADER_SIZE,
    USER_RMPP,
    AgentId,
    Header,
    Ioctl,
    Registration,
    Registration2,
)
from softhca.mad.dispatch import Agent, MadError, Transaction, has_oui
from softhca.mad.messages import RMPP_DATA_OFFSETS, MadAddress, is_smp
from softhca.native import Buffer
from softhca.scheduler import MILLISECOND
from softhca.verbs.errors import VerbError, check_range, invalid
from softhca.wire.headers import GSI_QPN, SMI_QPN
from softhca.wire.mad import MAD_HEADER_SIZE, RESPONSE_BIT, SMP_CLASSES
from softhca.wire.route import GlobalRoute

RMPP_VERSION: Final = 1


class UserAgent(Agent):
    def __init__(self, file: UmadFile, handle: int, qpn: int, uses_rmpp: bool) -> None:
        Agent.__init__(self, uses_rmpp)
        self.file = file
        self.handle = handle
        self.qpn = qpn

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        self.file.report(self.handle, 0, message, peer)

    def time_out(self, request: Transaction) -> None:
        self.file.report(self.handle, ETIMEDOUT, request.message.part(0, MAD_HEADER_SIZE), request.peer)


class UmadFile(StreamFile):
    def __init__(self, opener: Caller, port: MadPort, explain: Callable[[str], None]) -> None:
        StreamFile.__init__(self, opener)
        self.port = port
        self.explain = explain
        self.agents: dict[int, UserAgent] = {}
        self.header_size: int = OLD_HEADER_SIZE
        self.is_used = False

    def close(self) -> None:
        StreamFile.close(self)
        while self.agents:
            self.port.dispatcher.unregister(self.agents.popitem()[1])

    def ioctl(self, caller: Caller, request: int, argument: bytes) -> bytes:
        if request == Ioctl.ENABLE_PKEY:
            if self.is_used:
                raise invalid("the P_Key index must be enabled before the first agent is registered")
            self.header_size = Header.SIZE
            return b""
        if request == Ioctl.UNREGISTER_AGENT:
            handle = AgentId.parse(argument).agent
            self.port.dispatcher.unregister(self.find_agent(handle))
            del self.agents[handle]
            return b""
        if request == Ioctl.REGISTER_AGENT:
            old = Registration.parse(argument)
            return self.register(old, int.from_bytes(old.oui, "big"), 0)
        if request == Ioctl.REGISTER_AGENT2:
            new = Registration2.parse(argument)
            check_range("flags", new.flags, 0, USER_RMPP)
            if not self.is_used:
                self.header_size = Header.SIZE
            return self.register(new, new.oui, new.flags)
        return StreamFile.ioctl(self, caller, request, argument)

    def register(self, asked: Registration | Registration2, oui: int, flags: int) -> bytes:
        check_registration(asked, oui)
        if asked.qpn == SMI_QPN and self.port.smi is None:
            raise VerbError(EPROTONOSUPPORT, "a RoCE port has no QP0, and no subnet to manage")
        free = set(range(MAX_AGENTS)) - self.agents.keys()
        if not free:
            raise VerbError(ENOMEM, f"an open umad device has at most {MAX_AGENTS} agents")
        agent = UserAgent(self, min(free), asked.qpn, asked.rmpp_version != 0 and not flags & USER_RMPP)
        mask = int.from_bytes(asked.methods, sys.byteorder) if asked.mad_class else 0
        methods = [method for method in list(range(RESPONSE_BIT)) if mask >> method & 1]
        try:
            self.port.dispatcher.serve(agent, asked.mad_class, asked.class_version, methods, oui)
        except MadError as error:
            raise invalid(str(error)) from None
        self.port.dispatcher.register(agent)
        self.agents[agent.handle] = agent
        self.is_used = True
        return bytes(AgentId(agent=agent.handle))

    def find_agent(self, handle: int) -> UserAgent:
        agent: UserAgent | None = self.agents.get(handle)
        if agent is None:
            raise invalid(f"there is no agent {handle}")
        return agent

    def write(self, caller: Caller, data: Buffer) -> None:
        """The program has not waited for us, so a send that cannot be made comes back as a failed one."""
        if data.size < self.header_size + MAD_HEADER_SIZE:
            self.explain(f"umad_send: {data.size} bytes are too few for the headers")
            return
        message = Buffer(data.size - self.header_size)
        message.copy(0, data, self.header_size, message.size)
        handle = data.get(0, Header.agent)
        peer = self.peer_of(data)
        try:
            agent = self.find_agent(handle)
            if is_smp(message) != (agent.qpn == SMI_QPN):
                raise invalid("SMPs, and only SMPs, are sent by agents of QP0")
            self.port.check_address(peer)
            timeout = data.get(0, Header.timeout_ms) * MILLISECOND
            self.port.dispatcher.send(agent, message, peer, timeout, data.get(0, Header.retries))
        except (MadError, VerbError) as error:
            self.explain(f"umad_send: EINVAL: {error}")
            self.report(handle, EINVAL, message.part(0, MAD_HEADER_SIZE), peer)

    def peer_of(self, record: Buffer) -> MadAddress:
        peer = MadAddress(record.get(0, Header.lid), record.get(0, Header.qpn))
        peer.qkey = record.get(0, Header.qkey)
        peer.sl = record.get(0, Header.sl)
        peer.path_bits = record.get(0, Header.path_bits)
        if self.header_size == Header.SIZE:
            peer.pkey_index = record.get(0, Header.pkey_index)
        if record.get(0, Header.has_grh):
            head = Header.at(record)
            peer.route = GlobalRoute(
                head.gid, head.gid_index, head.flow_label, head.hop_limit, head.traffic_class
            )
        return peer

    def report(self, handle: int, status: int, message: Buffer, peer: MadAddress) -> None:
        header = Buffer(Header.SIZE)
        header.put(0, Header.agent, handle)
        header.put(0, Header.status, status)
        header.put(0, Header.length, self.header_size + message.size)
        header.put(0, Header.qpn, peer.qpn)
        header.put(0, Header.lid, peer.lid)
        header.put(0, Header.sl, peer.sl)
        header.put(0, Header.path_bits, peer.path_bits)
        header.put(0, Header.pkey_index, peer.pkey_index)
        if peer.route is not None:
            head = Header.at(header)
            head.has_grh = True
            route = peer.route
            head.gid, head.gid_index, head.flow_label = route.dgid, route.sgid_index, route.flow_label
            head.hop_limit, head.traffic_class = route.hop_limit, route.traffic_class
        self.post(header.part(0, self.header_size), message)


def check_registration(asked: Registration | Registration2, oui: int) -> None:
    check_range("qpn", asked.qpn, SMI_QPN, GSI_QPN)
    check_range("rmpp_version", asked.rmpp_version, 0, RMPP_VERSION)
    if not asked.mad_class:
        return
    if (asked.mad_class in SMP_CLASSES) != (asked.qpn == SMI_QPN):
        raise invalid(f"class {asked.mad_class:#x} does not use QP{asked.qpn}")
    if asked.rmpp_version and asked.mad_class not in RMPP_DATA_OFFSETS:
        raise invalid(f"class {asked.mad_class:#x} has no RMPP")
    if has_oui(asked.mad_class) and not oui:
        raise invalid(f"class {asked.mad_class:#x} needs its vendor's OUI")
