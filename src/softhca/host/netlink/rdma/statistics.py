"""The answers about counters.

Each port has the hardware counters that sysfs also shows. Linux can give a set of queue pairs (QPs) counters
of their own, but only an administrator can ask for that, so a node has none. A memory region has counters
only if its driver provides them, and those of a node do not.
"""

from collections.abc import Iterable
from errno import ENOENT

from softhca.host.hw_counters import hw_counters
from softhca.host.netlink.dispatch import NetlinkRequest
from softhca.host.netlink.messages import NetlinkMessage
from softhca.host.netlink.rdma import abi
from softhca.host.netlink.rdma.request import NldevRequest, identify
from softhca.host.netlink.rdma.resources import MRS
from softhca.verbs.errors import VerbError, invalid

QPS_HAVE_NO_COUNTERS = 0  # The mode in which Linux gives a new QP no counters of its own.


def counters_of(asked: NldevRequest) -> dict[str, int]:
    return hw_counters(asked.device(), asked.port())


def answer_about_port(request: NetlinkRequest, attributes: bytes) -> NetlinkMessage:
    asked = NldevRequest(request)
    return NetlinkMessage(request.kind, identify(asked.device()) + abi.PORT_INDEX(asked.port()) + attributes)


def is_about_regions(asked: NldevRequest) -> bool:
    """A request names a kind of object by the attribute of its table. Only QPs and regions are allowed."""
    table = asked.require(abi.STAT_RES)
    if table not in (abi.RES_QP.number, abi.RES_MR.number):
        raise invalid("only QPs and memory regions have counters")
    return table == abi.RES_MR.number


def get_statistics(request: NetlinkRequest) -> NetlinkMessage:
    asked = NldevRequest(request)
    if asked.number(abi.STAT_RES) is None:
        counters = (
            abi.STAT_HWCOUNTER_ENTRY(
                abi.STAT_HWCOUNTER_ENTRY_NAME(name), abi.STAT_HWCOUNTER_ENTRY_VALUE(value)
            )
            for name, value in counters_of(asked).items()
        )
        return answer_about_port(request, abi.STAT_HWCOUNTERS(*counters))
    if is_about_regions(asked):
        return MRS.get(request)
    if asked.number(abi.STAT_COUNTER_ID) is not None:
        raise VerbError(ENOENT, "no QP has counters of its own")
    asked.require(abi.STAT_MODE)
    return answer_about_port(request, abi.STAT_MODE(QPS_HAVE_NO_COUNTERS))


def dump_statistics(request: NetlinkRequest) -> Iterable[NetlinkMessage]:
    asked = NldevRequest(request)
    if is_about_regions(asked):
        return MRS.dump(request)
    asked.device()
    asked.optional_port()
    return ()


def get_counter_names(request: NetlinkRequest) -> NetlinkMessage:
    """Linux also marks the counters that can be turned off here. A node has no such counter."""
    counters = (
        abi.STAT_HWCOUNTER_ENTRY(abi.STAT_HWCOUNTER_ENTRY_NAME(name), abi.STAT_HWCOUNTER_INDEX(index))
        for index, name in enumerate(counters_of(NldevRequest(request)))
    )
    return answer_about_port(request, abi.STAT_HWCOUNTERS(*counters))
