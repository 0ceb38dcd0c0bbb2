"""The commands of the `write` ABI and their responses (ib_user_verbs.h in Linux).

A classic command that has a response begins with the response's address, and an extended command has that
address in its header. The layouts start after it, so that both forms of a command can share one.
"""

from enum import IntEnum, IntFlag

from softhca.wire.layout import Layout, Nested, Octets, bits, u8, u16, u32, u64

ABI_VERSION = 6
NO_CHANNEL = NO_FILE = 0xFFFFFFFF  # A descriptor of -1
LINK_LAYER_INFINIBAND = 1
LINK_LAYER_ETHERNET = 2
ODP_EXPLICIT, ODP_IMPLICIT = 1, 2


class OdpOperation(IntFlag):
    """The operations that work on memory that is registered for on-demand paging (ODP)."""

    SEND = 1
    RECEIVE = 2
    WRITE = 4
    READ = 8
    ATOMIC = 16
    SRQ_RECEIVE = 32


class UverbsHeader(Layout, size=8):
    command = u32(0)
    in_words = u16(4)
    out_words = u16(6)


class ExtendedHeader(Layout, size=16):
    response = u64(0)
    provider_in_words = u16(8)
    provider_out_words = u16(10)


class ResponseAddress(Layout, size=8):
    response = u64(0)


class Nothing(Layout, size=0):
    pass


class Handle(Layout, size=4):
    handle = u32(0)


class PaddedHandle(Handle, size=8):
    pass


class AsyncEvent(Layout, size=16):
    element = u64(0)
    event = u32(8)


class CompletionEvent(Layout, size=8):
    element = u64(0)


class ContextResponse(Layout, size=8):
    async_fd = u32(0)
    num_comp_vectors = u32(4)


class QueryDeviceEx(Layout, size=8):
    comp_mask = u32(0)


class DeviceResponse(Layout, size=176):
    fw_ver = u64(0)
    node_guid = bits(8, 0, 64)
    sys_image_guid = bits(16, 0, 64)
    max_mr_size = u64(24)
    page_size_cap = u64(32)
    vendor_id = u32(40)
    vendor_part_id = u32(44)
    hw_ver = u32(48)
    max_qp = u32(52)
    max_qp_wr = u32(56)
    device_cap_flags = u32(60)
    max_sge = u32(64)
    max_sge_rd = u32(68)
    max_cq = u32(72)
    max_cqe = u32(76)
    max_mr = u32(80)
    max_pd = u32(84)
    max_qp_rd_atom = u32(88)
    max_res_rd_atom = u32(96)
    max_qp_init_rd_atom = u32(100)
    atomic_cap = u32(108)
    max_mw = u32(120)
    max_mcast_grp = u32(132)
    max_mcast_qp_attach = u32(136)
    max_total_mcast_qp_attach = u32(140)
    max_ah = u32(144)
    max_srq = u32(156)
    max_srq_wr = u32(160)
    max_srq_sge = u32(164)
    max_pkeys = u16(168)
    local_ca_ack_delay = u8(170)
    phys_port_cnt = u8(171)


class DeviceResponseEx(DeviceResponse, size=304):
    response_length = u32(180)
    odp_general = u64(184)
    odp_rc = u32(192)
    odp_uc = u32(196)
    odp_ud = u32(200)
    timestamp_mask = u64(208)
    hca_core_clock = u64(216)
    device_cap_flags_ex = u64(224)
    max_cq_moderation_count = u16(280)
    max_cq_moderation_period = u16(282)
    max_dm_size = u64(288)
    odp_xrc = u32(296)


class QueryPort(Layout, size=8):
    port = u8(0)


class PortResponse(Layout, size=40):
    port_cap_flags = u32(0)
    max_msg_sz = u32(4)
    bad_pkey_cntr = u32(8)
    qkey_viol_cntr = u32(12)
    gid_tbl_len = u32(16)
    pkey_tbl_len = u16(20)
    lid = u16(22)
    sm_lid = u16(24)
    state = u8(26)
    max_mtu = u8(27)
    active_mtu = u8(28)
    lmc = u8(29)
    max_vl_num = u8(30)
    sm_sl = u8(31)
    subnet_timeout = u8(32)
    active_width = u8(34)
    active_speed = u8(35)
    phys_state = u8(36)
    link_layer = u8(37)
    needs_grh = u8(38)


class RegMr(Layout, size=32):
    start = u64(0)
    length = u64(8)
    iova = u64(16)
    pd = u32(24)
    access = u32(28)


class MrResponse(Handle, size=12):
    lkey = u32(4)
    rkey = u32(8)


class ReregFlags(IntFlag):
    """What REREG_MR is to change."""

    TRANSLATION = 1
    PD = 2
    ACCESS = 4


class ReregMr(Handle, size=40):
    flags = u32(4)
    start = u64(8)
    length = u64(16)
    iova = u64(24)
    pd = u32(32)
    access = u32(36)


class ReregResponse(Layout, size=8):
    lkey = u32(0)
    rkey = u32(4)


class AllocMw(Layout, size=8):
    pd = u32(0)
    kind = u8(4)


class MwResponse(Handle, size=8):
    rkey = u32(4)


class AhAttributes(Layout, size=32):
    dgid = Octets(0, 16)
    flow_label = u32(16)
    sgid_index = u8(20)
    hop_limit = u8(21)
    traffic_class = u8(22)
    dlid = u16(24)
    sl = u8(26)
    source_path_bits = u8(27)
    static_rate = u8(28)
    is_global = u8(29)
    port = u8(30)


