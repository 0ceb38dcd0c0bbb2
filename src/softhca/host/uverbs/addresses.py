"""Converts address vectors to and from the two layouts that the ABI has for them.

An address vector describes the way to a destination: its local identifier (LID), the service level (SL) and
the local port. It has a global route too if the packets are to carry a global route header (GRH).
"""

from dataclasses import fields

from softhca.host.uverbs.abi import AhAttributes, QpDestination
from softhca.verbs import AddressVector
from softhca.wire.headers import Grh, Lrh
from softhca.wire.route import GlobalRoute

# Linux's drivers cut these to the width of the packet's field, and programs rely on that.
FLOW_LABEL_MASK = (1 << Grh.flow_label.width) - 1
SL_MASK = (1 << Lrh.sl.width) - 1
LOCAL_FIELDS = [field.name for field in fields(AddressVector) if field.name != "route"]
GLOBAL_FIELDS = [field.name for field in fields(GlobalRoute)]


def read_address(source: AhAttributes | QpDestination) -> AddressVector:
    route = None
    if source.is_global:
        values = {name: getattr(source, name) for name in GLOBAL_FIELDS}
        values["flow_label"] &= FLOW_LABEL_MASK
        route = GlobalRoute(**values)
    local = {name: getattr(source, name) for name in LOCAL_FIELDS}
    local["sl"] &= SL_MASK
    return AddressVector(**local, route=route)


def fields_of(av: AddressVector) -> dict[str, int | bytes]:
    values = {name: getattr(av, name) for name in LOCAL_FIELDS}
    if av.route is not None:
        values |= {name: getattr(av.route, name) for name in GLOBAL_FIELDS} | {"is_global": 1}
    return values


def write_address(av: AddressVector) -> QpDestination:
    return QpDestination(**fields_of(av))


def write_ah_attributes(av: AddressVector) -> AhAttributes:
    return AhAttributes(**fields_of(av))
