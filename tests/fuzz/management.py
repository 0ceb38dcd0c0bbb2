"""Targets: umad commands and MADs, rdma_cm commands, and RoCE datagrams."""

import os
from ipaddress import IPv4Address
from socket import AF_INET, AF_INET6, SOCK_DGRAM, socket

from fuzz.draw import Draw
from fuzz.lab import Lab
from fuzz.verbs import User
from softhca.daemon.gateway import Gateway
from softhca.host.protocol import IoctlRequest, RecordHeader, RequestKind
from softhca.host.rdma_cm import abi as cm_abi
from softhca.host.rdma_cm.commands import COMMANDS
from softhca.host.rdma_cm.endpoints import AF_IB, Endpoint
from softhca.host.umad import abi
from softhca.scheduler import MICROSECOND, MILLISECOND, SECOND
from softhca.wire import cm, mad, sa
from softhca.wire.headers import DEFAULT_PKEY, GSI_QKEY, GSI_QPN, ICRC_SIZE, PERMISSIVE_LID, Bth
from softhca.wire.opcodes import OPCODES
from softhca.wire.performance import PmaAttribute, PmaMad, PortCounters

PORT = 7174
PAUSES = [MICROSECOND, MICROSECOND, 10 * MILLISECOND, SECOND]
LISTEN, OUTSIDE = "127.0.0.91", "127.0.0.92"
LIDS = [1, 2, 3]
SMP_PAYLOADS = {mad.SmpAttribute.PORT_INFO: mad.PortInfo, mad.SmpAttribute.SWITCH_INFO: mad.SwitchInfo}


def mad_hints(lab):
    gids = [port.gids[0] for adapter in lab.cluster.subnet.adapters for port in adapter.ports.values()]
    addresses = [bytes(12) + lab.cluster.addresses.port_address(node, 0).packed for node in (1, 2)]
    header = bytes(cm.IpCmHeader(ip_version=4, source=addresses[1], destination=addresses[0]))
    return {
        **dict.fromkeys(("lid", "slid", "dlid", "sm_lid", "from_lid", "local_lid", "remote_lid"), LIDS),
        **dict.fromkeys(("sgid", "dgid", "gid", "port_gid", "local_gid", "remote_gid"), gids),
        **dict.fromkeys(("transaction", "local_id", "remote_id", "modifier", "hop_count", "state"), range(4)),
        **dict.fromkeys(("segment", "payload_length", "new_window_last", "rmpp_type"), (1, 1, 2, 4)),
        **dict.fromkeys(("join_state", "port_select", "mtu"), (1, 1, 2, 4)),
        **dict.fromkeys(("is_active", "is_first", "is_last", "retries", "lmc"), (0, 0, 1)),
        **dict.fromkeys(("base_version", "rmpp_version", "oui"), (1,)),
        **dict.fromkeys(("dr_slid", "dr_dlid"), (PERMISSIVE_LID,) * 3 + (3,)),
        "pkey": [DEFAULT_PKEY],
        "qkey": [GSI_QKEY],
        "timeout_ms": [0, 5],
        "mgid": [b"", b"\xff\x12"],
        "initial_path": [b"\0\1\2\1", b"\0\1\1\1"],
        "component_mask": [0, 1, 0xC, 0x30, 0x10003, 0x170C7, 0x1FFFF],
        "service_id": [space << 16 | PORT for space in cm_abi.PortSpace],
        "private_data": [header],
    }


def any_mad(draw):
    """Returns a MAD, together with the number of the QP that it is for."""
    kind, queries = draw.below(5), [mad.Method.GET, mad.Method.SET, mad.Method.SET, *mad.Method]
    if kind == 0:
        draw.hints |= {"mad_class": mad.SMP_CLASSES, "class_version": [1], "method": queries}
        attribute = draw.choice(mad.SmpAttribute)
        payload = (
            bytes(draw.layout(SMP_PAYLOADS[attribute])) if attribute in SMP_PAYLOADS else draw.bytes(8) * 8
        )
        return draw.layout(mad.Smp, attribute=attribute, payload=payload), 0
    if kind == 1:
        draw.hints |= {"mad_class": [mad.MadClass.PERFORMANCE], "class_version": [1], "method": queries}
        draw.hints["attribute"] = [*PmaAttribute, mad.CLASS_PORT_INFO]
        return draw.layout(PmaMad, payload=bytes(draw.layout(PortCounters))), GSI_QPN
    if kind == 2:
        draw.hints |= {
            "mad_class": [mad.MadClass.SUBNET_ADMINISTRATION],
            "class_version": [sa.SA_CLASS_VERSION],
        }
        record = draw.choice(sa.SaRecord.__subclasses__())
        draw.hints |= {"method": [*queries, mad.Method.GET_TABLE], "attribute": [record.ATTRIBUTE]}
        return draw.layout(sa.SaMad, payload=bytes(draw.layout(record))), GSI_QPN
    if kind == 3:
        draw.hints |= {"mad_class": [mad.FIRST_OUI_CLASS], "class_version": [1], "method": queries}
        return bytes(draw.layout(mad.VendorMad)) + bytes(draw.choice([0, 0, 500])), GSI_QPN
    return cm_message(draw), GSI_QPN


