"""A few seeded sequences of calls for each of the shim's fuzz targets."""

import pytest
from fuzz.shim import FABRIC, commands
from harness import run, verified_bytes, watched_fabric


@pytest.mark.parametrize(("name", "count"), [("shim_memory", 4), ("shim_sockets", 15)])
def test_random_calls_agree_with_the_model(tmp_path, name, count):
    command = commands(tmp_path)[name]
    with watched_fabric(**FABRIC) as fabric:
        for index, node in enumerate(fabric.nodes):
            assert verified_bytes(run(*command(node, index * count, count), env=node.environment())) > 0
