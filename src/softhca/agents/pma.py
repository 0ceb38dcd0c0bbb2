"""The performance management agent: reads and clears the counters of a node's ports (IBA 16.1)."""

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
COUNTERS = {
    layout: {
        name: field
        for name, field in layout.FIELDS.items()
        if isinstance(field, Field) and hasattr(Counters(), name)
    }
    for layout in LAYOUTS.values()
}
SUMS = {total: (f"unicast_{total}", f"multicast_{total}") for total in ("xmit_packets", "rcv_packets")}


def clear(port: Port, report: PortCounters | PortCountersExtended) -> None:
    """Both attributes show the same counters, so clearing one clears the other."""
    selected = report.counter_select
    if isinstance(report, PortCounters):
        selected |= report.more_select << PortCounters.counter_select.width
    for bit, name in enumerate(COUNTERS[type(report)]):
        if selected >> bit & 1:
            for part in SUMS.get(name, (name,)):
                setattr(port.counters, part, 0)


def access(arrival: Port, mad: PmaMad, is_set: bool) -> bytes:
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
    for port in ports if is_set else ():
        clear(port, report)
    for name, field in COUNTERS[type(report)].items():  # a counter stops at its highest value
        setattr(
            report, name, min(sum(getattr(port.counters, name) for port in ports), (1 << field.width) - 1)
        )
    return bytes(report)


def answer_pma(arrival: Port, mad: PmaMad) -> None:
    """Turns a Get or a Set into its response."""
    is_set, mad.method = mad.method == Method.SET, Method.GET_RESPONSE
    try:
        mad.payload = access(arrival, mad, is_set)
    except Refused as refusal:
        mad.status = refusal.status
