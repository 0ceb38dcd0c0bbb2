"""Where something cannot work, one line says why."""

import os
import sysconfig
from pathlib import Path

import pytest
from harness import ADAPTERS, scenario, softhca

LIBRARIES = Path("/usr/lib") / sysconfig.get_config_var("MULTIARCH")


def own_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("softhca: ")]


def test_a_failed_verb_names_the_qp_and_the_attribute(adapter):
    (line,) = own_lines(softhca("run", "--adapter", adapter, "--", *scenario("forget_an_attribute")))
    assert line.startswith("softhca: node1: ")
    assert ": QP 0x" in line
    assert line.endswith(
        "ibv_modify_qp failed: RESET to INIT on RC needs IBV_QP_ACCESS_FLAGS in the attribute mask"
    )


def test_each_error_completion_gets_one_line_with_its_key(adapter):
    lines = own_lines(softhca("run", "--adapter", adapter, "--", *scenario("bad_requests")))
    assert len(lines) == 6
    assert "REM_ACCESS_ERR" in lines[0]
    assert "R_Key 0x7777" in lines[0]
    assert "covers 4096 bytes at" in lines[1]


@pytest.mark.parametrize(("sizes", "lines"), [("{0}", 1), ("{0} {0} 64", 0), ("64 {0} {0}", 0)])
@pytest.mark.parametrize("adapter", [one for one in ADAPTERS if one != "connectx"])  # mlx5 refuses by itself.
def test_too_much_inline_data_is_explained_unless_the_program_searches_for_the_limit(adapter, sizes, lines):
    too_much = 2000 if adapter == "soft" else 1020  # The mthca provider itself refuses over 1,024 bytes.
    command = scenario("ask_for_inline_data", *sizes.format(too_much).split())
    found = own_lines(softhca("run", "--adapter", adapter, "--", *command))
    assert [f"max_inline_data is {too_much}, expected 0 to " in line for line in found] == [True] * lines


def test_a_flood_of_failures_is_cut_short_and_counted():
    *lines, last = own_lines(softhca("run", "--", *scenario("forget_an_attribute", 500)))
    assert 10 <= len(lines) < 60
    assert last == f"softhca: node1: {500 - len(lines)} more failures were not explained"


def test_quiet_turns_explanations_off():
    assert softhca("run", "--quiet", "--", *scenario("bad_requests")).stderr == ""


def test_a_program_that_shuts_out_ptrace_is_told_what_to_do():
    (line,) = own_lines(softhca("run", "--", *scenario("become_undumpable")))
    assert "ptrace" in line
    assert "PR_SET_DUMPABLE" in line


def test_a_static_program_is_told_why_it_sees_no_device():
    result = softhca("run", "--", "busybox", "test", "-e", "/sys/class/infiniband/softhca0", status=1)
    assert "statically linked" in own_lines(result)[0]


@pytest.fixture
def bare_library(tmp_path):
    """A folder with a libibverbs that finds neither providers nor their configuration."""
    library = (LIBRARIES / "libibverbs.so.1").read_bytes()
    for folder in (bytes(LIBRARIES / "libibverbs"), b"/etc/libibverbs.d"):
        assert folder in library
        library = library.replace(folder, b"/var/empty".ljust(len(folder), b"/"))
    (tmp_path / "libibverbs.so.1").write_bytes(library)
    return tmp_path


def as_the_systems(folder):
    """Makes the folder's library look like the system's, by a path that starts with /usr/lib."""
    return os.environ | {"LD_LIBRARY_PATH": f"/usr/lib/../..{folder}"}


def test_a_private_libibverbs_without_providers_is_named(bare_library):
    result = softhca("run", "--", "env", f"LD_LIBRARY_PATH={bare_library}", "ibv_devinfo", status=None)
    lines = result.stderr.splitlines()
    assert f"{bare_library}/libibverbs.so.1 is a private libibverbs with no rxe provider" in lines[0]
    assert lines[-1] == "No IB devices found"


def test_the_advice_for_a_wheels_renamed_libibverbs_works(bare_library):
    program, library = bare_library / "ibv_devices", bare_library / "libibverbs-x.so"
    for copy, original in (
        (program, Path("/usr/bin/ibv_devices")),
        (library, bare_library / "libibverbs.so.1"),
    ):
        copy.write_bytes(original.read_bytes().replace(b"libibverbs.so.1\0", b"libibverbs-x.so\0"))
    (bare_library / "libibverbs.so.1").unlink()
    program.chmod(0o755)
    environment = os.environ | {"LD_LIBRARY_PATH": f"{bare_library}:{LIBRARIES}/libibverbs"}
    result = softhca("run", "--", program, env=environment, status=None)
    assert "softhca0" not in result.stdout
    assert own_lines(result)[0].endswith("add libibverbs.so.1 to LD_PRELOAD")
    result = softhca("run", "--", program, env=environment | {"LD_PRELOAD": "libibverbs.so.1"})
    assert ("softhca0" in result.stdout, result.stderr) == (True, "")


def test_a_missing_provider_package_is_named_before_the_program_fails(bare_library):
    lines = softhca(
        "run", "--", "ibv_devinfo", status=None, env=as_the_systems(bare_library)
    ).stderr.splitlines()
    assert lines[0].endswith("install the package ibverbs-providers")
    assert lines[-1] == "No IB devices found"


def test_doctor_names_the_command_that_installs_what_is_missing(bare_library):
    assert "MISSING" not in softhca("doctor").stdout
    report = softhca("doctor", status=1, env=as_the_systems(bare_library)).stdout
    assert "MISSING  providers         sudo apt-get install ibverbs-providers" in report
