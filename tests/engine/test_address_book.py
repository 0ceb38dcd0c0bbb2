"""Every address that a fabric hands out is unique, and leads back to its node and port."""

import tempfile
from ipaddress import IPv4Address
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from softhca.daemon.address_range import BLOCK_SIZE, AddressRange
from softhca.host.network.address_book import ENTRY, HEADER, AddressBook, NodeListing


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=300),
    st.lists(st.integers(1, 0x7FFE), max_size=3, unique=True),
    st.integers(77, 254),
)
def test_addresses_are_unique_and_name_their_owners(port_counts, partitions, block):
    start = int(IPv4Address(f"127.{block}.0.0"))
    nodes = [NodeListing(f"host{number}", count) for number, count in enumerate(port_counts, start=1)]
    with tempfile.TemporaryDirectory() as folder:
        book = AddressBook(Path(folder, "book"), nodes, "ib", lambda size: range(start, start + BLOCK_SIZE))
        owners = [(book.node_address(node), node, None) for node in range(1, len(nodes) + 1)]
        for node, count in enumerate(port_counts, start=1):
            owners += [(book.port_address(node, rail), node, rail) for rail in range(count)]
        for _, node, rail in [owner for owner in owners if owner[2] is not None][-4:]:
            owners += [
                (book.partition_address(node, rail, pkey, "child").ip, node, rail) for pkey in partitions
            ]
        data = book.path.read_bytes()
    assert len({address for address, _, _ in owners}) == len(owners)
    assert [book.owner(address) for address, _, _ in owners] == [owner[1:] for owner in owners]
    entries = list(ENTRY.iter_unpack(data[HEADER.size :]))
    assert HEADER.unpack_from(data)[-1] == len(entries) == len(owners) + 2 * len(nodes)
    assert {(int(address), node) for address, node, _ in owners} <= {entry[:2] for entry in entries}
    assert [entry[0] - start for entry in entries[: len(nodes)]] == list(range(1, len(nodes) + 1))


def test_ranges_do_not_overlap_each_other_or_the_address_of_listen():
    claimants = [AddressRange("127.79.0.2", has_owner_on_node=False) for _ in range(3)]
    sizes = (10, 2 * BLOCK_SIZE + 1, 10)
    try:
        ranges = [claimant.claim(size) for claimant, size in zip(claimants, sizes, strict=True)]
    finally:
        for claimant in claimants:
            claimant.release()
    assert [len(one) // BLOCK_SIZE for one in ranges] == [1, 3, 1]
    blocks = [block for one in ranges for block in one[::BLOCK_SIZE]]
    assert len({*blocks, int(IPv4Address("127.79.0.0"))}) == 6
