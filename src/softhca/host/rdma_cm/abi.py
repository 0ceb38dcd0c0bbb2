"""The commands of /dev/infiniband/rdma_cm and their responses, as Linux declares them in rdma_user_cm.h.

A command is a header, followed by the layout of its opcode. A field `handle` names an id, `response` is the
address in the program to which the response is copied, and `user_handle` is a value that the program chooses
and gets back in events. Linux's prefix for this interface is UCM, for "user connection manager".

Bind, resolve, query and join each have an older form, with room for IP addresses only. librdmacm sends those
until it has found that the kernel knows the address family AF_IB, so a thread that races with that test sends
them too.
"""

from enum import IntEnum

from softhca.host.uverbs.abi import AhAttributes
from softhca.wire.headers import GID_SIZE
from softhca.wire.layout import Layout, Nested, Octets, bits, u8, u16, u32, u64
from softhca.wire.sa import PathRecord

ADDRESS_ROOM = 128
IP_ADDRESS_ROOM = 28  # The size of a sockaddr_in6.
PRIVATE_DATA_ROOM = 256
PRIMARY_PATH = 0x2B  # The flags of a primary path, for management and for data in both directions.


class UcmOpcode(IntEnum):
    CREATE_ID = 0
    DESTROY_ID = 1
    BIND_IP = 2
    RESOLVE_IP = 3
    RESOLVE_ROUTE = 4
    QUERY_ROUTE = 5
    CONNECT = 6
    LISTEN = 7
    ACCEPT = 8
    REJECT = 9
    DISCONNECT = 10
    INIT_QP_ATTR = 11
    GET_EVENT = 12
    SET_OPTION = 14
    NOTIFY = 15
    JOIN_IP_MULTICAST = 16
    LEAVE_MULTICAST = 17
    MIGRATE_ID = 18
    QUERY = 19
    BIND = 20
    RESOLVE_ADDR = 21
    JOIN_MULTICAST = 22


class RdmaCmEventType(IntEnum):
    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    MULTICAST_JOIN = 12
    MULTICAST_ERROR = 13
    TIMEWAIT_EXIT = 15


class PortSpace(IntEnum):
    """Each space has its own 65536 port numbers. Its value stands above the port number in a service ID."""

    IPOIB = 0x002
    TCP = 0x106
    UDP = 0x111
    IB = 0x13F


class QueryOption(IntEnum):
    ADDRESS = 0
    PATH = 1
    GID = 2


class JoinFlag(IntEnum):
    FULL_MEMBER = 0
    SEND_ONLY_FULL_MEMBER = 1


class IdOption:
    """The options of `rdma_set_option`, each as its level and its name."""

    TOS = (0, 0)
    REUSE_ADDRESS = (0, 1)
    AF_ONLY = (0, 2)
    ACK_TIMEOUT = (0, 3)
    PATH = (1, 1)


class UcmHeader(Layout, size=8):
    command = u32(0)
    in_size = u16(4)
    out_size = u16(6)


class NumberResponse(Layout, size=4):
    """A new handle, or the number of events that the program has read and must acknowledge."""

    value = u32(0)


class IdCommand(Layout, size=4):
    handle = u32(0)


class CommandWithValue(IdCommand, size=8):
    """`value` is the backlog of LISTEN, the timeout of RESOLVE_ROUTE, or the event of NOTIFY."""

    value = u32(4)


class CommandWithResponse(Layout, size=16):
    """`value` is the option of QUERY, the state of INIT_QP_ATTR, or a file descriptor for MIGRATE_ID."""

    response = u64(0)
    handle = u32(8)
    value = u32(12)


class GetEvent(Layout, size=8):
    response = u64(0)


class CreateId(Layout, size=24):
    user_handle = u64(0)
    response = u64(8)
    port_space = u16(16)
    qp_type = u8(18)


class Bind(IdCommand, size=136):
    address = Octets(8, ADDRESS_ROOM)


class BindIp(Layout, size=40):
    address = Octets(8, IP_ADDRESS_ROOM)
    handle = u32(36)


class ResolveIp(Layout, size=64):
    source = Octets(0, IP_ADDRESS_ROOM)
    destination = Octets(28, IP_ADDRESS_ROOM)
    handle = u32(56)
    timeout_ms = u32(60)


class ResolveAddress(IdCommand, size=272):
    timeout_ms = u32(4)
    source = Octets(16, ADDRESS_ROOM)
    destination = Octets(144, ADDRESS_ROOM)


