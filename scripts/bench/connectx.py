"""The ConnectX beside the soft adapter, and UCX's mlx5 transport beside its transport for plain verbs."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from method import (
    Ends,
    Measure,
    bandwidth,
    compare,
    ends_of,
    latency,
    message_rate,
    serve_and_call,
    then_settle,
)

from softhca import Fabric

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from harness import nuisance

IDLE_QPS = "10000"
UCX_LATENCY = ["ucx_perftest", "-t", "tag_lat", "-s", "64", "-n", "20000", "-w", "1000", "-f"]
OVERALL_LATENCY = 3  # a column of its last line


def ucx_latency(ends: Ends, transport: str) -> float:
    """Half a round trip, in microseconds."""
    choice = {"UCX_TLS": transport}
    report = serve_and_call(
        Ends({**ends.server, **choice}, {**ends.client, **choice}, ends.address), UCX_LATENCY
    )
    return float(report.splitlines()[-1].split()[OVERALL_LATENCY])


def main() -> None:
    with ExitStack() as stack:
        soft, connectx, crowded = (
            stack.enter_context(Fabric(adapter=kind)) for kind in ("soft", "connectx", "connectx")
        )
        compare(
            "64-byte ucx_perftest -t tag_lat",
            "us",
            {"rc_verbs": partial(ucx_latency, ends_of(connectx), "rc_v")},
            {"rc_x": partial(ucx_latency, ends_of(connectx), "rc_x")},
        )
        for node in crowded.nodes:
            stack.enter_context(nuisance(node, "hold_idle_qps", IDLE_QPS))
        measures: dict[tuple[str, str], Callable[[Ends], Measure]] = {
            ("64-byte ib_send_lat", "us"): latency,
            ("64-byte ib_write_bw", "M/s"): message_rate,
            ("1 MiB ib_write_bw", "GB/s"): bandwidth,
        }
        for (title, unit), measure in measures.items():
            ours = {
                "connectx": measure(ends_of(connectx)),
                "with 10,000 idle QPs": partial(then_settle, measure(ends_of(crowded))),
            }
            compare(title, unit, {"soft": measure(ends_of(soft))}, ours)


if __name__ == "__main__":
    main()
