"""Packs the initramfs, the archive from which the guest's kernel starts. It holds busybox, the command to
run, and the kernel modules for the host's files and for the fabric.
"""

import lzma
import os
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from softhca.vm.programs import Kernel

HOST_FILE_MODULES = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"]
VERBS_MODULES = ["ib_uverbs", "ib_umad", "rdma_ucm"]
# The card's driver comes last, so that init.sh can name the card before its link is up.
INFINIBAND_MODULES = ["ib_ipoib", "ib_mthca"]
ROCE_MODULES = ["virtio_net", "crc32_generic", "rdma_rxe"]
EXECUTABLE = stat.S_IFREG | 0o755
CPIO_ALIGNMENT = 4
CPIO_MAGIC = "070701"


@dataclass(frozen=True)
class Job:
    """The command that a guest is to run, and its surroundings."""

    node: str
    addresses: Sequence[str]
    """On RoCE there is one for each Ethernet interface, and otherwise only that of ib0."""
    is_roce: bool
    command: Sequence[str]
    folder: str
    environment: Mapping[str, str]
    is_managed: bool
    """Whether a subnet manager runs, so that it is worth waiting for the port."""
    terminal: os.terminal_size | None


def describe(job: Job, kernel: Kernel) -> str:
    """The job as shell code, which init.sh and run.sh read."""
    settings = {
        "node": job.node,
        "addresses": " ".join(job.addresses),
        "is_roce": "yes" if job.is_roce else "",
        "program": job.command[0],
        "search_path": job.environment["PATH"],
        "folder": job.folder,
        "modules": str(kernel.modules),
        "is_managed": "yes" if job.is_managed else "",
        "terminal": "" if job.terminal is None else f"rows {job.terminal.lines} cols {job.terminal.columns}",
    }
    variables = [f"{name}={value}" for name, value in job.environment.items()]
    words = [*variables, "/bin/sh", "-c", 'exec "$@"', "softhca", *job.command]
    lines = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    return "\n".join([*lines, shlex.join(["set", "--", *words]), ""])


def cpio(files: Mapping[str, bytes]) -> Iterator[bytes]:
    """Writes an archive in cpio's "newc" format, which is what Linux expects of an initramfs."""
    for inode, (name, data) in enumerate({**files, "TRAILER!!!": b""}.items(), start=1):
        # Inode, mode, uid, gid, links, time, size, four device numbers, the name's size, and a checksum.
        fields = (inode, EXECUTABLE, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (f"{CPIO_MAGIC}{''.join(f'{field:08x}' for field in fields)}{name}\0".encode(), data):
            yield part + bytes(-len(part) % CPIO_ALIGNMENT)


def module_tree(kernel: Kernel, names: list[str]) -> dict[str, bytes]:
    """The files of these modules and of those that they need, with an index and the order of loading.

    On an emulated processor, it would take seconds to read the kernel's own index and to decompress them.
    """
    files = {}
    for path in kernel.module_files(names):
        name, data = path.name.removesuffix(".xz"), path.read_bytes()
        files[name] = data if name == path.name else lzma.decompress(data)
    index = "".join(f"{name}:\n" for name in files)
    order = " ".join(name.partition(".")[0] for name in files)
    return files | {"modules.dep": index.encode(), "modules.order": order.encode()}


def pack(job: Job, kernel: Kernel, busybox: Path) -> bytes:
    drivers = ROCE_MODULES if job.is_roce else INFINIBAND_MODULES
    files = module_tree(kernel, HOST_FILE_MODULES + VERBS_MODULES + drivers)
    files |= {"busybox": busybox.read_bytes(), "job": os.fsencode(describe(job, kernel))}
    files |= {name: Path(__file__).with_name(f"{name}.sh").read_bytes() for name in ("init", "run")}
    return b"".join(cpio(files))
