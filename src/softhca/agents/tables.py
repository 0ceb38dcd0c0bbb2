"""The tables that a subnet manager reads and writes (IBA 14.2.5).

A subnet management packet (SMP) has room for 64 bytes, so a long table travels in blocks, and the attribute
modifier holds the number of the block. sma.py calls these functions, for these tables:

- The partition keys (P_Keys) of a port, which say whom it may talk to.
- The globally unique identifiers (GUIDs) of a port. Each is the low half of a global identifier (GID).
- The mapping of each service level (SL) to a virtual lane (VL), and the weights of the lanes (arbitration).
- A switch's linear forwarding table (LFT), with one exit port for each unicast local identifier (LID).
- A switch's multicast forwarding table (MFT), with a mask of exit ports for each multicast LID (MLID).
"""

import struct

from softhca.agents.port_info import addressed_port
from softhca.fabric.port import NO_GID, Port
from softhca.fabric.switch import NO_ROUTE, Switch
from softhca.wire.headers import FIRST_MULTICAST_LID, GUID_SIZE, MANAGEMENT_VL
from softhca.wire.mad import GUIDS_PER_BLOCK, PKEYS_PER_BLOCK, SMP_DATA_SIZE, MadStatus, Refused, SwitchInfo

WORDS = struct.Struct(f">{PKEYS_PER_BLOCK}H")
SERVICE_LEVELS = 16
LOW_PRIORITY_BLOCK, HIGH_PRIORITY_BLOCK = 1, 3  # Each arbitration table fits its first block.
ENFORCEMENT_CAP = 32  # Each cabled port of a switch can enforce so many partitions.
MFT_CAP = 4096
MLIDS_PER_BLOCK = 32
PORTS_PER_MASK = 16
MFT_BLOCK_MASK = 0x1FF
POSITION_SHIFT = 28  # The top of the modifier chooses the 16 ports that the masks of an MFT block stand for.
HALF_MODIFIER_BITS = 16  # Where a modifier has both a port and a block, each takes half of it.
PORT_BITS, VL_BITS = 8, 4


def split_bits(value: int, low_bits: int) -> tuple[int, int]:
    """The high part of a value, and its `low_bits` lowest bits."""
    return divmod(value, 1 << low_bits)


def block_range(length: int, size: int, number: int) -> range:
    """The indexes in block `number`, where a table of `length` entries has `size` in each block."""
    if number * size >= length:
        raise Refused
    return range(number * size, min(number * size + size, length))


def pkey_block(arrival: Port, modifier: int) -> tuple[list[int], range]:
    number, index = split_bits(modifier, HALF_MODIFIER_BITS)
    port = arrival.end_port()
    if number and isinstance(arrival.node, Switch):
        port = addressed_port(arrival, number)
        port.size_tables(ENFORCEMENT_CAP, 1)  # Doing this only now keeps the start of a large fabric short.
    return port.pkeys, block_range(len(port.pkeys), PKEYS_PER_BLOCK, index)


def get_pkeys(arrival: Port, modifier: int) -> bytes:
    pkeys, indexes = pkey_block(arrival, modifier)
    return struct.pack(f">{len(indexes)}H", *pkeys[indexes.start : indexes.stop])


def set_pkeys(arrival: Port, modifier: int, data: bytes) -> None:
    pkeys, indexes = pkey_block(arrival, modifier)
    pkeys[indexes.start : indexes.stop] = WORDS.unpack(data)[: len(indexes)]


def get_guids(arrival: Port, modifier: int) -> bytes:
    gids = arrival.end_port().gids
    return b"".join(gids[index][-GUID_SIZE:] for index in block_range(len(gids), GUIDS_PER_BLOCK, modifier))


def set_guids(arrival: Port, modifier: int, data: bytes) -> None:
    """The first GUID is the manufacturer's, and cannot be changed."""
    gids = arrival.end_port().gids
    for place, index in enumerate(block_range(len(gids), GUIDS_PER_BLOCK, modifier)):
        guid = data[place * GUID_SIZE : (place + 1) * GUID_SIZE]
        if index:
            gids[index] = gids[0][:-GUID_SIZE] + guid if any(guid) else NO_GID


def sl_to_vl_table(arrival: Port, modifier: int) -> tuple[Port, int]:
    """A switch has a table for each pair of ports. Returns the exit port, and the entry port's number."""
    if not isinstance(arrival.node, Switch):
        return arrival, 0
    entry, exit_number = split_bits(modifier, PORT_BITS)
    return addressed_port(arrival, exit_number), addressed_port(arrival, entry).number


def get_sl_to_vl(arrival: Port, modifier: int) -> bytes:
    port, entry = sl_to_vl_table(arrival, modifier)
    lanes = [port.lane_of(sl, entry) for sl in range(SERVICE_LEVELS)]
    return bytes(high << VL_BITS | low for high, low in zip(lanes[::2], lanes[1::2], strict=True))


