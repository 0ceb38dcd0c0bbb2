"""Puts the messages of the communication manager (CM) into words, for `--trace=cm`."""

from enum import IntEnum
from ipaddress import IPv6Address

from softhca.mad.messages import MadAddress
from softhca.scheduler import SECOND
from softhca.wire import cm
from softhca.wire.headers import MTU_BY_CODE, TIME_UNIT

TITLES: dict[type[cm.CmMessage], str] = {
    cm.Req: "REQ (connection request)",
    cm.Mra: "MRA (message receipt acknowledgement)",
    cm.Rej: "REJ (reject)",
    cm.Rep: "REP (reply)",
    cm.Rtu: "RTU (ready to use)",
    cm.Dreq: "DREQ (disconnect request)",
    cm.Drep: "DREP (disconnect reply)",
    cm.SidrReq: "SIDR_REQ (service ID resolution request)",
    cm.SidrRep: "SIDR_REP (service ID resolution reply)",
}


def name_of(kind: type[IntEnum], value: int) -> str:
    """A peer can send any value, so one that has no name is shown as a number."""
    return next((member.name for member in kind if member == value), str(value))


def describe_gid(gid: bytes) -> str:
    """A GID that holds an IPv4 address, as on RoCE, is shown with that address in dotted form."""
    address = IPv6Address(gid)
    return f"GID {address}" if address.ipv4_mapped is None else f"GID ::ffff:{address.ipv4_mapped}"


def describe_peer(peer: MadAddress) -> str:
    return f"LID {peer.lid}" if peer.route is None else describe_gid(peer.route.dgid)


def describe_qp(message: cm.Req | cm.Rep) -> str:
    return f"QPN {cm.sender_qpn(message):#x}, starting PSN {message.starting_psn:#x}"


def describe_fields(message: cm.CmMessage) -> str:
    """The communication ids, and the fields that show what the message is for."""
    fields = [f"{'to' if isinstance(message, cm.SidrRep) else 'from'} CM id {message.local_id:#x}"]
    if isinstance(message, cm.ConnectionMessage) and message.remote_id:
        fields[0] += f" to CM id {message.remote_id:#x}"
    match message:
        case cm.Req():
            fields += [
                f"service ID {message.service_id:#x}",
                name_of(cm.TransportType, message.transport),
                describe_qp(message),
                f"MTU {MTU_BY_CODE.get(message.mtu, 'invalid')}",
            ]
        case cm.Rep():
            fields.append(describe_qp(message))
        case cm.Mra():
            wait = (TIME_UNIT << message.service_timeout) / SECOND
            fields.append(f"the answer to the {name_of(cm.Subject, message.subject)} may take {wait:.3g} s")
        case cm.Rej():
            fields.append(f"reason {name_of(cm.RejectReason, message.reason)}")
        case cm.Dreq():
            fields.append(f"the receiver's QPN {message.remote_qpn:#x}")
        case cm.SidrReq():
            fields.append(f"service ID {message.service_id:#x}")
        case cm.SidrRep():
            fields.append(f"status {name_of(cm.SidrStatus, message.outcome)}")
            if message.outcome == cm.SidrStatus.SUCCESS:
                fields.append(f"QPN {message.qpn:#x}, Q_Key {message.qkey:#x}")
    return ", ".join(fields)


def describe_message(message: cm.CmMessage, direction: str, peer: MadAddress) -> str:
    """`direction` is "to" or "from"."""
    return f"{TITLES[type(message)]} {direction} {describe_peer(peer)}: {describe_fields(message)}"