class AddressResponse(Layout, size=280):
    guid = bits(0, 0, 64)
    port = u8(8)
    pkey = bits(8, 0, 16)
    source_size = u16(12)
    destination_size = u16(14)
    source = Octets(16, ADDRESS_ROOM)
    destination = Octets(144, ADDRESS_ROOM)
    device_index = u32(272)


class PathData(Layout, size=72):
    flags = u32(0)
    record = Nested(8, PathRecord)


class PathResponse(Layout, size=80):
    count = u32(0)
    path = Nested(8, PathData)


class UserPathRecord(Layout, size=64):
    """A path record as QUERY_ROUTE gives it. The fields have the names of PathRecord's."""

    dgid = Octets(0, GID_SIZE)
    sgid = Octets(16, GID_SIZE)
    dlid = bits(32, 16, 16)
    slid = bits(32, 0, 16)
    is_raw = u32(36)
    flow_label = bits(40, 0, 32)
    is_reversible = u32(44)
    mtu = u32(48)
    pkey = bits(52, 16, 16)
    hop_limit = u8(54)
    traffic_class = u8(55)
    path_count = u8(56)
    sl = u8(57)
    mtu_selector = u8(58)
    rate_selector = u8(59)
    rate = u8(60)
    lifetime_selector = u8(61)
    lifetime = u8(62)
    preference = u8(63)


class RouteResponse(Layout, size=208):
    guid = bits(0, 0, 64)
    path = Nested(8, UserPathRecord)
    source = Octets(136, IP_ADDRESS_ROOM)
    destination = Octets(164, IP_ADDRESS_ROOM)
    path_count = u32(192)
    port = u8(196)
    device_index = u32(200)


class ConnectionParameters(Layout, size=272):
    """What a program passes to connect or accept, and what an event tells it about the peer."""

    qpn = u32(0)
    qkey = u32(4)
    private_data = Octets(8, PRIVATE_DATA_ROOM)
    private_data_size = u8(264)
    srq = u8(265)
    responder_resources = u8(266)
    initiator_depth = u8(267)
    flow_control = u8(268)
    retry_count = u8(269)
    rnr_retry_count = u8(270)
    is_valid = u8(271)


class DatagramParameters(Layout, size=304):
    """What an event gives a program so that it can send datagrams to a peer or to a group."""

    qpn = u32(0)
    qkey = u32(4)
    av = Nested(8, AhAttributes)
    private_data = Octets(40, PRIVATE_DATA_ROOM)
    private_data_size = u8(296)


class Connect(Layout, size=280):
    parameters = Nested(0, ConnectionParameters)
    handle = u32(272)


class Accept(Layout, size=288):
    user_handle = u64(0)
    parameters = Nested(8, ConnectionParameters)
    handle = u32(280)


class Reject(IdCommand, size=264):
    private_data_size = u8(4)
    reason = u8(5)
    private_data = Octets(8, PRIVATE_DATA_ROOM)


class Join(Layout, size=152):
    response = u64(0)
    user_handle = u64(8)
    handle = u32(16)
    flags = u16(22)
    address = Octets(24, ADDRESS_ROOM)


class JoinIp(Layout, size=48):
    response = u64(0)
    user_handle = u64(8)
    address = Octets(16, IP_ADDRESS_ROOM)
    handle = u32(44)


class SetOption(Layout, size=24):
    address = u64(0)
    handle = u32(8)
    level = u32(12)
    name = u32(16)
    length = u32(20)


class EventResponse(Layout, size=336):
    user_handle = u64(0)
    handle = u32(8)
    kind = u32(12)
    status = u32(16)
    parameters = Octets(20, DatagramParameters.SIZE)


class InitQpAttrResponse(Layout, size=144):
    """The attributes for `ibv_modify_qp`. `mask` says which of them are set."""

    mask = u32(0)
    state = u32(4)
    path_mtu = u32(12)
    qkey = u32(20)
    rq_psn = u32(24)
    sq_psn = u32(28)
    dest_qpn = u32(32)
    access_flags = u32(36)
    av = Nested(40, AhAttributes)
    pkey_index = u16(124)
    max_qp_rd_atomic = u8(130)
    max_dest_rd_atomic = u8(131)
    min_rnr_timer = u8(132)
    port = u8(133)
    timeout = u8(134)
    retry_cnt = u8(135)
    rnr_retry = u8(136)
