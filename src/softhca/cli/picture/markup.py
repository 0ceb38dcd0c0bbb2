"""Graphviz's HTML labels, and the colours and sizes that the parts of a picture share, in points."""

import html
import math
import unicodedata
from collections.abc import Iterable

from softhca.support.text import printable

# Boxes have a font with one width for all characters, so that their sizes are known before Graphviz runs.
BOX_FONT, TEXT_FONT = "monospace", "Helvetica"
FONT_SIZE = 10
CHARACTER_WIDTH = 6.1
LINE_HEIGHT = 15
MARGIN = 4
SPACE = "&#160;"  # An SVG viewer would drop an ordinary space at the start of a text.
TEXT_COLOUR, SWITCH_COLOUR, LINE_COLOUR, IDLE_COLOUR = "#1a1a1a", "#e4e8ee", "#5b7699", "#c9ced6"
TROUBLE_COLOUR = "#d53e00"


def escape(words: str) -> str:
    """Escapes text for an HTML label. Graphviz expands backslashes even there."""
    return html.escape(printable(words)).replace("\\", "\\\\") or " "


def text_width(words: str) -> int:
    columns = sum(2 if unicodedata.east_asian_width(one) in "WF" else 1 for one in words)
    return math.ceil(columns * CHARACTER_WIDTH) + MARGIN


def attributes(**values: object) -> str:
    """The values must be our own, and never a name from the user's file."""
    return " ".join(f'{name}="{value}"' for name, value in values.items())


def coloured(words: str, colour: str) -> str:
    return f'<font color="{colour}">{escape(words)}</font>'


def cell(content: str = "", **values: object) -> str:
    return f"<td {attributes(**values)}>{content}</td>"


def table(rows: Iterable[Iterable[str]], **values: object) -> str:
    values = {"border": 0, "cellborder": 0, "cellspacing": 0, "cellpadding": 0} | values
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f"<table {attributes(**values)}>{body}</table>"
