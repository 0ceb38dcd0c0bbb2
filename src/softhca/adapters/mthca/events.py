"""The driver's event queue (EQ) and its interrupt handler.

The card writes each event into an EQ and raises an interrupt. The handler reads the new entries, tells the
card how far it has read, and arms the EQ again so that the next event interrupts too. In mem-free mode the
driver uses an MSI-X interrupt, which belongs to one EQ. In Tavor mode it uses the shared INTx line, and reads
the event cause register (ECR) to learn which EQ has fired.
"""

from collections.abc import Callable

from softhca.adapters.infinihost.formats import registers
from softhca.adapters.infinihost.formats.commands import NO_OUTPUT, ArbelFirmware, HcrOpcode
from softhca.adapters.infinihost.formats.contexts import EqContext, EqState
from softhca.adapters.infinihost.formats.entries import INDEX_MASK, Eqe, EventType, QueueEqe
from softhca.adapters.infinihost.formats.registers import (
    CONTROL_BAR,
    EQ_DOORBELL,
    LOW_WORD,
    EqCommand,
    EqDoorbell,
)
from softhca.adapters.mthca.hardware import Hardware
from softhca.adapters.mthca.memory import QueueBuffer, RegionAllocator
from softhca.adapters.mthca.uar import Uar
from softhca.adapters.pci import MsixControl, MsixEntry
from softhca.scheduler import Scheduler, Task
from softhca.verbs.pci import ConfigSpace

LOG_ENTRIES = 12
ENTRIES = 1 << LOG_ENTRIES
ASYNC_EVENTS = sum(1 << kind for kind in EventType if kind not in (EventType.COMPLETION, EventType.COMMAND))


class MthcaEq(Task):
    """One queue takes all events. An interrupt only schedules this task, because the card may raise it in the
    middle of a command, when the handler must not give another.
    """

    def __init__(
        self,
        regions: RegionAllocator,
        pd: int,
        uar: Uar,
        scheduler: Scheduler,
        handle: Callable[[QueueEqe], None],
    ) -> None:
        super().__init__()
        hardware: Hardware = regions.hardware
        self.hardware, self.uar, self.scheduler, self.handle = hardware, uar, scheduler, handle
        self.number = hardware.limits.num_rsvd_eqs
        self.consumer = 0
        self.buffer = QueueBuffer(regions, pd, ENTRIES * Eqe.SIZE)
        self.buffer.memory.write(0, bytes(Eqe(hardware_owns=1)) * ENTRIES)
        context = EqContext(
            is_translated=1, state=EqState.ARMED, log_size=LOG_ENTRIES, lkey=self.buffer.entry.key
        )
        if hardware.is_memfree:
            context.is_arbel, context.arbel_pd, context.interrupt = 1, pd, registers.FIRST_MSIX_INTERRUPT
            hardware.pci.write(CONTROL_BAR, hardware.config.msix_table, bytes(MsixEntry()))
            hardware.pci.write_config_field(ConfigSpace.msix_control, MsixControl.ENABLED)
        else:
            context.uar, context.tavor_pd, context.interrupt = uar.index, pd, hardware.adapter_info.inta_pin
        hardware.pci.on_intx = lambda: scheduler.soon(self)
        hardware.pci.on_msix = lambda vector: scheduler.soon(self)
        hardware.memory.acquire(hardware.tables.eqs.base, hardware.tables.eqs.size)
        hardware.commands.run(HcrOpcode.SW2HW_EQ, self.number, context)
        hardware.commands.run(HcrOpcode.MAP_EQ, self.number, ASYNC_EVENTS)

    def free(self) -> None:
        self.scheduler.forget((self,))
        self.hardware.commands.run(HcrOpcode.HW2SW_EQ, self.number, op_modifier=NO_OUTPUT)
        self.buffer.free()

    def run(self) -> None:
        hardware, firmware = self.hardware, self.hardware.firmware
        if isinstance(firmware, ArbelFirmware):
            self.poll()
            hardware.write_register(firmware.eq_set_ci + self.number * registers.EQ_CI_STRIDE, self.consumer)
            hardware.write_register(firmware.eq_arm + LOW_WORD, 1 << self.number)
            return
        hardware.write_register(registers.CLEAR_INTERRUPT + LOW_WORD, 1 << hardware.adapter_info.inta_pin)
        causes = hardware.read_register(registers.ECR + LOW_WORD)
        hardware.write_register(registers.ECR_CLEAR + LOW_WORD, causes)
        if causes >> self.number & 1:
            self.poll()
            self.ring(EqCommand.SET_CI, self.consumer % ENTRIES)
            self.ring(EqCommand.ARM, 0)

    def ring(self, command: EqCommand, parameter: int) -> None:
        self.uar.ring(EQ_DOORBELL, EqDoorbell(command=command, eqn=self.number, parameter=parameter))

    def poll(self) -> None:
        for _ in range(ENTRIES):
            slot = QueueEqe.at(self.buffer.memory, self.consumer % ENTRIES * Eqe.SIZE)
            if slot.hardware_owns:
                return
            entry = QueueEqe.parse(bytes(slot))
            slot.hardware_owns, self.consumer = 1, (self.consumer + 1) & INDEX_MASK
            if entry.kind == EventType.COMPLETION and not self.hardware.is_memfree:
                self.ring(EqCommand.DISARM_CQ, entry.number)
            self.handle(entry)
