"""A table of text: HTML in a notebook, and plain lines elsewhere."""

from __future__ import annotations

import html
import re
import sys
import textwrap
from dataclasses import dataclass, field
from itertools import zip_longest

from learnkit._utils.notices import without_math
from learnkit.display.captions import WRONG_MARK
from learnkit.display.figures import notebook
from learnkit.display.panels import WRONG

MOST_CHARACTERS, WIDTH = 600, 48
_STYLE = "text-align:left;white-space:pre-wrap"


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
        return [list(map(_printable, row)) for row in (self.columns, *zip(*self.columns.values(), strict=True))]

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            styles = (f"{_STYLE};color:{WRONG}" if c.startswith(WRONG_MARK) else _STYLE for c in cells)
            return "".join(f'<{tag} style="{s}">{html.escape(c)}</{tag}>' for c, s in zip(cells, styles, strict=True))

        head, *rows = self._rows()
        body = "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in rows)
        return without_math(f"<table><thead><tr>{row(head, 'th')}</tr></thead><tbody>{body}</tbody></table>")

    def __repr__(self) -> str:
        def wrapped(cell: str) -> list[str]:
            return [part for line in cell.splitlines() for part in textwrap.wrap(line, WIDTH)] or [""]

        rows = [list(map(wrapped, row)) for row in self._rows()]
        widths = [max(len(line) for cell in column for line in cell) for column in zip(*rows, strict=True)]
        rows.insert(1, [["-" * width] for width in widths])
        lines = (line for row in rows for line in zip_longest(*row, fillvalue=""))
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _printable(cell: str) -> str:
    """With its lines and indents, but no control character, which could move a terminal's cursor."""
    lines = (re.sub(r"\s", " ", line.rstrip()) for line in cell.expandtabs(4).splitlines() if line.strip())
    text = "\n".join("".join(filter(str.isprintable, line)) for line in lines)
    return text if len(text) <= MOST_CHARACTERS else f"{text[: MOST_CHARACTERS - 1]}…"
