"""An InfiniBand cluster in software."""

from softhca.api.client import Fabric, Node
from softhca.support.errors import FabricError, InternalError

__all__ = ["Fabric", "FabricError", "InternalError", "Node"]
