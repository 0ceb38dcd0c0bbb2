"""Runs a fabric until standard input ends, which it does when its owner is gone, however that happened.

The first argument is the options, as JSON. The second is the descriptor of the topology file, if there
is one. Lines of JSON on standard output tell of progress, and then where the fabric is. The last line
lists the internal errors, and says why the fabric could not start or go on, if that is so. If that line is
missing, the daemon has died.
"""

import gc
import json
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from softhca.api.options import Options
from softhca.daemon.explainer import write_line
from softhca.daemon.internal_errors import InternalErrors
from softhca.daemon.server import Server
from softhca.support.errors import FabricError
from softhca.support.shortages import allow_all_but_spare_descriptors, describe_failure, temporary_folder

LONGEST_TMPDIR = 3800  # of the 4,096 bytes that Linux allows a path


def announce(**answer: object) -> None:
    data = json.dumps(answer).encode() + b"\n"
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]


def make_folder() -> tempfile.TemporaryDirectory[str]:
    if (length := len(os.fsencode(temporary_folder()))) > LONGEST_TMPDIR:
        raise FabricError(f"TMPDIR has {length} bytes, and a node's paths fit only {LONGEST_TMPDIR}")
    return tempfile.TemporaryDirectory(prefix="softhca-", dir=temporary_folder(), ignore_cleanup_errors=True)


def serve(options: Options, folder: Path, signals: int, errors: InternalErrors) -> None:
    def tell(text: str) -> None:
        announce(progress=text)

    gc.disable()  # all that is built now stays
    with ExitStack() as stack:
        topology = stack.enter_context(open(int(sys.argv[2]), "rb")) if sys.argv[2:] else None
        server = Server(options, folder, topology, tell, errors)
    gc.freeze()
    gc.enable()
    endings = (sys.stdin.fileno(), signals)
    for ending in endings:
        server.loop.watch(ending, server.stop)
    with ExitStack() as stack:
        if options.sm == "opensm":
            from softhca.daemon.opensm import Managers

            managers = Managers(server.cluster)
            stack.callback(managers.stop)
            managers.start()
            managers.wait(server.run_until, tell)
        if server.is_stopped:
            return
        announce(folder=str(folder))
        try:
            server.loop.run()
            for ending in endings:
                server.loop.unwatch(ending)
            server.shut_down()
        except Exception as error:  # Once the fabric has started, not even an OSError is the user's mistake.
            errors.report(error)


def main() -> None:
    if sys.stderr is None:  # The owner has closed it.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    errors = InternalErrors()
    errors.catch_strays()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # we write to the terminal from the background
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # they end the loop, never the cleaning up
        signal.signal(number, lambda number, frame: None)
    allow_all_but_spare_descriptors()
    with ExitStack() as stack:
        refusal = None
        try:
            folder = errors.folder = Path(stack.enter_context(make_folder())).resolve()
            serve(Options(**json.loads(sys.argv[1])), folder, signals, errors)
        except FabricError as error:
            refusal = str(error)
        except OSError as error:
            refusal = describe_failure(error)
        except Exception as error:
            errors.report(error)
        try:
            announce(error=errors.shortage or refusal, internal_errors=errors.describe())
        except BrokenPipeError:  # The owner has gone, as it has after `up`, so only the log can tell.
            if errors.shortage:
                write_line(errors.shortage)


main()
