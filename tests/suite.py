"""rdma-core's own test suite, as the distribution ships it."""

import gzip
import re
from importlib.util import find_spec
from pathlib import Path

from harness import PROGRAMS, ROOT, SYSTEM_PYTHON

SOURCE = ROOT / "build/rdma-core/usr/share/doc/rdma-core/tests"  # the Makefile unpacks it
OTHER_HARDWARE = ("test_efa", "test_cuda")
NOT_RUN = "-"
OUTCOMES = ROOT / "tests/suite_outcomes.txt"


def unpack(folder, is_connectx=False):
    """Returns the command that runs the suite."""
    left_out = OTHER_HARDWARE if is_connectx else (*OTHER_HARDWARE, "test_mlx5")
    (folder / "tests").mkdir()
    if is_connectx:  # The tests of DevX write their commands with scapy, which the system's Python may lack.
        (folder / "scapy").symlink_to(Path(find_spec("scapy").origin).parent)
    for path in SOURCE.iterdir():
        if not path.name.startswith(left_out):
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            (folder / "tests" / path.name.removesuffix(".gz")).write_bytes(data)
    scripts = PROGRAMS / "seeded_suite.py", folder / "tests/run_tests.py"
    return ["env", f"PYTHONPATH={folder}:{folder}/tests", SYSTEM_PYTHON, "-B", *map(str, scripts), "-v"]


def outcomes(log):
    """Each test's outcome by its name: ok, skipped, FAIL or ERROR."""
    pattern = r"^test_\w+ \(tests\.([\w.]+)\).*?(?:\.\.\. |^)(ok|skipped|FAIL|ERROR)\b"
    found = dict(re.findall(pattern, log.partition("\n======")[0], re.MULTILINE | re.DOTALL))
    assert len(found) == int(re.search(r"^Ran (\d+) tests", log, re.MULTILINE)[1])
    return found


def expected_outcomes(column):
    header, *rows = (line.split() for line in OUTCOMES.read_text().splitlines() if not line.startswith("#"))
    return {row[-1]: outcome for row in rows if (outcome := row[header.index(column)]) != NOT_RUN}


def assert_outcomes(log, column):
    found, expected = outcomes(log), expected_outcomes(column)
    for name, outcome in expected.items():
        if outcome == "either" and found.get(name) in ("ok", "skipped"):
            found[name] = outcome
    assert found == expected, log
