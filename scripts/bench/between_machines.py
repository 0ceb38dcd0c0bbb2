"""64 KiB WRITEs between two fabrics in two network namespaces, beside iperf3's UDP on the same path."""

import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from method import AVERAGE_BANDWIDTH, GIGA, MIB, compare

from softhca.wire.headers import ICRC_SIZE, Bth
from softhca.wire.roce import mtu_within

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from harness import compile_program
from two_machines import ALONE, FAR, NEAR, call, far_machine, on_fabric, set_mtu, stream

INTERFACE_MTUS = (1500, 9000)
MESSAGES = 10_000
MESSAGE_SIZE = 64 << 10
LINE_BY_LINE = ("stdbuf", "-oL")


def iperf3(far: list[str], size: int) -> float:
    """The GB/s that arrive, if it sends without a limit."""
    client = ["iperf3", "-c", FAR, "--udp", "--bitrate", "0", "--length", size, "--time", "1", "--json"]
    report = json.loads(call([*far, *LINE_BY_LINE, "iperf3", "-s", "--one-off"], "listening", client))
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8 / GIGA


def perftest(far: list[str], program: str) -> float:
    command = (*LINE_BY_LINE, program, "-F", "--noPeak", "-s", MESSAGE_SIZE, "-n", MESSAGES)
    report = call([*far, *on_fabric(FAR, *command)], "Waiting", on_fabric(NEAR, *command, FAR))
    row = re.findall(rf"^ {MESSAGE_SIZE} .*", report, re.MULTILINE)[0]
    return float(row.split()[AVERAGE_BANDWIDTH]) * MIB / GIGA


def main() -> None:
    with far_machine() as far, TemporaryDirectory() as folder:
        program = compile_program("stream", Path(folder))
        for mtu in INTERFACE_MTUS:
            set_mtu(far, mtu)
            datagram = Bth.SIZE + mtu_within(mtu) + ICRC_SIZE
            ours = {
                "ib_write_bw": partial(perftest, far, "ib_write_bw"),
                "ib_read_bw": partial(perftest, far, "ib_read_bw"),
                "verified WRITEs": lambda: stream(far, program, MESSAGES) / GIGA,
            }
            title = f"64 KiB between two fabrics, in datagrams of {datagram} bytes"
            compare(title, "GB/s", {"iperf3": partial(iperf3, far, datagram)}, ours)


if __name__ == "__main__":
    if sys.argv[1:]:
        main()
    else:
        os.execvp(ALONE[0], [*ALONE, sys.executable, __file__, "alone"])
