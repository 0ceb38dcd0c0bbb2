"""The performance management agent (PMA), which reads and clears the counters of a node's ports (IBA 16.1).

Tools such as `perfquery` ask it for PortCounters, which has the errors and 32-bit counts of traffic, or for
PortCountersExtended, which has 64-bit counts. Optional attributes split the errors by their cause, the
traffic by its service level (SL), and the waiting by its virtual lane (VL). An agent refuses those for which
it has no counters.

A request names one port, or asks for the sum over all. A Set clears the counters that it selects. A counter
does not wrap, but stops at its highest value.
"""

from collections.abc import Callable

from softhca.agents.port_info import RESPONSE_TIME, addressed_port
from softhca.fabric.counters import Counters
from softhca.fabric.port import Port
from softhca.fabric.switch import Switch
from softhca.native import Field
from softhca.wire.mad import BASE_VERSION, CLASS_PORT_INFO, ClassPortInfo, MadStatus, Method, Refused
from softhca.wire.performance import (
    ALL_PORTS,
    PMA_CLASS_VERSION,
    CounterSelection,
    LaneCounters,
    LevelCounters,
    PmaAttribute,
    PmaCapability,
    PmaMad,
    PortCounters,
    PortCountersExtended,
    PortRcvErrorDetails,
    PortXmitDiscardDetails,
)

CAPABILITIES = PmaCapability.ALL_PORT_SELECT | PmaCapability.EXTENDED_WIDTH | PmaCapability.XMIT_WAIT
# These counters are sums, so clearing one means clearing its parts.
SUMS = {total: (f"unicast_{total}", f"multicast_{total}") for total in ("xmit_packets", "rcv_packets")}


class NamedCounters:
    """An attribute whose fields show the port's counters of the same names.

    Two attributes may show the same counter, and a Set of one then also clears it in the other.
    """

    def __init__(self, layout: type[CounterSelection]) -> None:
        self.layout = layout
        counters = Counters()
        shown = {
            name: field
            for name, field in layout.FIELDS.items()
            if isinstance(field, Field) and hasattr(counters, name)
        }
        self.names, self.fields = tuple(shown), tuple(shown.values())

    def read(self, port: Port, index: int) -> int:
        return int(getattr(port.counters, self.names[index]))

    def clear(self, port: Port, index: int) -> None:
        name = self.names[index]
        for part in SUMS.get(name, (name,)):
            setattr(port.counters, part, 0)


class CounterRow:
    """An attribute with a counter for each SL or each VL. `table_of` gives a port's, by that number."""

    def __init__(
        self, layout: type[LevelCounters | LaneCounters], table_of: Callable[[Port], dict[int, int]]
    ) -> None:
        self.layout = layout
        self.fields = layout.ROW
        self.table_of = table_of

    def read(self, port: Port, index: int) -> int:
        return self.table_of(port).get(index, 0)

    def clear(self, port: Port, index: int) -> None:
        self.table_of(port).pop(index, None)


ATTRIBUTES: dict[int, NamedCounters | CounterRow] = {
    PmaAttribute.PORT_COUNTERS: NamedCounters(PortCounters),
    PmaAttribute.PORT_COUNTERS_EXTENDED: NamedCounters(PortCountersExtended),
    PmaAttribute.PORT_RCV_ERROR_DETAILS: NamedCounters(PortRcvErrorDetails),
    PmaAttribute.PORT_XMIT_DISCARD_DETAILS: NamedCounters(PortXmitDiscardDetails),
    PmaAttribute.PORT_XMIT_DATA_SL: CounterRow(LevelCounters, lambda port: port.xmit_by_level.table()),
    PmaAttribute.PORT_RCV_DATA_SL: CounterRow(LevelCounters, lambda port: port.rcv_by_level.table()),
    PmaAttribute.PORT_VL_XMIT_WAIT_COUNTERS: CounterRow(LaneCounters, lambda port: port.egress.lane_waits),
    PmaAttribute.SW_PORT_VL_CONGESTION: CounterRow(LaneCounters, lambda port: port.egress.lane_discards),
}


def selected_counters(report: CounterSelection) -> int:
    """A mask, in which bit n stands for the attribute's counter n."""
    if isinstance(report, PortCounters):
        return report.counter_select | report.counter_select_2 << PortCounters.counter_select.width
    return report.counter_select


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
    attribute = ATTRIBUTES.get(mad.attribute)
    is_for_switch = mad.attribute == PmaAttribute.SW_PORT_VL_CONGESTION
    if attribute is None or (is_for_switch and not isinstance(arrival.node, Switch)):
        raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
    report = attribute.layout.parse(mad.payload)
    if report.port_select == ALL_PORTS:
        ports = list(arrival.node.ports.values())
    else:
        ports = [addressed_port(arrival, report.port_select)]
    to_clear = selected_counters(report) if is_set else 0
    for index in range(len(attribute.fields)):
        if to_clear >> index & 1:
            for port in ports:
                attribute.clear(port, index)
    for index, field in enumerate(attribute.fields):
        total = sum(attribute.read(port, index) for port in ports)
        report.put(0, field, min(total, (1 << field.width) - 1))
    return bytes(report)


def answer_pma(arrival: Port, mad: PmaMad) -> None:
    """Turns a Get or a Set into its response."""
    is_set, mad.method = mad.method == Method.SET, Method.GET_RESPONSE
    try:
        mad.payload = get_or_set(arrival, mad, is_set)
    except Refused as refusal:
        mad.status = refusal.status
