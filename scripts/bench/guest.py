"""Rootless softhca beside Soft-RoCE, both inside one guest."""

import os
import subprocess
import sys
from functools import partial

from method import SOFTHCA, Ends, bandwidth, compare, ends_of, latency, output
from start import start_and_stop

from softhca import Fabric

ADDRESS = "192.0.2.1"
SET_UP = f"""
modprobe -a dummy crc32_generic rdma_rxe
ip link add wire mtu 9000 type dummy
ip address add {ADDRESS}/24 dev wire
ip link set wire up
rdma link add rxe0 type rxe netdev wire
chmod a+rw /dev/infiniband/uverbs*
TMPDIR=/dev/shm exec setpriv --reuid {os.getuid()} --regid {os.getgid()} --clear-groups "$@"
"""
SIZE = 64 << 10
ITERATIONS = 2000


def measure() -> None:
    rxe = Ends(os.environ, os.environ, ADDRESS, ("-d", "rxe0", "-x", "1"))
    with Fabric() as fabric:
        for title, unit, make in (
            ("64-byte ib_send_lat", "us", lambda ends: latency(ends, ITERATIONS)),
            ("64 KiB ib_write_bw", "GB/s", lambda ends: bandwidth(ends, size=SIZE, iterations=ITERATIONS)),
        ):
            compare(f"{title} in a guest", unit, {"Soft-RoCE": make(rxe)}, {"soft": make(ends_of(fabric))})


if __name__ == "__main__":
    if sys.argv[1:]:
        measure()
    else:
        output(SOFTHCA, "vm", "--fetch")
        compare(
            "softhca vm -- true", "s", {}, {"softhca": partial(start_and_stop, SOFTHCA, "vm", "--emulate")}
        )
        inside = ["sh", "-ec", SET_UP, "sh", sys.executable, __file__, "inside"]
        subprocess.run([SOFTHCA, "vm", "--emulate", "--", *inside], stdin=subprocess.DEVNULL, check=True)
