"""Claims a range of loopback addresses for a fabric's nodes, so that fabrics do not share TCP or UDP ports.

The range is claimed in blocks of 65,536 addresses, 127.77.0.0/16 first. To claim a block, the daemon binds an
abstract Unix socket that is named after it. Such a name belongs to a network namespace, as the addresses do.
It is shared by all users, and it is freed when the daemon ends, however that happens.
"""

import socket
from errno import EADDRINUSE
from ipaddress import IPv4Address

from softhca.host.addresses import LOOPBACK_NETWORK, NODE_NETWORK
from softhca.support.errors import FabricError

BLOCK_SIZE = NODE_NETWORK.num_addresses
# The last block is left out, because it has the broadcast address of the loopback network.
BLOCKS = range(int(NODE_NETWORK[0]), int(LOOPBACK_NETWORK[-BLOCK_SIZE]), BLOCK_SIZE)


class AddressRange:
    def __init__(self, listen: str | None, has_owner_on_node: bool) -> None:
        self.claims: list[socket.socket] = []
        self.unusable = {int(IPv4Address(listen)) // BLOCK_SIZE * BLOCK_SIZE} if listen else set()
        # On a node, the first block names the nodes of that node's fabric. So an owner that runs on a node
        # could not reach ours there.
        if has_owner_on_node:
            self.unusable.add(BLOCKS[0])

    def claim(self, size: int) -> range:
        for block in BLOCKS:
            if not self.claim_block(block):
                self.release()
            elif (claimed := len(self.claims) * BLOCK_SIZE) >= size:
                return range(block + BLOCK_SIZE - claimed, block + BLOCK_SIZE)
        self.release()
        raise FabricError(
            f"other fabrics have all addresses from {IPv4Address(BLOCKS.start)} to "
            f"{IPv4Address(BLOCKS.stop - 1)}: end some of them"
        )

    def claim_block(self, block: int) -> bool:
        if block in self.unusable:
            return False
        self.claims.append(socket.socket(socket.AF_UNIX))
        try:
            self.claims[-1].bind(f"\0softhca {IPv4Address(block)}")
        except OSError as error:
            if error.errno != EADDRINUSE:
                raise
            return False
        return True

    def release(self) -> None:
        while self.claims:
            self.claims.pop().close()
