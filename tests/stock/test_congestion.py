"""Stock perftest on links that have a capacity. The rates are the model's, and not the machine's."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import module_from_spec, spec_from_file_location

import pytest
from fabrics import OpenSm, field, lid_of, tool
from harness import ROOT, counter, run, softhca, verify, wait_for, watched_fabric

EXAMPLE = ROOT / "examples/compare_routing.py"
example = module_from_spec(spec := spec_from_file_location(EXAMPLE.stem, EXAMPLE))
spec.loader.exec_module(example)

SLOWDOWN = 1000
EDR = 100e9 / SLOWDOWN


def near(*rates):
    return pytest.approx(rates, rel=0.1)


def write_topology(folder, switch_of, cables):
    """`switch_of` has the number of each node's switch, and `cables` the pairs of joined switches."""
    ports = {number: [] for number in range(max(switch_of.values()) + 1)}
    for name, number in switch_of.items():
        ports[number].append(f'"{name}"[1]')
    for one, other in cables:
        near_port, far_port = len(ports[one]) + 1, len(ports[other]) + 1
        ports[one].append(f'"switch{other}"[{far_port}]')
        ports[other].append(f'"switch{one}"[{near_port}]')
    lines = [f'Hca 1 "{name}"' for name in switch_of]
    for number, peers in ports.items():
        lines.append(f'Switch {len(peers)} "switch{number}"')
        lines += [f"[{port}] {peer} # 4xEDR" for port, peer in enumerate(peers, start=1)]
    (folder / "topology").write_text("\n".join(lines))
    return folder / "topology"


def measure(fabric, *flows, **options):
    """Each flow is the names of its two nodes, and further options for ib_write_bw."""
    named = [flow.split() for flow in flows]
    return example.measure(fabric, [(*map(fabric.node, flow[:2]), *flow[2:]) for flow in named], **options)


def discards(fabric):
    ends = [end["counters"] for link in fabric.status()["links"] for end in link["ends"]]
    return sum(end["xmit_discards"] for end in ends), sum(end["retries"] for end in ends)


def test_flows_get_the_rates_of_their_links(tmp_path):
    """The four groups of flows share no link, so they run at the same time."""
    names = dict.fromkeys("abcdefgi", 0) | dict.fromkeys("hj", 1)
    with watched_fabric(topology=write_topology(tmp_path, names, [(0, 1)]), slowdown=SLOWDOWN) as fabric:
        fabric.fault("width=1X", at="d")
        fabric.fault("rate=40Mb/s", at="f")
        flows = "a b", "c d", "e f --qp=8", "g h", "i j --size=20000"
        assert measure(fabric, *flows) == near(EDR, EDR / 4, 40e6, EDR / 2, EDR / 2)
        assert discards(fabric) == (0, 0)
        waits = {name: counter(fabric.node(name), "port_xmit_wait") for name in "acegi"}
        assert waits.pop("a") == 0 < min(waits.values())


def test_on_roce_a_slow_receiver_pauses_its_senders():
    with watched_fabric(link="roce", nodes=3, slowdown=SLOWDOWN) as fabric:
        assert measure(fabric, "node1 node3", "node2 node3") == near(EDR / 2, EDR / 2)
        assert discards(fabric) == (0, 0)


def test_opensms_weights_share_a_link_and_management_goes_first(tmp_path):
    topology = write_topology(tmp_path, dict.fromkeys("ac", 0) | dict.fromkeys("bd", 1), [(0, 1)])
    (tmp_path / "conf").write_text("qos TRUE\nqos_vlarb_high 0:0\nqos_vlarb_low 0:192,1:64\n")
    with (
        watched_fabric(topology=topology, sm="none", slowdown=SLOWDOWN) as fabric,
        OpenSm(fabric.node("d"), tmp_path / "sm", "-F", tmp_path / "conf") as opensm,
        ThreadPoolExecutor() as pool,
    ):
        opensm.wait_for("SUBNET UP")
        a, lid = fabric.node("a"), lid_of(fabric, "b")
        rates = pool.submit(measure, fabric, "a b --sl=0", "c d --sl=1")
        wait_for(lambda: counter(a, "port_xmit_wait"))
        assert field(tool(a, "smpquery", "nodedesc", lid), "Node Description") == "b"
        assert not rates.done()
        assert rates.result() == near(EDR * 3 / 4, EDR / 4)
        waits = tool(a, "perfquery", "--vlxmitcounters", lid_of(fabric, "switch0"), 3)
        assert [int(field(waits, f"PortVLXmitWait{lane}")) > 0 for lane in range(3)] == [True, True, False]


