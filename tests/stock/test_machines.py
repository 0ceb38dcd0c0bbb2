"""A launcher starts a job on four machines, and each has a fabric of its own."""

import re
import subprocess
from subprocess import PIPE

import pytest
from harness import PATIENCE, PROGRAMS, SYSTEM_PYTHON, read_until, run, wait_for
from machines import Network

NAMES = "abcd"
RANKS = 2 * len(NAMES)
SOFTHCA_RUN = "softhca run --link roce --listen eth0"
REPORT = r"rank (\d) is one of 2 on (\w), and checked (\d+) bytes from other hosts"
LAUNCHERS_TRAFFIC = 100_000  # bytes of TCP, which is far less than the data of one rank


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    program = tmp_path_factory.mktemp("mpi") / "collectives"
    run("mpicc", "-O1", "-o", program, PROGRAMS / "collectives.c")
    return program


@pytest.fixture
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("net"), NAMES) as network:
        yield network


def job(program, options=""):
    return f"exec mpirun -H {','.join(f'{name}:2' for name in NAMES)} {SOFTHCA_RUN} {options} -- {program}"


def assert_nothing_is_left(machine):
    wait_for(lambda: not machine.processes(), PATIENCE)
    assert list(machine.temporary.glob("softhca*")) == []


def check_job(network, command):
    """Returns each machine's counters."""
    result = network.shell(command)
    reports = sorted(re.fullmatch(REPORT, line).groups() for line in result.stdout.splitlines())
    assert [(int(rank), host) for rank, host, _ in reports] == [(n, NAMES[n // 2]) for n in range(RANKS)]
    assert "softhca:" not in result.stderr
    counters = [machine.take_counters() for machine in network.machines]
    for machine, counted in zip(network.machines, counters, strict=True):
        assert counted["roce"]["bytes"] > 2 * int(reports[0][2]) > 3_000_000
        assert 0 < counted["tcp_traffic"]["bytes"] < LAUNCHERS_TRAFFIC
        assert_nothing_is_left(machine)
    return counters


def test_mpirun_needs_no_setting_and_the_data_goes_as_roce(network, program):
    check_job(network, job(program))


def test_a_job_survives_the_loss_of_packets(network, program):
    for machine in network.machines:
        machine.lose(percent=1)
    for counted in check_job(network, job(program)):
        assert counted["lost"]["packets"] > counted["roce"]["packets"] / 400


def test_when_a_machine_dies_the_others_get_errors(network, program):
    *survivors, victim = network.machines
    # Once the ranks have failed, mpirun waits until TCP gives up on that machine, by default for 15 minutes.
    network.shell("echo 3 >/proc/sys/net/ipv4/tcp_retries2")
    go_on = network.folder / "go-on"
    command = [*network.prefix, "sh", "-c", job(f"{program} {go_on}")]
    with subprocess.Popen(command, env=network.environment, stdin=PIPE, stdout=PIPE, stderr=PIPE) as launcher:
        try:
            read_until(launcher.stdout.fileno(), rb"(.*\n){%d}" % RANKS)
            victim.kill()
            go_on.touch()
            for machine in survivors:
                assert_nothing_is_left(machine)
            output, errors = launcher.communicate(timeout=PATIENCE)
        finally:
            launcher.kill()
    assert launcher.returncode != 0
    assert b"checked" not in output
    assert re.search(rf"softhca: .*{victim.address}", errors.decode())
    assert b"transport retry counter exceeded" in (output + errors).lower()


def test_an_interface_stands_for_its_first_address_or_gets_one_line(tmp_path):
    with Network(tmp_path, "a") as network:
        (machine,) = network.machines
        machine.shell("ip address add 203.0.113.1/24 dev eth0; ip link add off type veth peer name bare")
        machine.shell("ip address add 198.51.100.1/24 dev off; ip link set bare up")
        gids = machine.shell(f"{SOFTHCA_RUN} -- ibv_devinfo -v").stdout
        assert re.findall(r"::ffff:([\d.]+)", gids) == [machine.address]
        show = "import pyverbs.device as d; print(d.Context(name='softhca0').query_gid_ex(1, 1).ndev_ifindex)"
        index = machine.shell(f'{SOFTHCA_RUN} -- {SYSTEM_PYTHON} -c "{show}"').stdout
        assert index == machine.shell("cat /sys/class/net/eth0/ifindex").stdout
        for name, cause in {
            "eth1": "an interface of this machine: lo, eth0, ",
            "off": "that interface is down",
            "bare": "that interface has no IPv4 address",
            "lo": "whose address 127.0.0.1 names no one host",
            "192.0.2.9": "Cannot assign requested address",
        }.items():
            refused = machine.shell(f"softhca run --link roce --listen {name} -- true", status=125)
            (line,) = refused.stderr.splitlines()
            assert cause in line
