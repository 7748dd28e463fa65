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

Row = dict[str, str]


class CSVLogger(Callback):
    """Write a row for each epoch to `fname` in the Learner's `path`, as soon as the epoch is done.

    A logger starts a new file, unless `append`, and keeps an earlier log as `history.1.csv`. Its later fits, as in
    `fine_tune`, add to its file.
    """

    def __init__(self, fname: str | Path = "history.csv", append: bool = False) -> None:
        self.fname, self.append = fname, append
        self.path = Path(fname)
        self._rows: list[Row] = []  # All that the file should hold.
        self._columns: list[str] = []  # Those of the file, once this fit has written it.
        self._size = 0  # Of the file after the last write. Another size means that someone else has written to it.
        self._has_written = self._is_resuming = False

    def around_run(self, run: Run) -> Iterator[None]:
        if not _is_logged(run):
            yield
            return
        self.path, self._columns = run.path / Path(self.fname).expanduser(), []
        check_writable(self.path)
        self.path.open("a").close()  # A path that cannot be written fails now, and not after an epoch.
        rows = self._read()
        self._rows = rows if self.append or self._has_written else []
        try:
            self._is_resuming = run.resumed
            yield
        finally:
            self._is_resuming = False

    def epoch_done(self, run: Run) -> None:
        if not _is_logged(run):
            return
        is_untouched = self.path.exists() and self.path.stat().st_size == self._size
        if self.append and self.path.exists() and not is_untouched:
            self._rows = self._read()
        self._rows.append(row := _cells(run.record))
        if not is_untouched or row.keys() - self._columns:
            return self._rewrite()
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        self._size = self.path.stat().st_size

    def read_log(self) -> Any:
        """The file as a pandas DataFrame."""
        return importlib.import_module("pandas").read_csv(self.path)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": list(self._rows)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A resumed fit takes the file back to its checkpoint. After a skipped fit, the next one adds to the file."""
        self._has_written |= bool(state["rows"])
        if self._is_resuming:
            self._rows = list(state["rows"])
            self._rewrite()

    def _read(self) -> list[Row]:
        with suppress(UnicodeDecodeError, csv.Error), self.path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(reader := csv.DictReader(file))
            if not reader.line_num or ("epoch" in (reader.fieldnames or ()) and all(None not in row for row in rows)):
                return [_cells(row) for row in rows]
        raise ValueError(
            f"Cannot log to {self.path}: it is not a UTF-8 table with commas and an 'epoch' column. "
            "Save it as one, or give CSVLogger another file."
        )

    def _rewrite(self) -> None:
        columns = list(dict.fromkeys(name for row in self._rows for name in row))
        with atomic_write(self.path, self._is_subset) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            if self._rows:
                writer = csv.DictWriter(file, columns)
                writer.writeheader()
                writer.writerows(self._rows)
        self._columns, self._has_written, self._size = columns, True, self.path.stat().st_size

    def _is_subset(self, file: Path) -> bool:
        """Whether the file holds only rows that are about to be written again, so that it need not be kept."""
        with suppress(ValueError):
            old = [_filled(row) for row in self._read()]
            return old == [_filled(row) for row in self._rows[: len(old)]]
        return False


def _is_logged(run: Run) -> bool:
    return run.fitting and not run.trial and run.world.rank == 0


def _filled(row: Row) -> Row:
    return {name: cell for name, cell in row.items() if cell}


def _cells(record: Mapping[str, Any]) -> Row:
    return {_cell(name): _cell(value) for name, value in record.items()}


def _cell(value: Any) -> str:
    """Text that starts like a formula gets a leading apostrophe, or a spreadsheet would run it."""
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
