"""Runs a fabric until standard input ends, which it does when its owner is gone, however that happened.

The one argument is the options, as JSON. One line of JSON on standard output says where the fabric is,
or why it could not start.
"""

import gc
import json
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

from softhca.daemon.server import Server
from softhca.options import FabricError, Options


def announce(**answer: str) -> None:
    os.write(sys.stdout.fileno(), json.dumps(answer).encode() + b"\n")


def serve(options: Options, folder: Path, signals: int) -> None:
    server = Server(options, folder)
    for ending in (sys.stdin.fileno(), signals):
        server.loop.watch(ending, server.loop.stop)
    gc.freeze()
    announce(folder=str(folder))
    server.loop.run()
    server.explainer.report_withheld()


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # we write to the terminal from the background
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # they end the loop, never the cleaning up
        signal.signal(number, lambda number, frame: None)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        with tempfile.TemporaryDirectory(prefix="softhca-", ignore_cleanup_errors=True) as folder:
            serve(Options(**json.loads(sys.argv[1])), Path(folder).resolve(), signals)
    except BrokenPipeError:  # the owner went away while we started
        pass
    except (FabricError, OSError) as error:
        announce(error=str(error))


main()
