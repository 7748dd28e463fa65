"""Write the table of epochs to a CSV file."""

import csv
import importlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from learnkit.checkpoint.atomic import atomic_write, check_writable
from learnkit.engine.events import Callback, Run


class CSVLogger(Callback):
    """Write a row for each epoch to `fname` in the Learner's `path`, as soon as the epoch is done.

    A logger starts a new file, unless `append`, and keeps an earlier log as `history.1.csv`. Its later fits, as in
    `fine_tune`, add to its file.
    """

    def __init__(self, fname: str | Path = "history.csv", append: bool = False) -> None:
        self.fname, self.append = fname, append
        self.path = Path(fname)
        self._rows: list[Mapping[str, Any]] = []  # All that the file is to hold.
        self._columns: list[str] | None = None  # Of the file, if it is known to hold all rows but the newest.
        self._size = 0  # Of the file, as this logger left it.
        self._active = self._started = self._resumed = False

    def around_run(self, run: Run) -> Iterator[None]:
        if not run.fitting or run.trial or run.world.rank:
            yield
            return
        self.path, self._columns = run.path / Path(self.fname).expanduser(), None
        check_writable(self.path)
        self.path.open("a").close()  # A path that cannot be written fails now, and not after an epoch.
        rows = self._read()
        self._rows = rows if self.append or self._started else []
        try:
            self._active, self._resumed = True, run.resumed
            yield
        finally:
            self._active = False

    def after_epoch(self, run: Run) -> None:
        if self._active:
            self._rows.append(run.record)

    def epoch_done(self, run: Run) -> None:
        if not self._active:
            return
        row = _cells(run.record)
        if self._columns is not None and not (self.path.exists() and self.path.stat().st_size == self._size):
            self._columns = None  # Another fit has written to it.
            if self.append and self.path.exists():
                self._rows = [*self._read(), run.record]
        if self._columns is None or row.keys() - self._columns:
            return self._rewrite()
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        self._size = self.path.stat().st_size

    def read_log(self) -> Any:
        """The file as a pandas DataFrame."""
        return importlib.import_module("pandas").read_csv(self.path)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": [_cells(row) for row in self._rows]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A resumed fit takes the file back to its checkpoint. After a skipped fit, the next one adds to it."""
        self._started |= bool(state["rows"])
        if self._active and self._resumed:
            self._rows = list(state["rows"])
            self._rewrite()

    def _read(self) -> list[Mapping[str, Any]]:
        try:
            with self.path.open(newline="", encoding="utf-8-sig") as file:
                rows = list(reader := csv.DictReader(file))
                fits = not reader.line_num or (
                    "epoch" in (reader.fieldnames or ()) and all(None not in r for r in rows)
                )
        except (UnicodeDecodeError, csv.Error):
            fits = False
        if not fits:
            raise ValueError(
                f"Cannot log to {self.path}: it is not a UTF-8 table with commas and an 'epoch' column. "
                "Save it as one, or give CSVLogger another file."
            )
        return list(rows)

    def _rewrite(self) -> None:
        rows = [_cells(row) for row in self._rows]
        columns = list(dict.fromkeys(name for row in rows for name in row))

        def holds_no_other_rows(file: Path) -> bool:
            with suppress(ValueError):
                old = [_filled(_cells(row)) for row in self._read()]
                return old == [_filled(row) for row in rows[: len(old)]]
            return False

        with (
            atomic_write(self.path, holds_no_other_rows) as draft,
            draft.open("w", newline="", encoding="utf-8") as file,
        ):
            if rows:
                writer = csv.DictWriter(file, columns)
                writer.writeheader()
                writer.writerows(rows)
        self._columns, self._started, self._size = columns, True, self.path.stat().st_size


def _filled(row: Mapping[str, str]) -> dict[str, str]:
    return {name: cell for name, cell in row.items() if cell}


def _cells(record: Mapping[str, Any]) -> dict[str, str]:
    return {_cell(name): _cell(value) for name, value in record.items()}


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    text = "" if value is None else str(value)
    if isinstance(value, Real) or not text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")):
        return text
    try:
        float(text)
    except ValueError:
        return f"'{text}"
    return text
