"""Runs a fabric until standard input ends, which it does when its owner is gone, however that happened.

The first argument is the options, as JSON. The second is the descriptor of the topology file, if there
is one. Lines of JSON on standard output tell of progress, and then where the fabric is. The last line
lists the internal errors, and says why the fabric could not start if it did not. If that line is missing,
the daemon has died.
"""

import gc
import json
import os
import resource
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from softhca.daemon.internal_errors import InternalErrors
from softhca.daemon.server import Server
from softhca.options import FabricError, Options

LONGEST_TMPDIR = 3800  # of the 4,096 bytes that Linux allows a path


def announce(**answer: object) -> None:
    data = json.dumps(answer).encode() + b"\n"
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]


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
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        refusal = None
        try:
            if (length := len(os.fsencode(tempfile.gettempdir()))) > LONGEST_TMPDIR:
                raise FabricError(f"TMPDIR has {length} bytes, and a node's paths fit only {LONGEST_TMPDIR}")
            temporary = tempfile.TemporaryDirectory(prefix="softhca-", ignore_cleanup_errors=True)
            folder = errors.folder = Path(stack.enter_context(temporary)).resolve()
            serve(Options(**json.loads(sys.argv[1])), folder, signals, errors)
        except (FabricError, OSError) as error:
            refusal = str(error)
        except Exception as error:
            errors.report(error)
        with suppress(BrokenPipeError):  # The owner has gone.
            announce(error=refusal, internal_errors=errors.describe())


main()