class CreateAh(Layout, size=48):
    pd = u32(8)
    av = Nested(16, AhAttributes)


class ChannelResponse(Layout, size=4):
    fd = u32(0)


class CreateCq(Layout, size=24):
    user_handle = u64(0)
    entries = u32(8)
    comp_vector = u32(12)
    comp_channel = u32(16)


class CreateCqEx(CreateCq, size=32):
    comp_mask = u32(20)
    flags = u32(24)


class CqResponse(Handle, size=8):
    entries = u32(4)


class CqResponseEx(CqResponse, size=16):
    response_length = u32(12)


class ResizeCq(Handle, size=8):
    entries = u32(4)


class ResizeCqResponse(Layout, size=8):
    entries = u32(0)


class ModifyCq(Handle, size=16):
    mask = u32(4)
    count = u16(8)
    period = u16(10)
    reserved = u32(12)


class NotifyCq(Handle, size=8):
    solicited_only = u32(4)


class DestroyCqResponse(Layout, size=8):
    completion_events = u32(0)
    async_events = u32(4)


class DestroyResponse(Layout, size=4):
    async_events = u32(0)


class Capacity(Layout, size=20):
    max_send_wr = u32(0)
    max_recv_wr = u32(4)
    max_send_sge = u32(8)
    max_recv_sge = u32(12)
    max_inline_data = u32(16)


class CreateQp(Layout, size=48):
    user_handle = u64(0)
    pd = u32(8)  # For an XRC target, this is its XRC domain.
    send_cq = u32(12)
    recv_cq = u32(16)
    srq = u32(20)
    capacity = Nested(24, Capacity)
    signals_all = u8(44)
    qp_type = u8(45)
    has_srq = u8(46)


class CreateQpEx(CreateQp, size=64):
    comp_mask = u32(48)
    create_flags = u32(52)


class CreateQpResponse(Handle, size=32):
    qpn = u32(4)
    capacity = Nested(8, Capacity)


class CreateQpResponseEx(CreateQpResponse, size=40):
    response_length = u32(36)


class QpDestination(Layout, size=32):
    dgid = Octets(0, 16)
    flow_label = u32(16)
    dlid = u16(20)
    sgid_index = u8(24)
    hop_limit = u8(25)
    traffic_class = u8(26)
    sl = u8(27)
    source_path_bits = u8(28)
    static_rate = u8(29)
    is_global = u8(30)
    port = u8(31)


class QpValues(Layout, size=38):
    """The attributes that MODIFY_QP and the response to QUERY_QP have in common."""

    qkey = u32(0)
    rq_psn = u32(4)
    sq_psn = u32(8)
    dest_qpn = u32(12)
    access_flags = u32(16)
    pkey_index = u16(20)
    alt_pkey_index = u16(22)
    state = u8(24)
    cur_state = u8(25)
    path_mtu = u8(26)
    path_mig_state = u8(27)
    en_sqd_async_notify = u8(28)
    sq_draining = u8(28)
    max_qp_rd_atomic = u8(29)
    max_dest_rd_atomic = u8(30)
    min_rnr_timer = u8(31)
    port = u8(32)
    timeout = u8(33)
    retry_cnt = u8(34)
    rnr_retry = u8(35)
    alt_port = u8(36)
    alt_timeout = u8(37)


class ModifyQp(Layout, size=112):
    av = Nested(0, QpDestination)
    alt_av = Nested(32, QpDestination)
    handle = u32(64)
    mask = u32(68)
    values = Nested(72, QpValues)


class ModifyQpEx(ModifyQp, size=120):
    rate_limit = u32(112)


class ModifyQpResponseEx(Layout, size=8):
    response_length = u32(4)


class QueryQpResponse(Layout, size=128):
    av = Nested(0, QpDestination)
    alt_av = Nested(32, QpDestination)
    capacity = Nested(64, Capacity)
    values = Nested(84, QpValues)
    signals_all = u8(122)


class PostSend(Handle, size=16):
    wr_count = u32(4)


class PostResponse(Layout, size=4):
    bad_wr = u32(0)


class Multicast(Layout, size=24):
    gid = Octets(0, 16)
    handle = u32(16)
    lid = u16(20)


class CreateSrq(Layout, size=24):
    user_handle = u64(0)
    pd = u32(8)
    max_wr = u32(12)
    max_sge = u32(16)


class SrqType(IntEnum):
    BASIC = 0
    XRC = 1


class CreateXsrq(Layout, size=40):
    user_handle = u64(0)
    srq_type = u32(8)
    pd = u32(12)
    max_wr = u32(16)
    max_sge = u32(20)
    xrcd = u32(32)
    cq = u32(36)


class OpenXrcd(Layout, size=8):
    descriptor = u32(0)
    flags = u32(4)


class OpenQp(Layout, size=24):
    user_handle = u64(0)
    xrcd = u32(8)
    qpn = u32(12)
    qp_type = u8(16)


class SrqResponse(Handle, size=16):
    max_wr = u32(4)
    max_sge = u32(8)
    srqn = u32(12)


class ModifySrq(Handle, size=16):
    mask = u32(4)
    max_wr = u32(8)
    limit = u32(12)


class QuerySrqResponse(Layout, size=16):
    max_wr = u32(0)
    max_sge = u32(4)
    limit = u32(8)
