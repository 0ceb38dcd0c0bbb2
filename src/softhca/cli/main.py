"""The commands and their options.

A command imports the modules that only it needs when it runs, so that the other commands start sooner.
"""

import gc
import shlex
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from softhca.api import persistent
from softhca.api.client import Fabric
from softhca.api.scripts import launch
from softhca.cli.options import FabricCommand, fabric_options, given_options
from softhca.cli.processes import is_listening
from softhca.cli.programs import CannotRun, print_message, replace_process, restore_signals, warn_if_static
from softhca.cli.supervisor import KILLED_BY_SIGNAL, POLL_INTERVAL, Supervisor
from softhca.support.errors import FabricError
from softhca.support.shortages import cause_of, is_shortage

OWN_FAILURE = 125
LISTEN_TIMEOUT = 60
TOP_INTERVALS = click.FloatRange(0.01, 3600)
TAKES_COMMAND = {"allow_interspersed_args": False}
DEFAULT_NODE = "default node1, or the one that a topology was saved on"

command_argument = click.argument("command", nargs=-1, required=True, metavar="-- CMD...")


def current_fabric() -> Fabric:
    fabric = Fabric.current()
    if fabric is None:
        advice = "start one with `softhca up`, or use this inside `softhca run -- CMD`"
        raise FabricError(persistent.describe_unexpected_end() or f"no fabric is running here: {advice}")
    return fabric


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="softhca", message="%(package)s %(version)s")
def softhca() -> None:
    """An InfiniBand cluster in software."""


@softhca.command(cls=FabricCommand, context_settings=TAKES_COMMAND)
@fabric_options
@click.option("--node", metavar="NAME", help=f"Where CMD runs ({DEFAULT_NODE}).")
@command_argument
def run(command: tuple[str, ...], node: str | None, **options: Any) -> int:
    """Start a fabric, run CMD on a node, and stop."""
    warn_if_static(command[0])
    with Fabric(**given_options(options)) as fabric, Supervisor(fabric) as supervisor:
        supervisor.start(fabric.node(node), command)
        return supervisor.finish()


@softhca.command(cls=FabricCommand, context_settings=TAKES_COMMAND)
@fabric_options
@command_argument
def pair(command: tuple[str, ...], **options: Any) -> int:
    """Run CMD as a server on node 1 and as its client on node 2.

    The client starts once the server listens, with node 1's address as its last argument.
    If a topology says which node it was saved on, the server runs there.
    They join the current fabric, unless there is none or options describe another.
    """
    warn_if_static(command[0])
    current = None if given_options(options).keys() - {"quiet"} else Fabric.current()
    with current or Fabric(**given_options(options)) as fabric, Supervisor(fabric) as supervisor:
        first, second = fabric.default_pair()
        server = supervisor.start(first, command)
        if not supervisor.wait_until(
            lambda: not supervisor.running() or is_listening(server.pid, first.listeners()),
            LISTEN_TIMEOUT,
            POLL_INTERVAL,
        ):
            raise FabricError(
                f"{command[0]!r} did not listen on a TCP or rdma_cm port within {LISTEN_TIMEOUT} s"
            )
        if supervisor.running():
            supervisor.start(second, [*command, first.address])
        elif not supervisor.failures:
            raise FabricError(
                f"{command[0]!r} ended without listening for a client: use `softhca run` for it"
            )
        return supervisor.finish()


@softhca.command(cls=FabricCommand, context_settings=TAKES_COMMAND)
@fabric_options
@click.option("--node", metavar="NAME", help=f"The node that the guest is ({DEFAULT_NODE}).")
@click.option("--qemu", metavar="PROGRAM", help="QEMU 10.1.1 or later.")
@click.option(
    "--kernel", type=click.Path(path_type=Path), help="A vmlinuz with its modules in ../lib/modules."
)
@click.option("--append", default="", metavar="TEXT", help="More for the kernel's command line.")
@click.option("--memory", default="1G", metavar="SIZE", help="The guest's memory (default 1G).")
@click.option("--cpus", default=2, metavar="N", help="The guest's processors (default 2).")
@click.option("--emulate", is_flag=True, help="Do not use KVM.")
@click.option("--fetch", is_flag=True, help="First get Debian's QEMU and kernel, if the cache lacks them.")
@click.option(
    "--socket", type=click.Path(path_type=Path), help="Only serve the card, for a QEMU of your own."
)
@click.argument("command", nargs=-1, metavar="[-- CMD...]")
def vm(command: tuple[str, ...], **options: Any) -> int:
    """Run CMD, or a shell, in a QEMU guest that has a node's InfiniHost, or Soft-RoCE on its port.

    It joins the current fabric, unless there is none or options describe another.
    """
    from softhca.cli.vm import VmOptions, run_vm

    vm_options = VmOptions(command, **{name: options.pop(name) for name in VmOptions._fields[1:]})
    return run_vm(vm_options, given_options(options))


@softhca.command(cls=FabricCommand)
@fabric_options
def up(**options: Any) -> int:
    """Start a fabric that lasts until `softhca down`."""
    from softhca.cli.status import totals

    fabric = Fabric(**given_options(options))
    fabric.up()
    if not fabric.options.quiet:
        size = totals(fabric.status(counters=False))
        print_message(f"up: {size}; `softhca logs` shows its explanations")
    return 0


