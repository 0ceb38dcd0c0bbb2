"""`python -m fuzz.replay TARGET CORPUS SECONDS` runs a corpus, then new random inputs."""

import logging
import random
import sys
import time
from pathlib import Path

from fuzz import INPUT_SIZE, targets

name, corpus, seconds = sys.argv[1:]
target, paths = targets()[name], sorted(Path(corpus).iterdir())
# AddressSanitizer ends the process at once, so each input is saved before it runs.
latest = Path(f"{corpus}-failed")
logging.disable()  # Most inputs are wrong, and softhca would explain each.


def run_one(data):
    latest.write_bytes(data)
    target(data)
    latest.unlink()


for path in paths:
    run_one(path.read_bytes())
deadline, done = time.monotonic() + float(seconds), 0
while time.monotonic() < deadline:
    run_one(random.randbytes(INPUT_SIZE))
    done += 1
print(f"{name}: {len(paths)} kept and {done} new inputs with AddressSanitizer")
