"""Running the management tools, and comparing fabrics."""

import re

from harness import ROOT, run, wait_for

LAB, TWIN = (ROOT / "tests/topologies" / name for name in ("lab.topo", "twin.topo"))


def tool(node, *command, **options):
    return run(*command, env=node.environment(), **options).stdout


def field(text, name):
    """A value from the dotted lists that the diagnostic tools print."""
    return re.search(rf"^\s*{name}:?\.+(.*)", text, re.MULTILINE)[1]


def port_of(fabric, name):
    (node,) = (node for node in fabric.status()["nodes"] if node["name"] == name)
    return node["devices"][0]["ports"][0]


def lid_of(fabric, name):
    switches = {switch["name"]: switch for switch in fabric.status()["switches"]}
    return (switches.get(name) or port_of(fabric, name))["lid"]


def switch_port_of(fabric, name):
    """The number of the switch's port to which the node's first port is cabled."""
    status = fabric.status()
    (guid,) = (node["devices"][0]["guid"] for node in status["nodes"] if node["name"] == name)
    pairs = (pair for link in status["links"] for pair in (link["ends"], link["ends"][::-1]))
    return next(other["port"] for end, other in pairs if (end["guid"], end["port"]) == (guid, 1))


def counts(status):
    adapters = sum(len(node["devices"]) for node in status["nodes"])
    return len(status["switches"]), adapters, len(status["links"])


def discovered_counts(text):
    switches, adapters, ends = (len(re.findall(start, text, re.M)) for start in (r"^Switch", r"^Ca", r"^\["))
    return switches, adapters, ends // 2


def topology_facts(status):
    """The ports, links and switches of a fabric as sets, with all that a topology file says about them."""
    devices = [device for node in status["nodes"] for device in node["devices"]]
    ports = {
        (device["guid"], device["description"], port["port"], port["guid"], port["lid"])
        for device in devices
        for port in device["ports"]
        if port["state"] != "DOWN"
    }
    links = {
        (frozenset((end["guid"], end["port"]) for end in link["ends"]), link["width"], link["speed"])
        for link in status["links"]
    }
    return ports, links, {tuple(switch.values()) for switch in status["switches"]}


def wait_until_active(fabric):
    def is_active():
        return all(end["state"] == "ACTIVE" for link in fabric.status()["links"] for end in link["ends"])

    wait_for(is_active)


class OpenSm:
    """Stock OpenSM, as a user would start it on a node."""

    def __init__(self, node, folder, *options):
        folder.mkdir()
        self.path = folder / "log"
        self.path.touch()
        environment = {**node.environment(), "OSM_CACHE_DIR": str(folder), "OSM_TMP_DIR": str(folder)}
        command = ["opensm", "-d2", "-f", str(self.path), *map(str, options)]
        with open(folder / "output", "w") as output:
            self.process = node.popen(command, env=environment, stdout=output)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self.path.read_text()

    def wait_for(self, words):
        wait_for(lambda: words in self.log or self.process.poll() is not None)
        assert words in self.log, self.log
