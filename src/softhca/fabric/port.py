"""A port: one end of a link, with the addresses and tables that the subnet manager gives it (IBA chapter 7).

A port is made with a globally unique identifier (GUID), as an Ethernet port is made with a MAC address. But
packets are addressed by a 16-bit local identifier (LID), which the subnet manager assigns. With a LID mask
control (LMC) of n, a port has 2 ** n consecutive LIDs. A global identifier (GID) is the subnet's prefix
followed by a GUID.

Partitions divide a subnet, as VLANs do. A port's table of partition keys (P_Keys) says which it is in.
A link has several virtual lanes (VLs), each with its own buffers. A packet names a service level (SL), which
each port maps to a VL.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from softhca.fabric.capacity.arbiter import EMPTY_TABLE, EQUAL_WEIGHTS
from softhca.fabric.counters import Counters, DataByLevel, HwCounters, Loss, count_loss
from softhca.fabric.egress import Egress
from softhca.fabric.ethernet import Ethernet
from softhca.fabric.port_states import PhysicalState, PortState
from softhca.fabric.rates import Speed
from softhca.native import U64
from softhca.wire.burst import Burst
from softhca.wire.headers import (
    DEFAULT_GID_PREFIX,
    DEFAULT_PKEY,
    GID_SIZE,
    GUID_SIZE,
    MANAGEMENT_VL,
    NO_LIFETIME,
    PKEY_FULL_MEMBER,
    PKEY_PARTITION,
    Grh,
)
from softhca.wire.mad import Trap
from softhca.wire.roce import GidType, RoceV1Grh

if TYPE_CHECKING:  # A port belongs to a node and to a link, and both of those have ports.
    from softhca.fabric.link import Link
    from softhca.fabric.node import FabricNode

MAX_MTU: Final = 4096
# These are codes of PortInfo, which is the attribute through which a subnet manager reads and sets a port.
ONE_DATA_VL: Final = 1
FOUR_DATA_VLS: Final = 3
EIGHT_DATA_VLS: Final = 4
EVERY_RATE: Final = 0xFFFF
NO_GID: Final[bytes] = bytes(GID_SIZE)


def pkeys_match(one: int, other: int) -> bool:
    """Two ends may talk if they are in the same partition, and at least one is a full member (IBA 10.9.3)."""
    partition = one & PKEY_PARTITION
    return partition != 0 and partition == other & PKEY_PARTITION and (one | other) & PKEY_FULL_MEMBER != 0


@final
class Port:
    def __init__(self, node: FabricNode, number: int, guid: int) -> None:
        self.node = node
        self.number = number
        self.link: Link | None = None
        self.egress = Egress(self)
        self.ethernet: Ethernet | None = None  # Only a RoCE port has one.
        # On Ethernet, the GID table has each address once for each of these. Its length may differ there.
        self.roce_versions: tuple[GidType, ...] = (GidType.ROCE_V2,)
        self.roce_gid_count = 0
        self.state = PortState.DOWN
        self.lid = 0
        self.lmc = 0
        self.sm_lid = 0
        self.sm_sl = 0
        self.subnet_timeout = 0
        self.capabilities = 0
        self.vl_cap: int = ONE_DATA_VL
        self.mtu_cap: int = MAX_MTU
        self.mtu: int = MAX_MTU
        self.top_speed = Speed.EDR
        self.is_powered = True
        self.pkeys: list[int] = [DEFAULT_PKEY]
        self.enforces_inbound = False  # Only the ports of a switch have this and the next. See switch.py.
        self.enforces_outbound = False
        self.gids: list[bytes] = [DEFAULT_GID_PREFIX + guid.to_bytes(GUID_SIZE)]
        self.counters = Counters()
        self.xmit_by_level = DataByLevel()
        self.rcv_by_level = DataByLevel()
        self.hw_counters = HwCounters()
        self.is_disabled = False
        self.widths_enabled: int = EVERY_RATE
        self.speeds_enabled: int = EVERY_RATE
        self.m_key: U64 = 0  # A subnet manager must know this management key to change the port.
        self.m_key_protection = 0
        self.m_key_lease = 0
        # There is one table for each port that a packet can come in through. An adapter has only table 0.
        self.sl_to_vl: dict[int, bytes] = {}
        self.drops_levels = False  # One of those tables maps a service level to VL15.
        self.operational_vls = 0  # Until a manager sets this code, all lanes that both ends have are in use.
        self.low_priority: bytes = EQUAL_WEIGHTS  # capacity/arbiter.py explains these three.
        self.high_priority: bytes = EMPTY_TABLE
        self.vl_high_limit = 0
        self.head_of_queue_life: int = NO_LIFETIME  # Only the ports of a switch keep to it.
        self.other_settings: tuple[int, ...] = ()  # These fields of PortInfo are only kept, to be read back.

    def __str__(self) -> str:
        return f"port {self.number} of {self.node.description}"

    @property
    def guid(self) -> int:
        return int.from_bytes(self.gids[0][-GUID_SIZE:])

    def set_guid(self, guid: U64) -> None:
        self.gids[0] = self.gids[0][:-GUID_SIZE] + int(guid).to_bytes(GUID_SIZE, "big")

    @property
    def physical_state(self) -> PhysicalState:
        if self.is_disabled:
            return PhysicalState.DISABLED
        return PhysicalState.POLLING if self.state is PortState.DOWN else PhysicalState.LINK_UP

    def is_roce(self) -> bool:
        return self.ethernet is not None

    def end_port(self) -> Port:
        """The port that holds the LID, GUID and keys. On a switch, port 0 does so for all ports."""
        return self.node.ports.get(0, self)

    def path_bits(self, lid: int) -> int:
        """The low bits, which tell the port's LIDs apart."""
        return lid & ((1 << self.lmc) - 1)

    def peer(self) -> Port | None:
        return None if self.link is None or self.state is PortState.DOWN else self.link.across(self)

    def size_tables(self, pkeys: int, gids: int) -> None:
        """Gives the P_Key and GID tables the length that the port's hardware has."""
        self.pkeys = (self.pkeys + [0] * pkeys)[:pkeys]
        self.gids = (self.gids + [NO_GID] * gids)[:gids]

    def set_ip_addresses(self, gids: list[bytes]) -> None:
        """Fills a RoCE port's table as Linux does."""
        entries = [gid for gid in gids for _ in self.roce_versions]
        self.gids = entries + [NO_GID] * ((self.roce_gid_count or len(self.gids)) - len(entries))

    def gid_type(self, index: int) -> GidType:
        if self.ethernet is None:
            return GidType.INFINIBAND
        return self.roce_versions[index % len(self.roce_versions)]

    def find_gid(self, grh: Grh) -> int:
        """The index of the entry that a packet with this header is for. The port must have one."""
        first: int = self.gids.index(grh.dgid)
        if self.ethernet is None:
            return first
        version = GidType.ROCE_V1 if isinstance(grh, RoceV1Grh) else GidType.ROCE_V2
        return first + self.roce_versions.index(version)

    def set_state(self, state: PortState) -> None:
        self.state = state
        self.node.port_changed(self)
        self.update_transmitter()

    def update_transmitter(self) -> None:
        """The port's state, or a setting of its lanes, is new."""
        if self.egress.transmitter is not None:
            self.egress.transmitter.on_port_change()

    def power(self, is_powered: bool) -> None:
        """A card's port sends no signal until its driver opens it."""
        if is_powered != self.is_powered:
            self.is_powered = is_powered
            if self.link is not None:
                self.link.retrain()

    def find_pkey(self, pkey: int) -> int:
        """The index of the first entry that admits a packet with this P_Key, or -1."""
        for index in range(len(self.pkeys)):
            if pkeys_match(pkey, self.pkeys[index]):
                return index
        return -1

    def refuse_pkey(self, burst: Burst, reason: str) -> None:
        self.counters.pkey_violations += burst.count
        self.node.drop(burst, reason)
        self.node.firmware.key_violated(self, burst, Trap.BAD_PKEY)

    def refuse_qkey(self, burst: Burst, own: int) -> None:
        self.counters.qkey_violations += burst.count
        self.node.drop(burst, f"that QP has the Q_Key {own:#x}, not {burst.qkey:#x}")
        self.node.firmware.key_violated(self, burst, Trap.BAD_QKEY)

    def can_train(self) -> bool:
        return self.is_powered and not self.is_disabled

    def vls_in_use(self) -> int:
        """The code for the number of data lanes."""
        if self.operational_vls or self.link is None:
            return self.operational_vls or self.vl_cap
        return min(self.link.near.vl_cap, self.link.far.vl_cap)

    def lane_of(self, sl: int, entry: int) -> int:
        """Until a manager writes a table, the service levels are dealt out to the lanes in turn."""
        table: bytes | None = self.sl_to_vl.get(entry)
        return sl % (1 << (self.vls_in_use() - ONE_DATA_VL)) if table is None else table[sl]

    def put_on_lane(self, burst: Burst, entry: int) -> Burst:
        """The VL in a packet's header is that of the link which it crosses, so each port writes it anew."""
        lane: int = MANAGEMENT_VL if burst.vl == MANAGEMENT_VL else self.lane_of(burst.sl, entry)
        if lane == burst.vl:
            return burst
        moved = burst.copy()
        moved.vl = lane
        return moved

    def refuses_level(self, burst: Burst, entry: int) -> bool:
        """A manager closes a service level by mapping it to VL15 (IBA 7.6.6)."""
        if burst.vl == MANAGEMENT_VL or self.lane_of(burst.sl, entry) != MANAGEMENT_VL:
            return False
        reason = f"the SL-to-VL table of {self} drops SL {burst.sl}"
        if self.end_port() is self:  # An adapter has no counter for this cause.
            self.discard(burst, Loss.INACTIVE, reason)
        else:
            self.node.ports[entry].discard(burst, Loss.VL_MAPPING, reason)
        return True

    def has_lid(self, lid: int) -> bool:
        return self.lid != 0 and lid >> self.lmc == self.lid >> self.lmc

    def passes_management(self, burst: Burst) -> bool:
        return burst.vl == MANAGEMENT_VL and self.state is not PortState.DOWN

    def send(self, burst: Burst, entry: int) -> None:
        """`entry` is the number of the port through which a switch has got the packet, and otherwise 0."""
        if self.link is None or not (self.state is PortState.ACTIVE or self.passes_management(burst)):
            self.discard(burst, Loss.INACTIVE, f"{self} is {self.state.name}")
        elif not (self.drops_levels and self.refuses_level(burst, entry)):
            if self.egress.transmitter is None:  # A transmitter counts a packet when its turn has come.
                self.count_sent(burst)
            self.egress.send(burst, self.link, entry)

    def discard(self, burst: Burst, loss: Loss, reason: str) -> None:
        count_loss(self.counters, loss, burst.count)
        if loss is Loss.SWITCH_LIFETIME or loss is Loss.HOQ_LIFETIME:
            self.egress.lane_discards[burst.vl] = self.egress.lane_discards.get(burst.vl, 0) + burst.count
        self.node.drop(burst, reason)

    def count_sent(self, burst: Burst) -> None:
        counters = self.counters
        words: int = burst.words_sent()
        counters.xmit_data += words
        self.egress.words_sent += words
        self.xmit_by_level.add(burst.sl, words)
        if not burst.is_multicast():
            counters.unicast_xmit_packets += burst.count
        else:
            counters.multicast_xmit_packets += burst.count

    def arrive(self, burst: Burst) -> None:
        counters = self.counters
        if not (
            self.state is PortState.ACTIVE or self.state is PortState.ARMED or self.passes_management(burst)
        ):
            self.node.drop(burst, f"{self} is {self.state.name}")
            return
        words: int = burst.words_sent()
        counters.rcv_data += words
        self.rcv_by_level.add(burst.sl, words)
        if not burst.is_multicast():
            counters.unicast_rcv_packets += burst.count
        else:
            counters.multicast_rcv_packets += burst.count
        self.node.receive(burst, self)
