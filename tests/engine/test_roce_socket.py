"""What the socket of `--listen` does when the kernel refuses its packets."""

import errno
import os
import socket
from ipaddress import IPv4Address

import pytest

from softhca.daemon.roce_socket import RoceSocket
from softhca.fabric.pacing import Pacer
from softhca.fabric.subnet import Subnet
from softhca.loop import Loop
from softhca.native import Buffer
from softhca.scheduler import Scheduler
from softhca.wire.burst import LossReport, new_burst
from softhca.wire.headers import Grh
from softhca.wire.opcodes import SEQUENCES, Operation, Service
from softhca.wire.roce import gid_of

GID = gid_of(IPv4Address("127.0.0.2"))
MTU, PACKETS, SEGMENT = 256, 5, 272


class RefusingSocket(socket.socket):
    """It sends nothing. It fails with the errors in `refusals`, and records the size of each other call."""

    def sendmsg(self, buffers, *_):
        if self.refusals:
            raise OSError(number := self.refusals.pop(0), os.strerror(number))
        self.sizes.append(len(buffers[0]))


@pytest.fixture
def udp():
    with RefusingSocket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.sizes = []
        yield udp


def send(udp, *refusals):
    udp.refusals, loop = list(refusals), Loop(Scheduler())
    port = Subnet().add_adapter("node1", 1).ports[1]
    roce = RoceSocket(loop, port, udp, GID, Pacer(loop.scheduler), print)
    burst = new_burst(SEQUENCES[Service.RC, Operation.SEND, None], PACKETS, PACKETS * MTU, True, True)
    burst.mtu, burst.payload, burst.loss_report = MTU, Buffer(burst.length), LossReport()
    burst.grh = Grh(sgid=GID, dgid=GID)
    roce.send(burst)
    loop.scheduler.run_for(0)
    return roce, burst


def test_a_full_buffer_stops_the_senders_and_loses_nothing(udp):
    roce, _ = send(udp, errno.EAGAIN)
    assert (roce.pacer.is_stopped, udp.sizes) == (True, [])
    assert roce.loop.poll(0)
    roce.loop.scheduler.run_for(0)
    assert (roce.pacer.is_stopped, udp.sizes) == (False, [PACKETS * SEGMENT])
    assert not roce.loop.poll(0)


def test_without_segmentation_offload_each_packet_gets_its_own_call(udp):
    send(udp, errno.EIO)
    assert udp.sizes == [SEGMENT] * PACKETS


@pytest.mark.parametrize(("number", "cause"), [(errno.EMSGSIZE, "MTU"), (errno.ENETUNREACH, "unreachable")])
def test_any_other_refusal_is_a_loss_with_its_reason(udp, number, cause):
    roce, burst = send(udp, number)
    assert (udp.sizes, roce.port.counters.xmit_discards) == ([], PACKETS)
    assert cause in burst.loss_report.reason
