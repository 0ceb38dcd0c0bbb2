"""The inputs and outputs of the firmware's commands, with the field names of rdma-core's mlx5_ifc.h.

A command describes an object by its context: the structure in which the card keeps that object's state.
Only the fields that softhca reads or writes are here. One named `log_x` holds the binary logarithm of x.
"""

from enum import IntEnum, IntFlag

from softhca.adapters.connectx.formats import KeyContext
from softhca.wire.layout import Layout, Nested, Octets, bits


class DevxOpcode(IntEnum):
    QUERY_HCA_CAP = 0x100
    CREATE_MKEY = 0x200
    CREATE_CQ = 0x400
    CREATE_QP = 0x500
    RST2INIT_QP = 0x502
    INIT2RTR_QP = 0x503
    RTR2RTS_QP = 0x504
    TO_ERR_QP = 0x507
    TO_RST_QP = 0x50A
    QUERY_QP = 0x50B
    CREATE_DCT = 0x710
    QUERY_HCA_VPORT_CONTEXT = 0x762
    QUERY_LAG = 0x842
    CREATE_RMP = 0x90C


class DevxInput(Layout, size=0x10):
    """How every input begins. `number` is that of the object, if the command is about one."""

    opcode = bits(0x0, 16, 16)
    op_mod = bits(0x4, 0, 16)
    number = bits(0x8, 0, 24)


class DevxOutput(Layout, size=0x8):
    """How every output begins. A syndrome tells apart the causes that have the same status."""

    status = bits(0x0, 24, 8)
    syndrome = bits(0x4, 0, 32)


class CreateOutput(DevxOutput, size=0x10):
    number = bits(0x8, 0, 24)


# The adapter and its port


class CapabilityGroup(IntEnum):
    GENERAL = 0
    ATOMIC = 3


class QueryCapInput(DevxInput, size=0x10):
    group = bits(0x4, 1, 15)


class QueryCapOutput(DevxOutput, size=0x1010):
    capabilities = Octets(0x10, 0x1000)


class GeneralCapabilities(Layout, size=0x100):
    log_max_srq_sz = bits(0x10, 24, 8)
    log_max_qp_sz = bits(0x10, 16, 8)
    log_max_qp = bits(0x10, 0, 5)
    log_max_cq_sz = bits(0x18, 16, 8)
    log_max_cq = bits(0x18, 0, 5)
    log_max_mkey = bits(0x1C, 16, 6)
    max_indirection = bits(0x20, 24, 8)
    fixed_buffer_size = bits(0x20, 23, 1)  # keys in the KSM mode
    log_max_klm_list_size = bits(0x20, 0, 6)
    log_max_ra_req_dc = bits(0x24, 16, 6)  # READs and atomics that a requester may have outstanding
    log_max_ra_res_dc = bits(0x24, 0, 6)
    log_max_ra_req_qp = bits(0x28, 16, 6)
    log_max_ra_res_qp = bits(0x28, 0, 6)
    local_ca_ack_delay = bits(0x34, 16, 5)
    is_ethernet = bits(0x34, 8, 2)
    num_ports = bits(0x34, 0, 8)
    log_max_msg = bits(0x38, 24, 5)
    cqe_version = bits(0x3C, 0, 4)
    compact_address_vector = bits(0x40, 31, 1)
    dct = bits(0x40, 5, 1)
    roce = bits(0x40, 2, 1)
    atomic = bits(0x40, 1, 1)
    cq_oi = bits(0x44, 31, 1)  # CQs that ignore an overrun
    rc = bits(0x44, 0, 1)
    log_pg_sz = bits(0x48, 0, 8)
    bf = bits(0x4C, 31, 1)
    log_bf_reg_size = bits(0x4C, 16, 5)
    max_wqe_sz_sq = bits(0x50, 0, 16)
    max_wqe_sz_rq = bits(0x54, 0, 16)
    max_wqe_sz_sq_dc = bits(0x58, 0, 16)
    log_max_pd = bits(0x64, 16, 5)
    log_max_rmp = bits(0x70, 24, 5)
    log_max_wq_sz = bits(0x78, 0, 5)
    device_frequency_khz = bits(0x9C, 0, 32)


class AtomicOperations(IntFlag):
    COMPARE_SWAP = 1
    FETCH_ADD = 2
    MASKED_COMPARE_SWAP = 4
    MASKED_FETCH_ADD = 8


class AtomicCapabilities(Layout, size=0x100):
    """A size is a sum of the numbers of bytes that an operand may have."""

    is_host_endian = bits(0x8, 30, 2)
    supports_host_endian = bits(0x8, 25, 1)
    atomic_operations = bits(0x10, 0, 16)
    atomic_size_qp = bits(0x14, 0, 16)
    atomic_size_dc = bits(0x18, 0, 16)


