"""The verbs objects that each process of a node has created, for `softhca status`."""

from typing import Any

from softhca.daemon.machines import Machine
from softhca.host.uverbs.file import VerbsFile
from softhca.host.uverbs.resources import FileResources
from softhca.transport.hca import Hca
from softhca.transport.opfn import Opfn
from softhca.transport.qp import QueuePair
from softhca.verbs.qp import VerbsQp
from softhca.wire.opcodes import Service


def describe_qp(qp: VerbsQp, engine: QueuePair | None) -> dict[str, Any]:
    """`engine` is the transport's side of the queue pair (QP). An InfiniHost has none in the RESET state."""
    known = {"number": qp.number, "service": qp.init.type.name, "state": "RESET", "peer": None}
    if engine is None:
        return known | {"sends": 0, "receives": 0, "opfn": None}
    if engine.service is not Service.UD and engine.dest_qpn:
        known["peer"] = {
            "lid": engine.path.dlid if engine.port.ethernet is None else 0,
            "qp": engine.dest_qpn,
        }
    words = engine.extension.peer_words if isinstance(engine.extension, Opfn) else None
    return known | {
        "state": engine.state.name,
        "sends": engine.outstanding.count(),
        "receives": engine.queues.receive.posted(),
        "opfn": None if words is None else [f"{word:#018x}" for word in words.values()],
    }


def describe_file(machine: Machine, file: FileResources, pid: int) -> dict[str, Any]:
    hca = machine.adapters[file.device.name].inbox
    engines = hca.qps if isinstance(hca, Hca) else {}
    return {
        "pid": pid,
        "device": file.device.name,
        "qps": [
            describe_qp(one.resource, engines.get(one.resource.number)) for one in file.qps.entries.values()
        ],
        "cqs": [{"entries": one.resource.entries} for one in file.cqs.entries.values()],
        "mrs": [
            {"lkey": one.resource.lkey, "length": one.resource.length} for one in file.mrs.entries.values()
        ],
    }


def describe_processes(machine: Machine) -> list[dict[str, Any]]:
    opened = () if machine.host is None else machine.host.open_devices
    return [
        describe_file(machine, one.file.resources, one.pid)
        for one in opened
        if isinstance(one.file, VerbsFile)
    ]
