"""Plain-text tables and sizes."""

from collections.abc import Iterable, Sequence


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def printable(text: object) -> str:
    """Replace unprintable characters by "?", so that user text such as a tag cannot control the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text))


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
