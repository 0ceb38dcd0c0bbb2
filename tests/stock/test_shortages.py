"""A full TMPDIR and low ulimits get one line that names them."""

import pytest
from harness import SOFTHCA, run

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
def test_a_node_boots_once_there_is_room_again(tmp_path, options):
    script = """
        "$0" up --quiet --adapter soft,infinihost
        fill
        "$0" exec node2 -- echo ran; echo $?
        rm "$TMPDIR"/filler*
        "$0" pair -- ibv_rc_pingpong -c -n 10
        "$0" down
    """
    result = in_small_tmpdir(tmp_path, options, script)
    assert result.stderr == f"softhca: the files of node2 cannot be written: {tmp_path}/{FULL}\n"
    assert (result.stdout.split()[0], result.stdout.count("10 iters in")) == ("125", 2)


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
