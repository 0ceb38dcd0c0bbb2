"""What a sender chooses of a global route header (GRH), which addresses a packet by GID (IBA 8.3)."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GlobalRoute:
    dgid: bytes
    sgid_index: int = 0
    flow_label: int = 0
    hop_limit: int = 0
    traffic_class: int = 0
