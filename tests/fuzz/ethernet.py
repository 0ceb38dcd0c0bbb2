"""Target: the stream of Ethernet frames from a guest on RoCE."""

import os
import socket
from contextlib import suppress
from ipaddress import IPv4Address

from fuzz.draw import Draw
from fuzz.lab import Lab
from fuzz.management import PAUSES, answer_events, cm_message, listen, mad_hints
from fuzz.verbs import User
from softhca.daemon.guests import Guests
from softhca.daemon.injector import Injector
from softhca.vm.netdev import LENGTH
from softhca.wire import pcap, roce
from softhca.wire.ethernet import ARP_REQUEST, ArpFrame, EthernetHeader
from softhca.wire.headers import GSI_QKEY, GSI_QPN, ICRC_SIZE, Bth, Grh
from softhca.wire.ipoib import ARP_ETHERTYPE, IP_ETHERTYPE
from softhca.wire.opcodes import OPCODES

BROADCAST = b"\xff" * 6
UD_SEND_ONLY = 0x64


def gid(number):
    return roce.gid_of(IPv4Address("198.18.0.0") + number)


def mac(number):
    return roce.mac_of(gid(number))


def roce_frame(source, destination, transport, source_port=49152):
    ip = roce.ipv4_header(Grh(sgid=gid(source), dgid=gid(destination)), len(transport) + ICRC_SIZE)
    ethernet = EthernetHeader(destination=mac(destination), source=mac(source), ethertype=IP_ETHERTYPE)
    headers = b"".join(map(bytes, (ethernet, ip, roce.udp_header(len(transport), source_port))))
    return headers + transport + roce.icrc(ip, source_port, transport)


def arp_request(source, target):
    ethernet = EthernetHeader(destination=BROADCAST, source=mac(source), ethertype=ARP_ETHERTYPE)
    addresses = {"sender_mac": mac(source), "sender_ip": gid(source)[-4:], "target_ip": gid(target)[-4:]}
    return bytes(ArpFrame(ethernet=ethernet, **addresses, **ARP_REQUEST))


class GuestLab(Lab):
    """A RoCE fabric whose guests are sockets of this process."""

    def __init__(self, **options):
        super().__init__(link="roce", **options)
        self.guests = Guests(self.loop, self.cluster)
        self.injector = Injector(self.cluster, self.guests)
        self.sockets = []

    def __exit__(self, *exception):
        for connection in self.sockets:
            connection.close()
        for descriptor, handler in list(self.loop.handlers.items()):
            if getattr(handler, "func", None) == self.guests.take_back:
                self.loop.handlers[descriptor]()
        super().__exit__(*exception)

    def lend(self, number):
        return self.guests.lend(f"node{number}", None, os.getpid())["sockets"][0]

    def connect(self, path):
        self.sockets.append(connection := socket.socket(socket.AF_UNIX))
        connection.connect(path)
        connection.setblocking(False)
        self.serve()
        return connection

    def serve(self, pause=0):
        """Serves the sockets. The virtual clock moves only by `pause`."""
        for _ in range(3):
            for descriptor, _ in self.loop.epoll.poll(0):
                if descriptor in self.loop.handlers:
                    self.loop.handlers[descriptor]()
            self.run(pause)


def guest_frames(data):
    draw = Draw(data)
    with GuestLab(nodes=3, slowdown=draw.choice([None, 100])) as lab:
        server, user = listen(lab), User(lab, draw, roce.address_of(gid(2)))
        path, capture = lab.lend(2), f"{lab.folder.name}/capture"
        guest, _ = lab.connect(path), lab.connect(lab.lend(3))
        lab.injector.start_capture(capture, None, has_payload=bool(draw.below(2)))
        draw.hints |= mad_hints(lab) | dict.fromkeys(("rkey", "invalidate_rkey"), user.keys)
        draw.hints |= {"remote_gid": [gid(1)], "local_gid": [gid(2)], "dma_length": [0, 8, 1024, 5000]}
        while draw:
            user.post_some_work()
            engine, kind = draw.choice(user.file.qps.entries.values()).resource.engine, draw.below(5)
            opcodes = [one for one in OPCODES.values() if one.service is engine.service]
            opcode = OPCODES[UD_SEND_ONLY] if kind == 0 else draw.choice(opcodes)
            psn = engine.outstanding.unacked_psn if opcode.is_response else engine.responder.expected_psn
            draw.hints |= {"opcode": [opcode.code], "psn": [psn], "qkey": [GSI_QKEY * (kind == 0)]}
            draw.hints["dest_qp"] = [GSI_QPN if kind == 0 else engine.number]
            headers = b"".join(bytes(draw.layout(header)) for header in (Bth, *opcode.headers))
            payload = bytes(cm_message(draw) if kind == 0 else draw.choice([0, 8, 1024, 4100, 9100]))
            peer = draw.choice([1, 1, 1, 1, 2, 3, 4, 1 << 16, 26 << 24])
            frame = arp_request(2, peer) if kind == 1 else roce_frame(2, peer, draw.mangle(headers + payload))
            cut = draw.below(60)  # The headers are short, so they get a chance of their own to be mangled.
            frame = draw.mangle(frame[:cut]) + draw.mangle(frame[cut:])
            try:
                guest.send(draw.mangle(LENGTH.pack(len(frame))) + frame)
                with suppress(BlockingIOError):
                    guest.recv(draw.choice([1, 1 << 16]))
            except OSError:
                guest.close()
                guest = lab.connect(path)
            lab.serve(draw.choice(PAUSES[:-1]))
            answer_events(server, draw)
            user.revive_qps()
        lab.injector.stop_capture(capture)
        with open(capture, "rb") as file:
            assert all(packet.count == 1 for packet in pcap.read_packets(file.read()))
