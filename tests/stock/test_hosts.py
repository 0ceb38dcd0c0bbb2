"""Each node is a host, with its own name, addresses and TCP and UDP ports. See docs/hosts.md."""

import json
import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from harness import (
    PROGRAMS,
    SOFTHCA,
    compile_program,
    counter,
    run,
    serve_and_call,
    softhca,
    verify,
    watched_fabric,
)
from interpreters import Interpreter
from pingpongs import assert_verified

from softhca import Fabric

PORT = 7001
BOOT_ID = "/proc/sys/kernel/random/boot_id"


@pytest.fixture(scope="module")
def cluster():
    """It starts as if inside another fabric, so that its addresses are not those that the manual shows."""
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, SOFTHCA_FABRIC="another"):
            fabric = stack.enter_context(watched_fabric(nodes=3, devices=2))
        assert fabric.node().address != "127.77.0.1"
        yield fabric


@pytest.fixture
def hosts(cluster):
    with ExitStack() as stack:
        yield [stack.enter_context(Interpreter(node)) for node in cluster.nodes[:2]]


def printed(node, script):
    return run("sh", "-c", script, env=node.environment()).stdout.split()


def serve(host, address="", port=PORT, options=""):
    return host(f"server = create_server(({address!r}, {port}), {options})")


def call(client, server, address, port=PORT):
    """Returns the local and the remote address, as the client sees them and as the server does."""
    if error := client(f"client = create_connection(({address!r}, {port})); client.send(b'hello'); None"):
        return error
    assert (
        server("served, peer = server.accept(); assert peer == served.getpeername(); served.recv(9)")
        == b"hello"
    )
    ends = "{0}.getsockname()[0], {0}.getpeername()[0]"
    return client(ends.format("client")), server(ends.format("served"))


# Names


def test_a_node_has_its_own_name_and_boot_id(cluster):
    script = f"hostname; uname -n; cat /etc/hostname /proc/sys/kernel/hostname; echo $HOSTNAME; cat {BOOT_ID}"
    boot_ids = {Path(BOOT_ID).read_text().strip()}
    for node in cluster.nodes:
        environment = node.environment(os.environ | {"HOSTNAME": socket.gethostname()})
        *names, boot_id = run("sh", "-c", script, env=environment).stdout.split()
        assert names == [node.name] * 5
        assert printed(node, f"cat {BOOT_ID}") == [boot_id]
        boot_ids.add(boot_id)
    assert len(boot_ids) == 4


def test_names_resolve_both_ways(cluster, hosts):
    one, two = hosts
    for name, address in (("node2", two.address), ("node3-ib0", "198.18.0.3"), ("node3-ib1", "198.19.0.3")):
        assert (
            one(f"gethostbyname_ex({name!r})") == one(f"gethostbyaddr({address!r})") == (name, [], [address])
        )
        assert one(f"getnameinfo(({address!r}, 80), NI_NAMEREQD | NI_NUMERICSERV)") == (name, "80")
        found = one(f"getaddrinfo({name.upper()!r}, 80, flags=AI_CANONNAME | AI_ADDRCONFIG)[0][3:]")
        assert found == (name, (address, 80))
        assert printed(cluster.node(), f"getent hosts {name} {address}") == [address, name] * 2
    assert one("getaddrinfo('node2', 80, AF_INET6, flags=AI_V4MAPPED)[0][4][0]") == f"::ffff:{two.address}"
    assert one("getaddrinfo('node2', 80, flags=AI_NUMERICHOST)") == "gaierror"
    assert one("getfqdn(), gethostbyname('localhost')") == ("node1", "127.0.0.1")


def test_the_hosts_file_has_the_same_names_and_the_machines_own(cluster, hosts):
    text, own = hosts[0]("open('/etc/hosts').read()"), Path("/etc/hosts").read_text()
    assert text.endswith(own)
    listed = dict(map(str.split, text.removesuffix(own).splitlines()))
    assert len(listed) == 9
    assert hosts[0](f"[gethostbyaddr(address)[0] for address in {list(listed)}]") == list(listed.values())


def test_a_host_that_is_called_localhost_does_not_take_that_name_from_the_others(tmp_path):
    text = (PROGRAMS.parent / "topologies/twin.topo").read_text()
    (tmp_path / "topology").write_text(text.replace("bob", "localhost"))
    with Fabric(topology=tmp_path / "topology") as fabric, Interpreter(fabric.node("ann")) as ann:
        found = ann("[gethostbyname(name) for name in ('localhost', 'cat', 'node2')]")
        assert found == ["127.0.0.1", fabric.node("cat").address, fabric.node("localhost").address]


