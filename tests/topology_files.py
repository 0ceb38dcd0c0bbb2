"""Samples, the ways in which people save a topology file, and what is read from one."""

from softhca.fabric.topology.builder import build
from softhca.fabric.topology.reader import read_topology

# What iblinkinfo prints, and iblinkinfo -l, with fewer spaces
LINK_INFO = """\
CA: bob "b" HCA-1:
  0x0200000000000202  8  2[  ] ==( 1X  10.0 Gbps (FDR10) Active/  LinkUp)==>  9  2[  ] "left: 1" ( )
Switch: 0x0200000000000010 left: 1:
  9  1[ 7] ==( 4X  212.5 Gbps Active/  LinkUp)==>  7  1[  ] "ann mlx5_0" ( )
  9  2[  ] ==( 1X  10.0 Gbps (FDR10) Active/  LinkUp)==>  8  2[  ] "bob "b" HCA-1" (Could be 4X )
  9  3[  ] ==(       Down/ Polling)==>       [  ] "" ( )
  9  4[  ] ==( 4X  2.5 Gbps Initialize/  LinkUp)==>    "Port not available"
CA: ann mlx5_0:
  0x0200000000000101  7  1[  ] ==( 4X  212.5 Gbps Active/  LinkUp)==>  9  1[ 7] "left: 1" ( )
"""
LINK_INFO_LINES = """\
0x10 "  left" 9 1[  ] ==( 4X 5.0 Gbps Active/  LinkUp)==>  0x101 7 1[  ] "ann mlx5_0" ( )
0x10 "  left" 9 2[  ] ==(  Down/ Polling)==>    [  ] "" ( )
0x101 "  ann mlx5_0" 7 1[  ] ==( 4X 5.0 Gbps Active/  LinkUp)==>  0x10 9 1[  ] "left" ( )
"""
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "spaces": lambda text: text.replace("\t", "    "),
    "indented": lambda text: "".join(f"  {line} \n" for line in text.splitlines()),
    "dense": lambda text: text.replace("\n\n", "\n").rstrip(),
    "warnings": lambda text: text.replace("\n", "\nibwarn: [77] _do_madrpc: recv failed\n[77] timed out\n"),
    "coloured": lambda text: "".join(f"\x1b[1m{line}\x1b[0m\n" for line in text.splitlines()),
    "web": lambda text: text.replace(" ", "\xa0"),
    "zero width": lambda text: text.replace("\n", "\n\u200b"),
    "twice": lambda text: text + text,
}


def subnet_of(text):
    return build(read_topology(text.encode()), lambda plan, adapter: None)


def facts(text):
    return [
        [(str(port), port.node.guid, port.guid, port.lid, port.lmc) for port in (link.near, link.far)]
        + [f"{link.width.lanes}x{link.speed.name}"]
        for link in subnet_of(text).links
    ]
