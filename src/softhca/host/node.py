"""One node's kernel side: its registered devices, and the files through which programs reach them."""

from collections import Counter
from collections.abc import Callable
from errno import ENODEV
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from softhca.host.addresses import IpAddress, RdmaPeer
from softhca.host.device_file import Caller, DeviceFile
from softhca.host.ib_mad.port import MadPort
from softhca.host.memlock import MemoryLocks
from softhca.host.network.files import NetworkFiles
from softhca.host.network.interfaces import NodeInterfaces
from softhca.host.node_files import CM_FILE, ISSM_FILES, UMAD_FILES, UVERBS_FILES, NodeFiles
from softhca.host.open_device import DeviceNode, OpenDevice
from softhca.host.process import Process
from softhca.host.protocol import ShimReply
from softhca.host.umad.issm import IssmFile
from softhca.host.umad.umad import UmadFile
from softhca.host.uverbs.file import VerbsFile
from softhca.scheduler import Scheduler, Timer
from softhca.verbs import Event
from softhca.verbs.device import Device
from softhca.verbs.errors import VerbError

if TYPE_CHECKING:  # rdma_cm is imported on first use, so that a fabric without it starts sooner.
    from softhca.host.rdma_cm.stack import RdmaCmStack


class Host:
    def __init__(
        self,
        name: str,
        interfaces: NodeInterfaces,
        root: Path,
        scheduler: Scheduler,
        explain: Callable[[str], None],
        wake: Callable[[IpAddress], RdmaPeer],
    ) -> None:
        """`wake` starts rdma_cm on the node that has a given address, so that it can answer this one."""
        self.name = name
        self.interfaces = interfaces
        self.scheduler = scheduler
        self.explain = explain
        self.files = NodeFiles(name, interfaces, root, scheduler, explain)
        self.network_files = NetworkFiles(name, interfaces, self.files.tree, self.adapter_folder)
        self.port_change_timer = Timer(scheduler, interfaces.refresh)
        self.locks = MemoryLocks()
        self.devices: dict[str, Device] = {}
        """The registered devices, by the name of their verbs file in /dev/infiniband."""
        self.device_indexes = count()
        self.device_nodes = {CM_FILE: DeviceNode(None, self.open_cm)}
        """The entries of /dev/infiniband, by name."""
        self.mad_ports: dict[Device, list[MadPort]] = {}
        self.open_devices: list[OpenDevice] = []
        self.wake = wake
        self.hides_cm_races = True
        self.cm: RdmaCmStack | None = None

    def adapter_folder(self, device: Device) -> str:
        return self.files.adapters[device].folder

    def on_port_change(self) -> None:
        """To be called after any change of a port, since not every change raises an event."""
        self.files.publish_soon()
        self.port_change_timer.start(0)

    def open(self, name: str, process: Process, reply: ShimReply) -> OpenDevice:
        """Opens an entry of /dev/infiniband for a process."""
        if name not in self.device_nodes:
            raise VerbError(ENODEV, "no such device")
        opened = OpenDevice(self.device_nodes[name], process, reply, self.explain)
        self.open_devices.append(opened)
        opened.on_release.append(partial(self.open_devices.remove, opened))
        return opened

    def open_cm(self, opener: Caller) -> DeviceFile:
        from softhca.host.rdma_cm.file import RdmaCmFile

        return RdmaCmFile(opener, self.start_cm())

    def explain_device(self, device: Device, text: str) -> None:
        self.explain(f"{device.name}: {text}")

    def start_cm(self) -> "RdmaCmStack":
        """Starts connection management, unless it runs already.

        That waits until it is needed, so that a node which uses plain verbs sends no packet of its own.
        """
        if self.cm is None:
            from softhca.host.rdma_cm.stack import RdmaCmStack

            self.cm = RdmaCmStack(
                self.name, self.interfaces, self.scheduler, self.explain, self.wake, self.hides_cm_races
            )
            for device, ports in self.mad_ports.items():
                self.cm.add_device(device, ports)
        self.cm.network.refresh()  # This tries again to join the broadcast groups, if that has failed.
        return self.cm

    def register(self, device: Device, name: str) -> None:
        """Makes a device available to programs, as a driver's `ib_register_device` does."""
        device.name = name
        device.index = next(self.device_indexes)
        self.files.add_adapter(device)
        self.add_verbs_file(device)
        numbers = range(1, device.attributes.phys_port_cnt + 1)
        self.mad_ports[device] = [self.add_mad_port(device, number) for number in numbers]
        self.interfaces.add_device(device)
        self.files.list_device(device)
        # These listeners come first, so that a program which hears of a change finds it in sysfs.
        device.listeners.insert(0, partial(self.interfaces.on_device_event, device))
        device.listeners.insert(0, lambda event, port: self.files.publish(device))
        if self.cm is not None:
            self.cm.add_device(device, self.mad_ports[device])

    def add_verbs_file(self, device: Device) -> None:
        name = self.files.add_device_file(device, UVERBS_FILES, abi_version=device.user_interface.abi_version)
        explain = partial(self.explain_device, device)
        self.device_nodes[name] = DeviceNode(
            device,
            partial(VerbsFile, device=device, locks=self.locks, interfaces=self.interfaces, explain=explain),
        )
        self.devices[name] = device

    def add_mad_port(self, device: Device, number: int) -> MadPort:
        """Starts the layer for management datagrams (MADs) on a port, and adds its device files."""
        port = MadPort(device, number, self.scheduler, f"{self.name}: {device.name}")
        explain = partial(self.explain_device, device)
        name = self.files.add_device_file(device, UMAD_FILES, port=number)
        self.device_nodes[name] = DeviceNode(device, partial(UmadFile, port=port, explain=explain))
        if device.protocol(number).has_smi:
            name = self.files.add_device_file(device, ISSM_FILES, port=number)
            self.device_nodes[name] = DeviceNode(
                device, partial(IssmFile, port=port, on_change=self.files.publish_all)
            )
        return port

    def unregister(self, device: Device) -> None:
        """Programs that have the device open get a fatal event, and lose all that they made on it."""
        device.raise_event(Event.DEVICE_FATAL)
        for opened in [one for one in self.open_devices if one.device is device]:
            opened.close()
        device.objects.destroy_abandoned(len(device.objects.abandoned))
        if self.cm is not None:
            self.cm.remove_device(device)
        device.listeners.clear()
        for port in self.mad_ports.pop(device):
            port.close()
        for name in [name for name, node in self.device_nodes.items() if node.device is device]:
            del self.device_nodes[name]
            self.devices.pop(name, None)
        self.interfaces.remove_device(device)
        self.files.remove_adapter(device)
        device.close()

    def objects_of_programs(self, device: Device) -> Counter[str]:
        """Counts a device's objects by kind, without those that the host itself is using."""
        ports = self.mad_ports[device]
        own = [resource for port in ports for qp in port.qps for resource in qp.resources()]
        own += [] if self.cm is None else self.cm.resources(device)
        return device.objects.counts - Counter(resource.KIND for resource in own)
