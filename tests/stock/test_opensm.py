import re

import pytest
from fabrics import TWIN, OpenSm, field, lid_of, port_of, tool, wait_until_active
from harness import ADAPTERS, SOFTHCA, run, serve_and_call, verify, wait_for
from pingpongs import assert_verified, is_server_listening

from softhca import Fabric

pytestmark = pytest.mark.usefixtures("_no_bugs")


@pytest.fixture
def _no_bugs(capfd):
    yield
    assert "internal error" not in capfd.readouterr().err


def sent_words(fabric):
    ends = (end for link in fabric.status()["links"] for end in link["ends"])
    return {(end["node"], end["port"]): end["counters"]["xmit_data"] for end in ends}


def traced_exits(node, source, target):
    hops = tool(node, "ibtracert", source, target).splitlines()[:-1]
    names = [re.search(r'"(.*)"', hop)[1] for hop in hops]
    return {(name, int(re.match(r"\[(\d+)\]", hop)[1])) for name, hop in zip(names, hops[1:], strict=False)}


@pytest.mark.parametrize("adapter", ADAPTERS[:2])
@pytest.mark.parametrize("engine", ["minhop", "updn", "ftree"])
def test_traffic_takes_the_route_that_opensm_chose(engine, adapter, pingpong, tmp_path):
    with Fabric(topology="fat-tree:4", sm="none", adapter=adapter) as fabric:
        near, far = fabric.node("node1"), fabric.node("node16")
        assert "Initializing" in tool(near, "ibstat")
        roots = [switch["guid"] for switch in fabric.status()["switches"] if "core" in switch["name"]]
        (tmp_path / "roots").write_text("\n".join(roots))
        options = ["-a", tmp_path / "roots"] if engine == "updn" else []
        with OpenSm(fabric.node("node6"), tmp_path / "sm", "-R", engine, "-s", 0, *options) as opensm:
            opensm.wait_for("SUBNET UP")
            assert f"{engine} tables configured on all switches" in opensm.log
            assert "ERR" not in opensm.log
            lids = lid_of(fabric, "node1"), lid_of(fabric, "node16")
            route = traced_exits(near, *lids) | traced_exits(near, *reversed(lids))
            before = sent_words(fabric)
            command = pingpong("rc", "-n", 50)
            printed = serve_and_call((near, command), (far, [*command, near.address]), is_server_listening)
            assert_verified("".join(printed), 50)
            assert {end for end, words in sent_words(fabric).items() if words != before[end]} == route
            assert len(route) == 12
            verify(near, far, tmp_path)


@pytest.mark.parametrize("adapter", ADAPTERS[:2])
def test_a_standby_takes_over_when_the_master_is_killed(adapter, tmp_path):
    (tmp_path / "conf").write_text("sminfo_polling_timeout 200\npolling_retry_number 2\n")
    with Fabric(topology=TWIN, sm="none", adapter=adapter) as fabric:
        ann, bob, cat = fabric.nodes
        with OpenSm(ann, tmp_path / "master", "-p", 9) as master:
            master.wait_for("SUBNET UP")
            with OpenSm(bob, tmp_path / "standby", "-p", 1, "-F", tmp_path / "conf") as standby:
                standby.wait_for("Entering STANDBY state")
                assert port_of(fabric, "ann")["guid"][3:] in tool(cat, "sminfo")
                master.process.kill()
                standby.wait_for("SUBNET UP")
                assert re.search(f"{port_of(fabric, 'bob')['guid'][3:]}.*MASTER", tool(cat, "sminfo"))
                assert tool(cat, "saquery").count("NodeRecord dump") == 5
                verify(ann, cat, tmp_path)


def test_the_builtin_manager_makes_way_for_opensm_and_returns(tmp_path):
    with Fabric(topology=TWIN) as fabric:
        ann, bob, _ = fabric.nodes
        with OpenSm(ann, tmp_path / "sm") as opensm:
            opensm.wait_for("SUBNET UP")
            assert "ERR" not in opensm.log
            assert f"sm lid {lid_of(fabric, 'ann')} " in tool(bob, "sminfo")
        wait_for(lambda: f"SM lid: {lid_of(fabric, 'left')}\n" in tool(bob, "ibstat"))
        assert tool(bob, "saquery").count("NodeRecord dump") == 5


def test_lmc_keys_and_service_levels_take_effect(tmp_path):
    levels = "0,15,2,3,4,5,6,7,0,1,2,3,4,5,6,7"
    (tmp_path / "conf").write_text(
        f"qos TRUE\nqos_sl2vl {levels}\nqos_vlarb_low 0:7,1:9\n"
        "lmc 1\nm_key 0x1234\nm_key_protection_level 2\n"
    )
    with Fabric(topology=TWIN, sm="none", quiet=True) as fabric:
        ann, bob, _ = fabric.nodes
        with OpenSm(ann, tmp_path / "sm", "-F", tmp_path / "conf") as opensm:
            opensm.wait_for("SUBNET UP")
            assert "ERR" not in opensm.log
            wait_until_active(fabric)
            lid, key = lid_of(fabric, "bob"), ("-y", "0x1234")
            assert "bob" in tool(ann, "smpquery", *key, "nodedesc", lid + 1)
            assert "bob" not in tool(ann, "smpquery", "-t", 20, "nodedesc", lid, status=None)
            assert int(field(tool(ann, "smpquery", *key, "portinfo", lid), "MkeyViolations")) > 0
            assert "| 0|15| 2| 3|" in tool(ann, "smpquery", *key, "sl2vl", lid)
            assert "|0x7 |0x9 |" in tool(ann, "smpquery", *key, "vlarb", lid)
            for level, status in ((2, 0), (1, 1)):
                command = ["ib_write_bw", "-F", "-n", 5, "-u", 8, "-S", level]
                assert (
                    run(SOFTHCA, "pair", "--", *command, env=bob.environment(), status=None).returncode
                    == status
                )


@pytest.mark.slow
def test_opensms_own_test_passes(tmp_path):
    with Fabric(topology=TWIN, sm="opensm") as fabric:
        bob = fabric.node("bob")
        for flow in "cvm":  # take an inventory, validate it, and join and leave groups
            command = ["osmtest", "-f", flow, "-l", tmp_path / "log", "-g", port_of(fabric, "bob")["guid"]]
            assert "PASS" in tool(bob, *command, cwd=tmp_path)


def test_an_opensm_that_cannot_start_gets_one_line(tmp_path):
    (tmp_path / "opensm").write_text("#!/bin/sh\necho no luck\nexit 3\n")
    (tmp_path / "opensm").chmod(0o755)
    result = run(SOFTHCA, "run", "--sm", "opensm", "--", "true", env={"PATH": str(tmp_path)}, status=125)
    assert result.stderr == "softhca: OpenSM ended with status 3: no luck\n"
