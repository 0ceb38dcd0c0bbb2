"""The optional counters, as perfquery and ibqueryerrors show them."""

import re

import pytest
from fabrics import lid_of, switch_port_of, tool
from harness import ADAPTERS, SOFTHCA, run

from softhca import Fabric

UNSUPPORTED = (
    "extended_speeds oprcvcounters flowctlcounters vloppackets vlopdata vlxmitflowctlerrors rcvcc slrcvfecn "
    "slrcvbecn xmitcc vlxmittimecc smplctl"
)


def shown(node, *arguments):
    """The counters that are not zero."""
    lines = re.findall(r"^(\w+):\.+([1-9]\d*)$", tool(node, "perfquery", *arguments), re.MULTILINE)
    return {name: int(value) for name, value in lines if name != "PortSelect"}


def write_on_level_3(fabric, **options):
    command = ["ib_write_bw", "-F", "-n", 8, "-S", 3, "-u", 12]
    run(SOFTHCA, "pair", "--", *command, env=fabric.nodes[0].environment(), **options)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_perfquery_shows_the_data_of_each_level_and_the_waiting_of_each_lane(adapter):
    with Fabric(adapter=adapter, nodes=2, slowdown=1000) as fabric:
        server, client = fabric.nodes
        switch = fabric.status()["switches"][0]["lid"]
        fabric.fault("width=1X", at=server.name)
        write_on_level_3(fabric)
        sent = shown(client, "--xmtsl")
        assert sent["XmtDataSL3"] * 4 > 8 << 16
        assert sum(sent.values()) == shown(client)["PortXmitData"]
        entry = switch_port_of(fabric, client.name)
        assert shown(client, "--rcvsl", switch, entry)["RcvDataSL3"] == sent["XmtDataSL3"]
        assert shown(client, "--rcvsl", lid_of(fabric, server.name), 1)["RcvDataSL3"] == sent["XmtDataSL3"]
        assert "PortVLXmitWait3" in shown(client, "--vlxmitcounters")
        assert shown(client, "--swportvlcong", switch, 1) == {}
        for option in ("--xmtsl", "--vlxmitcounters"):
            tool(client, "perfquery", "-R", option)
            assert shown(client, option) == {}


def test_the_tools_show_and_clear_the_causes_of_errors():
    with Fabric(nodes=3, quiet=True) as fabric:
        _, client, third = fabric.nodes
        switch = fabric.status()["switches"][0]["lid"]
        fabric.fault("corrupt=RC_RDMA_WRITE_FIRST:1,drop=RC_RDMA_WRITE_LAST:2", at=client.name)
        write_on_level_3(fabric)
        assert shown(third, "--rcverr", switch, 2) == {"PortLocalPhysicalErrors": 1}
        assert shown(client, "--xmtdisc") == {"PortInactiveDiscards": 1}
        report = tool(third, "ibqueryerrors", "--details", status=1)
        assert re.search(r"\[PortRcvErrors == 1\] \[\w+ == 1\]", report)
        assert re.search(r"\[PortXmitDiscards == 1\] \[\w+ == 1\]", report)
        tool(third, "ibqueryerrors", "--details", "--clear-errors", status=None)
        assert shown(third, "--rcverr", switch, 2) == shown(client, "--xmtdisc") == {}
        for option in UNSUPPORTED.split():
            refusal = run("perfquery", f"--{option}", switch, 1, env=third.environment(), status=255)
            assert "query" in refusal.stdout + refusal.stderr
