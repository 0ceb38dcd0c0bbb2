"""Sixteen programs exchange verified data on mixed adapters, among random kills and faults.
They also poll on flags, and unmap memory that is still registered. Beside them, two more programs give a
ConnectX DevX commands, WQEs and doorbell records, many of which are wrong. Two others check random socket,
netlink and memory calls against a model.

    soak.py [SECONDS [SEED [SLOWDOWN]]]

A job, which is a pair or one of those two, must succeed unless it was hit by a kill or an outage, and even
then it must never see a wrong byte. After each phase all programs end, and the daemon's memory and
descriptors are measured.
"""

import math
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from fabrics import wait_until_active
from fuzz import shim
from harness import (
    ADAPTERS,
    PATIENCE,
    compile_program,
    descriptors,
    devx_program,
    is_idle,
    resident_kilobytes,
    verifier,
    wait_for,
    watched_fabric,
)

PAIRS = 8
NODES = 6
TICK = 0.05  # the seconds between two looks at the programs and the plan
# A job that was hit is killed after this many seconds, because its survivor may wait for a message for ever.
GRACE = 0.5
WRONG_DATA = re.compile(r"differs|fetched|atomics left|received \d+ bytes")
IMPAIRMENTS = ["drop=0.2%", "corrupt=0.2%", "duplicate=1%", "reorder=0.5%", "delay=500us", "clear", "clear"]
IMPAIRMENTS += ["rate=200Mb/s", "rate=5Gb/s"]
OUTAGES = ["down", "fatal=device", "flap=20ms:50ms", "width=1X"]
INTERVALS = {"kill": 1.2, "impairment": 1.2, "outage": 6}  # on average, in seconds
LONGEST_OTHER_TIMER_MS = 3000
ALLOWED_GROWTH = 1.1


class Sample(NamedTuple):
    kilobytes: int
    descriptors: int


class Job:
    """Programs that run together, one on each of some nodes."""

    def __init__(self, kind, nodes, commands):
        self.kind, self.nodes, self.commands = kind, nodes, commands
        self.programs = [
            node.popen(command, stdout=PIPE, stderr=PIPE, text=True)
            for node, command in zip(nodes, commands, strict=True)
        ]
        self.was_hit = False
        self.deadline = time.monotonic() + PATIENCE

    def hit(self):
        self.was_hit = True
        self.deadline = min(self.deadline, time.monotonic() + GRACE)

    def is_over(self):
        return time.monotonic() > self.deadline or all(one.poll() is not None for one in self.programs)

    def finish(self):
        """Returns how many bytes the programs have reported as verified."""
        for program in self.programs:
            program.kill()
        printed = "".join(text for program in self.programs for text in program.communicate())
        verified = re.findall(r"verified (\d+) bytes", printed)
        report = f"{[node.name for node in self.nodes]} {self.commands}: {printed}"
        assert not WRONG_DATA.search(printed), report
        assert self.was_hit or len(verified) == len(self.programs), report
        return sum(map(int, verified))


