from collections import Counter

import pytest
from rig import Rig, statuses

from softhca.fabric.egress import PACED_WINDOW, PACKETS_PER_TICK, TICK
from softhca.scheduler import SECOND
from softhca.transport.codes import Status, WorkOpcode

SIZE = 1 << 20


def paced():
    rig = Rig("soft")
    ends = rig.end(0, size=SIZE), rig.end(1, size=SIZE)
    for end, peer in (ends, ends[::-1]):
        end.connect(peer, timeout=18)
        end.port.egress.pace(peer.port.lid, rig.scheduler)
    return rig, *ends


@pytest.mark.parametrize("opcode", [WorkOpcode.RDMA_WRITE, WorkOpcode.RDMA_READ])
def test_a_long_message_leaves_a_few_packets_at_a_time(opcode):
    rig, a, b = paced()
    source, target = (a, b) if opcode is WorkOpcode.RDMA_WRITE else (b, a)
    data, ticks = source.fill(SIZE), Counter()

    def count(burst, destination):
        ticks[rig.scheduler.now // TICK] += burst.count if burst.length else 0
        destination.arrive(burst)

    rig.wire.tamper = count
    a.post(opcode, SIZE)
    assert statuses(a.sent(SECOND)) == [Status.SUCCESS]
    assert target.read() == data
    assert (max(ticks.values()), ticks.total()) == (PACKETS_PER_TICK, SIZE // 1024)


def test_a_silent_peer_gets_one_window():
    rig, a, _ = paced()
    counts = []
    rig.wire.tamper = lambda burst, destination: counts.append(burst.count)
    a.post(WorkOpcode.RDMA_WRITE, SIZE)
    rig.run(100 * TICK)
    assert sum(counts) == PACED_WINDOW
