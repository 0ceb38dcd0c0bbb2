"""Every device file is served through one interface, whatever its kind."""

from errno import EBADF, ENOTTY

import pytest
from fuzz.draw import Draw
from fuzz.lab import Lab
from fuzz.verbs import User

from softhca.host.protocol import MAX_MESSAGE, IoctlRequest, ReplyHeader, RequestHeader, RequestKind
from softhca.host.uverbs import abi
from softhca.verbs.commands import UverbsOpcode

UNKNOWN_IOCTL = 0x1BFF
DESCRIPTOR = 7


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


def send(program, kind, data=b"", value=0):
    program.socket.send(bytes(RequestHeader(kind=kind, value=value)) + bytes(data))
    program.connection.run()


def errno_of(program, kind, data):
    send(program, kind, data)
    return ReplyHeader.parse(program.socket.recv(MAX_MESSAGE)).error


def errno_of_cq_on(program, descriptor):
    header = abi.UverbsHeader(command=UverbsOpcode.CREATE_CQ, out_words=abi.CqResponse.SIZE)
    parts = (header, abi.ResponseAddress(), abi.CreateCq(entries=1, comp_channel=descriptor))
    return errno_of(program, RequestKind.WRITE, b"".join(map(bytes, parts)))


@pytest.mark.parametrize("name", ["uverbs0", "umad0", "issm0", "rdma_cm"])
def test_an_ioctl_that_a_file_does_not_have_fails_with_enotty(lab, name):
    program = lab.open("node1", name)
    assert errno_of(program, RequestKind.IOCTL, IoctlRequest(request=UNKNOWN_IOCTL)) == ENOTTY


def test_a_cq_takes_the_descriptor_of_a_completion_channel_and_no_other(lab):
    user = User(lab, Draw(b""))
    send(user.program, RequestKind.INSTALLED, value=DESCRIPTOR)  # the file for asynchronous events
    user.must(UverbsOpcode.CREATE_COMP_CHANNEL)
    send(user.program, RequestKind.INSTALLED, value=DESCRIPTOR + 1)
    assert [errno_of_cq_on(user.program, DESCRIPTOR + n) for n in range(3)] == [EBADF, 0, EBADF]
