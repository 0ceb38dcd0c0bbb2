"""An InfiniBand cluster in software."""

from softhca.api.client import Fabric, Node
from softhca.api.findings import Finding
from softhca.support.errors import FabricError, InternalError

__all__ = ["Fabric", "FabricError", "Finding", "InternalError", "Node"]