@softhca.command()
def down() -> None:
    """Stop the fabric that `softhca up` started."""
    Fabric.down()


@softhca.command(cls=FabricCommand)
@fabric_options
@click.option("--load", is_flag=True, help="Colour each direction of each link by its traffic so far.")
@click.argument("file", type=click.Path(path_type=Path))
def draw(file: Path, load: bool, **options: Any) -> int:
    """Draw the current fabric, or the one that options describe, into a .svg, .png or .dot FILE."""
    from softhca.cli import draw as drawing

    drawing.check_target(file)
    with (
        Fabric(**given_options(options))
        if given_options(options).keys() - {"quiet"}
        else current_fabric() as fabric
    ):
        drawing.draw(fabric.status(counters=False), file, load)
    return 0


@softhca.command("exec", context_settings=TAKES_COMMAND)
@click.argument("node")
@command_argument
def execute(node: str, command: tuple[str, ...]) -> NoReturn:
    """Run CMD on a node of the current fabric."""
    arguments = list(command[1:] if command[0] == "--" else command)
    if not arguments:
        raise click.UsageError("Missing the command after '--'.")
    environment = current_fabric().node(node).environment()
    warn_if_static(arguments[0])
    restore_signals()
    try:
        launch(replace_process, arguments, env=environment)
    except OSError as error:
        raise CannotRun(arguments[0], error) from None


@softhca.command()
@click.argument("node")
def env(node: str) -> None:
    """Print the variables that put a process on a node, for a shell's eval."""
    for name, value in current_fabric().node(node).variables().items():
        print(f"export {name}={shlex.quote(value)}")


@softhca.command()
@click.argument("place", required=False)
@click.option("--all", "shows_all", is_flag=True, help="List everything, even of a large fabric.")
@click.option("--json", "as_json", is_flag=True, help="Print it for programs, with all counters.")
def status(place: str | None, shows_all: bool, as_json: bool) -> None:
    """Show the current fabric's health, ports and programs.

    A large fabric is summed up. With a PLACE, such as a node, a switch or a LID, only that is shown, with
    its links.
    """
    from softhca.cli.status import print_json, render

    fabric = current_fabric()
    if as_json:
        print_json(fabric, place, shows_all)
    else:
        print(render(fabric.status(place, counters=False), place is not None, shows_all), flush=True)
    fabric.check()


@softhca.command()
@click.option("-f", "--follow", is_flag=True, help="Go on printing new ones until the fabric ends.")
def logs(follow: bool) -> None:
    """Show the current fabric's explanations of failures and hangs."""
    from softhca.cli.logs import show_logs

    fabric = current_fabric()
    show_logs(fabric, follow)
    fabric.check()


@softhca.command()
@click.option("--interval", type=TOP_INTERVALS, default=1.0, metavar="SECONDS", help="Default 1.")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after N screens.")
def top(interval: float, count: int | None) -> None:
    """Show the traffic and the trouble of each link of the current fabric, until you press q.

    Each direction of a link has a row. Trouble comes first, and then the busiest. LOAD is the share of the
    link's capacity in use, and WAIT the share of the time in which the sender had a packet but no credits.
    A pipe gets all rows and columns as plain text.
    """
    from softhca.cli.top.command import show

    show(current_fabric(), interval, count)


@softhca.command()
@click.argument("spec", nargs=-1, required=True)
@click.option("--at", metavar="PLACE", help="Only there, and not on every link.")
def fault(spec: tuple[str, ...], at: str | None) -> None:
    """Break the current fabric.

    \b
    drop=1%  corrupt=1%  duplicate=1%  reorder=1%  drop=RC_ACKNOWLEDGE:3
    delay=2ms  rate=100Mb/s  width=1X  speed=SDR  down  up
    symbol_errors=5  fatal=qp:0x110  fatal=cq:0x110  fatal=device

    \b
    flap=1s:5s  The link is down for 1 s and up for 5 s, again and again.
    after=5s    The other faults take effect in 5 s.
    time=5s     They take effect 5 s after the fabric's start.
    clear       Ends the faults of the place, and cancels those to come.

    A PLACE is NODE[:DEVICE][:PORT], SWITCH[:PORT] or LID[:PORT]. `softhca status` shows the faults.
    """
    current_fabric().fault(",".join(part.strip(",") for part in spec), at)


@softhca.command()
def doctor() -> int:
    """Say what is missing on this machine, and how to install it."""
    from softhca.cli.doctor import report

    return 0 if report() else 1


def main() -> NoReturn:
    gc.freeze()  # Python then skips our modules in its last collection, which would delay every exit.
    try:
        sys.exit(softhca.main(sys.argv[1:] or ["--help"], prog_name="softhca", standalone_mode=False))
    except click.ClickException as error:
        print_message(" ".join(error.format_message().split()))
    except FabricError as error:
        for traceback in getattr(error, "__notes__", ()):
            print(traceback, file=sys.stderr)
        print_message(str(error))
    except CannotRun as error:
        print_message(str(error))
        sys.exit(error.status)
    except (OSError, MemoryError) as error:
        if not is_shortage(error):
            raise
        print_message(cause_of(error))
    except click.Abort:
        sys.exit(KILLED_BY_SIGNAL + signal.SIGINT)
    sys.exit(OWN_FAILURE)
