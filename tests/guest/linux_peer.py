"""Linux as the peer of rootless nodes: by its InfiniHost, and by Soft-RoCE over a tap.

It runs in a network namespace of its own, and prints the name of each check that has passed.
"""

import shlex
import sys
from pathlib import Path

import answers
from guests import Guest, guest_calls, rping_both_ways
from harness import counter, run, verified_bytes, verifier, watched_fabric

from softhca.vm.programs import find_qemu

OURS, THEIRS = "192.0.2.1", "192.0.2.2"
TAP = [
    "-netdev",
    "tap,id=tap,ifname=tap0,script=no,downscript=no",
    "-device",
    "virtio-net-pci,netdev=tap,romfile=",
]


def connect_both_ways(name, guest, node, ours, theirs):
    rping_both_ways(guest, node, ours, theirs)
    print(name, "rping both ways", flush=True)
    assert "data transfers complete" in guest_calls(guest, node, "udaddy", f"udaddy -s {ours}")
    refused = f"rping -c -a {ours} -p 9", f"rping -c -a {theirs} -p 9"
    assert "REJECTED, error 8" in guest.run(f"! {refused[0]}")
    assert "REJECTED, error 8" in run(*refused[1].split(), env=node.environment(), status=None).stderr
    print(name, "udaddy and closed ports", flush=True)


def move_data(guest, node, folder):
    options = ("--atomics", "--timeout", 20, "--largest", (1 << 18) + 1)
    guest.start(verifier("b", folder, "--device", "rxe0", *options))
    verified = verified_bytes(run(*verifier("a", folder, *options), env=node.environment()))
    assert f"verified {verified} bytes" in guest.finish()
    assert counter(node, "port_rcv_data") * 4 > verified > 0
    print("roce SEND, WRITE, READ and atomics", flush=True)


def compare_answers(guest, node, folder):
    program = answers.build(folder)
    linux = guest.run([program, "rxe0", THEIRS])
    answers.compare(linux, program, node, "softhca0", "The soft adapter and Soft-RoCE")
    print("roce answers", flush=True)


def main(folder):
    for command in (
        "link set lo up",
        "tuntap add tap0 mode tap",
        f"address add {OURS}/24 dev tap0",
        "link set tap0 up",
    ):
        run("ip", *command.split())
    qemu = folder / "qemu"
    qemu.write_text(f'#!/bin/sh\nexec {shlex.join(find_qemu(None))} "$@" {shlex.join(TAP)}\n')
    qemu.chmod(0o700)
    with (
        watched_fabric() as infiniband,
        watched_fabric(link="roce", listen=OURS) as roce,
        Guest(infiniband, 1, "--qemu", str(qemu)) as guest,
    ):
        connect_both_ways("ib", guest, infiniband.node("node2"), "198.18.0.2", guest.address)
        guest.run(
            "modprobe -a virtio_net crc32_generic rdma_rxe"
            " && echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6"
            f" && ip address add {THEIRS}/24 dev eth0 && ip link set eth0 up"
            " && rdma link add rxe0 type rxe netdev eth0"
        )
        connect_both_ways("roce", guest, roce.node("node1"), OURS, THEIRS)
        move_data(guest, roce.node("node1"), folder)
        compare_answers(guest, roce.node("node2"), folder)


main(Path(sys.argv[1]))
