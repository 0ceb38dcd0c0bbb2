"""Linux's ib_mthca on our card, in two guests: one has the card in mem-free mode and one in Tavor mode.

Booting takes long, so the tests share these guests. A test that changes or breaks them boots its own.
"""

import errno
import os
import re
import shlex
import signal
from contextlib import contextmanager

import answers
import pytest
import suite
from guests import STORAGE, Guest, checked_transfer, pair, serve, until
from harness import SOFTHCA, compile_program, verified_bytes, verifier, verify, wait_for, watched_fabric
from pingpongs import assert_verified

from softhca.cli.processes import process_tree

pytestmark = [pytest.mark.slow, pytest.mark.timeout(200)]

# The kernel's lines that are no complaint. IPoIB logs the last one if a join is answered before Linux has
# started the interface's queue.
EXPECTED_LOG = re.compile(
    r"InfiniBand HCA driver v|Initializing 0000|enabling connected mode|mtu > 2044"
    r"|ipoib_mcast_join_finish:dev_queue_xmit failed to re-queue"
)
PTRACE_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"
VERIFY = ("--mtu", 2048, "--timeout", 20)


@contextmanager
def booted():
    """Nodes 1 and 2 are the guests. Nodes 3 and 4 have the same cards under our driver. Node 5 is soft.

    No program ever runs on node 6.
    """
    adapters = "infinihost,infinihost-tavor,infinihost,infinihost-tavor,soft"
    with (
        watched_fabric(nodes=6, adapter=adapters) as fabric,
        Guest(fabric, 1) as memfree,
        Guest(fabric, 2) as tavor,
    ):
        for guest in (memfree, tavor):
            guest.await_ipoib()
        yield fabric, (memfree, tavor)


@pytest.fixture(scope="module")
def shared():
    with booted() as fabric_and_guests:
        yield fabric_and_guests


@pytest.fixture
def fabric(shared):
    return shared[0]


@pytest.fixture
def guests(shared):
    return shared[1]


@pytest.fixture
def own():
    """A fabric and its guests, for one test alone."""
    with booted() as fabric_and_guests:
        yield fabric_and_guests


@pytest.fixture(params=[0, 1], ids=["memfree", "tavor"])
def guest(request, guests):
    return guests[request.param]


def complaints(guest):
    lines = guest.run("dmesg -c").splitlines()
    lines = [line for line in lines if re.search(r"mthca|infiniband|\bib\d|ib_|WARNING: CPU|BUG", line)]
    return [line for line in lines if not EXPECTED_LOG.search(line)]


def test_it_probes_quietly_and_loads_again_without_msix(own, pingpong):
    _, guests = own
    for option, interrupt in (("msi_x=0", "IO-APIC"), ("", "MSI")):
        for guest in guests:
            assert complaints(guest) == []
            guest.start(f"rmmod ib_mthca && modprobe ib_mthca {option}")
        for guest in guests:
            guest.finish()
            guest.await_ipoib()
            assert interrupt in guest.run("grep mthca /proc/interrupts")
        assert_verified(pair(*guests, pingpong("rc", "-e", "-n", 50)), 50)
    assert list(map(complaints, guests)) == [[], []]


def test_ibv_devinfo_agrees_with_our_own_driver(fabric, guest):
    def figures(report):
        own = f"node_guid|sys_image_guid|port_lid|GID|{lowered}"
        return [line for line in report.splitlines() if not re.search(own, line)]

    def limits(report):
        return [int(value, 0) for value in re.findall(rf"{lowered}\s+(\w+)", report)]

    # Linux states the sizes of the card's tables, and we state what one program can reach.
    lowered = "max_(?:mr_size|qp|cq|mr|pd|res_rd_atom|mcast_grp|total_mcast_qp_attach):"

    twin = fabric.node(f"node{int(guest.name[-1]) + 2}")
    ours = twin.run(["ibv_devinfo", "-v"], capture_output=True, text=True, check=True).stdout
    theirs = guest.run("ibv_devinfo -v")
    assert figures(theirs) == figures(ours)
    assert {our < their for our, their in zip(limits(ours), limits(theirs), strict=True)} == {True}


