"""rdma-core's own test suite, as the distribution ships it."""

import gzip
import re

from harness import ROOT, SYSTEM_PYTHON

SOURCE = ROOT / "build/rdma-core/usr/share/doc/rdma-core/tests"  # the Makefile unpacks it
OTHER_HARDWARE = ("test_mlx5", "test_efa", "test_cuda")


def unpack(folder):
    """Returns the command that runs the suite."""
    (folder / "tests").mkdir()
    for path in SOURCE.iterdir():
        if not path.name.startswith(OTHER_HARDWARE):
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            (folder / "tests" / path.name.removesuffix(".gz")).write_bytes(data)
    return ["env", f"PYTHONPATH={folder}", SYSTEM_PYTHON, "-B", str(folder / "tests/run_tests.py"), "-v"]


def outcomes(log):
    """The names of the tests, by outcome: ok, skipped, FAIL or ERROR."""
    found = {"ok": set(), "skipped": set(), "FAIL": set(), "ERROR": set()}
    pattern = r"^test_\w+ \((tests\.[\w.]+)\).*?(?:\.\.\. |^)(ok|skipped|FAIL|ERROR)\b"
    for name, outcome in re.findall(pattern, log.partition("\n======")[0], re.MULTILINE | re.DOTALL):
        found[outcome].add(name)
    assert sum(map(len, found.values())) == int(re.search(r"^Ran (\d+) tests", log, re.MULTILINE)[1])
    return found
