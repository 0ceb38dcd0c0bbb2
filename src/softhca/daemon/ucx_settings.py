"""A node's settings for the library UCX, which a cluster's administrator would write.

They avoid faults that current versions have unless every adapter is a ConnectX. They are in a file, so that
they stay the node's own when a launcher copies an environment to it. A variable that the user has set takes
precedence over the file.
"""

from softhca.api.options import Options
from softhca.daemon.machines import Machine

UCX_SETTINGS_FILE = "etc/softhca/ucx.conf"


def ucx_settings(machine: Machine, options: Options, node_count: int) -> str:
    # UCX would warn about its own variable UCX_CONFIG_DIR, by which it finds this file.
    settings = {"UCX_WARN_UNUSED_ENV_VARS": "n"}
    # With `--listen`, a peer may be in another fabric, and have any adapter.
    if options.listen is not None or set(options.adapters[:node_count]) != {"connectx"}:
        # The strong fence reads from the peer with a key that only a ConnectX has. The weak one orders one
        # rail, which is all that UCX uses for puts and gets by default.
        settings["UCX_FENCE_MODE"] = "weak"
        # UCX leaves atomics to a ConnectX, and then rejects those that other peers send to its processor.
        if machine.kind == "connectx":
            settings["UCX_ATOMIC_MODE"] = "cpu"
    # UCX takes two ports of one PCI function for one device, and sends to the queue pairs of one port at the
    # address of the other. So it gets only the first port of each adapter.
    first_ports = dict(reversed(machine.cabled_ports.keys()))
    if len(first_ports) < len(machine.cabled_ports):
        settings["UCX_NET_DEVICES"] = ",".join(f"{name}:{port}" for name, port in sorted(first_ports.items()))
    return "".join(f"{name}={value}\n" for name, value in settings.items())
