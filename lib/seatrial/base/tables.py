"""Figures as a table for the terminal."""

import io
from collections.abc import Sequence
from datetime import timedelta
from typing import Any


def table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    used = [i for i in range(len(headers)) if any(row[i] != "" for row in rows)]  # "" does not apply; None is unknown
    columns = (Column(headers[i], justify="right") for i in used)
    drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for row in rows:
        drawn.add_row(*(shown(row[i]) for i in used))
    text = io.StringIO()
    Console(file=text, width=200, markup=False, emoji=False, color_system=None).print(drawn)
    return text.getvalue().rstrip("\n")


def shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "NO"}[value]
    if not isinstance(value, float):
        return str(value)
    decimals = 0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2
    return f"{value:.{decimals}f}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
