"""Debian 12's node-exporter does not know hw_counters, so this test unpacks that of a later release."""

import re
import socket
import subprocess
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest
from fabrics import port_of
from harness import run, verify, wait_for, watched_fabric

from softhca.vm.debian import KEYRING, find_mirror

SUITE = "forky"
PACKAGE = "prometheus-node-exporter"
METRICS = {
    "duplicate_request": "duplicate_requests_packets_total",
    "local_ack_timeout_err": "local_ack_timeout_errors_total",
    "out_of_sequence": "out_of_sequence_packets_received_total",
    "packet_seq_err": "packet_sequence_errors_total",
    "rx_write_requests": "rx_write_requests_total",
}


@pytest.fixture
def exporter(tmp_path):
    (tmp_path / "lists/partial").mkdir(parents=True)
    (tmp_path / "sources.list").write_text(f"deb [signed-by={KEYRING}] {find_mirror()} {SUITE} main\n")
    settings = (
        *(f"Dir::Etc::SourceList={tmp_path}/sources.list", "Dir::Etc::SourceParts=/dev/null"),
        *(f"Dir::State={tmp_path}", "Dir::State::Status=/dev/null", f"Dir::Cache={tmp_path}"),
        "Acquire::Languages=none",
    )
    for command in (["update"], ["download", PACKAGE]):
        run("apt-get", "-qq", *(f"-o{setting}" for setting in settings), *command, cwd=tmp_path)
    run("dpkg-deb", "-x", *tmp_path.glob("*.deb"), tmp_path / "root")
    return tmp_path / "root/usr/bin" / PACKAGE


def scrape(port):
    with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


@pytest.mark.slow
def test_node_exporter_reads_the_counters_of_the_transport(exporter, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with watched_fabric(fault="drop=3%", seed=1) as fabric:
        first, second = fabric.nodes
        verify(first, second, tmp_path / "verify", "--timeout", 10, "--largest", 200_000)
        expected = port_of(fabric, first.name)["hw_counters"]
        options = ["--collector.disable-defaults", "--collector.infiniband", f"--path.sysfs={first.sysfs}"]
        with subprocess.Popen([exporter, f"--web.listen-address=127.0.0.1:{port}", *options]) as process:
            try:
                page = wait_for(lambda: scrape(port))
            finally:
                process.kill()
    shown = dict(re.findall(r"^node_infiniband_(\w+){.*} (\S+)", page, re.MULTILINE))
    for counter, metric in METRICS.items():
        assert float(shown[metric]) == expected[counter] > 0, counter
