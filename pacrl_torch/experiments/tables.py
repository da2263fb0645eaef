"""Markdown tables that also read well in a terminal."""

import re
from collections.abc import Sequence
from typing import Any


def markdown_table(
    header: Sequence[str], rows: Sequence[Sequence[Any]], *, pad: bool = True
) -> str:
    """A table in which text stays text, numbers have four digits and None is an empty cell."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) if pad else 0 for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * max(3, width) for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"| {line} |" for line in lines)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    # An underscore inside a word is no markup.
    return re.sub(r"[\\|<>*`&\[\]]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))
