"""`python -m fuzz.replay TARGET CORPUS SECONDS` runs a corpus, then new random inputs."""

import random
import sys
import time
from itertools import count
from pathlib import Path

from fuzz import INPUT_SIZE, targets

name, corpus, seconds = sys.argv[1:]
target, paths = targets()[name], sorted(Path(corpus).iterdir())
for path in paths:
    print(path, end="\r", flush=True)
    target(path.read_bytes())
deadline = time.monotonic() + float(seconds)
for seed in count(random.getrandbits(32)):
    if time.monotonic() > deadline:
        break
    print(f"seed {seed}", end="\r", flush=True)
    target(random.Random(seed).randbytes(INPUT_SIZE))
print(f"\n{name}: no failure")