def test_every_way_of_listing_interfaces_shows_the_nodes_and_no_others(cluster, tmp_path):
    node = cluster.node("node2")
    expected = {"lo": "127.0.0.1", "eth0": node.address, "ib0": "198.18.0.2", "ib1": "198.19.0.2"}
    lines = run(compile_program("interfaces", tmp_path), env=node.environment()).stdout.splitlines()
    for way in ("getifaddrs", "SIOCGIFCONF", "if_nameindex"):
        assert dict(line.split()[1:] for line in lines if line.startswith(way)) == expected
    assert printed(node, "ls /sys/class/net") == sorted(expected)
    assert printed(node, "sed -n 's/:.*//p' /proc/net/dev") == list(expected)
    assert printed(
        node, "cd /sys/class/infiniband; ls softhca0/device/net softhca1/device/net | grep -v :"
    ) == ["ib0", "ib1"]
    listed = json.loads(run("ip", "-4", "-j", "address", env=node.environment()).stdout)
    assert {one["ifname"]: one["addr_info"][0]["local"] for one in listed} == expected
    assert cluster.status()["nodes"][1]["interfaces"] == [
        {"name": "ib0", "address": "198.18.0.2", "device": "softhca0", "port": 1},
        {"name": "ib1", "address": "198.19.0.2", "device": "softhca1", "port": 1},
    ]


# TCP


def test_two_nodes_serve_one_port_and_each_call_has_its_nodes_address(hosts):
    for host in hosts:
        assert serve(host) is None
        assert host("server.getsockname()") == ("0.0.0.0", PORT)
    for client, server in (hosts, hosts[::-1]):
        ends = (client.address, server.address)
        assert call(client, server, server.address) == (ends, ends[::-1])
    assert hosts[0](f"create_server(('', {PORT}))") == "EADDRINUSE"


@pytest.mark.parametrize("bound", ["", "{}"])
@pytest.mark.parametrize(("asked", "source"), [("198.18.0.2", "198.18.0.1"), ("198.19.0.2", "198.19.0.1")])
def test_a_ports_address_serves_tcp_too(hosts, bound, asked, source):
    one, two = hosts
    serve(two, bound.format(asked))
    assert call(one, two, asked) == ((source, asked), (asked, source))


def test_a_server_is_reached_only_at_the_address_to_which_it_is_bound(hosts):
    one, two = hosts
    addresses = [two.address, "198.18.0.2", "198.19.0.2", "127.0.0.1"]
    for bound in addresses:
        serve(two, bound)
        assert two("server.getsockname()") == (bound, PORT)
        for asked in addresses:
            assert (call(two, two, asked) == "ECONNREFUSED") == (asked != bound)
            assert (call(one, two, asked) == "ECONNREFUSED") == (asked != bound or bound == "127.0.0.1")
        two("server.close()")


def test_the_addresses_that_the_manual_shows_name_this_fabrics_nodes(hosts):
    one, two = hosts
    serve(two, "127.77.0.2")
    assert call(one, two, "127.77.0.2") == ((one.address, two.address), (two.address, one.address))


def test_an_address_of_another_node_or_of_none_is_refused(hosts):
    one, two = hosts
    for address in (two.address, "198.18.0.2", "198.18.0.9", "127.77.0.9"):
        assert serve(one, address) == "EADDRNOTAVAIL"
    for address in ("198.18.0.9", "127.77.0.4"):
        assert call(one, two, address) == "EHOSTUNREACH"


def test_listen_without_bind_stays_on_the_node(hosts):
    one, two = hosts
    port = two("server = socket(); server.listen(); server.getsockname()[1]")
    assert call(one, two, "node2", port)[1] == (two.address, one.address)
    assert call(one, one, "localhost", port) == "ECONNREFUSED"


def test_dual_stack_servers_have_their_own_ports(hosts):
    one, two = hosts
    for host in hosts:
        assert serve(host, "::", options="family=AF_INET6, dualstack_ipv6=True") is None
        assert host("server.getsockname()[0]") == "::"
    assert call(one, two, "node2")[1] == (f"::ffff:{two.address}", f"::ffff:{one.address}")
    assert call(two, two, "::1") == (("::1", "::1"),) * 2
    assert call(two, two, "127.0.0.1") == (("127.0.0.1",) * 2, ("::ffff:127.0.0.1",) * 2)


@pytest.mark.parametrize("address", ["::", "::1"])
def test_a_server_for_ipv6_alone_stands_beside_one_for_ipv4(hosts, address):
    for host in hosts:
        assert host(f"other = create_server(('', {PORT}))") is None
        assert call(host, host, "::1") == "ECONNREFUSED"
        assert serve(host, address, options="family=AF_INET6") is None
        assert host("server.getsockname()[0]") == address
        assert call(host, host, "::1") == (("::1", "::1"),) * 2


