"""The real folder that holds a node's /sys and /dev. The shim shows it to programs at the usual paths."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

READ_ONLY = 0o444
WRITABLE = 0o644
DEVICE_STAND_IN = stat.S_ISVTX | 0o666
NO_VALUE = b""  # shim/files.c makes reading such a file fail with EINVAL, if its name is a number.

Files = Iterator[tuple[str, object]]


class Tree:
    """Writes only what has changed, and in place, so that a reader never finds a file missing or cut short.

    A change that fails, as on a full disk, raises nothing, but waits in the backlog for `catch_up`. So the
    operation that caused the change, such as bringing a port up, is never left half done.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.texts: dict[str, str | bytes] = {}
        """What each file should hold."""
        self.existing: set[str] = set()
        self.folders: set[str] = set()
        self.backlog: dict[str, Callable[[str], None]] = {}
        """By a file's name, the function that makes it at a given path."""

    def update(self, folder: str, files: Files | Mapping[str, object]) -> None:
        """Each value becomes a line of text, unless it is bytes."""
        for name, value in files.items() if isinstance(files, Mapping) else files:
            self.write(f"{folder}/{name}", value if isinstance(value, bytes) else f"{value}\n")

    def write(self, name: str, text: str | bytes) -> None:
        if self.texts.get(name) != text:
            self.texts[name] = text
            self.change(name, partial(self.write_file, text.encode() if isinstance(text, str) else text))

    def link(self, name: str, target: str) -> None:
        """Both paths are relative to the root. The link's text is relative too, as it is in Linux."""
        above, last = os.path.split(target)
        self.change(name, partial(os.symlink, f"{os.path.relpath(f'/{above}', f'/{name}/..')}/{last}"))

    def add_device_node(self, name: str, number: int) -> None:
        self.change(f"dev/infiniband/{name}", partial(make_stand_in, number))

    def remove(self, name: str) -> None:
        def remains(known: str) -> bool:
            return not f"{known}/".startswith(f"{name}/")

        path = self.root / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        self.texts = {known: text for known, text in self.texts.items() if remains(known)}
        self.backlog = {known: make for known, make in self.backlog.items() if remains(known)}
        self.existing = {known for known in self.existing if remains(known.removeprefix(f"{self.root}/"))}
        self.folders.clear()

    def catch_up(self) -> None:
        """Raises OSError if the backlog still cannot be written."""
        for name, make in list(self.backlog.items()):
            make(self.prepare(name))
            del self.backlog[name]

    def change(self, name: str, make: Callable[[str], None]) -> None:
        self.backlog.pop(name, None)
        try:
            make(self.prepare(name))
        except OSError:
            self.backlog[name] = make

    def prepare(self, name: str) -> str:
        """Makes the folder of a file, and returns the file's full path."""
        path = f"{self.root}/{name}"
        folder = path.rpartition("/")[0]
        if folder not in self.folders:
            os.makedirs(folder, exist_ok=True)
            self.folders.add(folder)
        return path

    def write_file(self, contents: bytes, path: str) -> None:
        """Most of a node's boot is spent here, so a new file gets no system call that it does not need."""
        if is_old := path in self.existing:
            os.chmod(path, WRITABLE)
        file = os.open(path, os.O_WRONLY | os.O_CREAT, READ_ONLY)
        try:
            self.existing.add(path)
            size = os.write(file, contents)
            if is_old:
                os.ftruncate(file, size)
            os.fchmod(file, READ_ONLY)
        finally:
            os.close(file)


def make_stand_in(number: int, path: str) -> None:
    """Makes the ordinary file that stands in for a device node, since making a real one needs privileges.

    Its mode marks it, and its size is the device number. shim/status.c shows it to programs as a character
    device.
    """
    with open(path, "wb") as file:
        file.truncate(number)
        os.chmod(file.fileno(), DEVICE_STAND_IN)
