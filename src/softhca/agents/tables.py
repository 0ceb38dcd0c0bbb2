"""The tables that a subnet manager reads and writes in blocks (IBA 14.2.5). Each function takes the port
that the SMP came through, and the SMP's attribute modifier."""

import struct

from softhca.agents.port_info import addressed_port
from softhca.fabric.port import NO_GID, Port
from softhca.fabric.switch import NO_ROUTE, Switch
from softhca.wire.headers import FIRST_MULTICAST_LID, GUID_SIZE, MANAGEMENT_VL
from softhca.wire.mad import GUIDS_PER_BLOCK, PKEYS_PER_BLOCK, SMP_DATA_SIZE, MadStatus, Refused, SwitchInfo

WORDS = struct.Struct(f">{PKEYS_PER_BLOCK}H")
SERVICE_LEVELS = 16
EVERY_LEVEL_ON_VL0 = bytes(SERVICE_LEVELS)
ARBITRATION_BLOCKS = (1, 3)  # the first of the low and of the high priority table
EQUAL_WEIGHT = 1
MULTICAST_CAP = 4096
MLIDS_PER_BLOCK = 32
PORTS_PER_MASK = 16
MULTICAST_BLOCK_MASK = 0x1FF
POSITION_SHIFT = 28
HALF_MODIFIER, PORT_BITS, VL_BITS = 16, 8, 4


def halves(modifier: int, low_bits: int) -> tuple[int, int]:
    return divmod(modifier, 1 << low_bits)


def block(length: int, size: int, number: int) -> range:
    if number * size >= length:
        raise Refused
    return range(number * size, min(number * size + size, length))


def pkey_block(arrival: Port, modifier: int) -> tuple[list[int], range]:
    """Switches leave it to the end ports to enforce partitions, so only their port 0 has a table."""
    number, index = halves(modifier, HALF_MODIFIER)
    if number and isinstance(arrival.node, Switch):
        raise Refused
    pkeys = arrival.end_port().pkeys
    return pkeys, block(len(pkeys), PKEYS_PER_BLOCK, index)


def get_pkeys(arrival: Port, modifier: int) -> bytes:
    pkeys, indexes = pkey_block(arrival, modifier)
    return struct.pack(f">{len(indexes)}H", *pkeys[indexes.start : indexes.stop])


def set_pkeys(arrival: Port, modifier: int, data: bytes) -> None:
    pkeys, indexes = pkey_block(arrival, modifier)
    pkeys[indexes.start : indexes.stop] = WORDS.unpack(data)[: len(indexes)]


def get_guids(arrival: Port, modifier: int) -> bytes:
    gids = arrival.end_port().gids
    return b"".join(gids[index][-GUID_SIZE:] for index in block(len(gids), GUIDS_PER_BLOCK, modifier))


def set_guids(arrival: Port, modifier: int, data: bytes) -> None:
    """The first GUID is the manufacturer's, and stays."""
    gids = arrival.end_port().gids
    for place, index in enumerate(block(len(gids), GUIDS_PER_BLOCK, modifier)):
        guid = data[place * GUID_SIZE : (place + 1) * GUID_SIZE]
        if index:
            gids[index] = gids[0][:-GUID_SIZE] + guid if any(guid) else NO_GID


def level_table(arrival: Port, modifier: int) -> tuple[Port, int]:
    """A switch has one for each pair of ports: the exit, and the number of the entry."""
    if not isinstance(arrival.node, Switch):
        return arrival, 0
    entry, exit_number = halves(modifier, PORT_BITS)
    return addressed_port(arrival, exit_number), addressed_port(arrival, entry).number


def get_sl_to_vl(arrival: Port, modifier: int) -> bytes:
    port, entry = level_table(arrival, modifier)
    lanes = port.sl_to_vl.get(entry, EVERY_LEVEL_ON_VL0)
    return bytes(high << VL_BITS | low for high, low in zip(lanes[::2], lanes[1::2], strict=True))


