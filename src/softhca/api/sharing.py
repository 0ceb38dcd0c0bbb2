"""How the commands of one user that have the same `--listen` come to share one fabric.

A launcher starts several ranks on a machine at once, and only one fabric can have RoCE's UDP port. So the
port decides: the command that binds it starts the daemon, and the others join that daemon as *members*
(see softhca/daemon/members.py).

They find it by its *announcement*, an abstract Unix socket that tells each caller the fabric's folder. Like
the port, such a socket belongs to a network namespace, and goes away with its process. Its name ends in a
random part, so no other user can take the name first. Anyone can make a similar name, so a command believes
only a socket and a folder of its own user.

The announcement is made before the port is bound, and lasts until the daemon has exited. So while a fabric
starts or ends, a caller waits in the socket's queue. If it is not answered, it tries the port again.
"""

import json
import os
import re
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from errno import EADDRINUSE
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

from softhca.api.folder import MEMBER_SOCKET, peer_of, socket_path
from softhca.api.launcher import Report, parse_report, read_to_end
from softhca.api.options import Options
from softhca.api.persistent import is_private
from softhca.support.errors import FabricError
from softhca.support.shortages import cause_of

# softhca/wire/roce.py has this number too, but importing the wire formats would slow every rank's start.
ROCE_PORT = 4791
RANDOM_BYTES = 16
JOIN_TIMEOUT = 120
# The kernel's list of sockets can skip one while others come and go, so one look at it is not enough.
MAX_MISSES = 25
RETRY_INTERVAL = 0.01
UNIX_SOCKETS, UDP_SOCKETS = Path("/proc/net/unix"), Path("/proc/net/udp")
ADDRESS_COLUMN, USER_COLUMN = 1, 7


class PortClaim(NamedTuple):
    """The sockets that the first command hands to the daemon that it starts."""

    port: socket.socket
    announcement: socket.socket


class JoinedFabric(NamedTuple):
    """A place in a fabric that another command has started. It lasts as long as the connection."""

    connection: socket.socket
    folder: Path


def announcement_prefix(address: str) -> str:
    return f"softhca-listen-{address}-"


def claim_port(address: str) -> PortClaim | None:
    """Returns None if the port is in use."""
    with ExitStack() as stack:
        announcement = stack.enter_context(socket.socket(socket.AF_UNIX))
        announcement.bind(f"\0{announcement_prefix(address)}{os.urandom(RANDOM_BYTES).hex()}")
        announcement.listen(socket.SOMAXCONN)
        port = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        try:
            port.bind((address, ROCE_PORT))
        except OSError as error:
            if error.errno == EADDRINUSE:
                return None
            raise
        stack.pop_all()
        return PortClaim(port, announcement)


def call_announcement(address: str) -> bytes | None:
    """Returns the folder of our fabric, or None if none is announced. It is empty if the fabric has ended."""
    pattern = rf" @({re.escape(announcement_prefix(address))}[0-9a-f]{{{2 * RANDOM_BYTES}}})$"
    for name in re.findall(pattern.encode(), UNIX_SOCKETS.read_bytes(), re.MULTILINE):
        with socket.socket(socket.AF_UNIX) as caller:
            caller.setblocking(False)  # Another user's socket must not make us wait.
            if not caller.connect_ex(b"\0" + name) and peer_of(caller)[1] == os.geteuid():
                return read_to_end(caller.fileno(), JOIN_TIMEOUT)
    return None


def spell(name: str, value: object) -> str:
    option = f"--{name.replace('_', '-')}"
    if value is None or value is False or value == []:
        return f"no {option}"
    if value is True:
        return option
    return f"{option} {','.join(map(str, value)) if isinstance(value, list) else value}"


def check_same_options(options: Options, theirs: Report) -> None:
    for name, value in json.loads(json.dumps(asdict(options))).items():
        if theirs.get(name) != value:
            raise FabricError(
                f"your fabric on {options.listen} has {spell(name, theirs.get(name))}, and this command has "
                f"{spell(name, value)}: commands with the same --listen share a fabric, so give them the "
                "same options"
            )


def join(folder: Path, options: Options) -> JoinedFabric | None:
    """Returns None if the fabric is ending, or if its folder is not ours to use."""
    with ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(JOIN_TIMEOUT)
        welcome: Report = {}
        with suppress(FileNotFoundError, ConnectionError), open(os.devnull, "w") as nowhere:
            if is_private(folder):
                with socket_path(folder / MEMBER_SOCKET) as path:
                    connection.connect(path)
                socket.send_fds(connection, [b"\n"], [(sys.__stderr__ or nowhere).fileno()])
                with connection.makefile("rb", buffering=0) as stream:
                    welcome = parse_report(stream.readline())
        if not welcome:
            return None
        check_same_options(options, welcome["options"])
        stack.pop_all()
        return JoinedFabric(connection, folder)


def describe_holder(address: str) -> str:
    """Linux prints an address as the number that its bytes make in the processor's own order."""
    number = int.from_bytes(IPv4Address(address).packed, sys.byteorder)
    bound = {f"{one:08X}:{ROCE_PORT:04X}" for one in (number, 0)}
    for row in map(str.split, UDP_SOCKETS.read_text().splitlines()):
        if row[ADDRESS_COLUMN] in bound and int(row[USER_COLUMN]) != os.geteuid():
            return f"another user (uid {row[USER_COLUMN]}) has that port"
    return "another program has that port"


def cannot_listen(address: str, cause: str) -> FabricError:
    return FabricError(f"cannot listen on {address}, UDP port {ROCE_PORT}: {cause}")


def claim_or_join(address: str, options: Options, may_join: bool) -> PortClaim | JoinedFabric:
    misses, deadline = 0, time.monotonic() + JOIN_TIMEOUT
    try:
        while time.monotonic() < deadline:
            if (claim := claim_port(address)) is not None:
                return claim
            if folder := call_announcement(address):
                if not may_join:
                    raise cannot_listen(address, "a fabric of yours has that port already")
                if (membership := join(Path(os.fsdecode(folder)), options)) is not None:
                    return membership
            if folder != b"" and (misses := misses + 1) == MAX_MISSES:
                hidden = (
                    f"the fabric that has that port is in {os.fsdecode(folder or '')}, which is out of reach"
                )
                raise cannot_listen(address, hidden if folder else describe_holder(address))
            time.sleep(RETRY_INTERVAL)
    except TimeoutError:
        pass
    except OSError as error:
        raise cannot_listen(address, cause_of(error)) from None
    raise cannot_listen(address, f"the fabric that has that port did not answer within {JOIN_TIMEOUT} s")
