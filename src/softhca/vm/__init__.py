"""Guests: the vfio-user server, and what boots a stock kernel under QEMU."""
