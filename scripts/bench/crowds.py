"""What idle QPs, more switches and ill-behaved programs cost a busy QP."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from method import Ends, Measure, compare, ends_of, latency, message_rate, then_settle

from softhca import Fabric

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from harness import nuisance

IDLE_QPS = "10000"
NUISANCES = ("flood_with_work", "flood_with_commands", "stop_reading", "be_suspended", "scribble")
FEW = 4000


def beside(fabric: Fabric, name: str) -> float:
    with nuisance(fabric.node("node1"), name):
        return latency(ends_of(fabric), FEW)()


def main() -> None:
    with ExitStack() as stack:
        plain, crowded, tree = (
            stack.enter_context(Fabric(quiet=True, **options))
            for options in ({}, {}, {"topology": "fat-tree:4"})
        )
        for node in crowded.nodes:
            stack.enter_context(nuisance(node, "hold_idle_qps", IDLE_QPS))
        measures: dict[tuple[str, str], Callable[[Ends], Measure]] = {
            ("64-byte ib_send_lat", "us"): latency,
            ("64-byte ib_write_bw", "M/s"): message_rate,
        }
        for (title, unit), measure in measures.items():
            contenders = {
                "five switches": measure(ends_of(tree, client="node16")),
                "10,000 idle QPs": partial(then_settle, measure(ends_of(crowded))),
            }
            compare(title, unit, {"alone": measure(ends_of(plain))}, contenders)
        neighbours = {name: partial(beside, plain, name) for name in NUISANCES}
        compare(
            "64-byte ib_send_lat beside a nuisance", "us", {"alone": latency(ends_of(plain), FEW)}, neighbours
        )


if __name__ == "__main__":
    main()
