"""Address handles (AHs) of kernel users. A program's provider makes its own, without the driver."""

from softhca.adapters.infinihost.formats.addresses import AddressFormat
from softhca.adapters.infinihost.formats.entries import AddressVectorEntry, DatagramSegment
from softhca.adapters.mthca.hardware import Hardware
from softhca.adapters.mthca.pd import MthcaPd
from softhca.transport.attributes import AddressVector
from softhca.verbs.objects import AddressHandle


class MthcaAh(AddressHandle):
    """`segment` goes into each send that uses the handle. For Arbel it holds the address vector. For Tavor it
    points to the vector, which the card then reads by DMA.
    """

    def __init__(self, hardware: Hardware, addresses: AddressFormat, pd: MthcaPd, av: AddressVector) -> None:
        super().__init__(pd.device)
        self.bus = hardware.bus
        self.av = av
        vector = AddressVectorEntry(pd=pd.number)
        addresses.write(vector, av)
        vector.gid_index += (av.port - 1) << hardware.limits.log_max_gid
        self.window = None if hardware.is_memfree else self.bus.grant_buffer(vector)
        if self.window is None:
            self.segment = bytes(DatagramSegment(av=vector))
        else:
            self.segment = bytes(DatagramSegment(av_lkey=pd.physical_key(), av_address=self.window.start))

    def _destroy(self) -> None:
        if self.window is not None:
            self.bus.revoke(self.window)
