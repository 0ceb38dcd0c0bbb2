"""An InfiniBand cluster in software."""

from softhca.client import Fabric, Node
from softhca.options import FabricError, InternalError

__all__ = ["Fabric", "FabricError", "InternalError", "Node"]
