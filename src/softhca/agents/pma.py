"""The performance management agent (PMA), which reads and clears the counters of a node's ports (IBA 16.1).

Tools such as `perfquery` ask it for PortCounters, which has the errors and 32-bit counts of traffic, or for
PortCountersExtended, which has 64-bit counts. A request names one port, or asks for the sum over all. A Set
clears the counters that it selects. A counter does not wrap, but stops at its highest value.
"""

from softhca.agents.port_info import RESPONSE_TIME, addressed_port
from softhca.fabric.counters import Counters
from softhca.fabric.port import Port
from softhca.native import Field
from softhca.wire.mad import BASE_VERSION, CLASS_PORT_INFO, ClassPortInfo, MadStatus, Method, Refused
from softhca.wire.performance import (
    ALL_PORTS,
    PMA_CLASS_VERSION,
    PmaAttribute,
    PmaCapability,
    PmaMad,
    PortCounters,
    PortCountersExtended,
)

CAPABILITIES = PmaCapability.ALL_PORT_SELECT | PmaCapability.EXTENDED_WIDTH | PmaCapability.XMIT_WAIT
LAYOUTS: dict[int, type[PortCounters | PortCountersExtended]] = {
    PmaAttribute.PORT_COUNTERS: PortCounters,
    PmaAttribute.PORT_COUNTERS_EXTENDED: PortCountersExtended,
}
# The fields of each layout that show the counter of the same name, in the order of their select bits.
COUNTERS = {
    layout: {
        name: field
        for name, field in layout.FIELDS.items()
        if isinstance(field, Field) and hasattr(Counters(), name)
    }
    for layout in LAYOUTS.values()
}
# These counters are sums, so clearing one means clearing its parts.
SUMS = {total: (f"unicast_{total}", f"multicast_{total}") for total in ("xmit_packets", "rcv_packets")}


def clear_counters(port: Port, report: PortCounters | PortCountersExtended) -> None:
    """Both attributes show the same counters, so a Set of one also clears them in the other."""
    selected = report.counter_select
    if isinstance(report, PortCounters):
        selected |= report.counter_select_2 << PortCounters.counter_select.width
    for bit, name in enumerate(COUNTERS[type(report)]):
        if selected >> bit & 1:
            for part in SUMS.get(name, (name,)):
                setattr(port.counters, part, 0)


def get_or_set(arrival: Port, mad: PmaMad, is_set: bool) -> bytes:
    if (mad.base_version, mad.class_version) != (BASE_VERSION, PMA_CLASS_VERSION):
        raise Refused(MadStatus.BAD_VERSION)
    if mad.attribute == CLASS_PORT_INFO and not is_set:
        info = ClassPortInfo(
            base_version=BASE_VERSION,
            class_version=PMA_CLASS_VERSION,
            capabilities=CAPABILITIES,
            response_time=RESPONSE_TIME,
        )
        return bytes(info)
    if mad.attribute not in LAYOUTS:
        raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
    report = LAYOUTS[mad.attribute].parse(mad.payload)
    if report.port_select == ALL_PORTS:
        ports = list(arrival.node.ports.values())
    else:
        ports = [addressed_port(arrival, report.port_select)]
    if is_set:
        for port in ports:
            clear_counters(port, report)
    for name, field in COUNTERS[type(report)].items():
        total = sum(getattr(port.counters, name) for port in ports)
        setattr(report, name, min(total, (1 << field.width) - 1))
    return bytes(report)


def answer_pma(arrival: Port, mad: PmaMad) -> None:
    """Turns a Get or a Set into its response."""
    is_set, mad.method = mad.method == Method.SET, Method.GET_RESPONSE
    try:
        mad.payload = get_or_set(arrival, mad, is_set)
    except Refused as refusal:
        mad.status = refusal.status
