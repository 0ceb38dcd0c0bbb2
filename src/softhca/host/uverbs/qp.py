"""Commands on queue pairs (QP)."""

from enum import IntEnum
from errno import EPERM
from typing import Any, TypeVar

from softhca.host.capabilities import Capability, require_capability
from softhca.host.events import finish_events
from softhca.host.protocol import StepKind
from softhca.host.unacknowledged import IBV_QP
from softhca.host.uverbs import abi
from softhca.host.uverbs.addresses import read_address, write_address
from softhca.host.uverbs.resources import FileResources, UserObject
from softhca.host.uverbs.table import UverbsCall, command
from softhca.verbs import (
    SERVICE_RULES,
    AlternatePath,
    AttributeMask,
    MigrationState,
    QpAttributes,
    QpState,
    QpType,
)
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.doorbell import RECEIVE_POSTED, SEND_POSTED
from softhca.verbs.errors import check_range, invalid, unsupported
from softhca.verbs.qp import SENDING_STATES, QpCapacity, QpInit, VerbsQp
from softhca.verbs.xrc import XrcOperations, is_xrc_srq
from softhca.wire.headers import MTU_BY_CODE, MTU_CODES
from softhca.wire.opcodes import Service

E = TypeVar("E", bound=IntEnum)
RAW_PACKET = 8
DRIVER_QP = 0xFF  # This type stands for a vendor's own. The only such QPs here are those of DC.
USER_TYPES = {one: DRIVER_QP if SERVICE_RULES[one].service is Service.DC else one.value for one in QpType}
"""The `ibv_qp_type` of each type of QP."""
SERVICES = {value: SERVICE_RULES[one].service for one, value in USER_TYPES.items()}
# Programs set up both ends of XRC with the code for RC, so Linux ignores what belongs to the other end.
IGNORED_ATTRIBUTES = {
    QpType.XRC_INI: ("max_dest_rd_atomic", "min_rnr_timer"),
    QpType.XRC_TGT: ("max_qp_rd_atomic", "retry_cnt", "rnr_retry"),
}
CONTROLLED_QKEY = 1 << 31  # Queue keys with this bit are reserved for privileged software (IBA 10.2.5).
MASK_BITS = {name.lower(): flag.value for name, flag in AttributeMask.__members__.items()}
KNOWN_MASK_BITS = sum(MASK_BITS.values())


def find_qp(call: UverbsCall, handle: int) -> VerbsQp:
    """Also notes the QP as the subject of the explanation, in case the command fails."""
    qp = call.subject = call.resources.qps[handle]
    return qp


def connect_doorbell(resources: FileResources, entry: UserObject[VerbsQp]) -> None:
    """Lets the shim ring the QP's doorbell, instead of sending a command, whenever posting cannot fail.

    A receive needs a doorbell only in the error state, where it must be flushed at once.
    """

    def set_gate(state: QpState) -> None:
        sends = SEND_POSTED if state in SENDING_STATES else 0
        resources.doorbells.set_gate(entry.handle, sends | (RECEIVE_POSTED if state is QpState.ERR else 0))

    if entry.resource.doorbell is not None:
        resources.doorbells.targets[entry.handle] = entry.resource.doorbell
        entry.resource.on_state = set_gate


def service_of(call: UverbsCall, qp_type: int) -> Service:
    if qp_type == RAW_PACKET:
        require_capability(call.caller.process.pid, Capability.NET_RAW, EPERM, "a raw packet QP")
        raise unsupported("raw packet QPs")
    if qp_type not in SERVICES:
        raise invalid(f"a program cannot create a QP of type {qp_type}")
    call.device.check_service(SERVICES[qp_type])
    return SERVICES[qp_type]


def xrc_of(call: UverbsCall) -> XrcOperations:
    if call.device.xrc is None:
        raise unsupported("XRC")
    return call.device.xrc


def add_qp(call: UverbsCall, qp: VerbsQp, user_handle: int, response: abi.CreateQpResponse) -> None:
    """A DC target reports its number only when it goes to RTR, as in Linux."""
    entry = call.resources.qps.add(qp, user_handle)
    call.resources.report_events(entry)
    connect_doorbell(call.resources, entry)
    response.handle, response.qpn = entry.handle, 0 if qp.init.type is QpType.DCT else qp.number
    response.capacity = abi.Capacity(**vars(qp.capacity))


@command(UverbsOpcode.CREATE_QP, abi.CreateQp, abi.CreateQpResponse)
def create_qp(call: UverbsCall, request: abi.CreateQp, response: abi.CreateQpResponse) -> None:
    resources, service = call.resources, service_of(call, request.qp_type)
    if request.qp_type == QpType.XRC_TGT:
        add_qp(call, xrc_of(call).create_target(resources.xrcds[request.pd]), request.user_handle, response)
        return
    receives = request.qp_type != QpType.XRC_INI
    send_cq = resources.cqs.entry(request.send_cq)
    recv_cq = resources.cqs.entry(request.recv_cq) if receives else send_cq
    srq = resources.srqs[request.srq] if request.has_srq and receives else None
    if srq is not None and is_xrc_srq(srq):
        raise invalid("a QP cannot be attached to an XRC SRQ: the peer's requests name such an SRQ")
    capacity = QpCapacity(**{name: getattr(request.capacity, name) for name in abi.Capacity.FIELDS})
    init = QpInit(service, send_cq.resource, recv_cq.resource, capacity, srq, bool(request.signals_all))
    qp = call.device.create_qp(resources.pds[request.pd], init, call.user)
    add_qp(call, qp, request.user_handle, response)
    # The provider fills in an extended CQ after the command that creates it, so it can be hooked only here.
    if call.device.user_interface.has_extended_queues:
        for cq in (send_cq, recv_cq):
            call.caller.reply.add(StepKind.HOOK_EXTENDED_CQ, cq.user_handle)
        call.caller.reply.add(StepKind.HOOK_EXTENDED_QP, request.user_handle)


