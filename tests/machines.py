"""Namespaces that stand for machines on one Ethernet. An ordinary user can make them.

The *head* is a user namespace with a bridge, in which the user is root. Launchers run there. Each machine has
its own network, host name, boot id, processes and /dev/shm, and shares the other files, as in a cluster.
"""

import json
import shlex
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE

from harness import SOFTHCA, run

NETWORK = "192.0.2"
HEAD = f"{NETWORK}.254"
HEAD_MAC = "02:00:00:00:00:fe"  # A bridge would otherwise take the address of one of its ports.
ENVIRONMENT = {
    "PATH": f"{Path(SOFTHCA).parent}:/usr/bin:/bin:/usr/sbin:/sbin",
    "SHELL": "/bin/sh",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# The counters see what arrives from the bridge. The chain `loss` is empty until a test wants it.
FIREWALL = """
table ip test {
    counter roce {}
    counter tcp_traffic {}
    counter lost {}
    chain loss {}
    chain arrivals {
        type filter hook input priority 0
        iifname eth0 udp dport 4791 counter name roce jump loss
        iifname eth0 meta l4proto tcp counter name tcp_traffic
    }
}
"""
# As with the real ssh, a machine whose link is down does not tell its caller that the command has ended.
SSH = """#!/bin/sh
while case $1 in -*) true;; *) false;; esac; do shift; done
machine={folder}/$1
shift
"$machine/enter" sh -c "$*"
status=$?
[ ! -e "$machine/silent" ] || exec tail --pid=$PPID --sleep-interval=0.1 --follow /dev/null >/dev/null 2>&1
exit $status
"""


@contextmanager
def holding(*command, set_up):
    """Yields a process that keeps namespaces alive until its input ends."""
    script = f"{set_up}\necho ready\ncat\nexit"  # While the shell waits for cat, it collects orphans.
    with subprocess.Popen(
        [*command, "sh", "-ec", script], stdin=PIPE, stdout=PIPE, env=ENVIRONMENT
    ) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield holder


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


class Machine:
    def __init__(self, network, name, address):
        self.network, self.name, self.address = network, name, address
        self.folder = network.folder / name
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir(parents=True)
        (self.folder / "boot_id").write_text(Path("/proc/sys/kernel/random/uuid").read_text())
        set_up = f"""
            hostname {name}
            mount --bind {self.folder}/boot_id /proc/sys/kernel/random/boot_id
            mount -t sysfs sysfs /sys
            mount -t tmpfs tmpfs /dev/shm
            ip link set lo up
        """
        unshare = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
        self.holder = network.stack.enter_context(holding(*network.prefix, *unshare, set_up=set_up))
        pid = self.holder.pid
        variables = ENVIRONMENT | {"HOME": self.folder, "TMPDIR": self.temporary}
        enter = [
            *("nsenter", f"--target={pid}", "--net", "--uts", "--ipc", "--mount"),
            *(f"--pid=/proc/{pid}/ns/pid_for_children", "env", "-i"),
            *(f"{name}={value}" for name, value in variables.items()),
        ]
        write_script(self.folder / "enter", f'#!/bin/sh\nexec {shlex.join(enter)} "$@"\n')
        self.prefix = [*network.prefix, self.folder / "enter"]
        network.shell(f"ip link add name to-{name} up master switch type veth peer name eth0 netns {pid}")
        self.shell(f"ip address add {address}/24 dev eth0; ip link set eth0 up; nft -f -", input=FIREWALL)

    def shell(self, script, **options):
        return run(*self.prefix, "sh", "-ec", script, env=ENVIRONMENT, **options)

    def take_counters(self):
        """Returns the `packets` and `bytes` of each of the firewall's counters, and resets them."""
        entries = json.loads(self.shell("nft --json reset counters").stdout)["nftables"]
        return {entry["counter"]["name"]: entry["counter"] for entry in entries if "counter" in entry}

    def lose(self, percent):
        """The bridge must split a batch of datagrams, or the rule would take the batch for one packet."""
        self.network.shell(f"ip link set to-{self.name} gso_max_segs 1")
        self.shell(f"nft add rule test loss numgen random mod 100 '<' {percent} counter name lost drop")

    def processes(self):
        """The names of all but the shells and `cat`s that keep the machine alive and that ask."""
        names = self.shell("cat /proc/[0-9]*/comm || true").stdout.split()
        return [name for name in names if name not in ("sh", "cat")]

    def kill(self):
        """Its link falls silent first, so no peer is told. Linux kills all processes with the first one."""
        (self.folder / "silent").touch()
        self.network.shell(f"ip link set to-{self.name} down")
        self.holder.stdin.close()
        self.holder.wait()


class Network:
    def __init__(self, folder, names):
        self.folder, self.names = folder, names
        self.environment = ENVIRONMENT | {
            "PATH": f"{folder}:{ENVIRONMENT['PATH']}",
            "HOME": str(folder),
            "OMPI_MCA_orte_tmpdir_base": str(folder),
        }

    def __enter__(self):
        addresses = {name: f"{NETWORK}.{number}" for number, name in enumerate(self.names, start=1)}
        hosts = {"localhost": "127.0.0.1", "head": HEAD, **addresses}
        (self.folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        write_script(self.folder / "ssh", SSH.format(folder=self.folder))
        set_up = f"""
            hostname head
            mount --bind {self.folder}/hosts /etc/hosts
            ip link set lo up
            ip link add switch address {HEAD_MAC} up type bridge
            ip address add {HEAD}/24 dev switch
        """
        self.stack = ExitStack()
        with self.stack:
            unshare = ["unshare", "--map-root-user", "--net", "--uts", "--mount"]
            head = self.stack.enter_context(holding(*unshare, set_up=set_up))
            namespaces = ["--user", "--preserve-credentials", "--net", "--uts", "--mount"]
            self.prefix = ["nsenter", f"--target={head.pid}", *namespaces]
            self.machines = [Machine(self, name, address) for name, address in addresses.items()]
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *exception):
        self.stack.close()

    def shell(self, script, **options):
        return run(*self.prefix, "sh", "-ec", script, env=self.environment, **options)
