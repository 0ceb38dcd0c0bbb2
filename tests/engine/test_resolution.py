"""Resolving an address on InfiniBand over links that lose packets, on a virtual clock.

A node joins the broadcast group only when it is first needed, whereas a real one has joined long before. So
lost joins must not use up the time that a program allows for the resolution.
"""

import pytest
from fuzz.lab import Lab
from fuzz.management import address_query, cm_command, new_id

from softhca.daemon.injector import Injector
from softhca.host.rdma_cm import abi
from softhca.host.rdma_cm.abi import PortSpace, RdmaCmEventType, UcmOpcode
from softhca.scheduler import MILLISECOND

TIMEOUT_MS = 2000  # as in rping, and in most other programs


def resolve(lab):
    """Node 2 resolves the address of node 1. Returns the kind of its event."""
    client = lab.open("node2", "rdma_cm")
    request = address_query(new_id(client, PortSpace.TCP), "127.77.0.1", timeout_ms=TIMEOUT_MS)
    assert cm_command(client, UcmOpcode.RESOLVE_ADDR, request) is not None
    lab.scheduler.run_for((TIMEOUT_MS + 1) * MILLISECOND)
    return abi.EventResponse.parse(cm_command(client, UcmOpcode.GET_EVENT, abi.GetEvent())).kind


@pytest.mark.parametrize("node", ["node1", "node2"])
def test_an_address_is_resolved_although_a_nodes_first_packets_are_lost(adapter, node):
    """In each direction, the node's link loses the first two datagrams."""
    with Lab(adapter=adapter) as lab:
        Injector(lab.cluster, guests=None).inject(f"drop=UD_SEND_ONLY:1,drop=UD_SEND_ONLY:2@{node}")
        assert resolve(lab) == RdmaCmEventType.ADDR_RESOLVED


@pytest.mark.parametrize("seed", range(30))
def test_an_address_is_resolved_over_bad_cables(seed):
    with Lab(seed=seed) as lab:
        Injector(lab.cluster, guests=None).inject("drop=5%")
        assert resolve(lab) == RdmaCmEventType.ADDR_RESOLVED
