"""The lines of `--trace=mad`. A caller asks `TRACE_MAD.is_on` first, so that they cost nothing when off.

A management datagram (MAD) is named as in the specification, by class, method and attribute:

    node1: softhca0: port 1 sends SubnGet(PortInfo) to directed path 0,1: modifier 0x3, transaction ...
"""

from collections.abc import Iterable
from enum import IntEnum
from ipaddress import IPv6Address

from softhca.mad.messages import MadAddress, is_directed, is_response, is_rmpp, is_smp
from softhca.trace import TRACE_MAD
from softhca.wire import cm
from softhca.wire.headers import PERMISSIVE_LID
from softhca.wire.mad import (
    CLASS_PORT_INFO,
    RESPONSE_BIT,
    Mad,
    MadClass,
    MadStatus,
    Method,
    RmppMad,
    RmppType,
    Smp,
    SmpAttribute,
)
from softhca.wire.performance import PmaAttribute
from softhca.wire.sa import SaRecord, SaStatus


def camel_case_names(members: Iterable[IntEnum]) -> dict[int, str]:
    return {member: member.name.title().replace("_", "") for member in members}


CLASS_NAMES: dict[int, str] = {
    MadClass.SUBNET_LID_ROUTED: "Subn",
    MadClass.SUBNET_DIRECTED_ROUTE: "Subn",
    MadClass.SUBNET_ADMINISTRATION: "SubnAdm",
    MadClass.PERFORMANCE: "Perf",
    MadClass.DEVICE_MANAGEMENT: "DevMgt",
    MadClass.DEVICE_ADMINISTRATION: "DevAdm",
    MadClass.COMMUNICATION_MANAGEMENT: "ComMgt",
}
METHOD_NAMES = camel_case_names(Method)
ATTRIBUTE_NAMES: dict[int, dict[int, str]] = {
    MadClass.SUBNET_LID_ROUTED: camel_case_names(SmpAttribute),
    MadClass.SUBNET_DIRECTED_ROUTE: camel_case_names(SmpAttribute),
    MadClass.SUBNET_ADMINISTRATION: {kind.ATTRIBUTE: kind.__name__ for kind in SaRecord.__subclasses__()},
    MadClass.PERFORMANCE: camel_case_names(PmaAttribute),
    MadClass.COMMUNICATION_MANAGEMENT: {attribute: kind.__name__ for attribute, kind in cm.MESSAGES.items()},
}
STATUS_NAMES: dict[int, str] = {status: status.name for status in MadStatus}
SA_STATUS_NAMES: dict[int, str] = STATUS_NAMES | {status: status.name for status in SaStatus}


def trace_sent(place: str, action: str, mad: Mad, peer: MadAddress) -> None:
    TRACE_MAD.log(place, f"{action} {name_of(mad)} to {describe_peer(mad, peer)}: {details_of(mad)}")


def trace_received(place: str, action: str, mad: Mad, peer: MadAddress) -> None:
    TRACE_MAD.log(place, f"{action} {name_of(mad)} from {describe_peer(mad, peer)}: {details_of(mad)}")


def trace_handled(place: str, action: str, mad: Mad) -> None:
    TRACE_MAD.log(place, f"{action} {name_of(mad)}: {details_of(mad)}")


def name_of(mad: Mad) -> str:
    """What has no name here is given by its number."""
    mad_class = CLASS_NAMES.get(mad.mad_class, f"class {mad.mad_class:#x} ")
    request = mad.method & ~RESPONSE_BIT
    if request in METHOD_NAMES:
        method = METHOD_NAMES[request] + ("Resp" if mad.method & RESPONSE_BIT else "")
    else:
        mad_class, method = mad_class.rstrip(), f" method {mad.method:#x} "
    if mad.attribute == CLASS_PORT_INFO and not is_smp(mad):
        return f"{mad_class}{method}(ClassPortInfo)"
    attribute = ATTRIBUTE_NAMES.get(mad.mad_class, {}).get(mad.attribute, f"attribute {mad.attribute:#x}")
    return f"{mad_class}{method}({attribute})"


def describe_peer(mad: Mad, peer: MadAddress) -> str:
    """Both a request and its response show the request's path, as `smpquery -D` takes it."""
    if is_directed(mad):
        smp = Smp.at(mad)
        path = "directed path " + ",".join(map(str, [0, *smp.initial_path[1 : smp.hop_count + 1]]))
        return path if peer.lid == PERMISSIVE_LID else f"LID {peer.lid} and {path}"
    if peer.route is not None:
        gid = IPv6Address(peer.route.dgid)
        return f"GID {gid}" if gid.ipv4_mapped is None else f"GID ::ffff:{gid.ipv4_mapped}"
    return f"LID {peer.lid}"


def details_of(mad: Mad) -> str:
    details = [f"modifier {mad.modifier:#x}", f"transaction {mad.transaction:#x}"]
    if is_rmpp(mad):
        details.append(describe_rmpp(RmppMad.at(mad)))
    if is_response(mad) or mad.status:
        names = SA_STATUS_NAMES if mad.mad_class == MadClass.SUBNET_ADMINISTRATION else STATUS_NAMES
        details.append(f"status {names.get(mad.status, hex(mad.status))}")
    return ", ".join(details)


def describe_rmpp(mad: RmppMad) -> str:
    match mad.rmpp_type:
        case RmppType.DATA:
            return f"RMPP segment {mad.segment}" + (" (the last)" if mad.is_last else "")
        case RmppType.ACK:
            return f"RMPP ACK of segment {mad.segment}"
        case RmppType.STOP | RmppType.ABORT:
            return f"RMPP {RmppType(mad.rmpp_type).name} with reason {mad.rmpp_status}"
    return f"RMPP type {mad.rmpp_type}"
