"""A path: where a QP's packets go, in the form that their route headers need.

Inside a subnet, a packet is addressed by the local identifier (LID) of a port, in its local route header.
For multicast, for other subnets and on RoCE, it also carries a global route header (GRH), which addresses
ports by their 128-bit global identifiers (GIDs).
"""

from __future__ import annotations

from typing import Final, final

from softhca.fabric.port import Port
from softhca.transport.attributes import AddressVector
from softhca.wire.burst import Burst
from softhca.wire.headers import GRH_IP_VERSION, GRH_NEXT_IS_BTH, Grh
from softhca.wire.roce import GidType, RoceV1Grh, show_gid

NO_GRH: Final = -1


@final
class Path:
    def __init__(self, av: AddressVector) -> None:
        self.av = av
        self.dlid: int = av.dlid
        self.sl: int = av.sl
        self.source_path_bits: int = av.source_path_bits
        self.sgid_index: int = NO_GRH if av.route is None else av.route.sgid_index
        self.leaves_fabric = False  # It leads through a RoCE port's gateway to a real network.
        self.sgid = b""
        self.grh: Grh | None = None  # All packets share it, until the port's GID changes.

    def address(self, burst: Burst, port: Port) -> None:
        burst.dlid = self.dlid
        burst.sl = self.sl
        burst.slid = port.lid | port.path_bits(self.source_path_bits)
        if self.sgid_index != NO_GRH:
            if port.gids[self.sgid_index] is not self.sgid:
                self.build_grh(port.gids[self.sgid_index], port.gid_type(self.sgid_index))
            burst.grh = self.grh

    def describe(self, port: Port) -> str:
        route = self.av.route
        return f"LID {self.dlid}" if port.ethernet is None or route is None else show_gid(route.dgid)

    def leads_to_sender(self, burst: Burst) -> bool:
        """Hosts outside the fabric share the gateway's link address, so only their GIDs tell them apart."""
        if not self.leaves_fabric:
            return burst.slid == self.dlid
        return burst.grh is not None and self.av.route is not None and burst.grh.sgid == self.av.route.dgid

    def has_version_of(self, burst: Burst, port: Port) -> bool:
        """Both ends of a connection over Ethernet must use the same version of RoCE."""
        return isinstance(burst.grh, RoceV1Grh) == (port.gid_type(self.sgid_index) is GidType.ROCE_V1)

    def build_grh(self, sgid: bytes, gid_type: GidType) -> None:
        route = self.av.route
        assert route is not None
        self.sgid = sgid
        kind = RoceV1Grh if gid_type is GidType.ROCE_V1 else Grh
        self.grh = kind(
            ip_version=GRH_IP_VERSION,
            traffic_class=route.traffic_class,
            flow_label=route.flow_label,
            next_header=GRH_NEXT_IS_BTH,
            hop_limit=route.hop_limit,
            sgid=sgid,
            dgid=route.dgid,
        )
