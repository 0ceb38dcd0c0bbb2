"""The daemon's entry point. softhca/api/launcher.py starts it, and reads its reports.

The first argument is the options, as JSON. The second names the descriptors that it has inherited: that of
the topology file, if any, and with `--listen` the sockets of softhca/api/sharing.py.

The daemon runs the fabric until it gets a signal, or until its standard input ends. That input is a pipe
from its owner, so it ends when the owner is gone, however that happened. With `--listen`, another command
may then become the owner (see members.py).

The daemon reports to its owner in lines of JSON on standard output: first its progress, and then the fabric's
folder. The last report lists the internal errors, and says why the fabric could not start or go on, if that
is so. If that report is missing, the daemon has died.
"""

import gc
import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from softhca.api.options import Options
from softhca.daemon.internal_errors import InternalErrors
from softhca.daemon.log import DAEMON_LOG, StderrHandler
from softhca.loop import Loop
from softhca.scheduler import Scheduler
from softhca.support.errors import FabricError
from softhca.support.shortages import allow_all_but_spare_descriptors, describe_failure, temporary_folder

LONGEST_TMPDIR = 3800  # Linux allows a path 4,096 bytes, and a node's own paths need the rest.


def report(**fields: object) -> None:
    data = json.dumps(fields).encode() + b"\n"
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]


def report_progress(text: str) -> None:
    report(progress=text)


def make_folder() -> tempfile.TemporaryDirectory[str]:
    if (length := len(os.fsencode(temporary_folder()))) > LONGEST_TMPDIR:
        raise FabricError(f"TMPDIR has {length} bytes, and a node's paths fit only {LONGEST_TMPDIR}")
    return tempfile.TemporaryDirectory(prefix="softhca-", dir=temporary_folder(), ignore_cleanup_errors=True)


def catch_stop_signals() -> int:
    """Returns a descriptor that these signals make readable. They do nothing else, so cleaning up is safe."""
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, frame: None)
    return signals


def serve(
    options: Options,
    folder: Path,
    stop_descriptors: Sequence[int],
    errors: InternalErrors,
    log: StderrHandler,
) -> None:
    # The modules and the cluster last as long as the daemon, so a collection meanwhile would find nothing.
    gc.disable()
    from softhca.daemon.server import Server

    inherited = json.loads(sys.argv[2])
    loop = Loop(Scheduler())
    if options.trace_topics:
        log.start_trace(options.trace_topics, loop, stop_descriptors)
    with ExitStack() as stack:
        topology = stack.enter_context(open(inherited["topology"], "rb")) if "topology" in inherited else None
        server = Server(options, folder, loop, topology, inherited.get("port"), report_progress, errors)
    gc.freeze()
    gc.enable()
    for descriptor in stop_descriptors:
        loop.watch(descriptor, server.stop)
    with ExitStack() as stack:
        if options.sm == "opensm":
            from softhca.daemon.opensm import OpenSmGroup

            managers = OpenSmGroup(server.cluster)
            stack.callback(managers.stop)
            managers.start()
            managers.wait(server.run_until, report_progress)
        if server.is_stopped:
            return
        members = None
        if options.listen is not None:
            from softhca.daemon.members import Members

            members = Members(loop, options, folder, inherited["announcement"], errors, log)
            stack.callback(members.send_last_report)
        server.start()
        report(folder=str(folder))
        try:
            loop.run()
            for descriptor in stop_descriptors:
                loop.unwatch(descriptor)
            if members is not None:
                members.close()
            server.shut_down()
        except Exception as error:  # Once the fabric has started, not even an OSError is the user's mistake.
            errors.report(error)


def main() -> None:
    if sys.stderr is None:  # The owner has closed it.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    log = StderrHandler()
    log.install()
    errors = InternalErrors()
    errors.install_hooks()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # We write to the terminal from a background process group.
    stop_descriptors = (sys.stdin.fileno(), catch_stop_signals())
    allow_all_but_spare_descriptors()
    with ExitStack() as stack:
        failure = None
        try:
            folder = errors.folder = Path(stack.enter_context(make_folder())).resolve()
            serve(Options(**json.loads(sys.argv[1])), folder, stop_descriptors, errors, log)
        except FabricError as error:
            failure = str(error)
        except OSError as error:
            failure = describe_failure(error)
        except Exception as error:
            errors.report(error)
        try:
            report(error=errors.shortage or failure, internal_errors=errors.describe())
        except ConnectionError:  # The owner has gone, as it has after `up`, so the message goes to the log.
            if errors.shortage:
                DAEMON_LOG.error("%s", errors.shortage)
    log.finish()


main()
