"""A full TMPDIR and low ulimits get one line that names them."""

import shlex
import sys

import pytest
from harness import SOFTHCA, run, softhca
from pingpongs import assert_verified

# Opens a device after it has used up all the address space that it may have.
GREEDY = """
import os, resource
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size, size))
os.open("/dev/infiniband/uverbs0", os.O_RDWR)
"""
# Opens devices until one is refused, and then shows that the fabric still answers.
HOARDER = """
import contextlib, os, softhca
with contextlib.suppress(OSError):
    for _ in range(100):
        os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
print(len(softhca.Fabric.current().status()["nodes"]))
"""
FULL = "small is full: make room there, or set TMPDIR to another folder"


def in_small_tmpdir(folder, options, script):
    """Runs a shell script with softhca as $0, and with `fill` to use up all of TMPDIR."""
    setup = f"""
        mkdir small && mount -t tmpfs -o {options} none small || exit
        export TMPDIR=$PWD/small
        unset XDG_RUNTIME_DIR
        fill() {{ touch $(seq -f "$TMPDIR/filler%g" 3000); cat /dev/zero >"$TMPDIR/filler1"; }} 2>/dev/null
    """
    return run("unshare", "--map-root-user", "--mount", "bash", "-c", setup + script, SOFTHCA, cwd=folder)


@pytest.mark.parametrize("options", ["size=4m", "size=4m,nr_inodes=2000"])
def test_a_full_tmpdir_at_the_start(tmp_path, options):
    result = in_small_tmpdir(tmp_path, options, 'fill; "$0" run -- echo ran; echo $?')
    (line,) = result.stderr.splitlines()
    assert (result.stdout, line.endswith(FULL)) == ("125\n", True), line


@pytest.mark.parametrize("options", ["size=4m", "size=4m,nr_inodes=2000"])
def test_a_node_boots_once_there_is_room_again(pingpong, tmp_path, options):
    script = f"""
        "$0" up --quiet --adapter soft,infinihost
        fill
        "$0" exec node2 -- echo ran; echo $?
        rm "$TMPDIR"/filler*
        "$0" pair -- {shlex.join(pingpong("rc", "-n", 10))}
        "$0" down
    """
    result = in_small_tmpdir(tmp_path, options, script)
    assert result.stderr == f"softhca: the files of node2 cannot be written: {tmp_path}/{FULL}\n"
    assert result.stdout.split()[0] == "125"
    assert_verified(result.stdout, 10)


def limited(option, value, *command, **options):
    return run("bash", "-c", f'ulimit {option} {value} && exec "$@"', "bash", *command, **options)


def assert_one_line_names(option, text):
    (line,) = [line for line in text.splitlines() if line.startswith("softhca: ")]
    assert line.endswith(f"is too low: raise `ulimit {option}`")
    assert "Traceback" not in text


@pytest.mark.parametrize(
    ("option", "value", "fabric"),
    [("-n", 7, ()), ("-f", 0, ()), ("-u", 1, ()), ("-v", 70_000, ("--topology", "fat-tree:48"))],
)
def test_a_limit_that_keeps_the_fabric_from_starting(option, value, fabric):
    result = limited(option, value, SOFTHCA, "run", *fabric, "--", "true", status=125)
    assert_one_line_names(option, result.stderr)


@pytest.mark.parametrize(("option", "value"), [("-n", 14), ("-n", 18), ("-f", 1000)])
def test_a_limit_that_keeps_the_daemon_from_opening_a_device(option, value):
    result = limited(option, value, SOFTHCA, "run", "--", "ibv_devinfo", status=1)
    assert_one_line_names(option, result.stderr)


@pytest.mark.parametrize("value", [4, 5, 6])
def test_a_program_that_has_too_few_descriptors(value):
    result = softhca("run", "--", "sh", "-c", f"ulimit -n {value}; exec ibv_devinfo", status=None)
    assert_one_line_names("-n", result.stderr)


def test_a_program_that_has_no_address_space_left():
    result = softhca("run", "--", sys.executable, "-c", GREEDY, status=1)
    assert "softhca: in process" in result.stderr
    assert "raise `ulimit -v`" in result.stderr


@pytest.mark.parametrize("value", [30, 31])
def test_a_daemon_that_has_no_descriptor_left_still_answers(value):
    result = limited("-n", value, SOFTHCA, "run", "--", sys.executable, "-c", HOARDER)
    assert_one_line_names("-n", result.stderr.splitlines()[0])  # A second may say that counters are stale.
    assert result.stdout == "2\n"


def test_doctor_names_the_limit_that_keeps_a_device_from_opening():
    report = limited("-f", 1000, SOFTHCA, "doctor", status=1).stdout
    (line,) = [line for line in report.splitlines() if line.startswith("MISSING")]
    assert line.split()[1] == "device"
    assert line.endswith("raise `ulimit -f`")
