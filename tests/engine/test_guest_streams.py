"""The copying of a guest's standard streams, which `softhca vm` shares with other processes."""

import os
import select
from functools import partial

from rig import noise

from softhca.cli import vm


def test_streams_that_do_not_block_lose_nothing(monkeypatch):
    """The other ends move only when the copy waits, so it finds its source empty and its target full."""
    (source, feeder), (drain, target) = os.pipe2(os.O_NONBLOCK), os.pipe2(os.O_NONBLOCK)
    pieces = [noise(select.PIPE_BUF, seed) for seed in range(300)]
    unsent, received, waits = pieces[::-1], bytearray(), set()

    class OtherEnds:
        def register(self, descriptor, event):
            self.awaited = descriptor, event

        def poll(self):
            waits.add(self.awaited)
            if self.awaited[0] == target:
                received.extend(os.read(drain, vm.CHUNK))
            elif unsent:
                os.write(feeder, unsent.pop())
            else:
                os.close(feeder)

    monkeypatch.setattr(select, "poll", OtherEnds)
    vm.copy(source, target, partial(os.close, target))
    os.close(source)
    with open(drain, "rb") as rest:
        assert received + rest.read() == b"".join(pieces)
    assert waits == {(source, select.POLLIN), (target, select.POLLOUT)}
