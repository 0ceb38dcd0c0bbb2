"""Two guests with Soft-RoCE, beside a soft adapter and a ConnectX. The tests share these guests."""

import os

import pytest
from guests import (
    STORAGE,
    TRANSFER_SIZE,
    Guest,
    bytes_at,
    checked_transfer,
    guest_calls,
    rping_both_ways,
    until,
)
from harness import run, verified_bytes, verifier, wait_for, watched_fabric

pytestmark = [pytest.mark.slow, pytest.mark.timeout(200)]

NETCAT = "/run/softhca/busybox nc"


@pytest.fixture(scope="module")
def fabric():
    with watched_fabric(link="roce", nodes=4, adapter="soft,connectx") as fabric:
        yield fabric


@pytest.fixture(scope="module")
def guests(fabric):
    with Guest(fabric, 1, "--memory", "512M", "--cpus", "1") as server, Guest(fabric, 2) as client:
        for guest in (server, client):
            assert "state ACTIVE physical_state LINK_UP netdev roce0" in guest.run("rdma link show rxe0/1")
        yield server, client


@pytest.fixture(scope="module")
def nvme(guests):
    server, client = guests
    server.start([STORAGE / "nvme_target.sh", server.address])
    client.run([STORAGE / "nvme_host.sh", server.address])
    server.finish()
    return server, "/dev/ram0", client, "/dev/nvme0n1"


def test_a_guest_has_the_memory_and_processors_that_it_was_given(guests):
    for guest, cpus, mebibytes in zip(guests, (1, 2), (512, 1024), strict=True):
        count, _, kibibytes, _ = guest.run("nproc; grep MemTotal /proc/meminfo").split()
        assert int(count) == cpus
        assert 0.8 * mebibytes < int(kibibytes) / 1024 < mebibytes


def test_ping_and_tcp_cross_the_fabric_and_its_faults(fabric, guests, tmp_path):
    server, client = guests
    (tmp_path / "data").write_bytes(data := os.urandom(2_000_000))
    client.run(f"ping -c 1 -w 30 -s 8972 -M do {server.address}")
    fabric.fault("drop=100%", at=server.name)
    try:
        client.run(f"! ping -c 1 -W 0.3 {server.address}")
    finally:
        fabric.fault("clear")
    received, _ = bytes_at(fabric, server)
    server.start(f"{NETCAT} -l -p 5001 -e sh -c 'cat >{tmp_path}/copy'")
    client.run(until(f"{NETCAT} {server.address} 5001 -e cat {tmp_path}/data"))
    server.finish()
    assert (tmp_path / "copy").read_bytes() == data
    assert bytes_at(fabric, server)[0] - received > len(data)


@pytest.mark.parametrize("number", [3, 4], ids=["soft", "connectx"])
def test_a_rootless_node_and_a_guest_connect_and_pass_verified_data(fabric, guests, tmp_path, number):
    guest, node, address = guests[1], fabric.node(f"node{number}"), f"198.18.0.{number}"
    rping_both_ways(guest, node, address, guest.address)
    assert "data transfers complete" in guest_calls(guest, node, "udaddy", f"udaddy -s {address}")
    before, options = bytes_at(fabric, guest), ("--atomics", "--timeout", 20, "--mtu", 4096)
    guest.start(verifier("b", tmp_path, *options))
    verified = verified_bytes(run(*verifier("a", tmp_path, *options), env=node.environment()))
    assert f"verified {verified} bytes" in guest.finish()
    assert all(new - old > verified > 0 for old, new in zip(before, bytes_at(fabric, guest), strict=True))


def test_nvme_writes_and_reads_50_mb(fabric, nvme):
    with checked_transfer(fabric, *nvme):
        pass


def test_nvme_reconnects_after_a_cable_pull_and_loses_nothing(fabric, nvme):
    server, _, client, _ = nvme
    received, _ = bytes_at(fabric, server)
    fabric.fault("rate=40Mb/s", at=server.name)  # The write would take 10 s, so the pull comes amid it.
    with checked_transfer(fabric, *nvme):
        try:
            wait_for(lambda: bytes_at(fabric, server)[0] > received + 2_000_000, 60)
            fabric.fault("down", at=server.name)
            assert bytes_at(fabric, server)[0] < received + TRANSFER_SIZE
            server.run(until("rdma link show rxe0/1 | grep -q DOWN"))
            client.run(until("dmesg | grep -q 'nvme0: Reconnecting'"))
        finally:
            fabric.fault("clear")
    assert "Successfully reconnected" in client.run("dmesg")


def test_nfs_writes_and_reads_50_mb(fabric, guests):
    server, client = guests
    server.start([STORAGE / "nfs_server.sh", client.address])
    client.run([STORAGE / "nfs_client.sh", server.address])
    server.finish()
    assert "proto=rdma" in client.run("grep /run/nfs /proc/mounts")
    with checked_transfer(fabric, server, "/run/export/data", client, "/run/nfs/data"):
        pass
