"""A reliable connection (RC) survives a short loss of its cable, because the sender retries.

Run it with `pytest examples/test_cable_pull.py`.
"""

import subprocess
import time


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_transfer_survives_a_cable_pull(fabric):
    server, client = fabric.node("node1"), fabric.node("node2")
    options = ["-V", "-C", "300", "-S", "4000"]  # With -V, rping checks its data.
    fabric.fault("delay=1ms")  # The delay keeps rping running until we pull the cable.
    with server.popen(["timeout", "60", "rping", "-s", *options]) as serving:
        wait_until(server.listeners)
        command = ["timeout", "60", "rping", "-c", "-v", "-a", server.address, *options]
        with client.popen(command, stdout=subprocess.PIPE, text=True) as calling:
            wait_until(lambda: fabric.counters("node1")["rcv_data"] > 10_000)
            fabric.fault("down", at="node1")
            wait_until(lambda: sum(fabric.counters(node)["retries"] for node in ("node1", "node2")))
            fabric.fault("up", at="node1")
            assert calling.communicate()[0].count("ping data") == 300
    assert (serving.returncode, calling.returncode) == (0, 0)
    assert fabric.counters("node1")["link_downed"] == 1