def set_sl_to_vl(arrival: Port, modifier: int, data: bytes) -> None:
    port, entry = level_table(arrival, modifier)
    port.sl_to_vl[entry] = bytes(
        lane for pair in data[: SERVICE_LEVELS // 2] for lane in halves(pair, VL_BITS)
    )
    port.drops_levels = any(MANAGEMENT_VL in lanes for lanes in port.sl_to_vl.values())


def arbitration_block(arrival: Port, modifier: int) -> tuple[Port, int]:
    index, number = halves(modifier, HALF_MODIFIER)
    if index not in ARBITRATION_BLOCKS:
        raise Refused
    return addressed_port(arrival, number) if isinstance(arrival.node, Switch) else arrival, index


def get_vl_arbitration(arrival: Port, modifier: int) -> bytes:
    port, index = arbitration_block(arrival, modifier)
    return port.vl_arbitration.get(index, bytes([0, EQUAL_WEIGHT]))


def set_vl_arbitration(arrival: Port, modifier: int, data: bytes) -> None:
    port, index = arbitration_block(arrival, modifier)
    port.vl_arbitration[index] = data


def switch_of(arrival: Port) -> Switch:
    if not isinstance(arrival.node, Switch):
        raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
    return arrival.node


def get_switch_info(arrival: Port, modifier: int) -> bytes:
    switch = switch_of(arrival)
    info = SwitchInfo(
        unicast_cap=FIRST_MULTICAST_LID,
        multicast_cap=MULTICAST_CAP,
        unicast_top=switch.unicast_top,
        multicast_top=switch.multicast_top,
        lifetime=switch.lifetime,
        port_state_changed=switch.port_state_changed,
        has_enhanced_port=switch.has_enhanced_port,
    )
    return bytes(info)


def set_switch_info(arrival: Port, modifier: int, data: bytes) -> None:
    switch, info = switch_of(arrival), SwitchInfo.parse(data)
    if info.unicast_top >= FIRST_MULTICAST_LID:
        raise Refused
    switch.unicast_top, switch.multicast_top = info.unicast_top, info.multicast_top
    switch.lifetime = info.lifetime
    if info.port_state_changed:  # writing one clears it
        switch.port_state_changed = False


def get_unicast_routes(arrival: Port, modifier: int) -> bytes:
    lids = block(FIRST_MULTICAST_LID, SMP_DATA_SIZE, modifier)
    routes = switch_of(arrival).lft[lids.start : lids.stop]
    return bytes(routes).ljust(SMP_DATA_SIZE, bytes([NO_ROUTE]))


def set_unicast_routes(arrival: Port, modifier: int, data: bytes) -> None:
    table, lids = switch_of(arrival).lft, block(FIRST_MULTICAST_LID, SMP_DATA_SIZE, modifier)
    table += bytes([NO_ROUTE]) * (lids.stop - len(table))
    table[lids.start : lids.stop] = data


def multicast_block(switch: Switch, modifier: int) -> tuple[list[int], range]:
    """The MLIDs of a block, and the ports that its masks stand for."""
    indexes = block(MULTICAST_CAP, MLIDS_PER_BLOCK, modifier & MULTICAST_BLOCK_MASK)
    ports = block(len(switch.ports), PORTS_PER_MASK, modifier >> POSITION_SHIFT)
    return [FIRST_MULTICAST_LID + index for index in indexes], ports


def get_multicast_routes(arrival: Port, modifier: int) -> bytes:
    switch = switch_of(arrival)
    mlids, ports = multicast_block(switch, modifier)
    masks = [0] * MLIDS_PER_BLOCK
    for place, mlid in enumerate(mlids):
        if exits := switch.mft.get(mlid):
            masks[place] = sum(1 << number - ports.start for number in exits if number in ports)
    return WORDS.pack(*masks)


def set_multicast_routes(arrival: Port, modifier: int, data: bytes) -> None:
    switch = switch_of(arrival)
    mlids, ports = multicast_block(switch, modifier)
    for mlid, mask in zip(mlids, WORDS.unpack(data), strict=True):
        if mask or mlid in switch.mft:
            exits = [number for number in switch.mft.pop(mlid, ()) if number not in ports]
            exits += [number for number in ports if mask >> number - ports.start & 1]
            if exits:
                switch.mft[mlid] = sorted(exits)