@pytest.mark.parametrize(("sl", "share"), [(0, 1 / 4), (1, 3 / 4)])
def test_an_incast_slows_an_innocent_flow_on_its_own_lane_only(tmp_path, sl, share):
    """Four nodes send to x. One of them shares the link between the switches with the flow from a to b."""
    topology = write_topology(tmp_path, dict.fromkeys("ap", 0) | dict.fromkeys("bqrsx", 1), [(0, 1)])
    with watched_fabric(topology=topology, slowdown=SLOWDOWN) as fabric:
        rates = measure(fabric, f"a b --sl={sl}", *(f"{name} x" for name in "pqrs"))
        assert rates == near(EDR * share, *[EDR / 4] * 4)


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_data_arrives_intact_over_slow_and_lossy_links(link, tmp_path):
    adapters = "connectx,infinihost" if link == "ib" else "soft,connectx"
    options = {
        "adapter": adapters,
        "link": link,
        "slowdown": 100,
        "fault": ["drop=0.2%", "rate=300Mb/s@node2"],
    }
    with watched_fabric(**options, seed=1) as fabric:
        size = verify(*fabric.nodes, tmp_path)
        assert counter(fabric.node("node2"), "port_rcv_data") * 4 > size / 2


@pytest.mark.parametrize(("engine", "deadlocks"), [("minhop", True), ("updn", False)])
def test_a_credit_loop_deadlocks_a_ring_unless_the_routes_avoid_it(tmp_path, engine, deadlocks):
    """Each of five switches has two nodes, which send to the next switch but one."""
    names = {f"node{number}": number % 5 for number in range(10)}
    topology = write_topology(tmp_path, names, [(number, (number + 1) % 5) for number in range(5)])
    with watched_fabric(topology=topology, sm="none", slowdown=SLOWDOWN) as fabric:
        (tmp_path / "roots").write_text(fabric.status()["switches"][0]["guid"])
        nodes = fabric.nodes
        routing = ("-R", f"{engine},no_fallback", "-a", tmp_path / "roots")
        with OpenSm(nodes[0], tmp_path / "sm", *routing) as opensm:
            opensm.wait_for("SUBNET UP")
            flows = [f"node{number} node{(number + 2) % 10}" for number in range(10)]
            rates = measure(fabric, *flows)
            errors = tool(nodes[0], "ibqueryerrors", "--skip-sl", "-s", "PortXmitWait", status=None)
        loops = [line for line in fabric.explanations() if "credit loop" in line]
        if deadlocks:
            assert sum(rates) < EDR / 5
            assert len(set(re.findall(r"switch(\d):\d VL 0", loops[0]))) == 5
            assert "PortXmitDiscards" in errors
            ends = [end["counters"] for link in fabric.status()["links"] for end in link["ends"]]
            assert sum(end["hoq_lifetime_discards"] + end["switch_lifetime_discards"] for end in ends) > 0
        else:
            assert sum(rates) > EDR
            assert (loops, discards(fabric)) == ([], (0, 0))


def test_the_example_shows_which_engine_suits_a_fat_tree(tmp_path):
    printed = run(sys.executable, EXAMPLE, cwd=tmp_path).stdout
    rates = {line.split(":")[0]: list(map(int, line.split()[1:-1])) for line in printed.splitlines()}
    assert rates == {"minhop": near(*[50] * 8), "ftree": near(*[100] * 8)}
    assert all("Busiest from" in (tmp_path / f"{engine}.svg").read_text() for engine in rates)


def test_a_daemon_that_cannot_keep_up_says_so():
    result = softhca("pair", "--slowdown", 1, "--", "ib_write_bw", "-F", "--duration=5")
    assert re.search(r"cannot keep up .* \d+% of their rates; raise --slowdown", result.stderr)


@pytest.mark.parametrize("value", ["0", "-5", "nan", "1e7", "fast"])
def test_a_wrong_slowdown_gets_one_line(value):
    result = softhca("run", "--slowdown", value, "--", "true", status=None)
    assert result.returncode != 0
    assert "--slowdown" in result.stderr
    assert result.stderr.count("\n") == 1