@pytest.mark.parametrize("bound", ["", "127.0.0.1"])
def test_localhost_reaches_the_nodes_server_and_otherwise_the_machines(hosts, bound):
    one, two = hosts
    with Interpreter() as machine:
        port = machine("server = create_server(('127.0.0.1', 0)); server.getsockname()[1]")
        assert serve(one, bound, port) is None
        for client, server in ((one, one), (two, machine), (machine, machine)):
            assert call(client, server, "127.0.0.1", port) == (("127.0.0.1", "127.0.0.1"),) * 2


def test_a_process_outside_reaches_a_server_at_the_nodes_address(hosts):
    with Interpreter() as machine:
        for host in hosts:
            serve(host)
        for host in hosts:
            assert call(machine, host, host.address)[1] == (host.address, "127.0.0.1")
        assert call(machine, machine, "127.0.0.1") == "ECONNREFUSED"


def test_a_socket_keeps_its_addresses_through_an_exec(hosts):
    show = "import socket; print(socket.socket(fileno=0).getsockname())"
    serve(hosts[0])
    child = f"import subprocess; subprocess.check_output([sys.executable, '-ISc', {show!r}], stdin=server)"
    assert hosts[0](child) == f"('0.0.0.0', {PORT})\n".encode()


def test_a_ping_for_a_ports_address_stays_on_the_machine():
    """The namespace has no network, so only loopback can answer."""
    script = f"ip link set lo up && {SOFTHCA} run -- ping -c 1 node2-ib0"
    assert (
        "from node2-ib0 (198.18.0.2)" in run("unshare", "--map-root-user", "--net", "sh", "-c", script).stdout
    )


# UDP


