"""What a user can choose about a fabric."""

from dataclasses import dataclass

MAX_NODES = 254  # generated nodes share one switch
MAX_DEVICES = 32
ADAPTERS = ("soft", "infinihost", "infinihost-tavor")


class FabricError(Exception):
    """softhca itself cannot do what was asked. The text is one line that names the cause."""


@dataclass(frozen=True, kw_only=True)
class Options:
    nodes: int = 2
    devices: int = 1
    """Adapters on each node."""
    adapter: str = "soft"
    """Kinds of adapter, separated by commas. They are dealt out to the nodes in turn."""
    quiet: bool = False
    trace: bool = False

    def __post_init__(self) -> None:
        for name, highest in (("nodes", MAX_NODES), ("devices", MAX_DEVICES)):
            if not 1 <= getattr(self, name) <= highest:
                raise FabricError(f"--{name} is {getattr(self, name)}, expected 1 to {highest}")
        for kind in self.adapters:
            if kind not in ADAPTERS:
                raise FabricError(f"--adapter has {kind!r}, expected {' or '.join(ADAPTERS)}")

    @property
    def adapters(self) -> list[str]:
        return [kind.strip() for kind in self.adapter.split(",")]
