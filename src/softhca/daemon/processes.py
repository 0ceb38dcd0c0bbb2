"""The verbs objects that each process of a node has created, for `softhca status`."""

from typing import Any

from softhca.daemon.machines import Machine
from softhca.daemon.objects import engine_of_cq, engine_of_qp, engine_of_srq, verbs_files
from softhca.host.uverbs.resources import FileResources, UserObject
from softhca.transport.opfn import Opfn
from softhca.transport.queues import Arming
from softhca.verbs.qp import VerbsQp
from softhca.verbs.queues import VerbsCq, VerbsSrq
from softhca.wire.opcodes import Service


def receives_in(machine: Machine, srq: VerbsSrq) -> int:
    queue = engine_of_srq(machine, srq)
    return 0 if queue is None else queue.posted()


def describe_qp(machine: Machine, qp: VerbsQp, handles: dict[object, int]) -> dict[str, Any]:
    init, engine = qp.init, engine_of_qp(machine, qp.device.name, qp.number)
    known = {"number": qp.number, "service": init.type.name, "state": "RESET", "peer": None}
    known |= {name: handles.get(getattr(init, name)) for name in ("send_cq", "recv_cq", "srq")}
    if engine is None:
        receives = 0 if init.srq is None else receives_in(machine, init.srq)
        return known | {"sends": 0, "receives": receives, "dropped": 0, "opfn": None}
    if engine.service is not Service.UD and engine.dest_qpn:
        known["peer"] = {
            "lid": engine.path.dlid if engine.port.ethernet is None else 0,
            "qp": engine.dest_qpn,
        }
    words = engine.extension.peer_words if isinstance(engine.extension, Opfn) else None
    # A receive that the QP has taken and not completed, as for a message that was cut short, is still posted.
    is_holding = engine.responder.receiver.wqe is not None
    return known | {
        "state": engine.state.name,
        "sends": engine.outstanding.count(),
        "receives": engine.queues.receive.posted() + is_holding,
        "dropped": 0 if engine.drops is None else engine.drops.count,
        "opfn": None if words is None else [f"{word:#018x}" for word in words.values()],
    }


def describe_cq(machine: Machine, entry: UserObject[VerbsCq]) -> dict[str, Any]:
    queue = engine_of_cq(machine, entry.resource)
    unpolled = None if queue is None else queue.inspect()
    arming = Arming.DISARMED if queue is None else queue.arming
    return {
        "handle": entry.handle,
        "entries": entry.resource.entries,
        "unpolled": unpolled,
        "armed": arming is not Arming.DISARMED,
        "solicited_only": arming is Arming.SOLICITED,
    }


def describe_file(machine: Machine, file: FileResources, pid: int) -> dict[str, Any]:
    handles = {one.resource: one.handle for one in file.everything.values()}
    return {
        "pid": pid,
        "device": file.device.name,
        "qps": [describe_qp(machine, one.resource, handles) for one in file.qps.entries.values()],
        "cqs": [describe_cq(machine, one) for one in file.cqs.entries.values()],
        "srqs": [
            {"handle": one.handle, "receives": receives_in(machine, one.resource)}
            for one in file.srqs.entries.values()
        ],
        "mrs": [
            {"lkey": one.resource.lkey, "length": one.resource.length} for one in file.mrs.entries.values()
        ],
    }


def describe_processes(machine: Machine) -> list[dict[str, Any]]:
    return [describe_file(machine, file, opened.pid) for opened, file in verbs_files(machine)]
