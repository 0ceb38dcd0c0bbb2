"""Plain tables and counts, for the commands that print them."""

from collections.abc import Sequence

from softhca.support.text import printable

Row = Sequence[object]


def count(number: int, one: str, many: str | None = None) -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"


def table(rows: Sequence[Row]) -> str:
    """No cell can control the terminal."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def section(headings: Row, rows: Sequence[Row], limit: int | None = None) -> str:
    """A table that is left out if it has no rows. Rows past the limit are only counted."""
    if limit is not None and len(rows) > limit + 1:  # The count itself takes the room of one row.
        return f"{table([headings, *rows[:limit]])}\nand {len(rows) - limit} more"
    return table([headings, *rows]) if rows else ""