def test_rootless_nodes_give_the_answers_of_linux(fabric, guest, tmp_path):
    program = answers.build(tmp_path)
    linux = guest.run([program, "mthca0", guest.address])
    answers.compare(linux, program, fabric.node(f"node{int(guest.name[-1]) + 2}"), "mthca0")
    answers.compare(linux, program, fabric.node("node5"), "softhca0", "The soft adapter and ib_mthca")


def test_a_node_that_has_never_run_a_program_answers_arp_on_each_port(fabric, guests):
    node = fabric.status()["nodes"][5]
    for interface, port in zip(node["interfaces"], node["devices"][0]["ports"], strict=True):
        guid = int(port["guid"], 16).to_bytes(8).hex(":")
        ask = f"ping -c 1 -W 1 {interface['address']} >/dev/null; ip neighbour show {interface['address']}"
        guests[0].run(until(f"({ask}) | grep -q 'lladdr .*:{guid}'"))


def test_srp_writes_and_reads_50_mb(own):
    fabric, (target, initiator) = own
    gids = [
        guest.run("cat /sys/class/infiniband/mthca0/ports/1/gids/0").strip() for guest in (target, initiator)
    ]
    target.start([STORAGE / "srp_target.sh", gids[1]])
    initiator.run([STORAGE / "srp_initiator.sh", gids[0]])
    target.finish()
    with checked_transfer(fabric, target, "/dev/ram0", initiator, "/dev/sda"):
        pass


@pytest.mark.parametrize("service", ["rc", "uc", "ud", "srq"])
def test_pingpong(guests, pingpong, service):
    for options in ([], ["-e"]):
        assert_verified(pair(*guests, pingpong(service, "-n", 100, *options)), 100)


@pytest.mark.parametrize("program", ["send_bw", "write_lat", "read_bw", "atomic_lat"])
def test_perftest(guests, program):
    ends = guests if program.endswith("bw") else reversed(guests)
    assert re.search(r"^ \d+ +50 ", pair(*ends, f"ib_{program} -F -n 50"), re.MULTILINE)


def test_verified_data_with_a_rootless_soft_node(fabric, guest, tmp_path):
    guest.start(verifier("a", tmp_path, *VERIFY))
    result = fabric.node("node5").run(
        verifier("b", tmp_path, *VERIFY), capture_output=True, text=True, timeout=100
    )
    assert f"verified {verified_bytes(result)} bytes" in guest.finish()


def test_a_guests_processor_sees_dma_in_order_and_words_whole(guests, tmp_path):
    order = compile_program("order", tmp_path)
    for name in ("last_word_of_a_write", "flag_after_a_write", "read_a_busy_word", "fail_to_swap"):
        assert int(guests[0].run(f"taskset 1 {order} {name} 2")) > 0


@pytest.mark.timeout(300)
def test_rootless_softhca_works_under_yama_and_admits_no_other_user(own, pingpong, tmp_path):
    """In a guest we are root, so we can set Yama's scope and be two users."""
    user = ["setpriv", f"--reuid={os.getuid()}", f"--regid={os.getgid()}", "--clear-groups"]
    user = shlex.join([*user, "env", "TMPDIR=/dev/shm", "XDG_RUNTIME_DIR=/dev/shm", SOFTHCA])
    _, (yama, stranger) = own
    yama.start(
        f"""set -e; {user} up; echo 1 >{PTRACE_SCOPE}; {user} pair -- {shlex.join(pingpong("rc", "-n", 50))}
        {user} exec node1 -- {compile_program("processes", tmp_path)} admit_any_tracer
        echo 2 >{PTRACE_SCOPE}; {user} exec node1 -- {tmp_path}/processes use_the_parents_qps"""
    )
    # Root passes the folder's permissions, so only the daemon's own check stands in its way.
    stranger.start(
        f"""set -e; {user} up; eval "$({user} env node1)"; ibv_devinfo && exit 1; {SOFTHCA} status && exit 1
        setpriv --reuid=4321 ls $SOFTHCA_FABRIC || true"""
    )
    assert_verified(yama.finish(180), 50)
    printed = stranger.finish(180)
    for refusal in (
        "Failed to open device",
        "softhca: (cannot reach the fabric|the fabric hung up)",
        "denied",
    ):
        assert re.search(refusal, printed), printed


