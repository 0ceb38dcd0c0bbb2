"""What `--sanitize` finds: the kinds of mistake, and the form in which users get each finding."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class FindingKind(NamedTuple):
    name: str
    on_hardware: str
    advice: str


BUFFER_CHANGED = FindingKind(
    "buffer-changed",
    "the adapter reads the buffer at some time before the completion, so the peer may get either contents",
    "poll the completion of this request, or of a later one on its QP, before you reuse the buffer",
)
FREED_IN_USE = FindingKind(
    "freed-in-use",
    "the adapter goes on using the pages, so it may send another owner's data or overwrite it",
    "poll the request's completion, or destroy its QP, before you free the memory",
)
DEREGISTERED_IN_USE = FindingKind(
    "deregistered-in-use",
    "the request fails with a protection error, and its QP with it, unless the adapter is quicker",
    "poll the request's completion, or destroy its QP, before you deregister the memory",
)
STALE_REGISTRATION = FindingKind(
    "stale-registration",
    "the adapter uses the old pages without any error, and not the memory that is at their address now",
    "deregister memory before you free it, and register the new memory",
)
STALE_KEY = FindingKind(
    "stale-key",
    "the request fails with a protection error, or reaches another region that has got the same key",
    "keep a region registered for as long as its key is in use, at either end",
)
MTU_MISMATCH = FindingKind(
    "mtu-mismatch",
    "short messages arrive, and the first that is longer than the smaller MTU breaks the connection",
    "exchange the ports' active_mtu, and give both QPs the smaller one as path_mtu",
)
PSN_MISMATCH = FindingKind(
    "psn-mismatch",
    "a reliable peer refuses these packets, or takes them for duplicates and acknowledges them unseen",
    "give each QP the sq_psn of its peer as rq_psn",
)
QPN_MISMATCH = FindingKind(
    "qpn-mismatch",
    "acknowledgements and answers go to the wrong QP, unless both ends happen to have the same number",
    "give each QP the number and the address of its peer, and not its own",
)
READ_LIMIT_MISMATCH = FindingKind(
    "read-limit-mismatch",
    "the connection breaks once more READs and atomics overlap than the peer accepts, as they do under load",
    "keep max_rd_atomic at or below the peer's max_dest_rd_atomic",
)
PEER_NOT_READY = FindingKind(
    "peer-not-ready",
    "the peer drops the message, and only a retry can rescue it, so a slower peer makes the request fail",
    "post the first receives and reach RTR, and only then tell the other end that it may send",
)
UNSIGNALED_QUEUE = FindingKind(
    "unsignaled-queue",
    "only polling a completion frees the slots of a send queue, so every further post fails with ENOMEM",
    "set IBV_SEND_SIGNALED at least once in every max_send_wr requests, and poll those completions",
)
INLINE_TOO_LONG = FindingKind(
    "inline-too-long",
    "the post fails and nothing is sent, unless that adapter happens to grant more than was asked for",
    "send inline only up to the max_inline_data that ibv_create_qp returns, and check the post's result",
)
FINDING_KINDS = {
    kind.name: kind
    for kind in (
        *(BUFFER_CHANGED, FREED_IN_USE, DEREGISTERED_IN_USE, STALE_REGISTRATION, STALE_KEY),
        *(MTU_MISMATCH, PSN_MISMATCH, QPN_MISMATCH, READ_LIMIT_MISMATCH),
        *(PEER_NOT_READY, UNSIGNALED_QUEUE, INLINE_TOO_LONG),
    )
}
SHOWN_FRAMES = 3


def shorten(path: str) -> str:
    """A file below the working folder is named as a compiler would name it."""
    with suppress(OSError):
        return path.removeprefix(os.getcwd() + os.sep)
    return path


class Frame(NamedTuple):
    """A place in a program. Without a symbolizer or debug information, the first three may be None."""

    function: str | None
    file: str | None
    line: int | None
    module: str
    offset: int

    def __str__(self) -> str:
        place = (
            f"{self.module}+{self.offset:#x}" if self.file is None else f"{shorten(self.file)}:{self.line}"
        )
        return f"at {place}" if self.function is None else f"in {self.function} at {place}"


class Call(NamedTuple):
    """A call that a finding involves. `role` is a verb such as "posted", and the innermost frame is first."""

    role: str
    frames: tuple[Frame, ...]

    def lines(self) -> Iterator[str]:
        for depth, frame in enumerate(self.frames[:SHOWN_FRAMES]):
            yield f"    by a call {frame}" if depth else f"  {self.role} {frame}"


@dataclass(frozen=True)
class Finding:
    """One mistake in a program's code. `node`, `pid` and `message` are those of its first occurrence."""

    kind: str
    node: str
    pid: int
    message: str
    calls: tuple[Call, ...]
    count: int

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        kind, node, pid, message, calls, count = fields
        named = tuple(Call(role, tuple(map(Frame._make, frames))) for role, frames in calls)
        return cls(kind, node, pid, message, named, count)

    def lines(self) -> Iterator[str]:
        kind, times = FINDING_KINDS[self.kind], f" ({self.count} times)" if self.count > 1 else ""
        yield f"{self.node}: process {self.pid}: {self.kind}{times}: {self.message}"
        for call in self.calls:
            yield from call.lines()
        yield f"  On hardware, {kind.on_hardware}."
        yield f"  To mend it, {kind.advice}."

    def summary(self) -> str:
        place = f" {self.calls[0].frames[0]}" if self.calls else ""
        return f"{self.kind}{place} ({'once' if self.count == 1 else f'{self.count} times'})"

    def __str__(self) -> str:
        return "\n".join(self.lines())
