import pytest

from softhca.host.pci_bus import format_cpu_mask


@pytest.mark.parametrize(
    ("cpus", "mask"),
    [
        ("0", "1"),
        ("0-3,8", "10f"),
        ("0-31", "ffffffff"),
        ("32", "1,00000000"),
        ("0,4-71", "ff,ffffffff,fffffff1"),
    ],
)
def test_a_list_of_processors_becomes_a_mask_of_32_bit_words(cpus, mask):
    assert format_cpu_mask(cpus) == mask
