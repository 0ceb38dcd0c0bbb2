"""Finds what a guest needs: QEMU, a kernel with its modules, and busybox."""

import os
import platform
import shutil
import struct
from pathlib import Path

from softhca.support.errors import FabricError
from softhca.vm.debian import LIBRARIES, cache_folder, launcher, output

QEMU = "qemu-system-x86_64"
FETCH_HINT = "`softhca vm --fetch` gets one"
# A bzImage's header: its signature, and where its version is, counted from the end of the boot sector.
SETUP_HEADER = struct.Struct("<514x4s8xH")
BOOT_SECTOR = 512
HEADER_LIMIT = 1 << 16


def find_qemu(choice: str | None) -> list[str]:
    root = cache_folder()
    if choice is None and root.exists():
        data = ["-L", f"{root}/usr/share/qemu", "-L", f"{root}/usr/share/seabios"]
        modules = f"QEMU_MODULE_DIR={root / LIBRARIES}/qemu"
        return ["env", modules, *launcher(root, f"usr/bin/{QEMU}"), *data]
    program = shutil.which(choice or QEMU)
    if program is None:
        raise FabricError(f"there is no program {choice or QEMU!r}: {FETCH_HINT}")
    if "vfio-user-pci" not in output(program, "-device", "help"):
        raise FabricError(
            f"{program!r} has no vfio-user-pci device, as QEMU 10.1.1 and later do: {FETCH_HINT}"
        )
    return [os.path.abspath(program)]


def find_busybox() -> Path:
    path = cache_folder() / "usr/bin/busybox"
    if not path.exists() and (path := Path(shutil.which("busybox") or "")) == Path():
        raise FabricError(f"a guest needs a static busybox: {FETCH_HINT}")
    return path


class Kernel:
    """A kernel image and its modules. For ROOT/boot/IMAGE they are in ROOT/lib/modules, or else in
    /lib/modules.
    """

    def __init__(self, choice: Path | None) -> None:
        own = Path(f"/boot/vmlinuz-{platform.release()}")
        self.image = (choice or next(cache_folder().glob("boot/vmlinuz-*"), own)).resolve()
        try:
            with open(self.image, "rb") as file:
                head = file.read(HEADER_LIMIT).ljust(HEADER_LIMIT, b"\0")
        except OSError as error:
            raise FabricError(
                f"cannot read the kernel {str(self.image)!r}: {error.strerror}; {FETCH_HINT}"
            ) from None
        signature, version_at = SETUP_HEADER.unpack_from(head)
        if signature != b"HdrS":
            raise FabricError(f"{str(self.image)!r} is no x86 Linux kernel")
        self.release = head[BOOT_SECTOR + version_at :].partition(b" ")[0].decode(errors="replace")
        places = (root / "lib/modules" / self.release for root in (self.image.parent.parent, Path("/")))
        modules = next((place for place in places if (place / "modules.dep").exists()), None)
        if modules is None:
            raise FabricError(f"found no lib/modules/{self.release}/modules.dep for {str(self.image)!r}")
        self.modules = modules.resolve()

    def module_files(self, names: list[str]) -> list[Path]:
        """The files of these modules, each after those that it needs. A name that has no file is taken to be
        built into the kernel.
        """
        lines = (
            line.replace(":", "").split() for line in (self.modules / "modules.dep").read_text().splitlines()
        )
        needs = {Path(files[0]).name.partition(".")[0].replace("-", "_"): files for files in lines}
        files = dict.fromkeys(file for name in names for file in reversed(needs.get(name, [])))
        return [self.modules / file for file in files]