class QueryLagOutput(DevxOutput, size=0x10):
    lag_state = bits(0x8, 0, 3)


class QueryVportInput(DevxInput, size=0x10):
    other_vport = bits(0x8, 31, 1)
    port_num = bits(0x8, 16, 4)


class VportContext(Layout, size=0x1F0):
    port_physical_state = bits(0x20, 12, 4)
    port_state = bits(0x20, 4, 4)
    vport_state = bits(0x20, 0, 4)
    system_image_guid = bits(0x28, 0, 64)
    port_guid = bits(0x30, 0, 64)
    node_guid = bits(0x38, 0, 64)
    cap_mask1 = bits(0x40, 0, 32)
    lid = bits(0x60, 16, 16)
    lmc = bits(0x60, 5, 3)
    subnet_timeout = bits(0x60, 0, 5)
    sm_lid = bits(0x64, 16, 16)
    sm_sl = bits(0x64, 12, 4)
    qkey_violation_counter = bits(0x68, 16, 16)
    pkey_violation_counter = bits(0x68, 0, 16)


class QueryVportOutput(DevxOutput, size=0x200):
    context = Nested(0x10, VportContext)


# Keys


class KeyMode(IntEnum):
    """How a key finds its memory. These two are lists of parts of other keys."""

    KLM = 2
    """Each part has its own length."""
    KSM = 3
    """All parts have one length."""


class MkeyContext(KeyContext, size=0x40):
    """It adds the fields that a work request cannot change."""

    access_mode_4_2 = bits(0x0, 26, 3)
    umr_en = bits(0x0, 15, 1)
    access_mode_1_0 = bits(0x0, 8, 2)
    length64 = bits(0xC, 31, 1)
    bsf_en = bits(0xC, 30, 1)  # signatures or encryption
    en_rinval = bits(0xC, 24, 1)
    pd = bits(0xC, 0, 24)
    max_entries = bits(0x34, 0, 32)
    log_entity_size = bits(0x38, 0, 5)


class CreateMkeyInput(DevxInput, size=0x110):
    """The entries follow."""

    pg_access = bits(0xC, 31, 1)
    context = Nested(0x10, MkeyContext)
    entries = bits(0x60, 0, 32)


# Queues. Each has a buffer and a doorbell record, which are named by a UMEM and an offset in it.


class DevxCqContext(Layout, size=0x40):
    cqe_sz = bits(0x0, 21, 3)
    is_collapsed = bits(0x0, 20, 1)
    ignores_overrun = bits(0x0, 17, 1)
    cqe_comp_en = bits(0x0, 14, 1)
    dbr_umem_id = bits(0x4, 0, 32)
    page_offset = bits(0x8, 6, 6)
    log_cq_size = bits(0xC, 24, 5)
    uar_page = bits(0xC, 0, 24)
    eqn = bits(0x14, 0, 8)
    dbr_addr = bits(0x38, 0, 64)


class CreateCqInput(DevxInput, size=0x110):
    context = Nested(0x10, DevxCqContext)
    umem_offset = bits(0x50, 0, 64)
    umem_id = bits(0x58, 0, 32)


class WqType(IntEnum):
    LINKED_LIST = 0
    CYCLIC = 1


class WqContext(Layout, size=0xC0):
    wq_type = bits(0x0, 28, 4)
    wq_signature = bits(0x0, 27, 1)
    page_offset = bits(0x4, 16, 5)
    limit = bits(0x4, 0, 16)
    pd = bits(0x8, 0, 24)
    dbr_addr = bits(0x10, 0, 64)
    log_wq_stride = bits(0x20, 16, 4)
    log_wq_sz = bits(0x20, 0, 5)
    dbr_umem_id = bits(0x28, 0, 32)
    umem_id = bits(0x2C, 0, 32)
    umem_offset = bits(0x30, 0, 64)


RMP_READY = 1


class CreateRmpInput(DevxInput, size=0x110):
    state = bits(0x20, 20, 4)
    basic_cyclic_rcv_wqe = bits(0x24, 31, 1)
    context = Nested(0x50, WqContext)