def set_sl_to_vl(arrival: Port, modifier: int, data: bytes) -> None:
    port, entry = sl_to_vl_table(arrival, modifier)
    port.sl_to_vl[entry] = bytes(
        lane for pair in data[: SERVICE_LEVELS // 2] for lane in split_bits(pair, VL_BITS)
    )
    port.drops_levels = any(MANAGEMENT_VL in lanes for lanes in port.sl_to_vl.values())


def arbitration_block(arrival: Port, modifier: int) -> tuple[Port, int]:
    index, number = split_bits(modifier, HALF_MODIFIER_BITS)
    if index not in (LOW_PRIORITY_BLOCK, HIGH_PRIORITY_BLOCK):
        raise Refused
    return addressed_port(arrival, number) if isinstance(arrival.node, Switch) else arrival, index


def get_vl_arbitration(arrival: Port, modifier: int) -> bytes:
    port, index = arbitration_block(arrival, modifier)
    return port.low_priority if index == LOW_PRIORITY_BLOCK else port.high_priority


def set_vl_arbitration(arrival: Port, modifier: int, data: bytes) -> None:
    port, index = arbitration_block(arrival, modifier)
    if index == LOW_PRIORITY_BLOCK:
        port.low_priority = data
    else:
        port.high_priority = data
    port.update_transmitter()


def switch_of(arrival: Port) -> Switch:
    if not isinstance(arrival.node, Switch):
        raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
    return arrival.node


def get_switch_info(arrival: Port, modifier: int) -> bytes:
    switch = switch_of(arrival)
    info = SwitchInfo(
        lft_cap=FIRST_MULTICAST_LID,
        mft_cap=MFT_CAP,
        lft_top=switch.lft_top,
        mft_top=switch.mft_top,
        lifetime=switch.lifetime,
        port_state_changed=switch.port_state_changed,
        enforcement_cap=ENFORCEMENT_CAP,
        can_enforce_inbound=True,
        can_enforce_outbound=True,
        has_enhanced_port=switch.has_enhanced_port,
    )
    return bytes(info)


def set_switch_info(arrival: Port, modifier: int, data: bytes) -> None:
    switch, info = switch_of(arrival), SwitchInfo.parse(data)
    if info.lft_top >= FIRST_MULTICAST_LID:
        raise Refused
    switch.lft_top, switch.mft_top = info.lft_top, info.mft_top
    switch.lifetime = info.lifetime
    if info.port_state_changed:  # Writing a one clears this flag.
        switch.port_state_changed = False


def get_lft(arrival: Port, modifier: int) -> bytes:
    lids = block_range(FIRST_MULTICAST_LID, SMP_DATA_SIZE, modifier)
    routes = switch_of(arrival).lft[lids.start : lids.stop]
    return bytes(routes).ljust(SMP_DATA_SIZE, bytes([NO_ROUTE]))


def set_lft(arrival: Port, modifier: int, data: bytes) -> None:
    table, lids = switch_of(arrival).lft, block_range(FIRST_MULTICAST_LID, SMP_DATA_SIZE, modifier)
    table += bytes([NO_ROUTE]) * (lids.stop - len(table))
    table[lids.start : lids.stop] = data


def mft_block(switch: Switch, modifier: int) -> tuple[list[int], range]:
    """The MLIDs of a block, and the ports that its masks stand for."""
    indexes = block_range(MFT_CAP, MLIDS_PER_BLOCK, modifier & MFT_BLOCK_MASK)
    ports = block_range(len(switch.ports), PORTS_PER_MASK, modifier >> POSITION_SHIFT)
    return [FIRST_MULTICAST_LID + index for index in indexes], ports


def get_mft(arrival: Port, modifier: int) -> bytes:
    switch = switch_of(arrival)
    mlids, ports = mft_block(switch, modifier)
    masks = [0] * MLIDS_PER_BLOCK
    for place, mlid in enumerate(mlids):
        if exits := switch.mft.get(mlid):
            masks[place] = sum(1 << number - ports.start for number in exits if number in ports)
    return WORDS.pack(*masks)


def set_mft(arrival: Port, modifier: int, data: bytes) -> None:
    switch = switch_of(arrival)
    mlids, ports = mft_block(switch, modifier)
    for mlid, mask in zip(mlids, WORDS.unpack(data), strict=True):
        if mask or mlid in switch.mft:
            exits = [number for number in switch.mft.pop(mlid, ()) if number not in ports]
            exits += [number for number in ports if mask >> number - ports.start & 1]
            if exits:
                switch.mft[mlid] = sorted(exits)
