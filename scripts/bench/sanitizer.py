"""What `--sanitize` costs, as a ratio to the same adapter without it."""

from collections.abc import Callable
from functools import partial

from method import Ends, Measure, bandwidth, compare, ends_of, latency

from softhca import Fabric

SIZE, ITERATIONS = 64 << 10, 10_000
MEASURES: dict[tuple[str, str], Callable[[Ends], Measure]] = {
    (f"64 KiB {program}", "GB/s"): partial(bandwidth, program=program, size=SIZE, iterations=ITERATIONS)
    for program in ("ib_write_bw", "ib_read_bw", "ib_send_bw")
} | {("64-byte ib_send_lat", "us"): partial(latency, iterations=ITERATIONS)}


def main() -> None:
    for adapter in ("soft", "connectx"):
        with Fabric(adapter=adapter) as plain, Fabric(adapter=adapter, sanitize=True, quiet=True) as checked:
            for (title, unit), measure in MEASURES.items():
                compare(
                    title, unit, {adapter: measure(ends_of(plain))}, {"--sanitize": measure(ends_of(checked))}
                )


if __name__ == "__main__":
    main()
