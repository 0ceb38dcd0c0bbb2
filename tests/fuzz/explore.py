"""`python -m fuzz.explore TARGET CORPUS SECONDS [OPTION...]` runs a target under atheris."""

import atexit
import logging
import os
import random
import sys
import time
from itertools import count
from pathlib import Path

import atheris

SEEDS = 20

name, corpus, seconds, *options = sys.argv[1:]
runs = count()
logging.disable()  # Most inputs are wrong, and softhca would explain each.


def run_one(data):
    done = next(runs)
    if time.monotonic() > deadline:
        print(f"{name}: {done} inputs under atheris", flush=True)
        atexit._run_exitfuncs()  # libFuzzer takes an ordinary exit for a crash.
        os._exit(0)
    target(data)


# The whole run is inside the block, because softhca imports many modules only when it needs them.
with atheris.instrument_imports(include=["softhca"]):
    from fuzz import INPUT_SIZE, targets

    target = targets()[name]
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for seed in range(SEEDS):
        data = random.Random(seed).randbytes(INPUT_SIZE)
        Path(corpus, f"seed{seed}").write_bytes(data)
        target(data)  # Instrumenting those modules takes seconds, which must not count as fuzzing.
    deadline = time.monotonic() + float(seconds)
    atheris.Setup([sys.argv[0], corpus, *options], run_one)
    atheris.Fuzz()
