"""Terminal output. Markup is disabled, so that names from users' files are printed verbatim."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    (console if console.is_terminal else Console(markup=False, highlight=False, emoji=False, width=200)).print(table)
