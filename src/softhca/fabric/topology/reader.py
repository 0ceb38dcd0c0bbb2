"""Reads a topology file, in whichever form it has."""

import re

from softhca.fabric.topology import iblinkinfo, ibnetdiscover
from softhca.fabric.topology.plan import TopologyError, TopologyPlan
from softhca.support.text import printable

MAX_FILE_SIZE = 64 << 20
MAX_LINES = 1_000_000
INVISIBLE = re.compile(r"\x1b\[[0-9;]*[mK]|\u200b")  # This matches a colour code, or a space of zero width.
OTHER_SPACE = re.compile(r"[^\S ]")  # This matches a tab or a web page's no-break space, for example.


def clean(line: bytes) -> str:
    """Removes the characters that could control a terminal, because stock tools print node descriptions."""
    text = INVISIBLE.sub("", line.decode("utf-8-sig", "replace"))
    return printable(OTHER_SPACE.sub(" ", text)).strip()


def read_topology(data: bytes) -> TopologyPlan:
    if len(data) > MAX_FILE_SIZE:
        raise TopologyError(0, f"it is larger than {MAX_FILE_SIZE >> 20} MiB")
    if b"\0" in data:
        raise TopologyError(0, "it holds NUL bytes, so it is binary or UTF-16: save it as UTF-8 text")
    if data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") > MAX_LINES:
        raise TopologyError(0, f"it has more than {MAX_LINES} lines")
    lines = list(map(clean, data.splitlines()))
    is_link_list = any(map(iblinkinfo.is_record, lines)) and not any(map(ibnetdiscover.is_record, lines))
    reader = iblinkinfo.IblinkinfoReader() if is_link_list else ibnetdiscover.IbnetdiscoverReader()
    for line, text in enumerate(lines, start=1):
        if text:
            reader.read_line(line, text)
    plan = reader.finish()
    if not plan.switches and not plan.adapters:
        raise TopologyError(
            0, "it describes no node: expected the output of ibnetdiscover or iblinkinfo, or ibsim's net file"
        )
    plan.finish()
    return plan
