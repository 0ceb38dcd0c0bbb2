"""The daemon's end of netlink sockets, with requests and readers that stock tools do not have."""

import os
import socket
from errno import EINVAL, ENODEV, ENOENT, EOPNOTSUPP, EPERM

import pytest
from fuzz.draw import Draw
from fuzz.lab import Lab
from fuzz.verbs import User
from hypothesis import given
from hypothesis import strategies as st
from netlink_client import PORT_ID, NetlinkProgram, request

from softhca.host.netlink import messages
from softhca.host.netlink.connection import NETLINK_RDMA, NETLINK_ROUTE
from softhca.host.netlink.dispatch import DATAGRAM_SIZE
from softhca.host.netlink.messages import NLM_F_ACK, NLM_F_DUMP, NLMSG_DONE, NLMSG_ERROR, ReceivedAttributes
from softhca.host.netlink.rdma import abi
from softhca.host.netlink.rdma.abi import NldevCommand
from softhca.host.netlink.route import abi as rtnetlink
from softhca.host.uverbs.abi import Capacity
from softhca.verbs.commands import UverbsOpcode

FIRST_DEVICE = abi.DEV_INDEX(0)


@pytest.fixture
def lab():
    with Lab(devices=2) as lab:
        yield lab


@pytest.fixture
def rdma(lab):
    with NetlinkProgram(lab, NETLINK_RDMA) as program:
        yield program


def errno_in(answer):
    header, payload = answer
    assert header.kind in (NLMSG_ERROR, NLMSG_DONE)
    return -messages.STATUS.unpack_from(payload)[0]


def devices_of(program):
    *answers, done = program.ask(NldevCommand.GET, flags=NLM_F_DUMP)
    assert errno_in(done) == 0
    described = [ReceivedAttributes(payload) for _, payload in answers]
    return {one.text(abi.DEV_NAME): one.number(abi.DEV_INDEX) for one in described}


@given(
    st.dictionaries(st.integers(0, messages.ATTRIBUTE_NUMBER_MASK), st.binary(max_size=9)),
    st.binary(max_size=3),
)
def test_attributes_survive_their_padding_and_bytes_behind_them(values, rest):
    data = b"".join(messages.BytesAttribute(number)(value) for number, value in values.items())
    assert ReceivedAttributes(data + rest).values == values


def test_each_request_of_a_datagram_is_answered_with_its_own_sequence_number_and_port_id(rdma):
    first = request(NldevCommand.SYS_GET, flags=NLM_F_ACK, sequence=7)
    rdma.socket.send(first + request(NldevCommand.SYS_GET, sequence=8, port_id=99))
    assert [(header.kind, header.sequence, header.port_id) for header, _ in rdma.read()] == [
        (NldevCommand.SYS_GET, 7, PORT_ID),
        (NLMSG_ERROR, 7, PORT_ID),
        (NldevCommand.SYS_GET, 8, 99),
    ]


@pytest.mark.parametrize(
    ("protocol", "kind", "parts", "errno"),
    [
        (NETLINK_RDMA, NldevCommand.SET, [FIRST_DEVICE, abi.DEV_NAME("other")], EPERM),
        (NETLINK_RDMA, abi.NLDEV + 8, [], EINVAL),
        (NETLINK_RDMA, NldevCommand.GET, [abi.DEV_INDEX(2)], EINVAL),
        (NETLINK_RDMA, NldevCommand.GET, [abi.DEV_INDEX.raw(b"\0")], EINVAL),
        (NETLINK_RDMA, NldevCommand.PORT_GET, [FIRST_DEVICE, abi.PORT_INDEX(2)], EINVAL),
        (NETLINK_RDMA, NldevCommand.RES_MR_GET, [FIRST_DEVICE, abi.RES_MRN(77)], ENOENT),
        (NETLINK_RDMA, NldevCommand.GET_CHARDEV, [abi.CHARDEV_TYPE("uverbs")], EOPNOTSUPP),
        (NETLINK_ROUTE, rtnetlink.RTM_NEWADDR, [rtnetlink.AddressInfo(index=1)], EPERM),
        (NETLINK_ROUTE, rtnetlink.RTM_GETLINK, [rtnetlink.InterfaceInfo(index=77)], ENODEV),
        (NETLINK_ROUTE, rtnetlink.RTM_GETROUTE, [bytes(4)], EINVAL),
    ],
)
def test_a_refusal_has_its_errno_and_repeats_the_request(lab, protocol, kind, parts, errno):
    with NetlinkProgram(lab, protocol) as program:
        (answer,) = program.ask(kind, *parts)
    assert (errno_in(answer), answer[1][messages.STATUS.size :]) == (errno, request(kind, *parts))


