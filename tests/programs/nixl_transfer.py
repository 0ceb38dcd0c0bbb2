"""NIXL on host memory, with every byte checked. Usage: nixl_transfer.py initiator|target FOLDER

The initiator reads the target's block, and writes it back inverted. They find each other through FOLDER.
"""

import ctypes
import os
import pickle
import random
import sys
import time
from pathlib import Path

from nixl_cu12._api import nixl_agent, nixl_agent_config

SIZE = 4 << 20
PATIENCE = 90
side, folder = sys.argv[1], Path(sys.argv[2])
original = random.Random(1).randbytes(SIZE)
inverted = original.translate(bytes(reversed(range(256))))


def wait_for(probe):
    deadline = time.monotonic() + PATIENCE
    while not probe():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def publish(name, value):
    (folder / f"{name}.draft").write_bytes(pickle.dumps(value))
    (folder / f"{name}.draft").rename(folder / name)


def transfer(operation):
    handle = agent.initialize_xfer(operation, ours, theirs, peer, operation.encode())
    assert agent.transfer(handle) != "ERR"
    wait_for(lambda: agent.check_xfer_state(handle) != "PROC")
    assert agent.check_xfer_state(handle) == "DONE"
    agent.release_xfer_handle(handle)


agent = nixl_agent(side, nixl_agent_config(backends=["UCX"]))
block = ctypes.create_string_buffer(original if side == "target" else b"", SIZE)
place = (ctypes.addressof(block), SIZE, 0)
agent.register_memory([(*place, "")], "DRAM")
if side == "target":
    publish("target", (agent.get_agent_metadata(), place))
    wait_for(lambda: b"WRITE" in agent.get_new_notifs().get("initiator", []))
    assert block.raw == inverted
    publish("checked", None)
    wait_for((folder / "closed").exists)
else:
    wait_for((folder / "target").exists)
    metadata, their_place = pickle.loads((folder / "target").read_bytes())
    peer = agent.add_remote_agent(metadata)
    ours, theirs = (agent.get_xfer_descs([one], "DRAM") for one in (place, their_place))
    transfer("READ")
    assert block.raw == original
    block.raw = inverted
    transfer("WRITE")
    wait_for((folder / "checked").exists)
    agent.remove_remote_agent(peer)
    publish("closed", None)
print(f"verified {SIZE} bytes", flush=True)
# The wheel has its own libnl. With the system's loaded too, their destructors crash, on any machine.
os._exit(0)
