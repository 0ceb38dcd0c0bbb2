"""Delivers a card's interrupts to a guest, through the event descriptors (eventfds) that QEMU has passed."""

import os
from contextlib import suppress
from errno import EINVAL
from functools import partial

from softhca.adapters.pci import MsixControl, PciFunction
from softhca.loop import Loop
from softhca.verbs.pci import ConfigSpace
from softhca.vm.protocol import InterruptKind, SetFlags, SetInterrupts, VfioError

EVENTFD_NAME = "anon_inode:[eventfd]"


class Interrupts:
    """INTx is a level, but an eventfd carries only edges. So, as under Linux's VFIO, INTx is masked when it
    fires, and fires again if the line is still raised when the guest unmasks it.

    QEMU emulates the MSI-X table and its masks itself. It tells the card only which vectors have an eventfd.
    """

    def __init__(self, card: PciFunction, loop: Loop) -> None:
        self.card = card
        self.loop = loop
        self.resampler: int | None = None
        self.counts: dict[int, int] = {InterruptKind.INTX: 1, InterruptKind.MSIX: card.vectors}
        self.triggers: dict[tuple[int, int], int] = {}
        self.is_intx_masked = False
        card.on_intx = self.check_intx
        card.on_msix = lambda vector: self.signal(InterruptKind.MSIX, vector)

    def signal(self, kind: int, number: int) -> None:
        if (kind, number) in self.triggers:
            with suppress(BlockingIOError):
                os.eventfd_write(self.triggers[kind, number], 1)

    def check_intx(self) -> None:
        if self.card.intx and not self.is_intx_masked and (InterruptKind.INTX, 0) in self.triggers:
            self.is_intx_masked = True
            self.signal(InterruptKind.INTX, 0)

    def set(self, request: SetInterrupts, descriptors: list[int]) -> None:
        """Executes DEVICE_SET_IRQS, which assigns eventfds to interrupts, or masks or unmasks INTx."""
        kind, numbers = request.kind, range(request.start, request.start + request.count)
        if numbers.stop > self.counts.get(kind, 0) or len(descriptors) not in (0, len(numbers)):
            raise VfioError(
                EINVAL, f"there are no interrupts {numbers.start} to {numbers.stop - 1} of kind {kind}"
            )
        if any(os.readlink(f"/proc/self/fd/{one}") != EVENTFD_NAME for one in descriptors):
            raise VfioError(EINVAL, "an interrupt needs an eventfd")
        for descriptor in descriptors:
            os.set_blocking(descriptor, False)
        if request.flags & SetFlags.TRIGGER:
            self.close_triggers(kind, numbers or range(self.counts.get(kind, 0)))
            for number, descriptor in zip(numbers, descriptors, strict=False):
                self.triggers[kind, number] = os.dup(descriptor)
            self.update_msix()
            self.is_intx_masked &= kind != InterruptKind.INTX
        elif kind != InterruptKind.INTX:
            raise VfioError(EINVAL, "only INTx can be masked")
        elif descriptors or request.flags & SetFlags.EVENTFD:
            self.set_resampler(os.dup(descriptors[0]) if descriptors else None)
        else:
            self.is_intx_masked = not request.flags & SetFlags.UNMASK
        self.check_intx()

    def set_resampler(self, descriptor: int | None) -> None:
        """KVM unmasks INTx through this eventfd, when the guest has ended the interrupt."""
        if self.resampler is not None:
            self.loop.unwatch(self.resampler)
            os.close(self.resampler)
        self.resampler = descriptor
        if descriptor is not None:
            self.loop.watch(descriptor, partial(self.resample, descriptor))

    def resample(self, descriptor: int) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(descriptor)
        self.is_intx_masked = False
        self.check_intx()

    def update_msix(self) -> None:
        """Enables MSI-X on the card, and unmasks exactly the vectors that have an eventfd."""
        is_used = any(kind == InterruptKind.MSIX for kind, _ in self.triggers)
        self.card.write_config_field(ConfigSpace.msix_control, MsixControl.ENABLED * is_used)
        for vector in range(self.card.vectors):
            self.card.mask_vector(vector, (InterruptKind.MSIX, vector) not in self.triggers)

    def close_triggers(self, kind: int, numbers: range) -> None:
        for number in numbers:
            if (kind, number) in self.triggers:
                os.close(self.triggers.pop((kind, number)))

    def close(self) -> None:
        self.set_resampler(None)
        for kind, count in self.counts.items():
            self.close_triggers(kind, range(count))
        self.update_msix()