@command(UverbsOpcode.CREATE_QP_EX, abi.CreateQpEx, abi.CreateQpResponseEx)
def create_qp_ex(call: UverbsCall, request: abi.CreateQpEx, response: abi.CreateQpResponseEx) -> None:
    if request.comp_mask or request.create_flags:
        raise unsupported("QP creation flags or indirection tables")
    create_qp(call, request, response)


def enum_member(kind: type[E], name: str, value: int) -> E:
    check_range(name, value, 0, len(kind) - 1)
    return kind(value)


def read_attribute(request: abi.ModifyQp, values: abi.QpValues, name: str) -> Any:
    match name:
        case "state" | "cur_state":
            return enum_member(QpState, name, getattr(values, name))
        case "path_mig_state":
            return enum_member(MigrationState, name, values.path_mig_state)
        case "path_mtu":
            check_range("the code of path_mtu", values.path_mtu, min(MTU_BY_CODE), max(MTU_BY_CODE))
            return MTU_BY_CODE[values.path_mtu]
        case "av":
            return read_address(request.av)
        case "alt_path":
            av = read_address(request.alt_av)
            return AlternatePath(av, values.alt_port, values.alt_pkey_index, values.alt_timeout)
        case "cap":
            raise invalid("IBV_QP_CAP is not allowed: a QP cannot be resized")
    return getattr(values, name)


@command(UverbsOpcode.MODIFY_QP, abi.ModifyQp)
def modify_qp(call: UverbsCall, request: abi.ModifyQp, response: None) -> None:
    qp = find_qp(call, request.handle)
    if unknown := request.mask & ~KNOWN_MASK_BITS:
        raise unsupported(f"the attributes {unknown:#x} in the mask")
    ignored = IGNORED_ATTRIBUTES.get(qp.init.type, ())
    given = [name for name, bit in MASK_BITS.items() if request.mask & bit and name not in ignored]
    values = request.values
    if "qkey" in given and values.qkey & CONTROLLED_QKEY:
        what = f"Q_Key {values.qkey:#x}, whose top bit is set,"
        require_capability(call.caller.process.pid, Capability.NET_RAW, EPERM, what)
    qp.modify(QpAttributes(**{name: read_attribute(request, values, name) for name in given}), call.user)


@command(UverbsOpcode.MODIFY_QP_EX, abi.ModifyQpEx, abi.ModifyQpResponseEx)
def modify_qp_ex(call: UverbsCall, request: abi.ModifyQpEx, response: abi.ModifyQpResponseEx) -> None:
    modify_qp(call, request, None)


@command(UverbsOpcode.QUERY_QP, abi.PaddedHandle, abi.QueryQpResponse)
def query_qp(call: UverbsCall, request: abi.Handle, response: abi.QueryQpResponse) -> None:
    qp = find_qp(call, request.handle)
    attributes, values = qp.query(), response.values
    for name in attributes.given() - {"av", "alt_path", "path_mtu"}:
        setattr(values, name, getattr(attributes, name))
    values.cur_state, values.sq_draining = values.state, qp.is_draining()
    values.path_mtu = MTU_CODES.get(attributes.path_mtu or 0, 0)
    if attributes.av is not None:
        response.av = write_address(attributes.av)
    if (alternate := attributes.alt_path) is not None:
        response.alt_av, values.alt_port = write_address(alternate.av), alternate.port
        values.alt_pkey_index, values.alt_timeout = alternate.pkey_index, alternate.timeout
    response.capacity, response.signals_all = abi.Capacity(**vars(qp.capacity)), qp.init.signals_all


@command(UverbsOpcode.POST_SEND, abi.PostSend, abi.PostResponse)
def post_send(call: UverbsCall, request: abi.PostSend, response: abi.PostResponse) -> None:
    """The provider has put its work requests into the queue, and this command serves as the doorbell."""
    qp = find_qp(call, request.handle)
    if request.wr_count or qp.doorbell is None:
        raise unsupported("work requests inside a command")
    qp.post_send()


@command(UverbsOpcode.ATTACH_MCAST, abi.Multicast)
def attach_mcast(call: UverbsCall, request: abi.Multicast, response: None) -> None:
    find_qp(call, request.handle).attach_multicast(request.gid, request.lid)


@command(UverbsOpcode.DETACH_MCAST, abi.Multicast)
def detach_mcast(call: UverbsCall, request: abi.Multicast, response: None) -> None:
    find_qp(call, request.handle).detach_multicast(request.gid, request.lid)


@command(UverbsOpcode.DESTROY_QP, abi.PaddedHandle, abi.DestroyResponse)
def destroy_qp(call: UverbsCall, request: abi.Handle, response: abi.DestroyResponse) -> None:
    resources = call.resources
    has_doorbell = find_qp(call, request.handle).doorbell is not None
    entry = resources.qps.destroy(request.handle)
    response.async_events = finish_events(entry.async_events)
    call.watch_destroy(str(entry.resource), IBV_QP, entry.user_handle, (response.async_events,))
    if has_doorbell:
        resources.doorbells.set_gate(request.handle, 0)
        del resources.doorbells.targets[request.handle]
