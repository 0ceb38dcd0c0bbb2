"""A fabric with `--listen` finishes its disconnects before it ends."""

from subprocess import PIPE

import pytest
from harness import PATIENCE, softhca, wait_for

from softhca import Fabric

SERVER, CLIENT = "127.0.48.1", "127.0.48.2"


def connections(node):
    return node.fabric.status()["nodes"][0]["rdma_cm"]["connections"]


@pytest.fixture
def server():
    """rping's server ends only when its client has disconnected."""
    with Fabric(link="roce", listen=SERVER) as fabric, fabric.node().popen(["rping", "-s"]) as process:
        try:
            wait_for(fabric.node().listeners)
            yield fabric, process
        finally:
            process.kill()


def test_a_lost_disconnect_request_is_sent_again(server):
    lose_dreq = "drop=UD_SEND_ONLY:3@node1"  # after the REQ and the RTU
    client = ["rping", "-c", "-C", 2, "-v", "-a", SERVER]
    result = softhca("run", "--link", "roce", "--listen", CLIENT, "--fault", lose_dreq, "--", *client)
    assert result.stdout.count("ping data") == 2
    assert server[1].wait(PATIENCE) == 0


@pytest.mark.parametrize("is_peer_reachable", [True, False])
def test_a_program_that_still_runs_is_disconnected_but_no_peer_is_awaited_for_long(server, is_peer_reachable):
    with Fabric(link="roce", listen=CLIENT) as fabric:
        client = fabric.node().popen(["rping", "-c", "-v", "-a", SERVER], stdout=PIPE)
        assert b"ping data" in client.stdout.readline()
        if not is_peer_reachable:
            fabric.fault("drop=100%")
    # Leaving the block would have raised if the daemon had not ended by itself.
    client.kill()
    client.communicate()
    if is_peer_reachable:
        server[1].wait(PATIENCE)
    else:
        assert connections(server[0].node()) == 1