class DevxPath(Layout, size=0x2C):
    pkey_index = bits(0x0, 0, 16)
    grh = bits(0x4, 23, 1)
    mlid = bits(0x4, 16, 7)
    rlid = bits(0x4, 0, 16)
    ack_timeout = bits(0x8, 27, 5)
    src_addr_index = bits(0x8, 16, 8)
    stat_rate = bits(0x8, 8, 4)
    hop_limit = bits(0x8, 0, 8)
    tclass = bits(0xC, 20, 8)
    flow_label = bits(0xC, 0, 20)
    rgid_rip = Octets(0x10, 16)
    dscp = bits(0x20, 16, 6)
    eth_prio = bits(0x24, 28, 3)
    sl = bits(0x24, 24, 4)
    vhca_port_num = bits(0x24, 16, 8)


class DevxService(IntEnum):
    RC = 0
    UC = 1
    UD = 2
    XRC = 3
    DC = 5


class RqType(IntEnum):
    """Where a QP's receives come from."""

    OWN = 0
    SHARED = 1
    NONE = 3


class DevxQpContext(Layout, size=0xE8):
    state = bits(0x0, 28, 4)
    service = bits(0x0, 16, 8)
    pm_state = bits(0x0, 11, 2)
    offload_type = bits(0x0, 4, 4)
    wq_signature = bits(0x4, 31, 1)
    pd = bits(0x4, 0, 24)
    mtu = bits(0x8, 29, 3)
    log_msg_max = bits(0x8, 24, 5)
    log_rq_size = bits(0x8, 19, 4)
    log_rq_stride = bits(0x8, 16, 3)
    no_sq = bits(0x8, 15, 1)
    log_sq_size = bits(0x8, 11, 4)
    uar_page = bits(0xC, 0, 24)
    send_dbr_mode = bits(0x10, 30, 2)
    user_index = bits(0x10, 0, 24)
    remote_qpn = bits(0x14, 0, 24)
    path = Nested(0x18, DevxPath)
    log_sra_max = bits(0x70, 21, 3)
    retry_count = bits(0x70, 16, 3)
    rnr_retry = bits(0x70, 13, 3)
    next_send_psn = bits(0x78, 0, 24)
    log_num_dci_stream_channels = bits(0x7C, 24, 4)
    cqn_snd = bits(0x7C, 0, 24)
    log_rra_max = bits(0x90, 21, 3)
    remote_read = bits(0x90, 15, 1)
    remote_write = bits(0x90, 14, 1)
    remote_atomic = bits(0x90, 13, 1)
    page_offset = bits(0x90, 6, 6)
    min_rnr_nak = bits(0x94, 24, 5)
    next_rcv_psn = bits(0x94, 0, 24)
    cqn_rcv = bits(0x9C, 0, 24)
    dbr_addr = bits(0xA0, 0, 64)
    q_key = bits(0xA8, 0, 32)
    rq_type = bits(0xAC, 24, 3)
    srqn = bits(0xAC, 0, 24)
    dbr_umem_id = bits(0xE4, 0, 32)


class OptionalParameters(IntFlag):
    """The fields that a change of state sets only if it is asked to."""

    REMOTE_READ = 1 << 1
    REMOTE_ATOMIC = 1 << 2
    REMOTE_WRITE = 1 << 3
    PKEY_INDEX = 1 << 4
    Q_KEY = 1 << 5
    RNR_TIMEOUT = 1 << 6


class ModifyQpInput(DevxInput, size=0x110):
    opt_param_mask = bits(0x10, 0, 32)
    context = Nested(0x18, DevxQpContext)


class CreateQpInput(DevxInput, size=0x110):
    context = Nested(0x18, DevxQpContext)
    umem_offset = bits(0x100, 0, 64)
    umem_id = bits(0x108, 0, 32)


class QueryQpOutput(DevxOutput, size=0x110):
    context = Nested(0x18, DevxQpContext)


class DctContext(Layout, size=0x40):
    offload_type = bits(0x0, 4, 4)
    user_index = bits(0x4, 0, 24)
    cqn = bits(0x8, 0, 24)
    remote_read = bits(0xC, 19, 1)
    remote_write = bits(0xC, 18, 1)
    remote_atomic = bits(0xC, 17, 1)
    min_rnr_nak = bits(0x10, 8, 5)
    srqn = bits(0x14, 0, 24)
    pd = bits(0x18, 0, 24)
    tclass = bits(0x1C, 24, 8)
    flow_label = bits(0x1C, 0, 20)
    dc_access_key = bits(0x20, 0, 64)
    mtu = bits(0x28, 24, 3)
    port = bits(0x28, 16, 8)
    pkey_index = bits(0x28, 0, 16)
    my_addr_index = bits(0x2C, 16, 8)
    hop_limit = bits(0x2C, 0, 8)


class CreateDctInput(DevxInput, size=0x80):
    context = Nested(0x10, DctContext)
