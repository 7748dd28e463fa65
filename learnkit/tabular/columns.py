"""What a table's columns hold, and their values as arrays."""

import re
import unicodedata
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from learnkit.data.splits import Array
from learnkit.data.tables.label_columns import NUMERIC
from learnkit.data.tables.table import Table, as_number
from learnkit.data.targets.labels import SPREADSHEET_ERRORS

Kind: TypeAlias = Literal["number", "date", "category"]

_BLANKS = frozenset(("", "NA", "N/A", "<NA>", "#NA", "NAN", "-NAN", "NULL", "NONE", "\\N", *SPREADSHEET_ERRORS))
BLANK_KEYS = sorted(map(str.casefold, _BLANKS))
_NAMED_MONTH = r"(?i:\d\d?[ -][a-z]{3,9},?[ -]\d{4}|\d\d?-[a-z]{3}-\d\d|[a-z]{3,9} \d\d?, \d{4})(?: .*)?"
_DATE = re.compile(rf"\d{{4}}([./-])\d\d?\1\d\d?([T ].*)?|{_NAMED_MONTH}")
_DAY_OR_MONTH_FIRST = re.compile(r"\d\d?([./-])\d\d?\1\d{2,4}( .*)?")
_OFFSET = re.compile(r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$")
_ID_HEADING = re.compile(r"|Unnamed: \d+|(?i:index|(.*[ _-])?id)|.*[a-z](Id|ID)")
COUNTER = "counts the rows"
_FEW_ROWS = 20  # In fewer, every value of a real category may be unique.
_COMMONEST = 10_000  # These values of a column of text settle its kind.
_WIDEST_STEP = 10  # Of a counter that is in the rows' order. A column that the table is sorted by has wider ones.


def kind_of(table: Table, name: str) -> Kind:
    """By a column's dtype; and for text, by what most of its cells look like."""
    values = table.series(name)
    if values.dtype.kind in "iufm":
        return "number"
    if values.dtype.kind == "M" or isinstance(values.dtype, pd.PeriodDtype):
        return "date"
    if values.dtype.kind == "b" or isinstance(values.dtype, pd.CategoricalDtype):
        return "category"
    counts = values.dropna().astype(str).str.strip().value_counts().head(_COMMONEST)
    counts = counts[[text.upper() not in _BLANKS for text in counts.index]]

    def mostly(pattern: re.Pattern[str]) -> bool:
        """A few odd cells are then errors, not a reason to make thousands of categories."""
        fits = counts[[bool(pattern.fullmatch(text)) for text in counts.index]]
        n_odd = len(counts) - len(fits)
        few = len(fits) > 10 * n_odd or (len(fits) > 3 * n_odd and fits.sum() > 0.8 * counts.sum())
        return len(fits) > 0 and bool(few)

    if mostly(_DATE):
        return "date"
    if mostly(_DAY_OR_MONTH_FIRST):
        raise ValueError(
            f"The column {name!r} holds dates such as {counts.index[0]!r}, in which the day or the month "
            "may come first. Write them as 2024-01-31, or parse them with pd.to_datetime and use from_df. If they "
            "are no dates, name the column in cat_names=."
        )
    is_code = any(re.fullmatch(r"0\d+", text) for text in counts.index)  # Such as a postcode.
    return "number" if mostly(NUMERIC) and not is_code else "category"


def why_useless(table: Table, name: str, kind: Kind, is_only_input: bool = False) -> str | None:
    """A model can only learn such a column by heart, or find the order of the rows in it."""
    if kind == "date" or len(table) < _FEW_ROWS:
        return None
    if kind == "number" and not _ID_HEADING.fullmatch(name):
        return COUNTER if not is_only_input and _counts_rows(numbers(table, name)) else None
    values = table.series(name)
    values = values[values.notna() & (values != "")] if kind == "category" else values
    if values.nunique() <= max((0.5 if kind == "category" else 0.95) * len(values), _FEW_ROWS - 1):
        return None
    return "free text" if kind == "category" and values.astype(str).str.count(" ").mean() > 1.5 else "unique ids"


def _counts_rows(values: Array) -> bool:
    """Whole numbers that come once each and follow one another, though rows may have been dropped or shuffled."""
    steps, in_order = np.diff(np.sort(values)), abs(np.sign(np.diff(values)).sum()) == len(values) - 1
    # In a short table, measurements that lie close together may well all differ.
    widest = min(_WIDEST_STEP, len(values) // _FEW_ROWS) if in_order else 1
    return bool((values % 1 == 0).all() and steps.all() and np.median(steps) <= widest)


def numbers(table: Table, name: str) -> Array:
    """float64, with NaN where a value is missing."""
    values = table.series(name)
    if values.dtype.kind == "m":
        return np.array(values.dt.total_seconds().to_numpy(dtype=np.float64, na_value=np.nan))
    advice = f"Empty the cell if the value is missing, or pass cat_names=[{name!r}] if they are categories."
    found = table.numbers(name, advice, _BLANKS)
    if np.isinf(found).any():
        raise ValueError(
            f"{table.place(int(np.isinf(found).argmax()))} has an infinity in the column {name!r}. Replace it with a "
            "number, or with NaN for a missing value."
        )
    return found


def _datetimes(table: Table, name: str) -> Any:
    """The column with one of pandas' own datetime dtypes, or None if it holds text or objects."""
    values = table.series(name)
    if isinstance(values.dtype, pd.PeriodDtype):
        return values.dt.to_timestamp()
    is_arrow = isinstance(values.dtype, pd.ArrowDtype)
    return pd.to_datetime(values.astype(object) if is_arrow else values) if values.dtype.kind == "M" else None


def zone_of(table: Table, name: str) -> str | None:
    """By a name that an export can hold. Text with offsets from UTC has that zone."""
    if (values := _datetimes(table, name)) is None:
        return "UTC" if any(_OFFSET.search(str(cell)) for cell in table.distinct(name)[1]) else None
    zone = values.dt.tz
    return None if zone is None else getattr(zone, "key", None) or getattr(zone, "zone", None) or "UTC"


def _local_times(values: Any, zone: str | None) -> Array:
    """A time with no zone is by that clock already."""
    values = values.dt.tz_convert(zone) if zone and values.dt.tz is not None else values
    return np.array(values.dt.tz_localize(None), "datetime64[us]")


def _parsed_times(table: Table, name: str, zone: str | None) -> Array:
    places, given = table.distinct(name)
    texts = pd.Series(list(map(str, given)), dtype=object)
    clocks = texts.str.replace(_OFFSET, r"\1", regex=True)
    found = _local_times(pd.to_datetime(clocks, format="ISO8601", errors="coerce"), None)
    if (named := clocks.str.fullmatch(_NAMED_MONTH)).any():
        found[named] = _local_times(pd.to_datetime(clocks[named], format="mixed", errors="coerce"), None)
    if zone and (aware := clocks != texts).any():
        moments = texts[aware].str.replace("UTC", "Z")
        found[aware] = _local_times(pd.to_datetime(moments, format="ISO8601", errors="coerce", utc=True), zone)
    if (bad := (np.isnat(found) & ~texts.str.upper().isin(_BLANKS).to_numpy())[places]).any():
        where, text = table.place(int(bad.argmax())), texts[places[bad.argmax()]]
        raise ValueError(f"{where}: {text!r} in the column {name!r} is not a date such as 2024-01-31.")
    return found[places]


def parts(table: Table, name: str, kind: Kind, zone: str | None) -> dict[str, Array]:
    """A number as itself. A date as the moment and its place in the calendar, by the clock of `zone`."""
    if kind == "number":
        return {"": numbers(table, name)}
    values = _datetimes(table, name)
    times = _parsed_times(table, name, zone) if values is None else _local_times(values, zone)
    clock = pd.DatetimeIndex(times)
    found = {
        "time": (times - np.datetime64(0, "us")) / np.timedelta64(1, "s"),
        "day of the year": clock.day_of_year,
        "day of the month": clock.day,
        "weekday": clock.day_of_week,
        "hour": clock.hour + clock.minute / 60,
    }
    return {part: np.asarray(values, np.float64) for part, values in found.items()}


def categories(table: Table, name: str) -> tuple[Array, list[str]]:
    """Each row's place in a list of keys. "03" and 3.0 have one key, as do True and 1, or "North" and "north "."""
    places, values = table.distinct(name)
    texts = map(str, values)
    return places, [_key(unicodedata.normalize("NFC", text) if table.index is None else text) for text in texts]


def _key(text: str) -> str:
    """Saved encodings and their checksums hold these keys, so any further folding belongs in `spelling`."""
    if whole := re.fullmatch(r"(-?)0*(\d+)(\.0*)?", text):
        return whole[1] + whole[2]
    text = "" if text in SPREADSHEET_ERRORS else text.casefold() if len(text) > 1 else text
    return {"true": "1", "false": "0"}.get(text, text)


def spelling(key: str) -> str:
    """The same for composed and decomposed accents, and for any kind of space."""
    return re.sub(r"\s", " ", _key(unicodedata.normalize("NFC", key)))


def nearest(key: str) -> str:
    """For a key that training did not have. pandas makes "NA" a missing value, and 0.1 may have been a float32."""
    if "." in key and (number := as_number(key)) and abs(number) < np.finfo(np.float32).max.item():
        return str(np.float32(number))
    return "" if key.upper() in _BLANKS else spelling(key)
