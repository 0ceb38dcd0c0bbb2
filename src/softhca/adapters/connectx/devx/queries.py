"""The commands that ask about the adapter and its port. A capability that is not named here reads as 0."""

from collections.abc import Callable

from softhca.adapters.connectx.abi import CQE_VERSION
from softhca.adapters.connectx.context import LOG_UAR_SIZE, REGISTER_SIZE
from softhca.adapters.connectx.device import ConnectXDevice
from softhca.adapters.connectx.devx.formats import (
    AtomicCapabilities,
    AtomicOperations,
    CapabilityGroup,
    DevxInput,
    DevxOpcode,
    GeneralCapabilities,
    QueryCapInput,
    QueryCapOutput,
    QueryLagOutput,
    QueryVportInput,
    QueryVportOutput,
    VportContext,
)
from softhca.adapters.connectx.devx.table import DevxCall, DevxFunction, command, refuse_features
from softhca.adapters.connectx.formats import (
    MASKED_SIZES,
    MAX_QUEUE_LENGTH,
    MAX_RECEIVE_WQE_SIZE,
    MAX_SEND_WQE_SIZE,
)
from softhca.transport.indirect import MAX_PARTS
from softhca.verbs.numbers import log2
from softhca.wire.layout import Layout


def general_capabilities(device: ConnectXDevice) -> GeneralCapabilities:
    limits = device.attributes
    return GeneralCapabilities(
        log_max_qp=log2(limits.max_qp),
        log_max_cq=log2(limits.max_cq),
        log_max_rmp=log2(limits.max_srq),
        log_max_mkey=log2(limits.max_mr),
        log_max_pd=log2(limits.max_pd),
        log_max_cq_sz=log2(limits.max_cqe + 1),
        log_max_qp_sz=log2(MAX_QUEUE_LENGTH),
        log_max_srq_sz=log2(MAX_QUEUE_LENGTH),
        log_max_wq_sz=log2(MAX_QUEUE_LENGTH),
        max_wqe_sz_sq=MAX_SEND_WQE_SIZE,
        max_wqe_sz_sq_dc=MAX_SEND_WQE_SIZE,
        max_wqe_sz_rq=MAX_RECEIVE_WQE_SIZE,
        log_max_msg=log2(device.max_message),
        log_max_ra_req_qp=log2(limits.max_qp_init_rd_atom),
        log_max_ra_req_dc=log2(limits.max_qp_init_rd_atom),
        log_max_ra_res_qp=log2(limits.max_qp_rd_atom),
        log_max_ra_res_dc=log2(limits.max_qp_rd_atom),
        local_ca_ack_delay=limits.local_ca_ack_delay,
        device_frequency_khz=limits.hca_core_clock,
        num_ports=limits.phys_port_cnt,
        is_ethernet=device.is_roce,
        roce=device.is_roce,
        max_indirection=1,
        fixed_buffer_size=True,
        log_max_klm_list_size=log2(MAX_PARTS),
        cqe_version=CQE_VERSION,
        cq_oi=True,
        compact_address_vector=True,
        rc=True,
        dct=True,
        atomic=True,
        log_pg_sz=LOG_UAR_SIZE,
        bf=True,
        log_bf_reg_size=log2(REGISTER_SIZE),
    )


def atomic_capabilities(device: ConnectXDevice) -> AtomicCapabilities:
    return AtomicCapabilities(
        is_host_endian=True,
        supports_host_endian=True,
        atomic_operations=sum(AtomicOperations),
        atomic_size_qp=sum(MASKED_SIZES.values()),
        atomic_size_dc=sum(MASKED_SIZES.values()),
    )


GROUPS: dict[int, Callable[[ConnectXDevice], Layout]] = {
    CapabilityGroup.GENERAL: general_capabilities,
    CapabilityGroup.ATOMIC: atomic_capabilities,
}


@command(DevxFunction.GENERAL, QueryCapInput, DevxOpcode.QUERY_HCA_CAP, needs_devx=False)
def query_capabilities(call: DevxCall, request: QueryCapInput) -> QueryCapOutput:
    """The present values are also the highest, since no command changes them."""
    describe = GROUPS.get(request.group)
    return QueryCapOutput(capabilities=b"" if describe is None else bytes(describe(call.device)))


@command(DevxFunction.GENERAL, DevxInput, DevxOpcode.QUERY_LAG)
def query_link_aggregation(call: DevxCall, request: DevxInput) -> QueryLagOutput:
    """A link aggregation group (LAG) bonds two ports, and this adapter has one."""
    return QueryLagOutput(lag_state=0)


@command(DevxFunction.GENERAL, QueryVportInput, DevxOpcode.QUERY_HCA_VPORT_CONTEXT, needs_devx=False)
def query_vport(call: DevxCall, request: QueryVportInput) -> QueryVportOutput:
    """A virtual port (vport) is a PCI function's view of a port. An adapter with one port also takes 0."""
    refuse_features(request, "other_vport")
    device, number = call.device, request.port_num or 1
    port = device.query_port(number)
    context = VportContext(
        port_physical_state=port.phys_state,
        port_state=port.state,
        vport_state=port.state,
        system_image_guid=device.attributes.sys_image_guid,
        port_guid=device.adapter.ports[number].guid,
        node_guid=device.attributes.node_guid,
        cap_mask1=port.port_cap_flags,
        lid=port.lid,
        lmc=port.lmc,
        subnet_timeout=port.subnet_timeout,
        sm_lid=port.sm_lid,
        sm_sl=port.sm_sl,
        qkey_violation_counter=port.qkey_viol_cntr,
        pkey_violation_counter=port.bad_pkey_cntr,
    )
    return QueryVportOutput(context=context)
