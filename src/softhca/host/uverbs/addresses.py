"""Address vectors to and from the two forms that the ABI has for them."""

from dataclasses import asdict, fields

from softhca.host.uverbs.abi import AhAttributes, QpDestination
from softhca.transport.attributes import AddressVector, GlobalRoute

LOCAL_FIELDS = [field.name for field in fields(AddressVector) if field.name != "route"]
GLOBAL_FIELDS = [field.name for field in fields(GlobalRoute)]


def read_address(source: AhAttributes | QpDestination) -> AddressVector:
    route = (
        GlobalRoute(**{name: getattr(source, name) for name in GLOBAL_FIELDS}) if source.is_global else None
    )
    return AddressVector(**{name: getattr(source, name) for name in LOCAL_FIELDS}, route=route)


def fields_of(av: AddressVector) -> dict[str, int | bytes]:
    route = {} if av.route is None else {"is_global": 1, **asdict(av.route)}
    return {name: getattr(av, name) for name in LOCAL_FIELDS} | route


def write_address(av: AddressVector) -> QpDestination:
    return QpDestination(**fields_of(av))


def write_ah_attributes(av: AddressVector) -> AhAttributes:
    return AhAttributes(**fields_of(av))
