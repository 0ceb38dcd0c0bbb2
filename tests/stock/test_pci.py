"""hwloc, pciutils and UCX find the adapters on the PCI bus."""

import re
from itertools import count, islice
from xml.etree import ElementTree

import conda
import pytest
from fabrics import tool
from harness import run, watched_fabric

DOMAIN = "1b00"
# The class, the ids, the driver, the link's speed in GT/s and its lanes, for each adapter and link layer.
IDENTITIES = {
    ("soft", "ib"): ("0207", "5348:0001", "softhca", 16, 16),
    ("soft", "roce"): ("0200", "5348:0001", "softhca", 16, 16),
    ("connectx", "ib"): ("0207", "15b3:1017", "mlx5_core", 8, 16),
    ("infinihost", "ib"): ("0c06", "15b3:6282", "ib_mthca", 2.5, 8),
    ("infinihost-tavor", "ib"): ("0c06", "15b3:6278", "ib_mthca", 2.5, 8),
}


@pytest.fixture(scope="module", params=IDENTITIES, ids="-".join)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def node(kind):
    with watched_fabric(adapter=kind[0], link=kind[1], devices=2) as fabric:
        yield fabric.node("node2")


def quietly(node, *command, **variables):
    result = run(*command, env=node.environment() | variables)
    assert result.stderr == ""
    return result.stdout


def adapters_in_hwloc(node, lstopo="lstopo-no-graphics", **variables):
    """Returns our PCI devices that hwloc finds behind a bridge, by their address."""
    machine = ElementTree.fromstring(quietly(node, lstopo, "--of", "xml", **variables))
    found = machine.iterfind(".//object[@bridge_type='1-1']/object[@type='PCIDev']")
    return {one.get("pci_busid"): one for one in found if one.get("pci_busid").startswith(DOMAIN)}


def names_below(adapter):
    return {one.get("name") for one in adapter.iterfind("object[@type='OSDev']")}


def check_hwloc(node, kind, **options):
    class_code, ids, _, speed, lanes = IDENTITIES[kind]
    adapters = adapters_in_hwloc(node, **options)
    assert list(adapters) == [f"{DOMAIN}:01:00.0", f"{DOMAIN}:02:00.0"]
    interfaces = (f"{kind[1]}{number}" for number in count())
    for adapter, device in zip(adapters.values(), node.fabric.status()["nodes"][1]["devices"], strict=True):
        assert adapter.get("pci_type").startswith(f"{class_code} [{ids}] [{ids}]")
        assert 0.79 < float(adapter.get("pci_link_speed")) * 8 / (speed * lanes) < 1  # less the line code
        assert names_below(adapter) == {device["name"], *islice(interfaces, len(device["ports"]))}
        guid = adapter.find("object/info[@name='NodeGUID']").get("value")
        assert int(guid.replace(":", ""), 16) == int(device["guid"], 16)


@pytest.mark.parametrize("components", ["-pci", "pci,-linux:pci"], ids=["sysfs", "libpciaccess"])
def test_lstopo_shows_each_adapter_behind_a_root_port(node, kind, components):
    check_hwloc(node, kind, HWLOC_COMPONENTS=components)


@pytest.fixture(scope="module")
def newest_hwloc(tmp_path_factory):
    return conda.install(tmp_path_factory.mktemp("hwloc"), "libhwloc >=2.12")


@pytest.mark.slow
def test_the_newest_lstopo_does_too(node, kind, newest_hwloc):
    check_hwloc(node, kind, lstopo=newest_hwloc / "bin/lstopo-no-graphics")


def test_lspci_lists_them_after_the_machines_own_devices(node, kind):
    class_code, ids, *_ = IDENTITIES[kind]
    listed = re.sub(r" \(rev \w+\)", "", quietly(node, "lspci", "-Dn")).splitlines()
    ours = [f"{DOMAIN}:00:0{number}.0 0604: 5348:0002" for number in (0, 1)]
    ours += [f"{DOMAIN}:0{bus}:00.0 {class_code}: {ids}" for bus in (1, 2)]
    machines = re.sub(r" \(rev \w+\)", "", run("lspci", "-Dn", status=None).stdout).splitlines()
    assert sorted(listed) == sorted(machines + ours)


def test_the_configuration_space_agrees_with_the_other_files(node, kind):
    _, ids, driver, speed, lanes = IDENTITIES[kind]
    adapter, port = (tool(node, "lspci", "-nvv", "-s", f"{DOMAIN}:{place}") for place in ("02:00", "00:01"))
    for text in (adapter, port):
        assert re.search(rf"LnkSta:\s+Speed {speed}GT/s.*, Width x{lanes}\b", text)
    assert f"Kernel driver in use: {driver}\n" in adapter
    assert re.search(r"secondary=02, subordinate=02.*Root Port", port, re.DOTALL)
    regions = re.findall(r"Region \d: Memory at \w+ \(64-bit, .*\[size=(\w+)\]", adapter)
    assert regions == {
        "connectx": ["32M"],
        "infinihost": ["1M", "8M"],
        "infinihost-tavor": ["1M", "8M", "128M"],
    }.get(kind[0], [])
    folder = node.sysfs / f"bus/pci/devices/{DOMAIN}:02:00.0"
    for link in (folder, folder / ".."):
        assert (link / "max_link_speed").read_text() == f"{speed:.1f} GT/s PCIe\n"
        assert (link / "current_link_width").read_text() == f"{lanes}\n"
    assert f"PCI_ID={ids.upper()}\n" in (folder / "uevent").read_text()


def test_ucx_knows_the_system_device(node):
    shown = quietly(node, "ucx_info", "-d")
    found = set(re.findall(r"Transport: rc_verbs\n#\s+Device: (\w+):1\n.*\n#\s+System device: (\S+)", shown))
    assert len(found) == 2
    assert all(device == system_device for device, system_device in found)


def test_an_adapter_is_near_to_all_processors(node):
    (folder,) = node.sysfs.glob("class/infiniband/*0/device")
    mask, listed = ((folder / name).read_text().strip() for name in ("local_cpus", "local_cpulist"))
    assert listed == tool(node, "cat", "/sys/devices/system/cpu/online").strip()
    all_of_them = tool(node, "hwloc-calc", "--disallowed", "--taskset", "all")
    assert int(mask.replace(",", ""), 16) == int(all_of_them, 16)


def test_a_node_has_room_for_32_adapters():
    with watched_fabric(nodes=1, devices=32) as fabric:
        node = fabric.node()
        adapters = adapters_in_hwloc(node)
        for number in range(32):
            assert f"softhca{number}" in names_below(adapters[f"{DOMAIN}:{number + 1:02x}:00.0"])
        assert tool(node, "ibv_devices").count("softhca") == 32


def test_the_adapters_are_listed_on_a_machine_without_pci(node):
    without_pci = ("bwrap", "--dev-bind", "/", "/", "--tmpfs", "/sys/bus", "--tmpfs", "/sys/class")
    listed = quietly(node, *without_pci, "sh", "-c", "lspci -D | cut -c1-7; ls /sys/class/pci_bus")
    assert listed.split() == [f"{DOMAIN}:0{bus}" for bus in (0, 0, 1, 2, 0, 1, 2)]
