"""Benchmark rows as Markdown."""

from itertools import groupby
from typing import Any, NamedTuple

Row = dict[str, Any]


class Timing(NamedTuple):
    """How long one side of the voice benchmark took over a request."""

    first_audio_seconds: float
    total_seconds: float
    audio_seconds: float


def markdown(rows: list[Row]) -> str:
    """One table for each run of rows with the same keys. None is a figure that was not measured."""
    tables = []
    for keys, group in groupby(rows, key=list):
        cells = [keys, *([_cell(value) for value in row.values()] for row in group)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = (" | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) for line in cells)
        tables.append("\n".join(f"| {line} |" for line in lines))
    return "\n\n".join(tables)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "not measured" if value is None else str(value)
