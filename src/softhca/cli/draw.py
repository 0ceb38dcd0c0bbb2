"""`softhca draw`: writes the picture of a fabric to a file, in the format that the file's name asks for."""

import shutil
import subprocess
from pathlib import Path

from softhca.cli.links import Json
from softhca.cli.picture.graph import graph_of
from softhca.support.errors import FabricError
from softhca.support.overwriting import check_replaceable

FORMATS = {".svg": "svg", ".png": "png", ".dot": None, ".gv": None}
KINDS = {  # For each format, what messages call such a file, and how we recognize one.
    "svg": ("an SVG picture", rb"\A(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg\b"),
    "png": ("a PNG picture", rb"\A\x89PNG"),
    None: ("a Graphviz graph", rb"(?m)^[ \t]*(strict\s+)?(di)?graph\b[^\n{]*\s*\{"),
}
MAX_SWITCHES = 512  # With more switches, the cables cover the whole picture.
LAYOUT_TIMEOUT = 300
MAX_PNG_INCHES = 80  # A larger picture is scaled down. An inch has 96 pixels.


def check_target(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise FabricError(f"cannot tell the format of {str(path)!r}: end its name in .svg, .png or .dot")
    if FORMATS[path.suffix.lower()] and not shutil.which("dot"):
        raise FabricError("SVG and PNG need Graphviz: sudo apt-get install graphviz, or draw a .dot file")
    check_replaceable(path, *KINDS[FORMATS[path.suffix.lower()]])


def draw(status: Json, path: Path, shows_load: bool) -> None:
    picture = graph_of(status, shows_load).encode()
    if kind := FORMATS[path.suffix.lower()]:
        if len(status["switches"]) > MAX_SWITCHES:
            raise FabricError(f"a picture holds at most {MAX_SWITCHES} switches: draw a .dot file instead")
        try:
            command = ["dot", f"-T{kind}", *[f"-Gsize={MAX_PNG_INCHES}"] * (kind == "png")]
            result = subprocess.run(
                command, input=picture, capture_output=True, timeout=LAYOUT_TIMEOUT, check=True
            )
        except subprocess.SubprocessError as error:
            raise FabricError(f"Graphviz failed: {error}") from None
        picture = result.stdout
    try:
        path.write_bytes(picture)
    except OSError as error:
        raise FabricError(f"cannot write {str(path)!r}: {error.strerror}") from None
