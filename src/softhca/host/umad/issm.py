"""The issm device, by which a program declares that it is a subnet manager (SM).

While the program holds the device open, the port's capability mask has the bit IsSM. Other managers look for
that bit, and then agree among themselves which of them is the master.
"""

from collections.abc import Callable
from errno import EAGAIN

from softhca.host.device_file import Caller
from softhca.host.ib_mad.port import MadPort
from softhca.host.stream import StreamFile
from softhca.verbs.errors import VerbError
from softhca.wire.mad import PortCapability


class IssmFile(StreamFile):
    def __init__(self, opener: Caller, port: MadPort, on_change: Callable[[], None]) -> None:
        if port.has_manager:
            raise VerbError(EAGAIN, "the port has a subnet manager already")
        super().__init__(opener)
        self.port = port
        self.on_change = on_change
        port.has_manager = True
        port.device.modify_port(port.number, set_flags=PortCapability.IS_SM.value)
        on_change()

    def close(self) -> None:
        super().close()
        self.port.has_manager = False
        self.port.device.modify_port(self.port.number, clear_flags=PortCapability.IS_SM.value)
        self.on_change()
