"""Names the places in a program's code from which it has made a call.

The shim gives return addresses. While the process lives, each is turned into a module and an offset in it.
Only a finding needs more, and then the stock symbolizer reads the module's debug information.
"""

import os
import re
import shutil
import subprocess
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import dropwhile, takewhile
from operator import attrgetter
from typing import NamedTuple

from softhca.api.findings import Frame
from softhca.host.memory.access import ProcessMemory
from softhca.native import Buffer
from softhca.sanitizer.notes import Note

SYMBOLIZERS = ("llvm-addr2line", "addr2line")
SYMBOL_LISTERS = ("readelf", "llvm-readelf")
TOOL_TIMEOUT = 20
KNOWN_STACKS = 4096
ELF_TYPE_OFFSET, ELF_TYPE_SIZE = 16, 2
FIXED_EXECUTABLE = 2  # This is ET_EXEC. The debug information of any other module counts from its start.
MAPPED_FILE = re.compile(rb"^(\w+)-(\w+) (\S+) (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
FUNCTION_SYMBOL = re.compile(r"^ *\d+: ([0-9a-f]+) +(\w+) I?FUNC ", re.MULTILINE)
SOURCE_LINE = re.compile(r"(?!\?\?:)(.+):([1-9]\d*)(?: \(discriminator \d+\))?")
# A finding is about the program, so it leaves out the layers between the program's call and the shim.
SYSTEM_MODULE = re.compile(
    r"lib(softhca_shim|c|pthread|stdc\+\+|c\+\+(abi)?|[at]san|ibverbs|rdmacm|mlx5|rxe|mthca)[-.]"
)
# These come from the libraries' headers, so they are compiled into the program. We know them by their names,
# since addr2line 2.40 can give the name of the wrong file for them.
INLINE_VERB = re.compile(
    r"_*ibv_(post_(send|recv|srq_recv)|wr_complete|reg_mr(_iova)?)"
    r"|rdma_(post_(recvv?|sendv?|readv?|writev?|ud_send)|reg_(msgs|read|write)|dereg_mr)"
)


class CodeAddress(NamedTuple):
    module: str
    offset: int


Stack = tuple[CodeAddress, ...]


class Module(NamedTuple):
    """The code of a program or library. An address in it is `bias` more than its debug information says."""

    start: int
    end: int
    bias: int
    path: str


class StackReader:
    """Reads the stacks of one process."""

    def __init__(self, memory: ProcessMemory) -> None:
        self.memory = memory
        self.loads = 0
        self.modules: list[Module] = []
        self.find_places = lru_cache(KNOWN_STACKS)(self.find_new_places)

    def read(self, note: Note) -> Stack:
        if note.loads != self.loads:
            self.loads = note.loads
            self.find_places.cache_clear()
            with suppress(OSError):
                self.modules = list(self.list_modules())
        return self.find_places(note.frames)

    def list_modules(self) -> Iterator[Module]:
        starts: dict[bytes, int] = {}
        for start, end, permissions, offset, path in MAPPED_FILE.findall(
            self.memory.mappings.path().read_bytes()
        ):
            if not int(offset, 16):
                starts[path] = int(start, 16)
            if b"x" in permissions and path in starts:
                yield Module(int(start, 16), int(end, 16), self.load_bias(starts[path]), os.fsdecode(path))

    def find_new_places(self, frames: bytes) -> Stack:
        """A return address follows its call, and may belong to the next line, so we take the byte before."""
        places = []
        for address in takewhile(bool, array("Q", frames)):
            index = bisect_right(self.modules, address, key=attrgetter("start"))
            if index and address < (module := self.modules[index - 1]).end:
                places.append(CodeAddress(module.path, address - 1 - module.bias))
        return tuple(places)

    def load_bias(self, base: int) -> int:
        kind = Buffer(ELF_TYPE_SIZE)
        self.memory.space.copy(kind, base + ELF_TYPE_OFFSET, False)
        return 0 if array("H", kind.read(0, ELF_TYPE_SIZE))[0] == FIXED_EXECUTABLE else base


def is_system_module(module: str) -> bool:
    return SYSTEM_MODULE.match(os.path.basename(module)) is not None


def is_inline_verb(frame: Frame) -> bool:
    return INLINE_VERB.fullmatch((frame.function or "").partition("(")[0]) is not None


def parse_symbols(module: str, output: str) -> dict[CodeAddress, list[Frame]]:
    """The symbolizer prints each offset, and then two lines for each function that is inlined there."""
    found: dict[CodeAddress, list[Frame]] = {}
    for offset, text in re.findall(r"^(0x[0-9a-f]+)\n((?:(?!0x).*\n)*)", output, re.MULTILINE):
        place, lines = CodeAddress(module, int(offset, 16)), text.splitlines()
        for function, position in zip(lines[::2], lines[1::2], strict=False):
            source = SOURCE_LINE.fullmatch(position)
            file, line = (None, None) if source is None else (source[1], int(source[2]))
            found.setdefault(place, []).append(
                Frame(None if function == "??" else function, file, line, *place)
            )
    return found


def run_tool(names: Iterable[str], *arguments: str) -> str:
    """The output of the first of these programs that is installed. It is empty if none can run."""
    if program := next(filter(None, map(shutil.which, names)), None):
        with suppress(OSError, subprocess.TimeoutExpired):
            result = subprocess.run(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TOOL_TIMEOUT,
                env=os.environ | {"DEBUGINFOD_URLS": ""},  # It would otherwise ask servers for symbols.
                check=False,
            )
            return os.fsdecode(result.stdout)
    return ""


def look_up(module: str, places: list[CodeAddress]) -> dict[CodeAddress, list[Frame]]:
    """In a stripped module the symbolizer names the nearest exported function, even if that has ended."""
    offsets = (hex(one.offset) for one in places)
    found = parse_symbols(module, run_tool(SYMBOLIZERS, "-a", "-f", "-i", "-C", "-e", module, *offsets))
    if doubtful := [frames[0] for frames in found.values() if frames[0].file is None]:
        listed = FUNCTION_SYMBOL.findall(run_tool(SYMBOL_LISTERS, "-s", "-W", module))
        functions = [(int(start, 16), int(size, 0)) for start, size in listed]
        for frame in doubtful:
            if not any(start <= frame.offset < start + size for start, size in functions):
                del found[CodeAddress(module, frame.offset)]
    return found


@lru_cache(KNOWN_STACKS)
def symbolize(stack: Stack) -> tuple[Frame, ...]:
    """The program's own frames, from its call out to `main`. This may take seconds."""
    own = [place for place in stack if not is_system_module(place.module)]
    known: dict[CodeAddress, list[Frame]] = {}
    for module in {place.module for place in own}:
        known |= look_up(module, [place for place in own if place.module == module])
    frames = (frame for place in own for frame in known.get(place, [Frame(None, None, None, *place)]))
    return tuple(frame for frame in dropwhile(is_inline_verb, frames) if frame.function != "_start")
