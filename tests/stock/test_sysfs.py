import os
import random
import re
import sys

import pytest
from harness import PROGRAMS, run, softhca, verify, wait_for, watched_fabric

PORT = "/sys/class/infiniband/softhca0/ports/1"
ROOT_BUS = "devices/pci1b00:00"
FIRST, SECOND = f"{ROOT_BUS}/1b00:00:00.0/1b00:01:00.0", f"{ROOT_BUS}/1b00:00:01.0/1b00:02:00.0"
DEVICE = f"/sys/{FIRST}/infiniband/softhca0"
UVERBS = f"/sys/{FIRST}/infiniband_verbs/uverbs0"
EINVAL = "Invalid argument"
GLOB = """
import ctypes
found = (ctypes.c_size_t * 9)()
ctypes.CDLL(None).glob(b"/sys/class/infiniband*/softhca?", 0, None, found)
print(found[0])
"""
PATHLIB = """
from pathlib import Path
print(*sorted(path.read_text() for path in Path("/sys/class").glob("infiniband/*/ports/1/lid")))
"""
# For each line "FOLDER PATH", prints the inode that the path leads to from that folder.
INODES = """
import os, sys
for folder, path in map(str.split, sys.stdin):
    os.chdir(folder)
    print(os.stat(path).st_ino, os.stat(path, dir_fd=(fd := os.open(".", os.O_PATH))).st_ino)
    os.close(fd)
"""
MOUNTED = (
    *("/sys/class/infiniband", "/sys/class/misc/rdma_cm", "/dev/infiniband", f"/sys/{ROOT_BUS}"),
    *("/sys/class/pci_bus/1b00:", "/sys/bus/pci/devices/1b00:", "/sys/bus/pci/drivers/softhca"),
)
NAMES = (
    "sys class devices dev misc rdma_cm infiniband infiniband_verbs softhca0 uverbs0 device bus pci pci_bus "
    "pci1b00:00 1b00:01 1b00:00:00.0 1b00:01:00.0 driver softhca"
)


@pytest.fixture(scope="module")
def node():
    with watched_fabric(devices=2) as fabric:
        yield fabric.node("node2")


@pytest.fixture(scope="module")
def roce_node():
    with watched_fabric(link="roce") as fabric:
        yield fabric.node("node2")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("ls /sys/class/infiniband", "softhca0 softhca1"),
        ("ls /sys/class | grep infiniband", "infiniband infiniband_mad infiniband_verbs"),
        ("echo /sys/class/infiniband/*/ports/*/state", f"{PORT}/state {PORT.replace('a0', 'a1')}/state"),
        ("echo /dev/infini*/uverbs*", "/dev/infiniband/uverbs0 /dev/infiniband/uverbs1"),
        ("find /sys/class/infiniband/softhca0/ -name lid", f"{PORT}/lid"),
        (f"cd {PORT} && /bin/pwd && cat state link_layer", f"{DEVICE}/ports/1 4: ACTIVE InfiniBand"),
        ("cd /sys/class && cat ./infiniband//softhca1/node_desc", "node2 softhca1"),
        ("realpath /sys/class/infiniband_verbs/uverbs1/device", f"/sys/{SECOND}"),
        ("readlink /sys/class/infiniband/softhca0", f"../../{FIRST}/infiniband/softhca0"),
        ("readlink /sys/class/infiniband/softhca1/device", "../../../1b00:02:00.0"),
        ("realpath /sys/class/pci_bus/1b00:02/../../1b00:02:00.0", f"/sys/{SECOND}"),  # as NCCL does
        ("realpath /sys/class/infiniband/softhca1/device/driver", "/sys/bus/pci/drivers/softhca"),
        ("ls /sys/bus/pci/drivers/softhca", "1b00:01:00.0 1b00:02:00.0"),
        (f"realpath /sys/{FIRST}/subsystem && ls -d /sys/{FIRST}/subsystem/../cpu | wc -l", "/sys/bus/pci 1"),
        ("ls /sys/class/infiniband/softhca1/device/infiniband_verbs", "uverbs1"),
        ("ls /sys/class/misc | grep rdma", "rdma_cm"),
        ("find /sys/class /sys/devices/ -name 'uverbs0'", f"/sys/class/infiniband_verbs/uverbs0 {UVERBS}"),
        ("cd /sys && find . -name lid -execdir cat {} + -o -type d ! -readable -prune | sort", "0x3 0x4"),
        ("cat /sys/class/infiniband/../net/lo/type", "772"),
        (f"cat /sys/class/net/lo/../../../../{FIRST}/class", "0x020700"),
        ("cd /sys/class/infiniband && cat ../net/lo/type ../infiniband_mad/umad1/ibdev", "772 softhca1"),
        (f"cd {PORT} && cd -P ../../../../../../.. && /bin/pwd && ls -d system", "/sys/devices system"),
        ("ls /sys/class/infiniband/softhca0/..", "softhca0"),
        ("test /dev/infiniband/.. -ef /dev && test /dev/infiniband/../.. -ef / && echo same", "same"),
        ("test -e /dev/infiniband/missing/../uverbs0 -o -e /dev/infiniband/uverbs0/.. || echo no", "no"),
        ("stat -c '%F %t:%T' /dev/infiniband/uverbs1", "character special file e7:c1"),
        (f"ls -l {PORT}/lid | cut -c1-10", "-r--r--r--"),
        ("ibv_devices | grep -c softhca", "2"),
        ("ibstat softhca1 1 | grep State", "State: Active"),
    ],
)
def test_shell_tools_see_the_nodes_files(node, script, expected):
    result = run("bash", "-c", script, env=node.environment())
    assert (result.stdout.split(), result.stderr) == (expected.split(), "")


