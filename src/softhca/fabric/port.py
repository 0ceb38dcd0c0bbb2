"""Ports, their counters, and the links between them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from softhca.fabric.counters import Counters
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
    PKEY_FULL_MEMBER,
    PKEY_PARTITION,
)

if TYPE_CHECKING:  # A port belongs to a node and to a link, and both of those have ports.
    from softhca.fabric.link import Link
    from softhca.fabric.node import FabricNode

MAX_MTU: Final = 4096
ONE_DATA_VL: Final = 1
EIGHT_DATA_VLS: Final = 4  # as PortInfo encodes it
EVERY_RATE: Final = 0xFFFF
NO_GID: Final[bytes] = bytes(GID_SIZE)


def pkeys_match(one: int, other: int) -> bool:
    """Same partition, and at least one full member (IBA 10.9.3)."""
    partition = one & PKEY_PARTITION
    return partition != 0 and partition == other & PKEY_PARTITION and (one | other) & PKEY_FULL_MEMBER != 0


class Tap:
    """Stands between a port and its cable."""

    def send(self, burst: Burst) -> None:
        raise NotImplementedError

    def see(self, burst: Burst) -> None:
        """Is shown a packet that no port of the fabric sends: loopback, or one from outside."""


@final
class Port:
    def __init__(self, node: FabricNode, number: int, guid: int) -> None:
        self.node = node
        self.number = number
        self.link: Link | None = None
        self.tap: Tap | None = None
        self.ethernet: Ethernet | None = None  # of a RoCE port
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
        self.gids: list[bytes] = [DEFAULT_GID_PREFIX + guid.to_bytes(GUID_SIZE)]
        self.counters = Counters()
        self.is_disabled = False
        self.widths_enabled: int = EVERY_RATE
        self.speeds_enabled: int = EVERY_RATE
        self.m_key: U64 = 0
        self.m_key_protection = 0
        self.m_key_lease = 0
        self.sl_to_vl: dict[int, bytes] = {}  # by the port that a packet came in through; 0 on an adapter
        self.drops_levels = False  # whether any of those tables names VL15
        # Links here have no queues, so what tunes queues is only kept, to be read back.
        self.tuning: tuple[int, ...] = ()
        self.vl_arbitration: dict[int, bytes] = {}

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

    def end_port(self) -> Port:
        """The port that holds the LID, GUID and keys: on a switch, port 0 does so for all."""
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

    def set_state(self, state: PortState) -> None:
        self.state = state
        self.node.port_changed(self)

    def power(self, is_powered: bool) -> None:
        """A card's port is dark until its driver opens it."""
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

    def can_train(self) -> bool:
        return self.is_powered and not self.is_disabled

    def refuses_level(self, burst: Burst, entry: int) -> bool:
        """A manager closes a service level by mapping it to VL15 (IBA 7.6.6)."""
        table = self.sl_to_vl.get(entry)
        if table is None or burst.vl == MANAGEMENT_VL or table[burst.sl] != MANAGEMENT_VL:
            return False
        self.counters.xmit_discards += burst.count
        burst.lose(f"the SL-to-VL table of {self} drops SL {burst.sl}")
        return True

    def has_lid(self, lid: int) -> bool:
        return self.lid != 0 and lid >> self.lmc == self.lid >> self.lmc

    def passes_management(self, burst: Burst) -> bool:
        return burst.vl == MANAGEMENT_VL and self.state is not PortState.DOWN

    def send(self, burst: Burst) -> None:
        counters = self.counters
        if self.link is None or not (self.state is PortState.ACTIVE or self.passes_management(burst)):
            counters.xmit_discards += burst.count
            burst.lose(f"{self} is {self.state.name}")
            return
        counters.xmit_data += burst.words_sent()
        if not burst.is_multicast():
            counters.unicast_xmit_packets += burst.count
        else:
            counters.multicast_xmit_packets += burst.count
        if self.tap is None:
            self.link.carry(burst, self.link.across(self))
        else:
            self.tap.send(burst)

    def arrive(self, burst: Burst) -> None:
        counters = self.counters
        if not (
            self.state is PortState.ACTIVE or self.state is PortState.ARMED or self.passes_management(burst)
        ):
            burst.lose(f"{self} is {self.state.name}")
            return
        counters.rcv_data += burst.words_sent()
        if not burst.is_multicast():
            counters.unicast_rcv_packets += burst.count
        else:
            counters.multicast_rcv_packets += burst.count
        self.node.receive(burst, self)
