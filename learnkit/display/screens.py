"""Where the bar and the table of epochs go: a notebook, a terminal, a log, or the process that launched this one."""

import html
import json
import os
import sys
import uuid
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import Any

from learnkit._utils.notices import without_math
from learnkit.display.figures import in_notebook

RELAY = "LEARNKIT_RELAY"


def new_screen() -> "Log":
    if mark := os.environ.get(RELAY):
        return _Relay(mark)
    if in_notebook():
        return _Notebook()
    return _Terminal() if sys.stdout.isatty() else Log()


class Log:
    has_bars = False

    def __init__(self) -> None:
        self.names: list[str] = []
        self.shown: Any = None

    def row(self, names: list[str], values: list[str]) -> None:
        widths = [max(len(name), 5 if name == "epoch" else 11) for name in names]
        for cells in [values] if names == self.names else [names, values]:
            print("  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip(), flush=True)
        self.names = names

    def bar(self, label: str, done: int, total: int | None, comment: str, started: float) -> None:
        if self.shown is None:
            self.shown = self.new_bar(total or "noinfer")
            self.shown.update(0)
            self.shown.start_t = started
        self.shown.prefix, self.shown.comment, self.shown.wait_for = label, comment, 0
        self.shown.update(done if total is None else min(done, total - 1))

    def new_bar(self, total: int | str) -> Any: ...

    def hide_bar(self) -> None:
        self.shown = None


class Silence(Log):
    def row(self, names: list[str], values: list[str]) -> None: ...


class _Terminal(Log):
    has_bars = True

    def new_bar(self, total: int | str) -> Any:
        from fastprogress.fastprogress import ConsoleProgressBar

        return ConsoleProgressBar((), total, leave=False)

    def hide_bar(self) -> None:
        if self.shown is not None:
            print("\r\x1b[K", end="", flush=True)
        super().hide_bar()


def _cells(tag: str, texts: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"


class _Notebook(Log):
    """One output holds the table with the bar below it, so that a finished fit leaves only its table."""

    has_bars = True

    def __init__(self) -> None:
        super().__init__()
        self.table, self.handle = "", None
        self.rows: list[dict[str, str]] = []

    def row(self, names: list[str], values: list[str]) -> None:
        self.rows.append(dict(zip(names, values, strict=True)))
        rows = [_cells("td", [row.get(name, "") for name in names]) for row in self.rows]  # A later epoch may log more.
        head, body = _cells("th", names), "".join(rows)
        self.table = f'<table border="1" class="dataframe"><thead>{head}</thead><tbody>{body}</tbody></table>'
        self._draw()

    def new_bar(self, total: int | str) -> Any:
        """The markup is ours, since fastprogress gives text in 1.0 and objects in 1.1."""
        from fastprogress.fastprogress import ProgressBar

        class Bar(ProgressBar):  # type: ignore[misc]
            def on_update(self, done: int, text: str) -> None:
                place = "" if self.total is None else f'value="{done}" max="{self.total}" '
                style = "width: 300px; height: 20px; vertical-align: middle"
                self.progress = f'<div><progress {place}style="{style}"></progress> {html.escape(text)}</div>'

        return Bar((), total, display=False)

    def bar(self, label: str, done: int, total: int | None, comment: str, started: float) -> None:
        super().bar(label, done, total, " · ".join(filter(None, (label, comment))), started)
        self._draw()

    def hide_bar(self) -> None:
        if self.shown is not None:
            super().hide_bar()
            self._draw()

    def _draw(self) -> None:
        display = sys.modules["IPython.display"]
        content = display.HTML(without_math(self.table + (self.shown.progress if self.shown else "")))
        if self.handle is None:
            self.handle = display.display(content, display_id=True)
        else:
            self.handle.update(content)


class _Relay(Log):
    """Prints each call as a line that starts with `mark`, for `Replay`."""

    has_bars = True

    def __init__(self, mark: str) -> None:
        self.mark, self.id = mark, uuid.uuid4().hex

    def row(self, *args: Any) -> None:
        self._send("row", *args)

    def bar(self, *args: Any) -> None:
        self._send("bar", *args)

    def hide_bar(self) -> None:
        self._send("hide_bar")

    def _send(self, *call: Any) -> None:
        print(f"{self.mark}{json.dumps([self.id, *call])}\n", end="", flush=True)


class Replay(AbstractContextManager["Replay"]):
    """Called with each line of another process's output, it shows that here."""

    def __init__(self, mark: str) -> None:
        self.mark, self.screens = mark, defaultdict[str, Log](new_screen)

    def __call__(self, line: str) -> None:
        text, _, call = line.partition(self.mark)
        print(text, end="", flush=bool(text))
        if call:
            (name, method, *args), _ = json.JSONDecoder().raw_decode(call)
            if method != "bar" or self.screens[name].has_bars:
                getattr(self.screens[name], method)(*args)

    def __exit__(self, *exc_info: object) -> None:
        for screen in self.screens.values():
            screen.hide_bar()
