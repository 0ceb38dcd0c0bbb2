"""Runs a fabric until standard input ends, which it does when its owner is gone, however that happened.

The first argument is the options, as JSON. The second is the descriptor of the topology file, if there
is one. Lines of JSON on standard output tell of progress, and the last says where the fabric is, or why
it could not start.
"""

import gc
import json
import os
import resource
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from softhca.daemon.server import Server
from softhca.options import FabricError, Options

LONGEST_TMPDIR = 3800  # of the 4,096 bytes that Linux allows a path


def announce(**answer: str) -> None:
    os.write(sys.stdout.fileno(), json.dumps(answer).encode() + b"\n")


def serve(options: Options, folder: Path, signals: int) -> None:
    def tell(text: str) -> None:
        announce(progress=text)

    gc.disable()  # all that is built now stays
    with ExitStack() as stack:
        topology = stack.enter_context(open(int(sys.argv[2]), "rb")) if sys.argv[2:] else None
        server = Server(options, folder, topology, tell)
    gc.freeze()
    gc.enable()
    for ending in (sys.stdin.fileno(), signals):
        server.loop.watch(ending, server.stop)
    with ExitStack() as stack:
        if options.sm == "opensm":
            from softhca.daemon.opensm import Managers

            managers = Managers(server.cluster)
            stack.callback(managers.stop)
            managers.start()
            managers.wait(server.run_until, tell)
        if not server.is_stopped:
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
        if (length := len(os.fsencode(tempfile.gettempdir()))) > LONGEST_TMPDIR:
            raise FabricError(f"TMPDIR has {length} bytes, and a node's paths fit only {LONGEST_TMPDIR}")
        with tempfile.TemporaryDirectory(prefix="softhca-", ignore_cleanup_errors=True) as folder:
            serve(Options(**json.loads(sys.argv[1])), Path(folder).resolve(), signals)
    except BrokenPipeError:  # the owner went away while we started
        pass
    except (FabricError, OSError) as error:
        announce(error=str(error))


main()
