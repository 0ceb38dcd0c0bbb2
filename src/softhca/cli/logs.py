"""`softhca logs`: the explanations that the current fabric has kept."""

import time

from softhca.api.client import Fabric
from softhca.api.folder import CONTROL_SOCKET
from softhca.cli.programs import print_message
from softhca.cli.table import count
from softhca.support.errors import FabricError

FOLLOW_INTERVAL = 0.2


def print_since(fabric: Fabric, start: int) -> int:
    """Prints the explanations from number `start` on, and returns the number of the next."""
    end, kept = fabric.timed_explanations(start)
    if lost := end - start - len(kept):
        print_message(f"{count(lost, 'earlier explanation')} had to make room for these")
    for moment, line in kept:
        print(time.strftime("%H:%M:%S", time.localtime(moment)), line, flush=True)
    return end


def show_logs(fabric: Fabric, follows: bool) -> None:
    """It follows until the fabric ends. Only an orderly end removes the control socket."""
    start = print_since(fabric, 0)
    try:
        while follows:
            time.sleep(FOLLOW_INTERVAL)
            start = print_since(fabric, start)
    except FabricError:
        if (fabric.folder / CONTROL_SOCKET).exists():
            raise
