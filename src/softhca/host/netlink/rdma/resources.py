"""The answers about the objects of a device, which the `rdma` tool calls resources."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from errno import ENOENT
from functools import partial
from typing import Any

from softhca.host.netlink.dispatch import DATAGRAM_SIZE, NetlinkRequest
from softhca.host.netlink.messages import BytesAttribute, NetlinkHeader, NetlinkMessage, NumberAttribute
from softhca.host.netlink.rdma import abi, entries
from softhca.host.netlink.rdma.owners import OwnedObject, list_cm_ids, list_objects
from softhca.host.netlink.rdma.pids import PidTranslator
from softhca.host.netlink.rdma.request import NldevRequest, identify
from softhca.host.node import Host
from softhca.verbs.device import Device
from softhca.verbs.errors import VerbError, invalid
from softhca.verbs.objects import MemoryRegion, ProtectionDomain, Resource, UserContext
from softhca.verbs.qp import VerbsQp
from softhca.verbs.queues import VerbsCq, VerbsSrq

# Describing a queue pair may take a command to the card, so a datagram covers few objects even if the request
# filters them all out.
OBJECTS_IN_A_MESSAGE = 32


@dataclass(frozen=True)
class ResourceKind:
    name: str
    table: BytesAttribute
    entry: BytesAttribute
    number: NumberAttribute
    list_all: Callable[[Host, Device], Sequence[OwnedObject[Any]]]
    describe: Callable[[OwnedObject[Any], int | None], bytes | None]
    has_port: bool = False

    def describe_fully(self, owned: OwnedObject[Any], port: int | None, pids: PidTranslator) -> bytes | None:
        """Returns None for an object of another port, and for one that has been destroyed during the dump."""
        if isinstance(owned.subject, Resource) and owned.subject.is_destroyed:
            return None
        if (described := self.describe(owned, port)) is None:
            return None
        if isinstance(owned.owner, str):
            described += abi.RES_KERN_NAME(owned.owner)
        elif (pid := pids.translate(owned.owner)) is not None:
            described += abi.RES_PID(pid)
        return self.number(owned.number) + described

    def get(self, request: NetlinkRequest) -> NetlinkMessage:
        asked = NldevRequest(request)
        device, port, number = asked.device(), asked.optional_port(), asked.require(self.number)
        if (port is not None) != self.has_port:
            raise invalid(f"a request for one {self.name} {'needs a' if self.has_port else 'takes no'} port")
        pids = PidTranslator(request.pid)
        for owned in self.list_all(request.host, device):
            if owned.number == number and (described := self.describe_fully(owned, port, pids)):
                return NetlinkMessage(request.kind, identify(device) + described)
        raise VerbError(ENOENT, f"the device has no {self.name} {number}")

    def dump(self, request: NetlinkRequest) -> Iterator[NetlinkMessage]:
        """Each message has a table with the entries of some objects."""
        asked = NldevRequest(request)
        device, port, pids = asked.device(), asked.optional_port(), PidTranslator(request.pid)
        head, objects = identify(device), self.list_all(request.host, device)
        room = DATAGRAM_SIZE - NetlinkHeader.SIZE - len(head) - len(self.table())

        def message(table: bytes) -> NetlinkMessage:
            return NetlinkMessage(request.kind, head + self.table(table), ends_datagram=True)

        for start in range(0, len(objects), OBJECTS_IN_A_MESSAGE):
            table = b""
            for owned in objects[start : start + OBJECTS_IN_A_MESSAGE]:
                if described := self.describe_fully(owned, port, pids):
                    entry = self.entry(described)
                    if len(table) + len(entry) > room:
                        yield message(table)
                        table = b""
                    table += entry
            yield message(table)


def all_of(kind: str) -> Callable[[Host, Device], Sequence[OwnedObject[Resource]]]:
    return partial(list_objects, kind)


PDS = ResourceKind(
    "pd", abi.RES_PD, abi.RES_PD_ENTRY, abi.RES_PDN, all_of(ProtectionDomain.KIND), entries.describe_pd
)
CQS = ResourceKind("cq", abi.RES_CQ, abi.RES_CQ_ENTRY, abi.RES_CQN, all_of(VerbsCq.KIND), entries.describe_cq)
QPS = ResourceKind(
    "qp", abi.RES_QP, abi.RES_QP_ENTRY, abi.RES_LQPN, all_of(VerbsQp.KIND), entries.describe_qp, has_port=True
)
CM_IDS = ResourceKind(
    "cm_id",
    abi.RES_CM_ID,
    abi.RES_CM_ID_ENTRY,
    abi.RES_CM_IDN,
    list_cm_ids,
    entries.describe_cm_id,
    has_port=True,
)
MRS = ResourceKind(
    "mr", abi.RES_MR, abi.RES_MR_ENTRY, abi.RES_MRN, all_of(MemoryRegion.KIND), entries.describe_mr
)
CONTEXTS = ResourceKind(
    "ctx", abi.RES_CTX, abi.RES_CTX_ENTRY, abi.RES_CTXN, all_of(UserContext.KIND), entries.describe_context
)
SRQS = ResourceKind(
    "srq", abi.RES_SRQ, abi.RES_SRQ_ENTRY, abi.RES_SRQN, all_of(VerbsSrq.KIND), entries.describe_srq
)


def summarize(request: NetlinkRequest, device: Device) -> NetlinkMessage:
    counts = (
        abi.RES_SUMMARY_ENTRY(
            abi.RES_SUMMARY_ENTRY_NAME(kind.name),
            abi.RES_SUMMARY_ENTRY_CURR(len(kind.list_all(request.host, device))),
        )
        for kind in (PDS, CQS, QPS, CM_IDS, MRS, CONTEXTS, SRQS)
    )
    return NetlinkMessage(request.kind, identify(device) + abi.RES_SUMMARY(*counts))


def get_summary(request: NetlinkRequest) -> NetlinkMessage:
    return summarize(request, NldevRequest(request).device())


def dump_summaries(request: NetlinkRequest) -> list[NetlinkMessage]:
    return [summarize(request, device) for device in request.host.devices.values()]
