"""`python -m fuzz.explore TARGET CORPUS [OPTION...]` runs a target under atheris."""

import random
import sys
from pathlib import Path

import atheris

SEEDS = 20

name, corpus = sys.argv.pop(1), Path(sys.argv[1])
with atheris.instrument_imports(include=["softhca"]):
    import softhca.adapters.mthca.device  # noqa: F401
    from fuzz import INPUT_SIZE, targets

    target = targets()[name]
corpus.mkdir(parents=True, exist_ok=True)
for seed in range(SEEDS):
    (corpus / f"seed{seed}").write_bytes(random.Random(seed).randbytes(INPUT_SIZE))
atheris.Setup(sys.argv, target)
atheris.Fuzz()
