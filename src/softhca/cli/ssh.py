"""`ssh NODE CMD` on a node, which is how MPI launchers and cluster scripts reach the other nodes.

softhca/bin/ssh starts this module, with its own path as the first argument. There is no server and no
connection: this process becomes the remote shell. As after a real login, that shell starts in the home folder
and does not get the caller's environment. It gets the one in which the fabric was started.
"""

import os
import re
import sys
from contextlib import suppress
from getopt import GetoptError, getopt
from typing import NamedTuple, NoReturn

from softhca.api.client import Fabric
from softhca.api.environment import NODE_VARIABLE, without_node
from softhca.api.scripts import SHELL
from softhca.cli.programs import print_message, restore_signals
from softhca.support.errors import FabricError

SSH_FAILURE = 255
STDIN, FIRST_OTHER_DESCRIPTOR = 0, 3
OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
ONLY_ASK_THE_CLIENT = {"-G", "-Q", "-V"}
NEED_A_CONNECTION = ("-D", "-L", "-N", "-O", "-R", "-s", "-W", "-w")
DESTINATION = re.compile(
    r"ssh://(?:.*@)?(?P<host>[^:/]*)(?::(?P<port>\d+))?/?|(?:.*@)?(?P<plain>.*)", re.DOTALL
)
LOCALHOST_NAMES = ("localhost", "127.0.0.1", "::1")
SSH_PORT = "22"
# These say where programs and libraries are installed. On a cluster, the shell's start-up files set them.
KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")


class SshCall(NamedTuple):
    options: dict[str, str]
    host: str
    command: str


def parse(arguments: list[str]) -> SshCall | None:
    """Returns None if the real ssh would not connect anywhere. Options may also follow the destination."""
    try:
        options, rest = getopt(arguments, OPTIONS)
        if not rest:
            return None
        has_ended_options = arguments[: len(arguments) - len(rest)][-1:] == ["--"]
        later, words = ([], rest[1:]) if has_ended_options else getopt(rest[1:], OPTIONS)
    except GetoptError:
        return None
    destination = DESTINATION.fullmatch(rest[0])
    assert destination is not None
    given = dict(options + later) | ({"-p": destination["port"]} if destination["port"] else {})
    if given.keys() & ONLY_ASK_THE_CLIENT:
        return None
    return SshCall(given, destination["host"] or destination["plain"] or "", " ".join(words))


def find_login(call: SshCall) -> dict[str, str] | None:
    """Returns the environment of a login on the call's host, or None if that is no node."""
    fabric = Fabric.current()
    assert fabric is not None
    is_own_node = call.host in LOCALHOST_NAMES and call.options.get("-p", SSH_PORT) == SSH_PORT
    kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    return fabric._login(os.environ[NODE_VARIABLE] if is_own_node else call.host, kept)


def log_in(call: SshCall, environment: dict[str, str]) -> NoReturn:
    if refused := next((option for option in NEED_A_CONNECTION if option in call.options), None):
        raise FabricError(f"{refused} needs a real connection, and {call.host} is a node of this fabric")
    if "-f" in call.options and os.fork():
        sys.exit()
    if call.options.keys() & {"-f", "-n"}:
        os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
    os.closerange(FIRST_OTHER_DESCRIPTOR, os.sysconf("SC_OPEN_MAX"))
    os.chdir(os.sep)
    with suppress(OSError):
        os.chdir(environment.get("HOME", os.sep))
    shell = environment.get("SHELL") or SHELL
    name = os.path.basename(shell)
    # A dash before its name makes a shell a login shell.
    arguments = [name, "-c", call.command] if call.command else [f"-{name}"]
    try:
        os.execve(shell, arguments, environment | {"PWD": os.getcwd()})
    except OSError as error:
        raise FabricError(f"cannot run the shell {shell!r}: {error.strerror}") from None


def main() -> NoReturn:
    script, *arguments = sys.argv[1:]
    try:
        call = parse(arguments)
        login = None if call is None else find_login(call)
        restore_signals()
        if call is not None and login is not None:
            log_in(call, login)
    except FabricError as error:
        print_message(f"ssh: {error}")
        sys.exit(SSH_FAILURE)
    os.execve(script, [script, *arguments], without_node(os.environ))


if __name__ == "__main__":
    main()
