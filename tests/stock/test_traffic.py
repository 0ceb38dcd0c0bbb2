"""rdma-core's examples, perftest, and verified data."""

import re

import pytest
from harness import softhca, together, verifier, verify
from pingpongs import assert_verified

from softhca import Fabric


def test_ibv_devinfo_shows_an_active_infiniband_port(adapter):
    shown = softhca("run", "--adapter", adapter, "--node", "node2", "--", "ibv_devinfo", "-v").stdout
    for line in (
        r"state:\s+PORT_ACTIVE",
        r"link_layer:\s+InfiniBand",
        r"port_lid:\s+[1-9]",
        r"GID\[  0\]:\s+fe80:",
    ):
        assert re.search(line, shown), line


@pytest.mark.parametrize("command", ["rc", "rc -e", "rc -g 0", "uc", "ud", "ud -e -g 0", "srq", "srq -e"])
def test_pingpong(adapter, pingpong, command):
    result = softhca("pair", "--adapter", adapter, "--", *pingpong(*command.split()))
    assert_verified(result.stdout)
    assert result.stderr == ""


def test_pingpong_with_the_extended_qp_verbs(pingpong):
    assert_verified(softhca("pair", "--", *pingpong("rc", "-N")).stdout)


@pytest.mark.parametrize("service", ["rc", "ud"])
def test_the_check_of_a_pingpong_notices_one_wrong_byte(pingpong, service):
    """With -c, the client sets the first byte of its message to 0 after the check has written its pattern."""
    result = softhca("pair", "--", *pingpong(service, "-c", "-n", 5), status=1)
    assert "byte 0 of the message differs" in result.stderr
    assert "verified" not in result.stdout


def measured_sizes(adapter, *command):
    result = softhca("pair", "--adapter", adapter, "--", *command, "-F")
    assert "softhca:" not in result.stderr
    return {int(size) for size in re.findall(r"^ (\d+) +\d+ +[\d.]+ ", result.stdout, re.MULTILINE)}


@pytest.mark.parametrize("kind", ["lat", "bw"])
@pytest.mark.parametrize("operation", ["send", "write", "read"])
def test_perftest_from_one_byte_to_8_mib(adapter, operation, kind):
    program = f"ib_{operation}_{kind}"
    # -a tries every size. Only two cases use it, because perftest calibrates its clock anew for each size.
    if adapter == "soft" and program in ("ib_send_bw", "ib_write_bw"):
        assert measured_sizes(adapter, program, "-a", "-n", "20") == {1 << power for power in range(1, 24)}
    for size in (1, 8 << 20):
        assert measured_sizes(adapter, program, "-s", size, "-n", "20") == {size}


@pytest.mark.parametrize("atomic", ["FETCH_AND_ADD", "CMP_AND_SWAP"])
@pytest.mark.parametrize("kind", ["lat", "bw"])
def test_perftest_atomics(adapter, kind, atomic):
    assert measured_sizes(adapter, f"ib_atomic_{kind}", "-A", atomic, "-n", "200") == {8}


@pytest.mark.parametrize("operation", ["send", "write", "read", "atomic"])
def test_perftest_with_64_qps(adapter, operation):
    assert measured_sizes(adapter, f"ib_{operation}_bw", "-q", "64", "-n", "50") == {
        8 if operation == "atomic" else 65536
    }


def test_verified_data_around_every_mtu(fabric, adapter, tmp_path):
    mtus = [256, 512, 1024, 2048] + [4096] * (adapter in ("soft", "connectx"))
    verified = sum(verify(*fabric.nodes, tmp_path / str(mtu), "--mtu", mtu) for mtu in mtus)
    for node in fabric.status()["nodes"]:
        assert node["devices"][0]["ports"][0]["counters"]["rcv_data"] * 4 > verified


def test_the_verifier_notices_other_bytes(fabric, tmp_path):
    first, second = fabric.nodes
    results = together((first, verifier("a", tmp_path)), (second, verifier("b", tmp_path, "--seed", 2)))
    assert all(result.returncode for result in results)
    assert any("differs" in result.stderr for result in results)


def test_verified_data_between_two_devices_of_one_node(tmp_path):
    with Fabric(nodes=1, devices=2) as fabric:
        (node,) = fabric.nodes
        jobs = [(node, verifier(side, tmp_path, "--device", f"softhca{n}")) for n, side in enumerate("ab")]
        assert [result.returncode for result in together(*jobs)] == [0, 0]
        assert all(link["ends"][0]["counters"]["xmit_packets"] for link in fabric.status()["links"])
