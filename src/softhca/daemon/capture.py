"""Writes packets to a capture file as they are sent, so that a crash loses none of them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from softhca.daemon.log import DAEMON_LOG
from softhca.fabric.port import Port
from softhca.support.errors import FabricError
from softhca.support.overwriting import check_replaceable
from softhca.wire import pcap
from softhca.wire.burst import Burst


class Capture:
    def __init__(self, path: Path, is_roce: bool, has_payload: bool) -> None:
        self.path = path
        self.link = pcap.LinkType.ETHERNET if is_roce else pcap.LinkType.ERF
        self.has_payload = has_payload
        self.watched: list[Port] = []
        self.size = 0
        check_replaceable(path, "a capture", pcap.SIGNATURE)
        try:
            if path.is_fifo():
                raise FabricError(f"cannot capture to {str(path)!r}: a pipe's reader could stall the fabric")
            self.file = open(path, "wb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise FabricError(f"cannot capture to {str(path)!r}: {error.strerror}") from None
        if self.file.isatty():
            self.file.close()
            raise FabricError(f"cannot capture to {str(path)!r}: packets would garble the terminal")
        self.append(pcap.file_header(self.link))

    def watch(self, ports: Sequence[Port], is_whole_fabric: bool) -> None:
        for port in ports:
            port.egress.watch(self.write, only_as_source=is_whole_fabric)
            self.watched.append(port)

    def write(self, burst: Burst) -> None:
        if not self.file.closed:
            now = time.time_ns()
            self.append(
                b"".join(pcap.record(self.link, now, one, self.has_payload) for one in burst.packets())
            )

    def append(self, data: bytes) -> None:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self.file.write(rest) :]
        except OSError as error:
            DAEMON_LOG.warning("the capture to %r ends here: %s", str(self.path), error.strerror)
            with suppress(OSError):
                self.file.truncate(self.size)
            self.file.close()
        self.size += len(data)

    def stop(self) -> None:
        self.file.close()
        for port in self.watched:
            port.egress.unwatch(self.write)
