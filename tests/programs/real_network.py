"""Checks what crosses between nodes and the real network. It must run as root of a new network namespace.

That namespace stands for the machine, and a second one, behind a veth pair, for another host on its network.
"""

from harness import run
from interpreters import Interpreter

from softhca import Fabric

MACHINE, FAR = "192.0.2.1", "192.0.2.2"
PORT = 7001


def connect_namespaces(far):
    pid = far("os.getpid()")
    run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", pid)
    set_up = "ip address add {1}/24 dev {0} && ip link set {0} up && ip link set lo up"
    run("sh", "-c", set_up.format("near", MACHINE))
    assert far(f"os.system({set_up.format('far', FAR)!r})") == 0


def check_servers(far, one):
    one(f"server = create_server(('', {PORT})); datagrams = udp('', {PORT})")
    one(f"dual = create_server(('::', {PORT + 1}), family=AF_INET6, dualstack_ipv6=True)")
    for port in (PORT, PORT + 1):
        assert far(f"create_connection(({MACHINE!r}, {port}))") == "ECONNREFUSED"
    assert (
        far(f"probe = udp(); probe.connect(({MACHINE!r}, {PORT})); probe.send(b'?'); probe.recv(9)")
        == "ECONNREFUSED"
    )
    one("datagrams.close()")
    # A server that asks for the machine's address gets it.
    one(f"open_server = create_server(({MACHINE!r}, {PORT}))")
    assert far(f"create_connection(({MACHINE!r}, {PORT})).send(b'?')") == 1


def check_tcp_clients(far, one):
    far(f"server = create_server(('', {PORT}))")
    for source in (None, ("", 0), ("", 7100), ("node1", 0), ("198.18.0.1", 0)):
        assert (
            one(f"client = create_connection(({FAR!r}, {PORT}), source_address={source}); client.send(b'?')")
            == 1
        )
        assert far("served, peer = server.accept(); served.recv(9), peer[0]") == (b"?", MACHINE)
        assert one("client.getsockname()[0]") == one.address


def check_udp_clients(far, one, two):
    """The socket waits in an epoll set from the start, and talks to a node both before and afterwards."""
    far(f"datagrams = udp('', {PORT})")
    two(f"datagrams = udp('', {PORT})")
    for address in ((), ("", 0), ("", 7100)):
        one(f"client = udp(*{address}); poller = select.epoll(); poller.register(client, select.EPOLLIN)")
        for peer, name in ((two, "node2"), (far, FAR), (two, "node2")):
            assert one(f"client.sendto(b'?', ({name!r}, {PORT}))") == 1
            assert peer("datagrams.sendto(b'!', datagrams.recvfrom(9)[1])") == 1
            assert one("len(poller.poll(30)), client.recv(9)") == (1, b"!")
    # Node 2 has this port too, so the machine cannot have it. The socket goes on serving the nodes.
    assert one(f"client = udp('', {PORT}); client.sendto(b'?', ({FAR!r}, {PORT}))") == "EADDRINUSE"
    two(f"datagrams.sendto(b'!', ('node1', {PORT}))")
    assert one("client.recv(9)") == b"!"


def check_a_port_of_the_machine(one):
    with Interpreter() as machine:
        machine("server = create_server(('', 7200))")
        assert one("create_server(('', 7200))") == "EADDRINUSE"


with Interpreter(prefix=["unshare", "--net"]) as far:
    connect_namespaces(far)
    with (
        Fabric() as fabric,
        Interpreter(fabric.node("node1")) as one,
        Interpreter(fabric.node("node2")) as two,
    ):
        check_servers(far, one)
        check_tcp_clients(far, one)
        check_udp_clients(far, one, two)
        check_a_port_of_the_machine(one)
print("done")
