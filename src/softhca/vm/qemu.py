"""Builds QEMU's command line."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

MEBIBYTE = 1 << 20
LEAST_MEMORY = 256 * MEBIBYTE
MOST_CPUS = 255
CARRIER_SUFFIX = "-carrier"  # The socket of carrier.py has the name of the one for frames, and this.
KVM = "/dev/kvm"
EMULATED_CPU = "Nehalem"  # what today's programs need; emulating more is slower
KERNEL_ARGUMENTS = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check cryptomgr.notests"


def memory_arguments(size: int, is_shared: bool) -> list[str]:
    """A card can reach only shared memory."""
    amount = f"{-(-size // MEBIBYTE)}M"
    backend = "memory-backend-memfd,share=on" if is_shared else "memory-backend-ram"
    return ["-m", amount, "-object", f"{backend},id=ram,size={amount}", "-machine", "q35,memory-backend=ram"]


def card_arguments(sockets: Sequence[str], memory: int) -> list[str]:
    """QEMU is told to wait for each register write. Otherwise the guest would run on while the write is still
    queued, and the driver gives up if a command's interrupt takes more than 100 ms.
    """
    arguments = memory_arguments(memory, is_shared=True)
    for path in sockets:
        device = {
            "driver": "vfio-user-pci",
            "socket": {"type": "unix", "path": path},
            "x-no-posted-writes": True,
        }
        arguments += ["-device", json.dumps(device, separators=(",", ":"))]
    return arguments


def ethernet_arguments(
    sockets: Sequence[str], interfaces: Sequence[Mapping[str, object]], memory: int
) -> list[str]:
    arguments = memory_arguments(memory, is_shared=False)
    for socket, interface in zip(sockets, interfaces, strict=True):
        name, path = interface["name"], socket.replace(",", ",,")
        card = f"virtio-net-pci,id={name},mac={interface['mac']},host_mtu={interface['mtu']},romfile="
        arguments += ["-netdev", f"stream,id={name}-frames,server=off,addr.type=unix,addr.path={path}"]
        arguments += ["-device", f"{card},netdev={name}-frames"]
        arguments += ["-chardev", f"socket,id={name}-carrier,path={path}{CARRIER_SUFFIX}"]
        arguments += ["-mon", f"chardev={name}-carrier,mode=control"]
    return arguments


def is_kvm_usable() -> bool:
    """Some cloud machines have a KVM with no hardware behind it, which cannot run a stock kernel."""
    return os.access(KVM, os.R_OK | os.W_OK) and bool(
        {"vmx", "svm"} & {*Path("/proc/cpuinfo").read_text().split()}
    )


def machine_arguments(may_use_kvm: bool, cpus: int) -> list[str]:
    has_kvm = may_use_kvm and is_kvm_usable()
    accelerator = ["-accel", "kvm", "-cpu", "host"] if has_kvm else ["-accel", "tcg", "-cpu", EMULATED_CPU]
    return [*accelerator, "-smp", str(cpus), "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]


def linux_arguments(kernel: Path, initramfs: int, more: str) -> list[str]:
    arguments = ["-kernel", str(kernel), "-initrd", f"/proc/self/fd/{initramfs}"]
    arguments += ["-append", f"{KERNEL_ARGUMENTS} {more}"]
    for tag, path in (("root", "/"), ("usr", "/usr")):
        arguments += ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none,multidevs=remap"]
    return arguments


def channel_arguments(sockets: Mapping[str, int], log: int, has_terminal: bool) -> list[str]:
    arguments = ["-chardev", f"file,id=log,path=/proc/self/fd/{log},append=on", "-serial", "chardev:log"]
    arguments += ["-device", "virtio-serial-pci"]
    for name, descriptor in sockets.items():
        arguments += ["-chardev", f"socket,id={name},fd={descriptor}"]
        arguments += ["-device", f"virtserialport,chardev={name},name={name}"]
    if has_terminal:
        arguments += ["-chardev", "stdio,id=terminal,signal=off", "-device", "virtconsole,chardev=terminal"]
    return arguments
