"""Commands that open and close ports, query their management agents, and edit multicast groups."""

from softhca.adapters.infinihost.core import CardCore
from softhca.adapters.infinihost.errors import CommandError, require
from softhca.adapters.infinihost.firmware.command import HcrRequest, command
from softhca.adapters.infinihost.formats.commands import (
    IGNORE_M_KEY,
    SENDER_SHIFT,
    CommandStatus,
    HcrOpcode,
    InitIb,
    MadBox,
    Mgid,
    SetIb,
)
from softhca.agents.answers import answer_mad, change_port
from softhca.fabric.port import Port
from softhca.wire.headers import GUID_SIZE, MTU_BY_CODE

PORT_MASK = 0xFF


def find_port(card: CardCore, request: HcrRequest) -> Port:
    number = request.modifier & PORT_MASK
    require(number in card.adapter.ports, f"there is no port {number}")
    return card.adapter.ports[number]


@command(HcrOpcode.INIT_IB)
def open_port(card: CardCore, request: HcrRequest) -> None:
    port, setup, limits = find_port(card, request), request.read(InitIb), card.profile.limits
    require(port not in card.open_ports, f"port {port.number} is open already", CommandStatus.BAD_RES_STATE)
    require(
        0 < setup.mtu_cap <= limits.max_mtu and 0 < setup.vl_cap <= limits.max_vl, "the MTU or VLs are bad"
    )
    fits = setup.gids <= 1 << limits.log_max_gid and setup.pkeys <= 1 << limits.log_max_pkey
    require(fits, f"{setup.gids} GIDs and {setup.pkeys} P_Keys are too many", CommandStatus.EXCEED_LIM)
    port.mtu_cap, port.vl_cap = MTU_BY_CODE[setup.mtu_cap], setup.vl_cap
    if setup.sets_port_guid:
        port.gids[0] = port.gids[0][:-GUID_SIZE] + setup.port_guid
    if setup.sets_node_guid:
        card.adapter.guid = setup.node_guid
    if setup.sets_system_guid:
        card.adapter.system_guid = setup.system_guid
    card.open_port(port)


@command(HcrOpcode.CLOSE_IB)
def close_port(card: CardCore, request: HcrRequest) -> None:
    card.close_ports([find_port(card, request)])


@command(HcrOpcode.SET_IB)
def set_port(card: CardCore, request: HcrRequest) -> None:
    port, change = find_port(card, request), request.read(SetIb)
    change_port(port, change.capabilities, bool(change.resets_qkey_counter))
    if change.sets_system_guid:
        card.adapter.system_guid = change.system_guid


@command(HcrOpcode.MAD_IFC)
def process_mad(card: CardCore, request: HcrRequest) -> None:
    """Passes a management datagram (MAD) to the card's own agents, and returns their answer."""
    slid = None if request.op_modifier & IGNORE_M_KEY else request.modifier >> SENDER_SHIFT
    response = answer_mad(find_port(card, request), request.read(MadBox).mad, slid)
    if response is None:
        raise CommandError(CommandStatus.BAD_PKT, "no agent answers this MAD")
    request.reply(MadBox(mad=response))


@command(HcrOpcode.MGID_HASH)
def hash_group(card: CardCore, request: HcrRequest) -> None:
    request.out_param = card.groups.hash(request.read(Mgid).gid)


@command(HcrOpcode.READ_MGM, HcrOpcode.WRITE_MGM)
def access_group(card: CardCore, request: HcrRequest) -> None:
    index, groups = request.modifier, card.groups
    require(
        index < 1 << card.setup.log_mc_entries,
        f"group {index:#x} is beyond the table",
        CommandStatus.BAD_INDEX,
    )
    if request.opcode == HcrOpcode.READ_MGM:
        request.reply(groups.read(index))
    else:
        groups.write(index, request.mailbox(request.in_param, groups.entry_size))
