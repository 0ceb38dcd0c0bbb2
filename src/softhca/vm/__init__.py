"""Guests: a stock Linux kernel under QEMU, which drives the InfiniHost with its own mthca driver.

QEMU has no model of this card. It uses vfio-user instead, a protocol by which a PCI device can live in
another process. QEMU connects to a Unix socket of the daemon, and sends a message for each access of the
guest to the card's configuration space or registers. The other two things that a card does need no messages.
For direct memory access (DMA), QEMU passes a file descriptor of the guest's RAM, which the daemon maps. For
interrupts, it passes event descriptors (eventfds), which the daemon writes to.

server.py, device.py, memory.py and interrupts.py are the daemon's side of the protocol, and protocol.py has
its messages.

On RoCE, a guest has QEMU's own Ethernet card instead, and runs Linux's Soft-RoCE on it. netdev.py exchanges
its frames with QEMU, nic.py puts them on the fabric, and carrier.py reports the state of its cable.

The other modules find QEMU and a kernel, and boot the guest.
"""
