import os
import sys

import pytest
from harness import ROOT, run
from two_machines import ALONE


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_linux_accepts_our_arp_cm_and_roce_packets(tmp_path):
    script = [sys.executable, "-B", ROOT / "tests/guest/linux_peer.py", tmp_path]
    result = run(*ALONE, *script, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, timeout=280)
    connections = ["rping both ways", "udaddy and closed ports"]
    assert result.stdout.splitlines() == [
        *(f"{link} {check}" for link in ("ib", "roce") for check in connections),
        "roce SEND, WRITE, READ and atomics",
        "roce answers",
    ]
