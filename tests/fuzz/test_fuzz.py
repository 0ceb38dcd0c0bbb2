"""A few seeded inputs for each target, and what longer runs have found."""

import random
from dataclasses import replace
from errno import EINVAL
from ipaddress import IPv4Address, IPv6Address
from socket import AF_INET

import pytest
from devx_user import Refusal
from rig import Rig

from fuzz import INPUT_SIZE, targets
from fuzz.devx import LabUser
from fuzz.draw import Draw
from fuzz.lab import Lab, dma_target
from fuzz.management import PORT, cm_command, listen, new_id
from fuzz.verbs import User, lab_for
from softhca.adapters.connectx.devx.table import DevxStatus
from softhca.fabric.topology.plan import TopologyError
from softhca.fabric.topology.reader import read_topology
from softhca.host.protocol import RequestKind
from softhca.host.rdma_cm import abi
from softhca.host.rdma_cm.endpoints import Endpoint
from softhca.host.uverbs.abi import ResponseAddress, UverbsHeader
from softhca.mad.messages import MadAddress
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.errors import VerbError
from softhca.verbs.qp import QpCapacity, QpInit
from softhca.wire.headers import GSI_QPN, QPN_MASK
from softhca.wire.mad import Mad
from softhca.wire.opcodes import Service
from softhca.wire.route import GlobalRoute

RUNS = {"slow_links": 10, "sanitizer_notes": 10, "queue_entries": 16, "topology": 300}


@pytest.fixture(autouse=True)
def _own_labs():
    """The inputs of one test share their labs and the memory that DMA reaches. Each test gets new ones."""
    yield
    lab_for.cache_clear()
    dma_target.cache_clear()


@pytest.mark.parametrize("name", targets())
def test_nearly_right_input_raises_nothing_and_leaves_nothing(name):
    for seed in range(RUNS.get(name, 25)):
        targets()[name](random.Random(seed).randbytes(INPUT_SIZE))


def test_a_card_checks_the_receive_depth_of_a_qp_with_an_srq():
    device = Rig("infinihost").devices[0]
    pd, cq = device.alloc_pd(), device.create_cq(1)
    init = QpInit(Service.RC, cq, cq, QpCapacity(max_recv_wr=1 << 28), device.create_srq(pd, 1, 1))
    with pytest.raises(VerbError, match="max_recv_wr") as refusal:
        device.create_qp(pd, init)
    assert refusal.value.errno == EINVAL


def test_a_descriptors_number_can_be_asked_for_at_any_address():
    with Lab() as lab:
        user = User(lab, Draw(b""))
        header = UverbsHeader(command=UverbsOpcode.CREATE_COMP_CHANNEL, out_words=1)
        assert user.program.call(RequestKind.WRITE, bytes(header) + bytes(ResponseAddress(response=1 << 63)))


def test_devx_objects_count_against_the_limits_of_the_verbs():
    with Lab(adapter="connectx") as lab:
        user = LabUser(lab, Draw(b""))
        user.file.device.attributes = replace(
            user.file.device.attributes, max_cq=2
        )  # The user has one already.
        user.make(user.cq_input())
        with pytest.raises(Refusal) as refusal:
            user.make(user.cq_input())
        assert refusal.value.output.status == DevxStatus.EXCEEDS_LIMIT


def test_rdma_cm_cuts_a_qp_number_to_its_field():
    with Lab() as lab:
        server, client = listen(lab), lab.open("node1", "rdma_cm")
        handle = new_id(client, abi.PortSpace.TCP)
        destination = bytes(Endpoint(AF_INET, IPv4Address("127.0.0.1"), PORT))
        for opcode, request in (
            (abi.UcmOpcode.RESOLVE_ADDR, abi.ResolveAddress(handle=handle, destination=destination)),
            (abi.UcmOpcode.RESOLVE_ROUTE, abi.CommandWithValue(handle=handle, value=1000)),
            (
                abi.UcmOpcode.CONNECT,
                abi.Connect(handle=handle, parameters=abi.ConnectionParameters(qpn=2**32 - 1)),
            ),
        ):
            assert cm_command(client, opcode, request) is not None
            lab.run()
        event = abi.EventResponse.parse(cm_command(server, abi.UcmOpcode.GET_EVENT, abi.GetEvent()))
        assert abi.ConnectionParameters.parse(event.parameters).qpn == QPN_MASK


def test_an_answer_to_an_address_that_nobody_has_is_lost():
    with Lab(link="roce") as lab:
        ((device, (port,)),) = lab.host("node1").mad_ports.items()
        peer = MadAddress(0, GSI_QPN)
        peer.route = GlobalRoute(IPv6Address("::ffff:0.0.0.17").packed, 1, 0, 1, 0)
        port.transmit(Mad(mad_class=7), peer)
        lab.run()
        assert device.port_counters[1].xmit_packets == 0


def test_an_adapter_in_a_list_of_ports_has_no_port_0():
    with pytest.raises(TopologyError, match="line 1: the port is 0, expected 1 to"):
        read_topology(b"CA 1 0 0x0002c90300000100 4x SDR 'left'\n")


def test_the_guids_of_an_adapters_ports_must_fit_behind_its_own():
    with pytest.raises(TopologyError, match="line 2: GUID 0xffffffffffffffff leaves no room"):
        read_topology(b'caguid=0xffffffffffffffff\nCa 2 "ann"\n')
