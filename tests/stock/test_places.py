"""Where softhca must work: as a container's root, under an odd TMPDIR, in conda, and with an old glibc."""

import ast
import os
import re
import sys

import conda
import pytest
from conda import OLDEST_GLIBC
from harness import PROGRAMS, ROOT, SOFTHCA, compile_program, run, serve_and_call, softhca, watched_fabric
from pingpongs import BUILD_ARGUMENTS, assert_verified

from softhca.api.environment import SHIM

PACKAGE = SHIM.parent
PINGPONG_OPTIONS = ("-e", "-n", 100)
SHIM_SOURCES = sorted(ROOT.glob("shim/*.c"))
SHIM_OPTIONS = [
    "-std=gnu11",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-fvisibility=hidden",
    "-fPIC",
    "-shared",
    "-Wl,-z,defs",
]
SYSTEM_MODULES = ("errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "termios", "time")
# Makes the daemon's SO_PEERCRED answer as gVisor's does, with the credentials of the process that asks.
OWN_PEER = """
import os, pathlib, socket, struct
def getsockopt(self, level, option, *size):
    if (level, option) != (socket.SOL_SOCKET, socket.SO_PEERCRED):
        return socket.SocketType.getsockopt(self, level, option, *size)
    pathlib.Path(__file__).with_name("was asked").touch()
    return struct.pack("iII", os.getpid(), os.getuid(), os.getgid())
socket.socket.getsockopt = getsockopt
"""


def assert_pingpong(result):
    assert_verified(result.stdout, 100)
    assert result.stderr == ""


def test_as_root_without_cap_sys_ptrace(adapter, pingpong):
    root = ["unshare", "--map-root-user", "setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    assert "ptrace" not in run(*root, "setpriv", "--dump", "--dump").stdout
    result = run(*root, SOFTHCA, "pair", "--adapter", adapter, "--", *pingpong("rc"))
    assert_verified(result.stdout)
    assert result.stderr == ""


def with_tmpdir(folder, length):
    while (missing := length - len(str(folder))) > 1:
        folder /= ("a long name " * 20)[: min(missing - 1, 200)]
    folder.mkdir(parents=True)
    return os.environ | {"TMPDIR": str(folder)}


def test_under_a_very_long_tmpdir_with_spaces(tmp_path):
    environment = with_tmpdir(tmp_path, 3800)
    assert "iters" in softhca("pair", "--sm", "opensm", "--", "ibv_rc_pingpong", env=environment).stdout


def test_a_tmpdir_that_leaves_no_room_gets_one_line(tmp_path):
    (line,) = softhca("run", "--", "true", env=with_tmpdir(tmp_path, 4000), status=125).stderr.splitlines()
    assert "TMPDIR has" in line


def test_with_tmpdir_on_an_overlay_of_two_file_systems(pingpong, tmp_path):
    script = """
        mkdir lower upper merged && mount -t tmpfs none upper && mkdir upper/files upper/work
        mount -t overlay -o lowerdir=lower,upperdir=upper/files,workdir=upper/work,userxattr overlay merged
        touch merged/file && test "$(stat -c %d merged)" != "$(stat -c %d merged/file)"
        TMPDIR=$PWD/merged exec "$@"
    """
    namespace = ("unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh")
    assert_pingpong(run(*namespace, SOFTHCA, "pair", "--", *pingpong("rc", *PINGPONG_OPTIONS), cwd=tmp_path))


def test_in_a_sandbox_that_names_the_wrong_peer_of_a_socket(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OWN_PEER)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    # The server listens through rdma_cm alone, so `pair` finds it only if the fabric knows its pid.
    command = ("sh", "-c", "exec rping -V -v -C 3 ${1:+-c -a} ${1:--s}", "sh")
    assert "ping data: rdma-ping-2" in softhca("pair", "--", *command, env=environment).stdout
    assert (tmp_path / "was asked").exists()


def test_doctor_names_what_a_sandbox_lacks(tmp_path):
    refuse = compile_program("refuse", tmp_path)
    slow = run(refuse, "process_vm", "--", SOFTHCA, "doctor").stdout
    assert re.search(r"^optional +fast DMA +process_vm_readv failed", slow, re.MULTILINE)
    unusable = run(refuse, "process_vm", "pwrite", "--", SOFTHCA, "doctor", status=1).stdout
    assert re.search(r"^MISSING +memory access .*neither process_vm_writev nor", unusable, re.MULTILINE)
    assert "ptrace" not in unusable


@pytest.fixture(scope="module")
def conda_tools(tmp_path_factory):
    python = "python {}.{}.*".format(*sys.version_info)
    return conda.install(tmp_path_factory.mktemp("conda"), python, conda.SYSROOT)


@pytest.mark.slow
def test_with_the_newest_rdma_core(shared_fabric, newest, pingpong, tmp_path):
    first, second = shared_fabric.nodes
    loaded = run(newest / "bin/ibv_devinfo", env=first.environment() | {"LD_DEBUG": "files"})
    assert "PORT_ACTIVE" in loaded.stdout
    assert re.search(rf"calling init: .*lib(rxe|mthca)-rdmav{conda.NEWEST_RDMA_CORE}", loaded.stderr)
    for service in ("rc", "uc", "ud", "srq"):
        command = pingpong(service, *PINGPONG_OPTIONS, folder=newest / "bin")
        assert_verified(softhca("pair", "--", *command, env=first.environment()).stdout, 100)
    rping = [str(newest / "bin/rping"), "-V", "-C", "3"]
    _, called = serve_and_call((first, [*rping, "-s"]), (second, [*rping, "-c", "-v", "-a", first.address]))
    assert called.count("ping data") == 3
    for tool in ("ibnetdiscover", "saquery", "iblinkinfo"):
        assert "node2" in run(newest / "sbin" / tool, env=first.environment()).stdout
    run("gcc", PROGRAMS / "threads.c", "-libverbs", "-o", tmp_path / "threads")
    checked = run(tmp_path / "threads", env=first.environment() | {"LD_LIBRARY_PATH": str(newest / "lib")})
    assert checked.stdout == "10000 writes arrived\n"


@pytest.mark.slow
def test_condas_python_has_every_system_call_that_we_make(conda_tools):
    """conda's Python is built for an old glibc, so it lacks newer calls such as os.pidfd_open."""
    used = set()
    for node in (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            used.add((node.value.id, node.attr))
        elif isinstance(node, ast.ImportFrom):
            used |= {(node.module, alias.name) for alias in node.names}
    ours = {f"{one}.{name}" for one, name in used if one in SYSTEM_MODULES and hasattr(__import__(one), name)}
    assert "os.eventfd" in ours
    listing = f"for one in {SYSTEM_MODULES}: print(*(f'{{one}}.{{name}}' for name in dir(__import__(one))))"
    assert ours - set(run(conda_tools / "bin/python", "-c", listing).stdout.split()) == set()


class OldGlibc:
    """Builds and runs programs with the C library of RHEL 8, and with the shim built for it."""

    def __init__(self, prefix, folder):
        self.root, self.folder = conda.sysroot(prefix), folder
        self.compiler = conda.gcc_for_oldest_glibc(prefix)
        self.shim = self.build("shim.so", *SHIM_SOURCES, *SHIM_OPTIONS, "-ldl", "-lpthread")

    def gcc(self, *arguments):
        return run(*self.compiler, *arguments)

    def build(self, name, *arguments):
        self.gcc(*arguments, "-o", self.folder / name)
        return self.folder / name

    def command(self, *words, preload=""):
        loader = (self.root / f"lib64/ld-{OLDEST_GLIBC}.so", "--library-path", self.root / "lib64")
        return list(map(str, ["env", f"LD_PRELOAD={preload}:{self.shim}", *loader, *words]))


@pytest.fixture(scope="module")
def old_glibc(conda_tools, tmp_path_factory):
    return OldGlibc(conda_tools, tmp_path_factory.mktemp("glibc"))


@pytest.mark.slow
def test_the_oldest_glibc_has_each_function_that_the_shim_looks_up(old_glibc):
    """The linker cannot check these, and a call of a missing one would jump to address 0."""
    looked_up = set(re.findall(r'\bdlsym\([^"]*"(\w+)"\)', old_glibc.gcc("-E", "-P", *SHIM_SOURCES).stdout))
    libraries = [
        old_glibc.root / f"lib64/{name}-{OLDEST_GLIBC}.so" for name in ("libc", "libdl", "libpthread")
    ]
    defined = set(re.findall(r" (\w+)@", run("nm", "-D", "--defined-only", *libraries).stdout))
    # The shim does without these, which programs/old_glibc.c checks.
    optional = set(re.findall(r'"(\w+)"', (PROGRAMS / "old_glibc.c").read_text()))
    assert {"open", "stat"} <= looked_up
    looked_up = {name for name in looked_up if not name.startswith("ibv_")}  # Those are libibverbs's.
    assert looked_up - defined - optional == set()


@pytest.mark.slow
def test_under_the_oldest_glibc_the_shim_does_without_newer_functions(old_glibc):
    program = old_glibc.build("old_glibc", PROGRAMS / "old_glibc.c", "-ldl")
    assert softhca("run", "--", *old_glibc.command(program)).stdout == f"glibc {OLDEST_GLIBC}\n"
    program = old_glibc.build("files", PROGRAMS / "files.c", "-O2", "-D_FORTIFY_SOURCE=2")
    assert softhca("run", "--", *old_glibc.command(program, "calls")).stdout == "all calls agree\n"


@pytest.mark.slow
def test_stock_programs_under_the_oldest_glibc(shared_fabric, old_glibc, newest):
    first, second = shared_fabric.nodes
    check = old_glibc.build("check_pingpong.so", *BUILD_ARGUMENTS)
    pingpong = old_glibc.command(newest / "bin/ibv_rc_pingpong", *PINGPONG_OPTIONS, preload=check)
    assert_pingpong(softhca("pair", "--", *pingpong, env=first.environment()))
    rping = old_glibc.command(newest / "bin/rping", "-V", "-C", "3")
    _, called = serve_and_call((first, [*rping, "-s"]), (second, [*rping, "-c", "-v", "-a", first.address]))
    assert called.count("ping data") == 3
    assert "node2" in run(*old_glibc.command(newest / "sbin/ibnetdiscover"), env=first.environment()).stdout


@pytest.mark.slow
def test_under_the_oldest_glibc_a_region_keeps_its_pages(old_glibc, newest, tmp_path):
    """Without userfaultfd, this works only if the shim sees the memory calls made inside libc."""
    newer_header = "-DUFFD_USER_MODE_ONLY=1"  # It came with Linux 5.11.
    verbs = (f"-I{newest}/include", f"-L{newest}/lib", f"-Wl,-rpath,{newest}/lib", "-libverbs")
    program = old_glibc.build(
        "pinning", "-O1", newer_header, PROGRAMS / "pinning.c", *verbs, "-ldl", "-pthread"
    )
    refuse = (compile_program("refuse", tmp_path), "userfaultfd", "--")
    with watched_fabric(devices=2) as fabric:
        for case in (
            "unmap_a_part",
            "free_with_a_receive_posted",
            "shrink_the_heap",
            "grow_by_realloc",
            "end_the_thread",
        ):
            assert (
                run(*refuse, *old_glibc.command(program, case), env=fabric.node().environment()).stderr == ""
            )
