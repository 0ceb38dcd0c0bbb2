"""Connects the verbs objects of programs with the queues that the adapters keep for them."""

from collections.abc import Iterable, Iterator

from softhca.adapters.kinds import KINDS
from softhca.daemon.machines import Machine
from softhca.fabric.owners import QpOwner
from softhca.host.open_device import OpenDevice
from softhca.host.uverbs.file import VerbsFile
from softhca.host.uverbs.resources import FileResources
from softhca.transport.hca import Hca
from softhca.transport.qp import QueuePair
from softhca.transport.queues import CompletionQueue, ReceiveQueue
from softhca.verbs.queues import VerbsCq, VerbsSrq


def verbs_files(machine: Machine) -> Iterator[tuple[OpenDevice, FileResources]]:
    for opened in () if machine.host is None else machine.host.open_devices:
        if isinstance(opened.file, VerbsFile):
            yield opened, opened.file.resources


def engine_of_qp(machine: Machine, device: str, number: int) -> QueuePair | None:
    """The transport's side of a queue pair (QP). An InfiniHost has none in the RESET state."""
    hca = machine.adapters[device].inbox
    return hca.qps.get(number) if isinstance(hca, Hca) else None


def engine_of_cq(machine: Machine, cq: VerbsCq) -> CompletionQueue | None:
    queue = KINDS[machine.kind].queue_of(cq)
    return queue if isinstance(queue, CompletionQueue) else None


def engine_of_srq(machine: Machine, srq: VerbsSrq) -> ReceiveQueue | None:
    queue = KINDS[machine.kind].queue_of(srq)
    return queue if isinstance(queue, ReceiveQueue) else None


def find_owner(machines: Iterable[Machine], lid: int, number: int) -> QpOwner | None:
    """Finds the owner of the QP with this number, at the port that has this local identifier (LID)."""
    for machine in machines:
        for device, adapter in machine.adapters.items():
            if lid and any(port.has_lid(lid) for port in adapter.ports.values()):
                pids = (
                    opened.pid
                    for opened, file in verbs_files(machine)
                    if file.device.name == device
                    and any(one.resource.number == number for one in file.qps.entries.values())
                )
                engine = engine_of_qp(machine, device, number)
                return QpOwner(
                    machine.name, next(pids, 0), engine is not None and engine.queues.receive.is_shared
                )
    return None