@pytest.mark.parametrize("is_connected", [False, True])
@pytest.mark.parametrize(
    ("client", "bound", "asked", "source"),
    [
        (0, "", "{1}", "{0}"),
        (0, "", "198.19.0.2", "198.19.0.1"),
        (0, "198.18.0.2", "198.18.0.2", "198.18.0.1"),
        (1, "", "127.0.0.1", "127.0.0.1"),
        (1, "127.0.0.1", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_a_datagram_and_its_answer_come_from_the_right_addresses(
    hosts, client, bound, asked, source, is_connected
):
    asked, source = (text.format(*(host.address for host in hosts)) for text in (asked, source))
    client, server = hosts[client], hosts[1]
    assert hosts[0](f"rival = udp('', {PORT})") is server(f"server = udp({bound!r}, {PORT})") is None
    send = (
        f"connect(({asked!r}, {PORT})); client.send(b'?')"
        if is_connected
        else f"sendto(b'?', ({asked!r}, {PORT}))"
    )
    assert client(f"client = udp(); client.{send}") == 1
    assert server("data, _, _, peer = server.recvmsg(9); server.sendto(b'!', peer); data, peer[0]") == (
        b"?",
        source,
    )
    assert client("client.recvfrom(9)") == (b"!", (asked, PORT))


def test_a_server_at_the_node_address_gets_no_datagram_for_a_ports_address(hosts):
    one, two = hosts
    assert two(f"server = udp({two.address!r}, {PORT})") is None
    for data, address in ((b"stray", "198.18.0.2"), (b"meant", two.address)):
        assert one(f"udp().sendto({data!r}, ({address!r}, {PORT}))") == len(data)
    assert two("server.recv(9)") == b"meant"


def call_libc(host, call, family, address, padding):
    """Makes a call with an address that Python's own sockets cannot express. Returns the name of an errno."""
    raw = struct.pack("H", family) + PORT.to_bytes(2) + socket.inet_aton(address) + bytes(padding)
    host("import ctypes; libc = ctypes.CDLL(None, use_errno=True)")
    return host(f"errno.errorcode[ctypes.get_errno()] if libc.{call}{raw!r}, {len(raw)}) < 0 else None")


def test_an_ipv4_address_without_its_family_stays_on_the_node(hosts):
    for host in hosts:
        host("server = udp()")
        assert call_libc(host, "bind(server.fileno(), ", socket.AF_UNSPEC, "0.0.0.0", 8) is None
    assert call_libc(host, "sendto(server.fileno(), b'?', 1, 0, ", socket.AF_UNSPEC, "127.0.0.1", 8) is None
    assert host("server.recv(9)") == b"?"


@pytest.mark.parametrize("call", ["bind(made.fileno(), ", "connect(made.fileno(), "])
def test_an_address_that_is_too_long_is_refused(hosts, call):
    hosts[0]("made = udp()")
    assert call_libc(hosts[0], call, socket.AF_INET, hosts[0].address, 200) == "EINVAL"


# The real network


def test_the_real_network_is_reachable_and_cannot_reach_a_nodes_server():
    script = [sys.executable, "-B", PROGRAMS / "real_network.py"]
    environment = os.environ | {"PYTHONPATH": str(PROGRAMS.parent)}
    assert run("unshare", "--map-root-user", "--net", *script, env=environment).stdout == "done\n"


def test_with_listen_node_1_has_the_machines_name_and_ports():
    with (
        Fabric(link="roce", listen="127.0.47.21") as fabric,
        Interpreter(fabric.node("node1")) as one,
        Interpreter(fabric.node("node2")) as two,
        Interpreter() as machine,
    ):
        identity = f"gethostname(), open({BOOT_ID!r}).read(), if_nameindex()"
        assert one(identity) == machine(identity)
        assert two("gethostname(), gethostbyname('node1')") == ("node2", "127.0.47.21")
        port = one("server = create_server(('127.0.0.1', 0)); server.getsockname()[1]")
        assert call(machine, one, "127.0.0.1", port) == (("127.0.0.1", "127.0.0.1"),) * 2
        serve(one, one.address)
        assert call(two, one, "node1")[1] == (one.address, two.address)
        serve(two)
        assert call(one, two, "node2")[1][0] == two.address


# Several fabrics, and containers


def test_four_fabrics_run_the_same_test_at_once(pingpong):
    """All four servers listen on the same port before the first client starts."""

    def exchange(fabric):
        def are_all_listening():
            return all(is_serving(one) for one in fabrics)

        one, two = fabric.nodes
        command = pingpong("rc", "-n", 50)
        output = serve_and_call((one, command), (two, [*command, "node1"]), are_all_listening)
        return "".join(output), counter(one, "port_rcv_data") * 4

    def is_serving(fabric):
        address = socket.inet_aton(fabric.node().address)[::-1].hex().upper()
        tables = "".join(Path("/proc/net", name).read_text() for name in ("tcp", "tcp6"))
        if f"{address}:{18515:04X} " in tables:
            serving.add(fabric)
        return fabric in serving

    serving = set()
    with ExitStack() as stack:
        fabrics = [stack.enter_context(Fabric()) for _ in range(4)]
        assert len({fabric.node().address for fabric in fabrics}) == 4
        for output, received in stack.enter_context(ThreadPoolExecutor(4)).map(exchange, fabrics):
            assert_verified(output, 50)
            assert received > 50 * 4096


def test_a_fabric_that_starts_on_a_node_is_reachable_from_there():
    script = """
import socket, softhca, sys
with softhca.Fabric() as fabric:
    serve = "import socket; s = socket.create_server(('', 7001)); print(); s.accept()[0].send(b'inner')"
    with fabric.node().popen([sys.executable, "-uc", serve], stdout=-1) as server:
        server.stdout.readline()
        print(socket.create_connection((fabric.node().address, 7001)).recv(9).decode())
"""
    with ExitStack() as first:
        first.enter_context(Fabric())
        with Fabric() as outer:
            first.close()  # This frees the first range, which on the outer fabric's nodes names those nodes.
            assert run(sys.executable, "-c", script, env=outer.node().environment()).stdout == "inner\n"


class Contained:
    """A node whose programs run in their own pid, mount and network namespaces, as docs/hosts.md shows."""

    def __init__(self, node):
        self.node = node
        self.prefix = [
            "bwrap",
            "--unshare-all",
            "--die-with-parent",
            "--dev-bind",
            "/",
            "/",
            "--proc",
            "/proc",
        ]

    def popen(self, command, **options):
        return self.node.popen([*self.prefix, *command], **options)


@pytest.mark.parametrize("options", [{}, {"link": "roce"}, {"adapter": "infinihost"}], ids=str)
def test_programs_in_their_own_namespaces_join_a_fabric(options, pingpong, tmp_path):
    with watched_fabric(**options) as fabric:
        one, two = fabric.nodes
        assert (
            verify(Contained(one), Contained(two), tmp_path, "--atomics") < counter(one, "port_rcv_data") * 4
        )
        inside = Contained(one).prefix
        rping = ["rping", "-V", "-C", "5", "-a", "node1"]
        output = serve_and_call((one, [*inside, *rping, "-s"]), (two, [*inside, *rping, "-c", "-v"]))
        assert output[1].count("ping data") == 5
        command = [*inside, *pingpong("rc", "-n", 50, "-g", 0)]
        assert_verified(softhca("pair", "--", *command, env=one.environment()).stdout, 50)
