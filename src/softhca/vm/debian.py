"""Unpacks Debian's QEMU and kernel into the user's cache. apt checks their signatures, and needs no root."""

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from softhca.support.errors import FabricError
from softhca.support.shortages import cause_of
from softhca.support.text import describe_exit, last_line

SUITE = "trixie"
BACKPORTS = f"{SUITE}-backports"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
LIBRARIES = "usr/lib/x86_64-linux-gnu"
LOADER = f"{LIBRARIES}/ld-linux-x86-64.so.2"
# QEMU takes a folder of this name, beside the program that was started, as the root of its own paths.
BUNDLE = f"{LIBRARIES}/qemu-bundle"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "softhca" / SUITE


def launcher(root: Path, program: str) -> list[str]:
    """Runs a fetched program with the fetched C library, as this machine's own may be too old for it."""
    return [str(root / LOADER), "--library-path", str(root / LIBRARIES), str(root / program)]


def output(*command: str | Path, cwd: Path | None = None) -> str:
    """Runs a program and returns its output. If it fails, the error quotes its last line on stderr."""
    name = Path(command[0]).name
    try:
        result = subprocess.run(
            command, cwd=cwd, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise FabricError(f"cannot run {name}: {cause_of(error)}") from None
    if result.returncode:
        reason = last_line(result.stderr) or "it gave no reason"
        raise FabricError(f"{name} ended with {describe_exit(result.returncode)}: {reason}")
    return result.stdout


def find_mirror() -> str:
    known = shutil.which("apt-get") and KEYRING.exists() and output("apt-get", "update", "--print-uris")
    found = re.search(r"^'(\S+/debian)/dists/", known or "", re.MULTILINE)
    if found is None:
        raise FabricError(
            "--fetch needs apt with a Debian mirror and keyring: use --qemu and --kernel instead"
        )
    return found[1]


def download(work: Path) -> list[Path]:
    mirror = find_mirror()
    (work / "sources.list").write_text(
        "".join(
            f"deb [arch=amd64 signed-by={KEYRING}] {mirror} {suite} main\n" for suite in (SUITE, BACKPORTS)
        )
    )
    (work / "status").touch()
    for folder in ("lists/partial", "archives/partial", "none"):
        (work / folder).mkdir(parents=True)
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": work / "none",
        "Dir::Etc::PreferencesParts": work / "none",
        "Dir::State": work,
        "Dir::State::Status": work / "status",
        "Dir::Cache": work,
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "Acquire::Languages": "none",
        "APT::Install-Recommends": "false",
        "Debug::NoLocking": "true",
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    output("apt-get", *options, "--error-on=any", "update")
    output("apt-get", *options, "-y", "-d", "-t", BACKPORTS, "install", "qemu-system-x86", "kmod")
    kernel = re.findall(
        r"Depends: (linux-image-\S+)", output("apt-cache", *options, "depends", "linux-image-amd64")
    )
    output("apt-get", *options, "download", *kernel, "busybox-static", cwd=work / "archives")
    return sorted(work.glob("archives/*.deb"))


def isolate_qemu(root: Path) -> None:
    """Keeps QEMU within the cache. Otherwise it loads each module that was not fetched from the machine's own
    QEMU, and aborts.
    """
    if not (root / BUNDLE).is_symlink():
        (root / BUNDLE).symlink_to(os.path.relpath(root, root / LIBRARIES))


def fetch(report: Callable[[str], None]) -> None:
    """Unpacks into a temporary folder and renames that, so that the cache is complete if it exists."""
    target = cache_folder()
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            isolate_qemu(target)  # An existing cache may lack the link.
            return
        with tempfile.TemporaryDirectory(dir=target.parent) as name:
            work, root = Path(name), Path(name) / "root"
            report(f"fetching QEMU and a kernel from Debian {SUITE} into {target}")
            for package in download(work):
                output("dpkg-deb", "-x", package, root)
            (root / "lib").symlink_to("usr/lib")
            for modules in root.glob("lib/modules/*"):
                output(*launcher(root, "usr/sbin/depmod"), "-b", root, modules.name)
            isolate_qemu(root)
            root.rename(target)