@pytest.mark.timeout(500)
def test_rdma_cores_suite_has_no_failure_of_ours(guests, tmp_path):
    command = suite.unpack(tmp_path)
    for guest in guests:
        guest.start(["sh", "-c", '"$@" || true', "sh", *command])
    for guest in guests:
        suite.assert_outcomes(log := guest.finish(300), "ib_mthca/ib")
        # Only test_resize_cq fails. Linux turns the card's BAD_SIZE into ENOMEM, and that test wants EINVAL.
        assert f"AssertionError: {errno.ENOMEM} != {errno.EINVAL}" in log


def test_ipoib_carries_50_mb_in_each_mode(own, tmp_path):
    for mode, mtu in (("connected", 65520), ("datagram", 2044)):
        copy_over_ipoib(own[1], tmp_path, mode, mtu)


def copy_over_ipoib(guests, tmp_path, mode, mtu):
    first, second = guests
    for guest in guests:
        guest.run(
            f"ip link set ib0 down && echo {mode} >/sys/class/net/ib0/mode && ip link set ib0 mtu {mtu}"
        )
        guest.await_ipoib()
    for one, other in (guests, reversed(guests)):
        assert " 3 received" in one.run(f"ping -c 3 -i 0.2 -w 30 -s {mtu - 28} -M do {other.address}")
    (tmp_path / "data").write_bytes(os.urandom(50_000_000))
    first.start(
        "/run/softhca/busybox nc -l -p 5001 -e sh -c 'cat >/run/copy' && cksum </run/copy && rm /run/copy"
    )
    send = f"/run/softhca/busybox nc {first.address} 5001 -e cat {tmp_path / 'data'}"
    assert second.run(f"({until(send + ' 2>/dev/null')}) && cksum <{tmp_path / 'data'}") == (
        copied := first.finish()
    )
    assert copied.split()[1] == "50000000"


def test_linux_recovers_from_a_catastrophic_error(own, pingpong):
    fabric, guests = own
    for guest in guests:
        fabric.fault("fatal=device", at=guest.name)
    for guest in guests:
        guest.run(until("dmesg | grep -A99 'Catastrophic error detected' | grep -q Initializing"))
        guest.run(until("test -e /sys/class/net/ib1"))
        guest.await_ipoib()
    assert_verified(pair(*guests, pingpong("rc", "-n", 50)), 50)


def test_killing_qemu_in_mid_transfer_takes_only_its_links_down(own, tmp_path):
    def ports():
        return fabric.status()["nodes"][0]["devices"][0]["ports"]

    fabric, (victim, peer) = own
    command, before = "ib_write_bw -F -b -n 10000000", ports()[0]["counters"]["rcv_data"]
    serve(victim, command)
    peer.start(f"{command} {victim.address} 2>&1 | grep -q 'Failed status 12'")
    wait_for(lambda: ports()[0]["counters"]["rcv_data"] > before + 1_000_000, 60)
    victim.process.send_signal(signal.SIGSTOP)  # or `softhca vm` would return the card to our driver
    try:
        os.kill(process_tree(victim.process.pid)[1], signal.SIGKILL)
        wait_for(lambda: [port["state"] for port in ports()] == ["DOWN", "DOWN"])
        peer.finish()
    finally:
        victim.process.send_signal(signal.SIGCONT)
    assert victim.process.wait(30) == 125
    wait_for(lambda: ports()[0]["state"] == "ACTIVE")
    verify(fabric.node("node1"), fabric.node("node5"), tmp_path, "--mtu", 2048)
