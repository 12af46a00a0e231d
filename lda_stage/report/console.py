"""Rendering of lines and tables as text, for a terminal or a log."""

import io
import shutil
import sys

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from lda_stage.redaction import escape_control_characters
from lda_stage.report.formatting import Table

_ASCII_BOX = box.Box(str(box.SIMPLE_HEAD).replace("─", "-"), ascii=True)
_LOG_WIDTH = 120  # columns, if stdout is not a terminal


def _to_literal_text(text: str) -> Text:
    """Wrap `text` in a `Text`, because rich interprets markup and emoji codes in a `str`."""
    return Text(escape_control_characters(text))


class TextReport:
    """A buffer of rendered text, formatted for the width and encoding of stdout. `str()` returns its content."""

    def __init__(self) -> None:
        is_terminal = sys.stdout.isatty()
        line_width = shutil.get_terminal_size().columns if is_terminal else _LOG_WIDTH
        self._buffer = io.StringIO()
        self._console = Console(
            file=self._buffer, width=line_width, force_terminal=is_terminal, force_jupyter=False, highlight=False
        )

    def add_line(self, text: str = "", style: str | None = None, wrap: bool = True) -> None:
        self._console.print(_to_literal_text(text), style=style, soft_wrap=not wrap)

    def add_heading(self, title: str) -> None:
        self.add_line()
        self.add_line(title, "bold")

    def add_pairs(self, pairs: list[tuple[str, str]]) -> None:
        grid = RichTable.grid(Column(width=32), Column(overflow="fold"))
        for name, value in pairs:
            grid.add_row(_to_literal_text(f"  {name}"), _to_literal_text(value))
        self._console.print(grid)

    def add_table(self, table: Table) -> None:
        self.add_heading(table.title)
        is_unicode = (sys.stdout.encoding or "utf").lower().startswith("utf")
        grid = RichTable(box=box.SIMPLE_HEAD if is_unicode else _ASCII_BOX, show_edge=False, padding=(0, 0, 0, 1))
        for index, name in enumerate(table.header):
            is_text_column = index < table.n_text_columns
            grid.add_column(_to_literal_text(name), justify="left" if is_text_column else "right", overflow="fold")
        for row in table.rows:
            grid.add_row(*map(_to_literal_text, row))
        self._console.print(grid)
        if table.note:
            self.add_line(f" {table.note}", "dim")

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self._buffer.getvalue().splitlines())
