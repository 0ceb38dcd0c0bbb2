"""Checks what `--listen` puts on a real interface. It must run in a network namespace of its own."""

import socket
import sys
from contextlib import suppress
from pathlib import Path

from harness import compile_program, run, wait_for
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from two_machines import far_machine, set_mtu, stream

from softhca import Fabric

EVERY_PROTOCOL = socket.htons(3)
SAMPLE = 200
SECOND_ADDRESS = "192.0.2.3"


def check_mtu(far):
    run("ip", "address", "add", f"{SECOND_ADDRESS}/24", "dev", "eth0", "label", "eth0:second")
    with Fabric(link="roce", listen=SECOND_ADDRESS) as fabric:
        environment = fabric.node().environment()
        for interface, port in ((1500, 1024), (4191, 2048), (4192, 4096), (700, 512), (1500, 1024)):
            set_mtu(far, interface)
            wanted = f"active_mtu: {port} "
            wait_for(lambda: wanted in " ".join(run("ibv_devinfo", env=environment).stdout.split()))  # noqa: B023


def check_icrcs(far, program):
    """The kernel cuts the segments apart before they reach the interface, as a network card does after it."""
    run("ip", "link", "set", "eth0", "gso_max_segs", 1)
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, EVERY_PROTOCOL) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        tap.bind(("eth0", 0))
        stream(far, program, 1)
        packets = []
        with suppress(BlockingIOError):
            while len(packets) < SAMPLE:
                packets += [one for one in [IP(tap.recv(9000))] if one.version == 4 and BTH in one]
    assert max(packet.id for packet in packets) > 4
    assert all(packet[BTH].compute_icrc(None) == packet.original[-4:] for packet in packets)


def check_loss(far, program):
    rules = "table netdev t { chain c { type filter hook ingress device eth0 priority 0; %s; }; }"
    for words in ([], far):
        run(*words, "nft", rules % "udp dport 4791 numgen random mod 100 < 1 counter drop")
    stream(far, program, 100)
    assert "packets 0 " not in run(*far, "nft", "list", "ruleset").stdout


if __name__ == "__main__":
    program = compile_program("stream", Path(sys.argv[1]))
    with far_machine() as far:
        check_mtu(far)
        stream(far, program, 1000)
        check_icrcs(far, program)
        check_loss(far, program)
    print("checked")