def test_a_dump_that_fails_has_the_errno_in_its_last_message(rdma):
    (done,) = rdma.ask(NldevCommand.PORT_GET, flags=NLM_F_DUMP | NLM_F_ACK)
    assert (done[0].kind, errno_in(done)) == (NLMSG_DONE, EINVAL)


@pytest.mark.parametrize("stem", ["uverbs", "umad", "issm"])
def test_a_device_file_is_described_as_in_sysfs(lab, rdma, stem):
    port = b"" if stem == "uverbs" else abi.PORT_INDEX(1)
    ((_, payload),) = rdma.ask(NldevCommand.GET_CHARDEV, abi.DEV_INDEX(1), port, abi.CHARDEV_TYPE(stem))
    answer = ReceivedAttributes(payload)
    (folder,) = lab.cluster.root(lab.cluster.find("node1")).glob(
        f"sys/class/*/{answer.text(abi.CHARDEV_NAME)}"
    )
    number = answer.number(abi.CHARDEV)
    assert (folder / "ibdev").read_text() == "softhca1\n"
    assert (folder / "dev").read_text() == f"{os.major(number)}:{os.minor(number)}\n"


def test_a_device_that_comes_back_has_a_new_index(lab, rdma):
    machine = lab.cluster.find("node1")
    assert devices_of(rdma) == {"softhca0": 0, "softhca1": 1}
    lab.cluster.unload_drivers(machine)
    assert devices_of(rdma) == {}
    lab.cluster.load_drivers(machine, machine.host)
    assert devices_of(rdma) == {"softhca0": 2, "softhca1": 3}


def test_an_empty_or_cut_datagram_gets_no_answer_and_ends_nothing(rdma):
    for datagram in (b"", b"\1", request(NldevCommand.GET, FIRST_DEVICE)[:-1]):
        rdma.socket.send(datagram)
    assert rdma.read() == []
    assert len(devices_of(rdma)) == 2


def fill_socket(program, datagram):
    """Sends until the daemon takes no more, and returns how many datagrams that was."""
    for count in range(10_000):
        program.serve()
        try:
            program.socket.send(datagram)
        except BlockingIOError:
            return count
    raise AssertionError("the daemon keeps reading")


def test_a_program_that_does_not_read_is_held_back_and_loses_nothing(lab, rdma):
    count = fill_socket(rdma, request(NldevCommand.SYS_GET))
    with NetlinkProgram(lab, NETLINK_RDMA) as other:
        assert len(devices_of(other)) == 2
    assert len(rdma.read()) == count


def test_a_program_can_hang_up_while_answers_wait(lab):
    watched = set(lab.loop.handlers)
    with NetlinkProgram(lab, NETLINK_RDMA) as program:
        fill_socket(program, request(NldevCommand.GET, flags=NLM_F_DUMP))
    assert set(lab.loop.handlers) == watched


@pytest.mark.parametrize("adapter", ["soft", "infinihost"])
def test_a_long_dump_comes_in_pages_and_leaves_out_what_is_destroyed_meanwhile(adapter):
    with Lab(adapter=adapter) as lab, NetlinkProgram(lab, NETLINK_RDMA) as program:
        user = User(lab, Draw(b""))
        provider_data = user.queue(UverbsOpcode.CREATE_QP, 9)
        for _ in range(200):
            user.must(UverbsOpcode.CREATE_QP, provider_data, qp_type=2, capacity=Capacity(max_send_wr=1))
        ask_for_qps = request(NldevCommand.RES_QP_GET, FIRST_DEVICE, flags=NLM_F_DUMP)
        program.socket.send(ask_for_qps)
        whole = program.read_datagrams()
        assert DATAGRAM_SIZE // 2 < max(map(len, whole)) <= DATAGRAM_SIZE
        assert b"".join(whole).count(abi.RES_PID(user.program.device.pid)) == len(user.file.qps.entries)

        program.connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, DATAGRAM_SIZE)
        program.socket.send(ask_for_qps)
        program.serve()
        lab.cluster.unload_drivers(lab.cluster.find("node1"))
        *rest, done = program.read()
        assert errno_in(done) == 0
        assert 0 < b"".join(payload for _, payload in rest).count(abi.RES_PID(user.program.device.pid)) < 200
