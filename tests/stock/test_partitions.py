"""Partitions under real OpenSM: what switches and adapters refuse, count and report."""

import re
import signal

import pytest
from fabrics import OpenSm, field, lid_of, port_of, switch_port_of, tool
from harness import ADAPTERS, together, verifier, verify, wait_for, watched_fabric


def write_partitions(fabric, path, **members):
    lines = ["Default=0x7fff : ALL=limited, ALL_SWITCHES=full, SELF=full ;"]
    for number, (name, nodes) in enumerate(members.items(), 1):
        guids = ", ".join(f"{port_of(fabric, node.name)['guid']}=full" for node in nodes)
        lines.append(f"{name}={number << 4:#x}, indx0 : {guids} ;")
    path.write_text("\n".join(lines) + "\n")


def fail_to_talk(one, other, folder):
    folder.mkdir()
    jobs = [(node, verifier(side, folder, "--timeout", 10)) for node, side in ((one, "a"), (other, "b"))]
    for result in together(*jobs):
        assert "completion with status 12" in result.stderr


@pytest.mark.parametrize("adapter", ADAPTERS[:2])
def test_switches_keep_partitions_apart_and_follow_a_change(adapter, tmp_path):
    with watched_fabric(nodes=4, sm="none", adapter=adapter) as fabric:
        manager, red, other_red, blue = fabric.nodes
        partitions = tmp_path / "partitions"
        write_partitions(fabric, partitions, red=[red, other_red], blue=[blue])
        with OpenSm(manager, tmp_path / "sm", "-P", partitions, "-D", 7) as opensm:
            opensm.wait_for("SUBNET UP")
            switch = fabric.status()["switches"][0]["lid"]
            ports = {node: switch_port_of(fabric, node.name) for node in fabric.nodes}

            def refused(node):
                return int(field(tool(manager, "perfquery", switch, ports[node]), "PortXmitConstraintErrors"))

            def table(node):
                return tool(manager, "smpquery", "pkeys", switch, ports[node])

            info = tool(manager, "smpquery", "switchinfo", switch)
            assert [
                field(info, name) for name in ("PartEnforceCap", "InboundPartEnf", "OutboundPartEnf")
            ] == ["32", "1", "1"]
            info = tool(manager, "smpquery", "portinfo", switch, ports[blue])
            assert field(info, "PartEnforceInb") == field(info, "PartEnforceOutb") == "1"
            assert "0: 0x8020 0x7fff 0x0000" in table(blue)
            verify(red, other_red, tmp_path / "same")
            fail_to_talk(red, blue, tmp_path / "apart")
            assert refused(red) + refused(blue) >= 8
            assert refused(other_red) == 0
            assert (
                field(tool(manager, "smpquery", "portinfo", lid_of(fabric, blue.name)), "PkeyViolations")
                == "0"
            )
            assert "enforces partitions" in fabric.explanations()[-1]
            opensm.wait_for("port_no")
            assert re.search(f"num:259 .*Switch.* from LID:{switch} ", opensm.log)
            assert field(opensm.log, "sw_lid") == str(switch)
            assert (field(opensm.log, "pkey"), int(field(opensm.log, "port_no"))) in {
                ("0x8010", ports[blue]),
                ("0x8020", ports[red]),
            }

            write_partitions(fabric, partitions, red=[red, blue], blue=[other_red])
            opensm.process.send_signal(signal.SIGHUP)
            wait_for(lambda: "0x8010" in table(blue) and "0x8010" not in table(other_red))
            (pkey,) = blue.sysfs.glob("class/infiniband/*/ports/1/pkeys/0")
            wait_for(lambda: pkey.read_text() == "0x8010\n")
            verify(red, blue, tmp_path / "together")
            assert "ERR" not in opensm.log


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_reports_a_bad_pkey_where_switches_do_not_enforce(adapter, tmp_path):
    with watched_fabric(nodes=3, sm="none", adapter=adapter) as fabric:
        manager, red, blue = fabric.nodes
        write_partitions(fabric, tmp_path / "partitions", red=[red], blue=[blue])
        with OpenSm(
            manager, tmp_path / "sm", "-P", tmp_path / "partitions", "--part_enforce", "off"
        ) as opensm:
            opensm.wait_for("SUBNET UP")
            fail_to_talk(red, blue, tmp_path / "apart")
            lids = [lid_of(fabric, node.name) for node in (red, blue)]
            infos = [tool(manager, "smpquery", "portinfo", lid) for lid in lids]
            assert sum(int(field(info, "PkeyViolations")) for info in infos) >= 8
            opensm.wait_for("Bad P_Key:")
            key, sender, receiver = re.search(
                r"Bad P_Key:(\w+) on SL:0 from LID1:(\d+) .* LID2:(\d+)", opensm.log
            ).groups()
            assert (key, [int(sender), int(receiver)]) in (("0x8010", lids), ("0x8020", lids[::-1]))
            assert re.search(f"num:257 .*Channel Adapter.* from LID:{receiver} ", opensm.log)
