"""What is particular to the InfiniHost, under the stock libmthca."""

import re
import sys

import pytest
from harness import ROOT, run, softhca, verify
from pingpongs import assert_verified

from softhca import Fabric

CARDS = ["infinihost", "infinihost-tavor"]
# From ibv_devinfo -v on a real MT25218, without the limits that one program cannot reach.
REAL_FIGURES = """
    vendor_id=0x02c9 vendor_part_id=25218 hw_ver=0xA0 board_id=MT_0370130002 phys_port_cnt=2
    page_size_cap=0xfffff000 max_qp_wr=16384 device_cap_flags=0x00001c76 max_sge=27 max_cqe=131071
    max_qp_rd_atom=4 max_qp_init_rd_atom=128 atomic_cap=ATOMIC_HCA max_ee=0 max_rdd=0
    max_mw=0 max_mcast_qp_attach=56 max_ah=0 max_fmr=0
    max_srq=960 max_srq_wr=16384 max_srq_sge=27 max_pkeys=64 local_ca_ack_delay=15
    max_mtu=2048 max_msg_sz=0x80000000 pkey_tbl_len=64 gid_tbl_len=32 active_width=4X
"""


def test_ibv_devinfo_shows_the_real_cards_figures():
    report = softhca("run", "--adapter", "infinihost", "--", "ibv_devinfo", "-v").stdout
    shown = set(re.findall(r"(\w+):\s+(\S+)", report))
    assert {tuple(figure.split("=")) for figure in REAL_FIGURES.split()} - shown == set()
    assert ("hca_id", "mthca0") in shown


@pytest.mark.parametrize(
    ("card", "name"), [("infinihost", "MT25208"), ("infinihost-tavor", "MT25208 (MT23108 compat mode)")]
)
def test_the_driver_names_the_card_in_sysfs(card, name):
    shown = softhca("run", "--adapter", card, "--", "cat", "/sys/class/infiniband/mthca0/hca_type").stdout
    assert shown == f"{name}\n"


@pytest.mark.parametrize("card", CARDS)
def test_libfabrics_reliable_datagrams_fit_the_card_with_fewer_peers(card):
    command = "env FI_UNIVERSE_SIZE=256 fi_pingpong -p verbs -e rdm -c -I 20 -S 65536"
    assert "=20" in softhca("pair", "--adapter", card, "--", *command.split()).stdout


@pytest.mark.parametrize("card", CARDS)
def test_a_card_talks_to_a_soft_adapter(card, pingpong, tmp_path):
    with Fabric(adapter=f"{card},soft") as fabric:
        first, second = fabric.nodes
        assert [node["devices"][0]["name"] for node in fabric.status()["nodes"]] == ["mthca0", "softhca0"]
        verify(first, second, tmp_path, "--mtu", 2048)
    for service in ("rc", "uc", "ud", "srq"):
        assert_verified(softhca("pair", "--adapter", f"{card},soft", "--", *pingpong(service)).stdout)
    for program in ("send_bw", "write_lat", "read_bw", "atomic_lat"):
        shown = softhca("pair", "--adapter", f"soft,{card}", "--", f"ib_{program}", "-F", "-n", 100).stdout
        assert re.search(r"^ \d+ +100 ", shown, re.MULTILINE)


@pytest.mark.parametrize("card", CARDS)
def test_the_trace_decodes_commands_doorbells_and_events(card):
    trace = softhca("pair", "--adapter", card, "--trace", "--", "ibv_rc_pingpong", "-e", "-n", 2).stderr
    for line in (
        r"command QUERY_DEV_LIM",
        r"out: DeviceLimits\(log_max_qp=",
        r"in: QpParameters\(.*dest_qpn=",
        r"doorbell.*SendDoorbell\(.*qpn=",
        r"event COMPLETION",
    ):
        assert re.search(line, trace), line


@pytest.mark.parametrize("card", CARDS)
def test_the_example_sends_a_message(card):
    assert run(sys.executable, ROOT / "examples/drive_a_card.py", card).stdout == "received: hello, card\n"
