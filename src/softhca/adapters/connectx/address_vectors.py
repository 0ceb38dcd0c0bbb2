"""The address vector (AV) by which a work queue element names its own destination.

On a ConnectX an address handle is only memory of the provider, which copies it into each request. On
InfiniBand the driver never hears of it. So an AV is first checked here, when a request uses it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.adapters.connectx.formats import CompactAv, ExtendedAv
from softhca.fabric.port import Port
from softhca.native import Buffer
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Status
from softhca.transport.path import Path
from softhca.transport.work import WorkError
from softhca.verbs.errors import VerbError
from softhca.wire.route import GlobalRoute
from softhca.wire.sa import RATE_CODES

PATH_OFFSET: Final = CompactAv.dlid.offset  # The fields before this one name a QP, and not the way to it.
MAX_KNOWN_PATHS: Final = 4096
# The static rate in Gb/s that each of the card's codes stands for. Code 0 sets no limit.
CARD_GIGABITS: Final[tuple[float, ...]] = (0, 56, 25, 100, 200, 50, 400, 2.5, 10, 30, 5, 20, 40, 60, 80, 120)
STATIC_RATES: Final[tuple[int, ...]] = tuple([RATE_CODES.get(gigabits, 0) for gigabits in CARD_GIGABITS])


def encode_rate(static_rate: int) -> int:
    """The card's code for an `enum ibv_rate`. A rate that the card does not know sets no limit."""
    return STATIC_RATES.index(static_rate) if static_rate in STATIC_RATES else 0


def decode_av(av: ExtendedAv, port: Port) -> AddressVector:
    route = None
    if av.has_grh or (port.is_roce() and av.is_extended):
        route = GlobalRoute(av.dgid, av.sgid_index, av.flow_label, av.hop_limit, av.traffic_class)
    rate = STATIC_RATES[av.static_rate]
    if port.is_roce():  # The field for the LID has a UDP port, and that for the SL has a priority.
        return AddressVector(0, port.number, av.sl >> 1, 0, rate, route)
    return AddressVector(av.dlid, port.number, av.sl, av.source_path_bits, rate, route)


def encode_av(address: AddressVector, is_roce: bool) -> ExtendedAv:
    av = ExtendedAv(is_extended=True, dlid=address.dlid, static_rate=encode_rate(address.static_rate))
    av.put(0, CompactAv.sl, address.sl << is_roce)  # Unlike an assignment, `put` cuts a value to its field.
    av.put(0, CompactAv.source_path_bits, address.source_path_bits)
    if (route := address.route) is not None:
        av.has_grh, av.dgid, av.sgid_index = not is_roce, route.dgid, route.sgid_index
        av.flow_label, av.hop_limit, av.traffic_class = route.flow_label, route.hop_limit, route.traffic_class
    return av


@final
class PathCache:
    """The paths from one port, by the bytes of their AVs. Making a path costs more than sending a message.

    `make_path` raises VerbError for an address that the port cannot send to.
    """

    def __init__(self, port: Port, make_path: Callable[[AddressVector], Path]) -> None:
        self.port = port
        self.make_path = make_path
        self.paths: dict[bytes, Path] = {}

    def find(self, wqe: Buffer, at: int, size: int) -> Path:
        key: bytes = wqe.read(at + PATH_OFFSET, size - PATH_OFFSET)
        path: Path | None = self.paths.get(key)
        if path is None:
            av = ExtendedAv()
            av.copy(0, wqe, at, size)
            try:
                path = self.make_path(decode_av(av, self.port))
            except VerbError as error:
                raise WorkError(Status.LOC_QP_OP_ERR, f"its address vector is wrong: {error}") from None
            if len(self.paths) == MAX_KNOWN_PATHS:
                self.paths.clear()
            self.paths[key] = path
        return path