def cm_message(draw):
    message = draw.choice([cm.Req, cm.SidrReq, *cm.MESSAGES.values()])
    draw.hints |= {
        "mad_class": [mad.MadClass.COMMUNICATION_MANAGEMENT],
        "class_version": [cm.CM_CLASS_VERSION],
    }
    draw.hints |= {"method": [mad.Method.SEND], "attribute": [message.ATTRIBUTE]}
    return draw.layout(message)


def cm_command(program, opcode, request, mangle=bytes):
    header = cm_abi.UcmHeader(command=opcode, out_size=cm_abi.EventResponse.SIZE)
    return program.call(RequestKind.WRITE, mangle(bytes(header) + bytes(request)))


def new_id(program, space):
    created = cm_command(
        program, cm_abi.UcmOpcode.CREATE_ID, cm_abi.CreateId(port_space=space, user_handle=1)
    )
    return cm_abi.NumberResponse.parse(created).value


def address_query(handle, address, **fields):
    """The request of RESOLVE_ADDR for PORT at an IPv4 address."""
    destination = bytes(Endpoint(AF_INET, IPv4Address(address), PORT))
    return cm_abi.ResolveAddress(handle=handle, destination=destination, **fields)


def listen(lab):
    program = lab.open("node1", "rdma_cm")
    for space in (cm_abi.PortSpace.TCP, cm_abi.PortSpace.UDP):
        handle, address = new_id(program, space), bytes(Endpoint(AF_INET, IPv4Address(0), PORT))
        cm_command(program, cm_abi.UcmOpcode.BIND, cm_abi.Bind(handle=handle, address=address))
        assert (
            cm_command(program, cm_abi.UcmOpcode.LISTEN, cm_abi.CommandWithValue(handle=handle)) is not None
        )
    return program


def answer_events(program, draw):
    """Answers each waiting event of rdma_cm, mostly by accepting the connection as a server would."""
    while event := cm_command(program, cm_abi.UcmOpcode.GET_EVENT, cm_abi.GetEvent()):
        handle = cm_abi.EventResponse.parse(event).handle
        draw.hints |= {"is_valid": [1, 1, 0], "user_handle": [1], "value": [1, 2, 3]}
        for opcode in (
            cm_abi.UcmOpcode.INIT_QP_ATTR,
            draw.choice([cm_abi.UcmOpcode.ACCEPT] * 9 + list(COMMANDS)[1:]),
        ):
            fixed = {"handle": handle} if "handle" in COMMANDS[opcode].details.FIELDS else {}
            cm_command(program, opcode, draw.layout(COMMANDS[opcode].details, **fixed))


def ioctl(program, request, argument):
    return program.call(RequestKind.IOCTL, IoctlRequest(request=request, argument=bytes(argument)))


def umad(data):
    """The commands of umad, and the MADs that they send to switches, adapters, the SA and the CM."""
    with Lab(adapter="soft") as lab:
        server, clients = listen(lab), [lab.open(node, "umad0") for node in ("node1", "node2")]
        draw = Draw(data, mad_hints(lab) | {"methods": [b"\x06"]})
        for client in clients:
            for qpn in (0, GSI_QPN):
                assert ioctl(
                    client, abi.UmadIoctl.REGISTER_AGENT2, abi.AgentRegistration2(qpn=qpn, rmpp_version=qpn)
                )
            vendor = abi.AgentRegistration2(
                qpn=GSI_QPN, mad_class=mad.FIRST_OUI_CLASS, class_version=1, oui=1
            )
            vendor.methods, vendor.rmpp_version = b"\x06", 1
            assert ioctl(client, abi.UmadIoctl.REGISTER_AGENT2, vendor)
        while draw:
            client = draw.choice(clients)
            message, qpn = any_mad(draw)
            draw.hints |= {"agent": [qpn], "qpn": [qpn]}
            if draw.is_unusual():
                kind = draw.choice([abi.AgentRegistration, abi.AgentRegistration2])
                ioctl(
                    client,
                    draw.choice(abi.UmadIoctl),
                    draw.layout(kind, **{"oui": b""} if kind is abi.AgentRegistration else {}),
                )
            record = draw.mangle(bytes(draw.layout(abi.UmadHeader)) + bytes(message))
            os.write(client.descriptors[0], bytes(RecordHeader(length=len(record))) + record)
            client.device.file.drain()
            lab.run(draw.choice(PAUSES))
            answer_events(server, draw)