def test_pathlib_and_libc_glob_see_them(node):
    assert run(sys.executable, "-c", PATHLIB, env=node.environment()).stdout.split() == ["0x3", "0x4"]
    assert run(sys.executable, "-c", GLOB, env=node.environment()).stdout == "2\n"


def test_random_paths_lead_where_they_would_if_the_nodes_folders_were_mounted(node):
    root, draw = str(node.sysfs.parent), random.Random(0)

    def real(path):
        return root + path if path.startswith(MOUNTED) else path

    def random_walk(place, steps):
        words = []
        for _ in range(steps):
            names = [name for name in NAMES.split() if os.path.isdir(real(os.path.join(place, name)))]
            words.append(draw.choice([*names * 3, "..", "..", ".", "./"]))
            place = os.path.realpath(real(os.path.normpath(os.path.join(place, words[-1])))).removeprefix(
                root
            )
        return "/".join(words), place

    lines, expected = [], []
    for _ in range(1000):
        way_there, folder = random_walk("/", draw.randint(1, 10))
        path, place = random_walk(folder, draw.randint(1, 10))
        lines.append(f"/{way_there} {path}")
        expected.append("{0} {0}".format(os.stat(real(place)).st_ino))
    found = run(sys.executable, "-c", INODES, input="\n".join(lines), env=node.environment()).stdout
    assert list(zip(lines, found.splitlines(), strict=True)) == list(zip(lines, expected, strict=True))


def test_find_climbs_out_of_the_real_folder_as_it_came_in(node):
    command = ("find", node.sysfs, "-name", "lid")
    assert run(*command, env=node.environment()).stdout == run(*command).stdout != ""


@pytest.fixture(scope="module")
def files_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("files") / "files"
    run("gcc", "-O2", "-D_FORTIFY_SOURCE=2", PROGRAMS / "files.c", "-o", program)
    return program


def test_libcs_other_calls_reach_the_nodes_files(node, files_program):
    assert run(files_program, "calls", env=node.environment()).stdout == "all calls agree\n"


@pytest.mark.parametrize("walker", ["nftw", "fts"])
def test_a_walk_of_the_nodes_files_is_what_glibc_makes_of_the_real_folder(node, files_program, walker):
    tops = [ROOT_BUS, "class/infiniband/", "class/infiniband/softhca1", "class/infiniband/missing"]
    ours = run(files_program, walker, *(f"/sys/{top}" for top in tops), env=node.environment()).stdout
    glibcs = run(files_program, walker, *(f"{node.sysfs}/{top}" for top in tops)).stdout
    assert ours.splitlines() == glibcs.replace(str(node.sysfs), "/sys").splitlines()
    assert f"{DEVICE}/ports/1/lid" in ours


@pytest.mark.parametrize(
    "reader", ["cat $0/$1", "cd $0 && cat $1", "sed -n p $0/$1", "cd $0/${1%/*} && head <${1#*/}"]
)
def test_the_attributes_of_an_empty_gid_open_but_cannot_be_read(node, roce_node, reader):
    def read(on, name):
        result = run("bash", "-c", reader, f"{PORT}/gid_attrs", name, env=on.environment(), status=None)
        return result.stdout.strip() or re.fullmatch(r"\w+: .*: (.*)\n", result.stderr)[1]

    assert [read(roce_node, name) for name in ("types/0", "types/7", "ndevs/7")] == ["RoCE v2", *[EINVAL] * 2]
    assert [read(node, name) for name in ("types/0", "types/7", "ndevs/0")] == [*["IB/RoCE v1"] * 2, EINVAL]


def test_a_programs_own_empty_file_can_be_read(node, tmp_path):
    (tmp_path / "7").touch(0o444)
    assert run("cat", tmp_path / "7", env=node.environment()).stdout == ""


def test_other_paths_with_the_same_words_are_left_alone(tmp_path):
    (tmp_path / "sys/class/infiniband").mkdir(parents=True)
    (tmp_path / "sys/class/infiniband/mine").touch()
    assert softhca("run", "--", "ls", "sys/class/infiniband", cwd=tmp_path).stdout == "mine\n"


def test_the_real_folder_has_live_counters(fabric, tmp_path):
    first, second = fabric.nodes
    (counter,) = first.sysfs.glob("class/infiniband/*/ports/1/counters/port_xmit_data")
    before = int(counter.read_text())
    verified = verify(first, second, tmp_path)
    assert wait_for(lambda: (int(counter.read_text()) - before) * 4 > verified)
