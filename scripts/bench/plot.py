"""Draws latency and bandwidth by the size of the message, into build/results."""

from pathlib import Path
from statistics import median

from matplotlib import pyplot, ticker
from method import GIGA, KILO, MIB, bandwidth, ends_of, latency, qperf, qperf_server, take_turns

from softhca import Fabric

ROUNDS = 3
SIZES = {"64 B": 64, "512 B": 512, "4 KiB": 4096, "32 KiB": 32 << 10, "256 KiB": MIB // 4, "2 MiB": 2 * MIB}
BYTES_IN_A_RUN = 2000 * MIB
MOST_MESSAGES, MOST_ROUND_TRIPS = 300_000, 20_000
PICTURE = Path("build/results/performance.svg")
INCHES = (9, 3.4)


def main() -> None:
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=INCHES, layout="constrained")
    with qperf_server() as port, Fabric() as fabric:
        ends = ends_of(fabric)
        measures = {
            "Half a round trip, µs": lambda size: {
                "softhca": latency(ends, min(BYTES_IN_A_RUN // 2 // size, MOST_ROUND_TRIPS), size),
                "TCP loopback": qperf(port, "tcp_lat", size, KILO),
            },
            "Bandwidth, GB/s": lambda size: {
                "softhca": bandwidth(ends, size=size, iterations=min(BYTES_IN_A_RUN // size, MOST_MESSAGES)),
                "TCP loopback": qperf(port, "tcp_bw", size, GIGA),
            },
        }
        for panel, (title, contenders) in zip(panels, measures.items(), strict=True):
            points = [take_turns(contenders(size), ROUNDS) for size in SIZES.values()]
            for name in points[0]:
                panel.plot(list(SIZES), [median(point[name]) for point in points], "o-", label=name)
            panel.set(title=title, yscale="log")
            panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            panel.legend()
    PICTURE.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PICTURE, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
