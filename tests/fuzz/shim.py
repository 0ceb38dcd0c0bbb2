"""Targets for the shim. Each is a program on a real fabric, which checks random calls against a model.

`python -m fuzz.shim LIBRARY SECONDS` runs each with that build of the shim, which needs AddressSanitizer.
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

from harness import ADAPTERS, PROGRAMS, compile_program, run, watched_fabric

BATCH = 20  # One process runs so many sequences of calls.
# One program's data crosses a switch only if its node has two devices.
FABRIC = {"nodes": len(ADAPTERS), "adapter": ",".join(ADAPTERS), "devices": 2, "quiet": True}


def commands(folder):
    """For each target, a function that gives the command for `count` sequences on a node."""
    built = compile_program("random_memory", folder)

    def shim_memory(node, seed, count):
        return [str(built), str(seed), str(count)]

    def shim_sockets(node, seed, count):
        other = next(one.name for one in node.fabric.nodes if one.name != node.name)
        script = [sys.executable, "-B", str(PROGRAMS / "random_sockets.py")]
        return ["env", f"PYTHONPATH={PROGRAMS.parent}", *script, str(seed), str(count), other]

    return {target.__name__: target for target in (shim_memory, shim_sockets)}


def main(library, seconds):
    runtime = run("gcc", "-print-file-name=libasan.so").stdout.strip()
    variables = {"LD_PRELOAD": f"{runtime}:{os.path.abspath(library)}", "ASAN_OPTIONS": "detect_leaks=0"}
    with watched_fabric(**FABRIC) as fabric, tempfile.TemporaryDirectory() as folder:
        for name, command in commands(Path(folder)).items():
            deadline, done = time.monotonic() + seconds, 0
            while time.monotonic() < deadline:
                node = random.choice(fabric.nodes)
                arguments = command(node, random.getrandbits(30), BATCH)
                result = run(*arguments, env=node.environment() | variables, status=None)
                assert result.returncode == 0, f"{node.name}: {arguments}: {result.stderr}"
                done += BATCH
            print(f"{name}: {done} sequences of calls with AddressSanitizer", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
