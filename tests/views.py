"""Statuses for the tests of `top` and `draw`, and what those tests read from a picture."""

import json
import subprocess
from copy import deepcopy
from functools import cache
from tempfile import NamedTemporaryFile

from softhca import Fabric

MANAGED_LEAF, MANAGED_SPINE = "MF0;A09-P1-IBLEAF-{:02}:MQM9701/U1", "MF0;B10-P1-IBSPINE-{:02}:MQM9701/U1"


def two_levels(leaves, spines, hosts, cables):
    """A topology with the long names of a real cluster. A leaf has `cables` to each spine."""
    lines = []
    for leaf in range(leaves):
        lines.append(f'Switch 64 "leaf{leaf}" # "{MANAGED_LEAF.format(leaf)}"')
        lines += [f'[{host + 1}] "host{leaf}-{host}"[1]' for host in range(hosts)]
        for uplink in range(spines * cables):
            spine, cable = divmod(uplink, cables)
            lines.append(f'[{hosts + uplink + 1}] "spine{spine}"[{leaf * cables + cable + 1}]')
    lines += [f'Switch 64 "spine{spine}" # "{MANAGED_SPINE.format(spine)}"' for spine in range(spines)]
    lines += [
        f'Hca 1 "host{leaf}-{host}" # "a{leaf:02}-p1-dgx-04-c{host:02} mlx5_0"'
        for leaf in range(leaves)
        for host in range(hosts)
    ]
    return "\n".join(lines) + "\n"


@cache
def cached_status(topology, **options):
    with NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(topology)
        file.flush()
        with Fabric(topology=file.name if "\n" in topology else topology, **options) as fabric:
            return fabric.status()


def status_of(topology, **options):
    """A status that the caller may change. `topology` is a name or the text of a file."""
    return deepcopy(cached_status(topology, **options))


def end_at(status, node, port):
    (end,) = (
        one for link in status["links"] for one in link["ends"] if (one["node"], one["port"]) == (node, port)
    )
    return end


def add_traffic(status, node, port, megabytes, waited=0):
    end = end_at(status, node, port)
    end["sent"] += round(megabytes * 1e6)
    end["waited"] += waited


def laid_out(graph):
    """What Graphviz makes of a graph. It must have no complaint."""
    result = subprocess.run(["dot", "-Tjson"], input=graph, capture_output=True, encoding="utf-8", check=True)
    assert result.stderr == ""
    return json.loads(result.stdout)


def texts_of(thing):
    texts = (step["text"].strip() for step in thing.get("_ldraw_", ()) if step["op"] == "T")
    return [text for text in texts if text]
