"""Converts address vectors to and from the card's two forms: a connection's path, and a datagram's."""

from softhca.adapters.infinihost.formats.contexts import QpPath
from softhca.adapters.infinihost.formats.entries import AddressVectorEntry
from softhca.transport.attributes import AddressVector
from softhca.wire.route import GlobalRoute

LOCAL_FIELDS = ("dlid", "port", "sl", "source_path_bits")
GLOBAL_FIELDS = ("dgid", "flow_label", "hop_limit", "traffic_class")
PATH_BITS_MASK = (1 << QpPath.source_path_bits.width) - 1


def read_address(source: QpPath | AddressVectorEntry, gids: int) -> AddressVector:
    """The card numbers the GIDs of all ports in one sequence. `gids` is how many each port has."""
    route = {name: getattr(source, name) for name in GLOBAL_FIELDS}
    return AddressVector(
        **{name: getattr(source, name) for name in LOCAL_FIELDS},
        route=GlobalRoute(**route, sgid_index=source.gid_index % gids) if source.has_grh else None,
    )


def write_address(target: QpPath | AddressVectorEntry, av: AddressVector) -> None:
    target.dlid, target.port, target.sl = av.dlid, av.port, av.sl
    target.source_path_bits = av.source_path_bits & PATH_BITS_MASK
    target.has_grh = av.route is not None
    if av.route is not None:
        target.gid_index = av.route.sgid_index
        for name in GLOBAL_FIELDS:
            setattr(target, name, getattr(av.route, name))
