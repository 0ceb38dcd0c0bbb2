"""Which functions answer each request of RDMA netlink."""

from errno import EPERM

from softhca.host.netlink.dispatch import NetlinkOperation, NetlinkRequest
from softhca.host.netlink.rdma import devices, resources, statistics
from softhca.host.netlink.rdma.abi import NldevCommand
from softhca.host.netlink.rdma.device_files import get_device_file
from softhca.verbs.errors import VerbError, invalid

OPERATIONS: dict[int, NetlinkOperation] = {
    NldevCommand.GET: NetlinkOperation(devices.get_device, devices.dump_devices),
    NldevCommand.PORT_GET: NetlinkOperation(devices.get_port, devices.dump_ports),
    NldevCommand.SYS_GET: NetlinkOperation(devices.get_system),
    NldevCommand.GET_CHARDEV: NetlinkOperation(get_device_file),
    NldevCommand.RES_GET: NetlinkOperation(resources.get_summary, resources.dump_summaries),
    NldevCommand.RES_PD_GET: NetlinkOperation(resources.PDS.get, resources.PDS.dump),
    NldevCommand.RES_CQ_GET: NetlinkOperation(resources.CQS.get, resources.CQS.dump),
    NldevCommand.RES_QP_GET: NetlinkOperation(resources.QPS.get, resources.QPS.dump),
    NldevCommand.RES_CM_ID_GET: NetlinkOperation(resources.CM_IDS.get, resources.CM_IDS.dump),
    NldevCommand.RES_MR_GET: NetlinkOperation(resources.MRS.get, resources.MRS.dump),
    NldevCommand.RES_CTX_GET: NetlinkOperation(resources.CONTEXTS.get, resources.CONTEXTS.dump),
    NldevCommand.RES_SRQ_GET: NetlinkOperation(resources.SRQS.get, resources.SRQS.dump),
    NldevCommand.STAT_GET: NetlinkOperation(statistics.get_statistics, statistics.dump_statistics),
    NldevCommand.STAT_GET_STATUS: NetlinkOperation(statistics.get_counter_names),
}
FOR_ADMINISTRATORS = {command.value: command.name for command in NldevCommand if command not in OPERATIONS}
"""These commands change something or show a driver's private data, so they need CAP_NET_ADMIN."""


def find_rdma_operation(request: NetlinkRequest) -> NetlinkOperation:
    kind = request.kind
    if kind in FOR_ADMINISTRATORS:
        command = FOR_ADMINISTRATORS[kind]
        raise VerbError(
            EPERM, f"the RDMA command {command} needs CAP_NET_ADMIN, which no program has on a node"
        )
    if kind not in OPERATIONS:
        raise invalid(f"RDMA netlink has no request of the kind {kind:#x}")
    return OPERATIONS[kind]