def rdma_cm(data):
    draw = Draw(data)
    with Lab(link=draw.choice(["ib", "roce"])) as lab:
        programs = [listen(lab), lab.open("node2", "rdma_cm")]
        draw.hints = mad_hints(lab)
        hosts = ["127.77.0.1", "127.77.0.1", "198.18.0.1", "127.77.0.2", "127.0.0.1", "0.0.0.0", "224.0.0.1"]
        hosts.append("127.0.1.1")
        places = [Endpoint(AF_INET, IPv4Address(host), PORT) for host in hosts]
        places += [Endpoint.wildcard(AF_INET6), Endpoint.wildcard(AF_IB)]
        places += [Endpoint.from_gid(draw.hints["gid"][0], service) for service in draw.hints["service_id"]]
        draw.hints |= dict.fromkeys(("source", "destination", "address"), tuple(map(bytes, places)))
        draw.hints |= {"port_space": list(cm_abi.PortSpace), "qp_type": [2, 3, 4], "value": [*range(4), 1, 1]}
        draw.hints |= {"name": range(4), "level": [0, 0, 1], "length": [1, 4, cm_abi.PathData.SIZE]}
        draw.hints |= {
            "is_valid": [1],
            "user_handle": [1],
            "private_data_size": [0, 36],
        }
        draw.hints["source"] += (b"",) * len(places) * 2  # Most programs give no source.
        while draw:
            resolve = draw.choice([cm_abi.UcmOpcode.RESOLVE_ADDR, cm_abi.UcmOpcode.RESOLVE_IP])
            usual = [resolve, cm_abi.UcmOpcode.RESOLVE_ROUTE, cm_abi.UcmOpcode.CONNECT]
            program = draw.choice(programs)
            fresh = [new_id(program, draw.choice([cm_abi.PortSpace.TCP, cm_abi.PortSpace.UDP]))]
            for opcode in [*usual[: draw.below(5)], *(draw.choice(COMMANDS) for _ in range(3))]:
                known = sorted(one.handle for one in program.device.file.channel.ids)
                draw.hints["handle"] = fresh if opcode in usual else [*fresh, *known[-3:]]
                fixed = {"address": program.arena} if opcode == cm_abi.UcmOpcode.SET_OPTION else {}
                cm_command(program, opcode, draw.layout(COMMANDS[opcode].details, **fixed), draw.mangle)
                for _ in range(2):
                    lab.run(draw.choice(PAUSES[:-1]))
            for program in programs:
                answer_events(program, draw)
                lab.run(draw.choice(PAUSES))


class Void(socket):
    """It sends nothing, because the fuzzer chooses where answers go."""

    def sendmsg(self, *arguments):
        pass


def roce(data):
    with Lab(link="roce", listen=LISTEN) as lab, Void(AF_INET, SOCK_DGRAM) as udp:
        udp.bind((LISTEN, 0))
        machine = lab.cluster.find("node1")
        gateway = Gateway(lab.loop, machine.first_port, udp, lambda text: None)
        gateway.changes.close()
        server, user = listen(lab), User(lab, draw := Draw(data), IPv4Address(OUTSIDE))
        draw.hints |= mad_hints(lab) | {
            "rkey": user.keys,
            "invalidate_rkey": user.keys,
            "ack_request": [0, 1],
        }
        draw.hints |= dict.fromkeys(("remote_gid", "local_gid"), machine.first_port.gids[:2])
        draw.hints |= {"dma_length": [0, 8, 1024, 1032, 5000], "ack_kind": [0, 1, 3], "ack_code": range(4)}
        while draw:
            user.post_some_work()
            entry = draw.choice(user.file.qps.entries.values())
            engine, is_mad = entry.resource.engine, draw.below(4) == 0
            opcode = draw.choice([one for one in OPCODES.values() if one.service is engine.service])
            opcode = OPCODES[0x64] if is_mad else opcode
            psn = engine.outstanding.unacked_psn if opcode.is_response else engine.responder.expected_psn
            draw.hints |= {"opcode": [opcode.code], "psn": [psn] * 4 + [psn - 1, psn + 1]}
            draw.hints |= {"dest_qp": [GSI_QPN if is_mad else engine.number], "qkey": [GSI_QKEY * is_mad]}
            headers = b"".join(bytes(draw.layout(kind)) for kind in (Bth, *opcode.headers))
            payload = bytes(cm_message(draw)) if is_mad else bytes(draw.choice([0, 8, 1024, 1024, 4100]))
            datagram = draw.mangle(headers + payload + bytes(ICRC_SIZE))
            gateway.socket.received.write(0, datagram)
            gateway.socket.admit(len(datagram), len(datagram), OUTSIDE)
            lab.run(draw.choice(PAUSES[:-1]))
            answer_events(server, draw)
            user.revive_qps()
