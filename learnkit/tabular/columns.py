"""What a table's columns hold, and their values as arrays."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from learnkit.data.tables.label_columns import NUMERIC
from learnkit.data.tables.table import SPREADSHEET_ERRORS, Table

Kind: TypeAlias = Literal["number", "date", "category"]
Array: TypeAlias = "np.ndarray[Any, Any]"

_BLANKS = frozenset(("", "na", "n/a", "nan", "null", "none", *(error.lower() for error in SPREADSHEET_ERRORS)))
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?")
_OTHER_DATE = re.compile(
    r"(\d{1,4}([./-])\d\d?\2\d{2,4}|\d\d?[ -][A-Za-z]{3,9},?[ -]\d{4}|[A-Za-z]{3,9} \d\d?, \d{4})( .*)?"
)
_ID_HEADING = re.compile(r"|Unnamed: \d+|(?i:index|(.*[ _-])?id)|.*[a-z](Id|ID)")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+|\d{1,3}(\.\d{3})+,\d+)([eE][-+]?\d+)?")
_FEW_ROWS = 20  # In fewer, every value of a real category may be unique.


def with_decimal_mark(table: Table) -> Table:
    """A file's numbers have decimal commas if one of them can be read in no other way, as 1,5 can."""
    if table.decimal or table.delimiter in (None, ","):
        return table
    cells = (cell for at in range(len(table.header)) for cell in table.cells(at))
    return replace(table, decimal=",") if any(map(_DECIMAL_COMMA.fullmatch, cells)) else table


def series(table: Table, at: int) -> Any:
    values = pd.Series(table.cells(at), dtype=object) if table.frame is None else table.frame.iloc[:, int(at)]
    return values.dt.to_timestamp() if isinstance(values.dtype, pd.PeriodDtype) else values


def kind_of(table: Table, at: int) -> Kind:
    """By a column's dtype; and for text, by what most of its cells look like."""
    values = series(table, at)
    if values.dtype.kind in "iufm":
        return "number"
    if values.dtype.kind == "M":
        return "date"
    if values.dtype.kind == "b" or isinstance(values.dtype, pd.CategoricalDtype):
        return "category"
    counts = values.dropna().astype(str).str.strip().value_counts()
    counts = counts[[text.lower() not in _BLANKS for text in counts.index]]

    def mostly(pattern: re.Pattern[str]) -> bool:
        """A few odd cells are then errors, not a reason to make thousands of categories."""
        fits = counts[[bool(pattern.fullmatch(text)) for text in counts.index]]
        n_odd = len(counts) - len(fits)
        few = len(fits) > 10 * n_odd or (len(fits) > 3 * n_odd and fits.sum() > 0.8 * counts.sum())
        return len(fits) > 0 and bool(few)

    if mostly(_ISO_DATE):
        return "date"
    if mostly(_OTHER_DATE):
        raise ValueError(
            f"The column {table.header[at]!r} holds dates such as {counts.index[0]!r}, in which the day or the month "
            "may come first. Write them as 2024-01-31, or parse them with pd.to_datetime and use from_df. If they "
            "are no dates, name the column in cat_names=."
        )
    is_code = any(re.fullmatch(r"0\d+", text) for text in counts.index)  # Such as a postcode.
    return "number" if mostly(NUMERIC) and not is_code else "category"


def why_useless(table: Table, at: int, kind: Kind) -> str | None:
    """A model can only learn such a column by heart, or find the order of the rows in it."""
    if kind == "date" or len(table) < _FEW_ROWS or (kind == "number" and not _ID_HEADING.fullmatch(table.header[at])):
        return None
    values = series(table, at)
    values = values[values.notna() & (values != "")] if kind == "category" else values
    if values.nunique() <= max((0.5 if kind == "category" else 0.95) * len(values), _FEW_ROWS - 1):
        return None
    return "free text" if kind == "category" and values.astype(str).str.count(" ").mean() > 1.5 else "unique ids"


def numbers(table: Table, at: int) -> Array:
    """float64, with NaN where a value is missing."""
    values, name = series(table, at), table.header[at]
    if values.dtype.kind == "m":
        values = values.dt.total_seconds()
    if values.dtype.kind in "biuf":
        found: Array = values.to_numpy(dtype=np.float64, na_value=np.nan)
    else:
        cells = [_blanked(cell) for cell in table.cells(at)]
        advice = f"Empty the cell if the value is missing, or pass cat_names=[{name!r}] if they are categories."
        found = np.array(replace(table, read=lambda _: cells).numbers(at, advice))
    if np.isinf(found).any():
        raise ValueError(
            f"{table.place(int(np.isinf(found).argmax()))} has an infinity in the column {name!r}. Replace it with a "
            "number, or with NaN for a missing value."
        )
    return found


def _blanked(cell: Any) -> Any:
    word = str(cell).lower()
    return "" if word in _BLANKS else np.inf if word.lstrip("+-") in ("inf", "infinity") else cell


def moments(table: Table, at: int) -> Any:
    """Text with offsets from UTC becomes UTC."""
    values = series(table, at)
    if values.dtype.kind == "M":
        return values
    texts = pd.Series([str(_blanked(cell)) for cell in table.cells(at)])
    has_zones = bool(texts.str.contains(r":\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)$").any())
    values = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=has_zones)
    if (bad := (values.isna() & (texts != "")).to_numpy()).any():
        i, name = int(bad.argmax()), table.header[at]
        raise ValueError(f"{table.place(i)}: {texts[i]!r} in the column {name!r} is not a date such as 2024-01-31.")
    return values


def zone_of(table: Table, at: int) -> str | None:
    """By a name that an export can hold."""
    zone = moments(table, at).dt.tz
    return None if zone is None else getattr(zone, "key", None) or getattr(zone, "zone", None) or "UTC"


def date_parts(table: Table, at: int, zone: str | None) -> dict[str, Array]:
    """The moment, and its place in the calendar, by the clock of `zone`. One with no zone is by that clock already."""
    values = moments(table, at)
    values = (values.dt.tz_convert(zone) if zone and values.dt.tz is not None else values).dt.tz_localize(None)
    clock = values.dt
    parts = {
        "time": (values - pd.Timestamp(0)).dt.total_seconds(),
        "day of the year": clock.day_of_year,
        "day of the month": clock.day,
        "weekday": clock.day_of_week,
        "hour": clock.hour + clock.minute / 60,
    }
    return {name: part.to_numpy(dtype=np.float64, na_value=np.nan) for name, part in parts.items()}


def categories(table: Table, at: int) -> tuple[Array, list[str]]:
    """Each row's place in a list of keys. "03" and 3.0 have one key, as do True and 1, or "North" and "north "."""
    try:
        places, values = pd.factorize(series(table, at), use_na_sentinel=True)
    except TypeError:
        raise TypeError(f"The column {table.header[at]!r} holds lists or dicts. Give each value a column.") from None
    return places % (len(values) + 1), [*map(_key, values), ""]


def _key(value: Any) -> str:
    """The same whether a value comes from a file, a DataFrame or JSON."""
    text = str(value).strip()
    if whole := re.fullmatch(r"(-?)0*(\d+)(\.0*)?", text):
        return whole[1] + whole[2]
    text = "" if text in SPREADSHEET_ERRORS else text.casefold() if len(text) > 1 else text
    return {"true": "1", "false": "0"}.get(text, text)
