"""What a user can choose about a fabric."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from softhca.api.awkward_kinds import AWKWARD_KINDS, DEFAULT_KINDS, LACKING, AwkwardKind
from softhca.api.findings import FINDING_KINDS
from softhca.support.errors import FabricError
from softhca.trace import TOPICS

MAX_NODES = 254  # Generated nodes share one switch, which has at most this many ports.
MAX_DEVICES = 32
MAX_SLOWDOWN = 1_000_000
ADAPTERS = ("soft", "connectx", "infinihost", "infinihost-tavor")
MANAGERS = ("builtin", "opensm", "none")
LINKS = ("ib", "roce")
TRACE_TOPICS = tuple(topic.name for topic in TOPICS)
SIZE = re.compile(r"(\d{1,18}) *([kmg]?)(?:i?b)?", re.ASCII | re.IGNORECASE)
SIZE_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
OPFN_CODES, OPFN_WORDS = 16, 1 << 64
FAT_TREE = "fat-tree:"
FAT_TREE_RADIXES = {str(radix): radix for radix in range(2, 49, 2)}


def parse_size(text: str) -> int | None:
    """Returns the bytes of a size like 64K, or None if the text is not one."""
    size = SIZE.fullmatch(text.strip())
    return None if size is None else int(size[1]) * SIZE_UNITS[size[2].upper()]


def real_address(text: str) -> str:
    """Returns the address that `--listen` stands for, which may name an interface."""
    # These are imported late, so that a command without --listen starts sooner.
    from ipaddress import IPv4Address

    from softhca.host.addresses import LOCALHOST, is_outside
    from softhca.host.network.machine import interface_address

    try:
        address = IPv4Address(text)
    except ValueError:
        try:
            address = interface_address(text)
        except LookupError as error:
            raise FabricError(f"--listen is {text!r}, {error}") from None
    if address == LOCALHOST or not is_outside(address):
        which = "which" if text == str(address) else f"whose address {address}"
        raise FabricError(
            f"--listen is {text!r}, {which} names no one host to a fabric: try one like 127.0.0.2"
        )
    return str(address)


def listed_names(given: str | Sequence[str]) -> list[str]:
    return [str(name).strip().lower() for name in (given.split(",") if isinstance(given, str) else given)]


@dataclass(frozen=True, kw_only=True)
class Options:
    nodes: int = 2
    devices: int = 1
    """Adapters on each node."""
    adapter: str = "soft"
    """Kinds of adapter, separated by commas. They are assigned to the nodes in turn."""
    topology: str | None = None
    """A file, or "fat-tree:K". It takes the place of `nodes`."""
    link: str = "ib"
    listen: str | None = None
    """A real IPv4 address for the first node, where it sends and receives RoCE v2. The name of an
    interface is replaced by its address.
    """
    sm: str = "builtin"
    slowdown: float | None = None
    """Every link carries its true data rate divided by this. With None, links have no limit."""
    capture: str | None = None
    capture_at: str | None = None
    capture_headers: bool = False
    fault: str | Sequence[str] = ()
    seed: int | None = None
    memlock: str | int | None = None
    opfn: bool | str = False
    """Omni-Path feature negotiation (OPFN). True turns it on for all soft adapters. A string names the nodes
    that have it, separated by commas.
    """
    opfn_words: Sequence[int] = ()
    """More capabilities for OPFN to negotiate. The low four bits of a word are its code."""
    quiet: bool = False
    trace: bool | str | Sequence[str] = False
    """True turns on every topic of the trace. A list, or a string with commas, names some."""
    awkward: bool | str | Sequence[str] = False
    """True turns on the default kinds of awkwardness. A list, or a string with commas, names some."""
    sanitize: bool = False
    suppress: str | Sequence[str] = ()
    """The findings of `sanitize` that are to be ignored, each as "KIND" or "KIND:FUNCTION"."""

    def __post_init__(self) -> None:
        for name, highest in (("nodes", MAX_NODES), ("devices", MAX_DEVICES)):
            if not 1 <= getattr(self, name) <= highest:
                raise FabricError(f"--{name} is {getattr(self, name)}, expected 1 to {highest}")
        for kind in self.adapters:
            if kind not in ADAPTERS:
                raise FabricError(f"--adapter has {kind!r}, expected {' or '.join(ADAPTERS)}")
        if self.sm not in MANAGERS:
            raise FabricError(f"--sm is {self.sm!r}, expected {' or '.join(MANAGERS)}")
        self.check_link()
        self.check_inspection()
        self.check_awkwardness()
        self.check_suppressions()
        if self.topology is not None:
            object.__setattr__(self, "topology", os.fspath(self.topology))
            if self.nodes != Options.nodes or (
                self.topology_file is not None and self.devices != Options.devices
            ):
                raise FabricError(
                    "--topology says which nodes there are: leave out --nodes, and with a file --devices"
                )
            if self.topology_file is None and not self.fat_tree:
                highest = max(FAT_TREE_RADIXES.values())
                raise FabricError(f"--topology is {self.topology!r}, expected an even K from 2 to {highest}")

    def check_link(self) -> None:
        is_number = isinstance(self.slowdown, int | float) and not isinstance(self.slowdown, bool)
        if self.slowdown is not None and not (is_number and 1 <= self.slowdown <= MAX_SLOWDOWN):
            raise FabricError(f"--slowdown is {self.slowdown!r}, expected a number from 1 to {MAX_SLOWDOWN}")
        if self.link not in LINKS:
            raise FabricError(f"--link is {self.link!r}, expected {' or '.join(LINKS)}")
        if self.is_roce and not set(self.adapters) <= {"soft", "connectx"}:
            raise FabricError(
                "an InfiniHost is InfiniBand only: --link roce needs --adapter soft or connectx"
            )
        if self.is_roce and self.sm != Options.sm:
            raise FabricError("RoCE has no subnet manager: with --link roce, leave out --sm")
        if self.listen is not None:
            if not self.is_roce:
                raise FabricError("only RoCE crosses a real network: --listen needs --link roce")
            object.__setattr__(self, "listen", real_address(str(self.listen)))

    def check_inspection(self) -> None:
        object.__setattr__(self, "fault", (self.fault,) if isinstance(self.fault, str) else tuple(self.fault))
        if self.capture is not None:
            object.__setattr__(self, "capture", os.path.abspath(self.capture))
        elif self.capture_at is not None or self.capture_headers:
            raise FabricError("--capture-at and --capture-headers need --capture FILE")
        if self.memlock is not None and self.memlock_bytes is None:
            raise FabricError(f"--memlock is {self.memlock!r}, expected bytes, or a size like 64K, 8M or 1G")
        for topic in self.trace_topics:
            if topic not in TRACE_TOPICS:
                raise FabricError(f"--trace has {topic!r}, expected some of {', '.join(TRACE_TOPICS)}")
        if self.opfn is True and "soft" not in self.adapters:
            raise FabricError("--opfn needs soft adapters")
        for word in self.opfn_words:
            if not 0 < word < OPFN_WORDS or word % OPFN_CODES == 0:
                raise FabricError(
                    f"the OPFN word {word:#x} needs 64 bits at most, and a code in the low four"
                )

    def check_awkwardness(self) -> None:
        if isinstance(self.awkward, bool):
            return
        if not isinstance(self.awkward, Sequence):
            raise FabricError(f"awkward is {self.awkward!r}, expected True, a list, or a string with commas")
        in_use = set(self.adapters if self.topology else self.adapters[: self.nodes])
        for name in listed_names(self.awkward):
            if name not in AWKWARD_KINDS:
                raise FabricError(f"--awkward has {name!r}, expected some of {', '.join(AWKWARD_KINDS)}")
            if (lack := LACKING.get(AWKWARD_KINDS[name])) is not None and in_use <= lack.adapters:
                raise FabricError(f"--awkward={name} can do nothing here: {lack.reason}")

    def awkward_kinds(self, adapter: str | None = None) -> set[AwkwardKind]:
        """The kinds that are on, without those that this kind of adapter lacks."""
        if isinstance(self.awkward, bool):
            kinds = set(DEFAULT_KINDS if self.awkward else ())
        else:
            kinds = {AWKWARD_KINDS[name] for name in listed_names(self.awkward)}
        return kinds - {kind for kind, lack in LACKING.items() if adapter in lack.adapters}

    def check_suppressions(self) -> None:
        given = (self.suppress,) if isinstance(self.suppress, str) else tuple(self.suppress)
        object.__setattr__(self, "suppress", given)
        if given and not self.sanitize:
            raise FabricError("--suppress needs --sanitize")
        for kind, _ in self.suppressions:
            if kind not in FINDING_KINDS:
                raise FabricError(f"--suppress has {kind!r}, expected one of {', '.join(FINDING_KINDS)}")

    @property
    def suppressions(self) -> list[tuple[str, str]]:
        """The kind of each, and its pattern for functions, which may be empty."""
        parts = (str(one).partition(":") for one in self.suppress)
        return [(kind.strip().lower(), function.strip()) for kind, _, function in parts]

    @property
    def memlock_bytes(self) -> int | None:
        return None if self.memlock is None else parse_size(str(self.memlock))

    @property
    def trace_topics(self) -> Sequence[str]:
        if isinstance(self.trace, Sequence):
            return listed_names(self.trace)
        return TRACE_TOPICS if self.trace else ()

    @property
    def is_roce(self) -> bool:
        return self.link == "roce"

    @property
    def topology_file(self) -> str | None:
        return None if self.topology is None or self.topology.startswith(FAT_TREE) else self.topology

    @property
    def fat_tree(self) -> int:
        """The number of ports on each switch of the generated fat tree, or 0 if there is no fat tree."""
        is_generated = self.topology is not None and self.topology_file is None
        return FAT_TREE_RADIXES.get(str(self.topology).removeprefix(FAT_TREE), 0) if is_generated else 0

    @property
    def adapters(self) -> list[str]:
        return [kind.strip() for kind in self.adapter.split(",")]
