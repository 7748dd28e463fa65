"""Show a bar and the table of epochs: live in notebooks and terminals, and as plain lines in logs."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from learnkit._utils.notices import say, without_math
from learnkit.display.figures import in_notebook
from learnkit.engine.events import Callback, Run
from learnkit.precision import precision_of
from learnkit.precision.hardware import plan

REDRAW = 0.2  # Seconds.


@dataclass
class _Display:
    screen: "_Log"
    due: float = 0.0
    started: float = 0.0


class ProgressCallback(Callback):
    """A pass that is over before the first redraw shows no bar at all."""

    predictable = training_only = True

    def __init__(self, losses: Callable[[], list[float]]) -> None:
        self._losses, self._plan = losses, ""
        self._displays: dict[Run, _Display] = {}  # Calls overlap: in threads, or when a callback predicts in mid-fit.

    def before_fit(self, run: Run) -> None:
        line = plan(run.device, precision_of(run.model), run.world.size)
        if line != self._plan and not run.trial:
            self._plan = line
            say(line)

    def around_run(self, run: Run) -> Iterator[None]:
        display = _Display(_Silence() if run.world.rank else _screen())
        try:
            self._displays[run] = display
            yield
        finally:
            self._displays.pop(run, None)
            display.screen.hide_bar()

    def around_phase(self, run: Run) -> Iterator[None]:
        display = self._displays[run]
        display.started = time.time()
        display.due = display.started + REDRAW if display.screen.has_bars else float("inf")
        try:
            yield
        finally:
            display.screen.hide_bar()

    def batch_done(self, run: Run) -> None:
        display = self._displays[run]
        if time.time() < display.due:
            return
        label = f"Epoch {run.epoch + 1}/{run.n_epochs}" if run.fitting and not run.trial else ""
        done, total = run.iter + 1, run.n_iter
        if run.n_steps is not None:
            label = f"Step {run.step}/{run.n_steps}"
            done, total = (max(run.step, 1), run.n_steps) if run.training else (done, total)
        if done != total:
            recent = self._losses()[-20:] if run.training and not run.trial else []
            comment = f"loss {sum(recent) / len(recent):.4g}" if recent else ""
            display.screen.bar(label, done, total, comment, display.started)
            display.due = time.time() + REDRAW

    def epoch_done(self, run: Run) -> None:
        if not run.trial:
            texts = [_text(name, value) for name, value in run.record.items()]
            self._displays[run].screen.row(list(run.record), texts)


def _text(name: str, value: Any) -> str:
    if name == "time":
        minutes, seconds = divmod(round(value), 60)
        return f"{minutes:02}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.6f}" if 1e-3 <= abs(value) < 1e3 or value == 0 else f"{value:.6g}"


def _screen() -> "_Log":
    if in_notebook():
        return _Notebook()
    return _Terminal() if sys.stdout.isatty() else _Log()


class _Log:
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


class _Silence(_Log):
    def row(self, names: list[str], values: list[str]) -> None: ...


class _Terminal(_Log):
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


class _Notebook(_Log):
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