class Soak:
    def __init__(self, fabric, seed, folder):
        self.fabric, self.nodes, self.folder = fabric, fabric.nodes, folder
        self.chance = random.Random(seed)
        self.jobs = []
        self.broken = None  # the node that has an outage
        self.tally = Counter()
        self.connectx_node = self.nodes[ADAPTERS.index("connectx")]
        self.wqe_program = compile_program("mutate_wqes", folder, "-lmlx5")
        self.shim_commands = shim.commands(folder)

    def jobs_on(self, node):
        return [job for job in self.jobs if node in job.nodes]

    def replace_jobs(self):
        for job in [job for job in self.jobs if job.is_over()]:
            self.jobs.remove(job)
            self.tally["bytes verified"] += job.finish()
            self.tally[f"{job.kind} finished"] += not job.was_hit
        running = Counter(job.kind for job in self.jobs)
        nodes = [node for node in self.nodes if node != self.broken]
        for _ in range(PAIRS - running["pairs"]):
            self.start_pair(self.chance.choices(nodes, k=2))
        for kind, command in self.shim_commands.items():
            if not running[kind]:
                node = self.chance.choice(nodes)
                self.jobs.append(Job(kind, [node], [command(node, self.chance.randrange(1 << 30), count=1)]))

    def start_pair(self, nodes):
        self.tally["pairs"] += 1
        chance, folder = self.chance, self.folder / str(self.tally["pairs"])
        folder.mkdir()
        options = ["--atomics", "--flags", "--frees", "--timeout", 12, "--seed", chance.randrange(1 << 30)]
        options += ["--mtu", chance.choice([256, 1024, 2048]), "--rounds", chance.randint(1, 3)]
        options += ["--largest", chance.randint(1, 1 << 20)]
        self.jobs.append(Job("pairs", nodes, [verifier(side, folder, *options) for side in "ab"]))

    def repair(self):
        self.fabric.fault("clear")
        wait_until_active(self.fabric)
        self.broken = None

    def disturb(self, kind):
        node = self.chance.choice(self.nodes)
        if kind == "kill":
            job = self.chance.choice(self.jobs)
            job.hit()
            self.chance.choice(job.programs).kill()
        elif kind == "impairment":
            self.fabric.fault(self.chance.choice(IMPAIRMENTS), at=node.name)
        else:
            self.broken = node
            for job in self.jobs_on(node):
                job.hit()
            self.fabric.fault(self.chance.choice(OUTAGES), at=node.name)
        self.tally[f"{kind}s"] += 1

    def start_mutator(self):
        command = devx_program("mutate_commands", self.chance.randrange(1 << 30))
        mutator = self.connectx_node.popen(command, stdout=PIPE, stderr=PIPE, text=True)
        assert mutator.stdout.readline() == "ready\n", mutator.communicate()
        return mutator

    def phase(self, seconds):
        start = time.monotonic()
        kinds = [kind for kind, interval in INTERVALS.items() for _ in range(math.ceil(seconds / interval))]
        plan = sorted((start + self.chance.uniform(0, seconds), kind) for kind in kinds)
        mutator = self.start_mutator()
        command = [self.wqe_program, str(self.chance.randrange(1 << 30))]
        wqe_mutator = self.connectx_node.popen(command, stdout=PIPE, stderr=DEVNULL, text=True)
        finished = self.tally["pairs finished"]
        try:
            # On a slow machine, a short phase goes on until a pair has finished. The jobs' deadlines end it.
            while plan or time.monotonic() < start + seconds or self.tally["pairs finished"] == finished:
                self.replace_jobs()
                if self.broken is not None and not self.jobs_on(self.broken):
                    self.repair()
                if plan and plan[0][0] <= time.monotonic() and self.broken is None:
                    self.disturb(plan.pop(0)[1])
                time.sleep(TICK)
        finally:
            mutator.kill()
            wqe_mutator.kill()
            for job in self.jobs:
                job.hit()
                for program in job.programs:
                    program.kill()
        while self.jobs:
            self.jobs.pop().finish()
        counts, errors = mutator.communicate()
        assert (mutator.returncode, errors) == (-signal.SIGKILL, "")
        self.tally["DevX commands accepted"] += sum(map(int, counts.split()))
        for succeeded, failed in map(str.split, wqe_mutator.communicate()[0].splitlines()):
            self.tally.update({"own WQEs executed": int(succeeded), "own WQEs failed": int(failed)})
        self.repair()
        return self.measure()

    def is_idle(self):
        """A slow link leaves alarms for the lifetimes of its packets, which can be hours away."""
        return is_idle(self.fabric, LONGEST_OTHER_TIMER_MS)

    def measure(self):
        wait_for(lambda: not any(node["processes"] for node in self.fabric.status()["nodes"]))
        wait_for(self.is_idle)  # its last timer collects the garbage that the programs left
        assert not any(one["objects"] for node in self.fabric.status()["nodes"] for one in node["devices"])
        wait_for(self.is_idle)  # it has closed the connection of that request
        return Sample(resident_kilobytes(self.fabric), descriptors(self.fabric))


def soak(seconds, seed, phases, slowdown=None):
    """The first phase warms up: it loads the code and grows the heap."""
    with (
        watched_fabric(
            nodes=NODES, adapter=",".join(ADAPTERS), seed=seed, slowdown=slowdown, quiet=True
        ) as fabric,
        tempfile.TemporaryDirectory() as folder,
    ):
        run, samples = Soak(fabric, seed, Path(folder)), []
        for _ in range(phases):
            samples.append(run.phase(seconds / phases))
            print(samples[-1], dict(run.tally), flush=True)
    assert len({sample.descriptors for sample in samples}) == 1, samples
    assert samples[-1].kilobytes <= samples[0].kilobytes * ALLOWED_GROWTH, samples
    return run.tally


if __name__ == "__main__":
    given = list(map(int, sys.argv[1:]))
    seconds, seed, slowdown = given + [1800, 1, None][len(given) :]
    soak(seconds, seed, 10, slowdown)
