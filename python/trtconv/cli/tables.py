"""Tables in the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are plain text, whatever a layer's name holds."""
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("".join(c if c.isprintable() else "?" for c in str(cell))) for cell in row))
    console = Console()
    if table.row_count:
        (console if console.is_terminal else Console(width=200)).print(table)
