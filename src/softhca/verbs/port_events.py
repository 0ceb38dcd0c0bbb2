"""How a driver learns that a subnet manager has changed one of its ports."""

from collections.abc import Iterator

from softhca.transport.codes import Event
from softhca.verbs.attributes import PortAttributes
from softhca.wire.mad import PortInfo, Smp, SmpAttribute


def events_of_set(request: Smp, old: PortAttributes) -> Iterator[Event]:
    """The events that follow when a subnet manager has changed a port with this request.

    A card reports none of them. Its driver derives them from the subnet management packets (SMPs) that it
    passes to the firmware. `old` is the port as it was before the request.
    """
    if request.attribute == SmpAttribute.PORT_INFO:
        info = PortInfo.parse(request.payload)
        if info.client_reregister:
            yield Event.CLIENT_REREGISTER
        if info.lid != old.lid:
            yield Event.LID_CHANGE
        if (info.sm_lid, info.sm_sl) != (old.sm_lid, old.sm_sl):
            yield Event.SM_CHANGE
    elif request.attribute == SmpAttribute.PKEY_TABLE:
        yield Event.PKEY_CHANGE
    elif request.attribute == SmpAttribute.GUID_INFO:
        yield Event.GID_CHANGE
