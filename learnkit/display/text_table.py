"""A table of text: HTML in a notebook, and plain lines elsewhere."""

from __future__ import annotations

import html
import sys
import textwrap
from dataclasses import dataclass, field
from itertools import zip_longest

from learnkit._utils.notices import without_math
from learnkit.display.captions import WRONG_MARK, clip
from learnkit.display.figures import notebook
from learnkit.display.panels import WRONG

MOST_CHARACTERS, WIDTH = 600, 48


@dataclass(repr=False)
class TextTable:
    """`columns` has the cells under each heading. A cell that starts with ✗ is a mistake."""

    columns: dict[str, list[str]]
    _shown_in: int | None = field(default=None, compare=False)

    def show(self) -> TextTable:
        """As a notebook cell's last expression, it is then not shown again."""
        if notebook() is None:
            print(self)
        else:
            self._ipython_display_()
        return self

    def _ipython_display_(self) -> None:
        if self._shown_in != (cell := notebook().execution_count if notebook() else -1):
            self._shown_in = cell
            sys.modules["IPython.display"].display(
                {"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True
            )

    def _rows(self) -> list[list[str]]:
        def printable(cell: str) -> str:  # A control character could move a terminal's cursor.
            return clip("".join(c if c.isprintable() else " " for c in cell), MOST_CHARACTERS)

        return [list(map(printable, row)) for row in (self.columns, *zip(*self.columns.values(), strict=True))]

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            styles = (
                f"text-align:left;color:{WRONG}" if c.startswith(WRONG_MARK) else "text-align:left" for c in cells
            )
            return "".join(f'<{tag} style="{s}">{html.escape(c)}</{tag}>' for c, s in zip(cells, styles, strict=True))

        head, *rows = self._rows()
        body = "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in rows)
        return without_math(f"<table><thead><tr>{row(head, 'th')}</tr></thead><tbody>{body}</tbody></table>")

    def __repr__(self) -> str:
        rows = [[textwrap.wrap(cell, WIDTH) or [""] for cell in row] for row in self._rows()]
        widths = [max(len(line) for cell in column for line in cell) for column in zip(*rows, strict=True)]
        rows.insert(1, [["-" * width] for width in widths])
        lines = (line for row in rows for line in zip_longest(*row, fillvalue=""))
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
