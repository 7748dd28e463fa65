"""From a table's rows to the model's two inputs, by rules that were fitted on the training rows.

A number becomes its rank among the training values, from -1 to 1, computed in float64. So a timestamp or a price of
1e9 is as safe in half precision as any other. A category becomes a code, with 0 for one that training did not have.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from learnkit._utils.notices import say
from learnkit.data import Target
from learnkit.data.splits import Array
from learnkit.data.tables.label_columns import targets_in
from learnkit.data.tables.table import Table, read_table
from learnkit.state.checksum import crc32
from learnkit.tabular import columns
from learnkit.tabular.columns import Kind

MOST_KNOTS = 65
BEYOND = 0.25  # How far past -1 and 1 a value outside the training range is followed.


@dataclass
class Feature:
    """One of the model's inputs: a column, or a part of a date."""

    column: str
    kind: Kind
    part: str = ""
    knots: list[float] | None = None  # Ascending values, and
    ranks: list[float] | None = None  # what each becomes.
    levels: list[str] | None = None  # A category's keys. For a number, ["", "present"] if training had gaps.
    zone: str | None = None  # A date's time zone.


def fitted(table: Table, kinds: Mapping[str, Kind], train: Array) -> list[Feature]:
    features = []
    for name, kind in kinds.items():
        if kind == "category":
            places, keys = columns.categories(table, name)
            levels = {columns.spelling(key): key for key in sorted(keys[i] for i in np.unique(places[train]))}
            features.append(Feature(name, kind, levels=sorted(levels.values())))
            continue
        zone = columns.zone_of(table, name) if kind == "date" else None
        for i, (part, values) in enumerate(columns.parts(table, name, kind, zone).items()):
            known = np.sort(values[train])
            known = known[~np.isnan(known)]
            has_gaps = i == 0 and len(known) < len(train)
            if i == 0 or (len(known) and known[0] < known[-1]):
                features.append(Feature(name, kind, part, *_knots(known), ["", "present"] if has_gaps else None, zone))
    return features


def _knots(ordered: Array) -> tuple[list[float], list[float]]:
    """Quantiles and their mid-ranks, and one further knot at each end."""
    if not len(ordered) or ordered[0] == ordered[-1]:
        return [0.0], [0.0]
    values = np.unique(np.quantile(ordered, np.linspace(0, 1, min(MOST_KNOTS, len(ordered) // 8 + 2))))
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")).astype(np.float64)
    # Half by rank and half by position, so that a column that is mostly zeros keeps room for its other values.
    ranks = (ranks - ranks[0]) / (ranks[-1] - ranks[0]) + np.linspace(0, 1, len(values)) - 1
    reach = (values[-1] - values[0]) * BEYOND / 2
    knots = [float(values[0] - reach), *values.tolist(), float(values[-1] + reach)]
    return knots, [-1 - BEYOND, *ranks.tolist(), 1 + BEYOND]


class Encoding:
    """The `preprocess` of tabular loaders. Columns are matched by name, and others are ignored."""

    def __init__(self, features: Sequence[Feature], y_names: Sequence[str], reading: dict[str, Any]) -> None:
        self.features, self.y_names, self.reading = list(features), list(y_names), reading
        self._mentioned: set[str] = set()
        self.columns = list(dict.fromkeys(feature.column for feature in features))
        self.of_numbers = [feature for feature in features if feature.knots is not None]
        self.of_codes = [feature for feature in features if feature.levels is not None]
        codes = count(1)  # All categories share one table of embeddings.
        exact = [{key: next(codes) for key in feature.levels or ()} for feature in self.of_codes]
        self._codes = [{columns.nearest(key): code for key, code in known.items()} | known for known in exact]
        self.n_codes = next(codes)

    def encode(self, table: Table) -> tuple[Tensor, Tensor]:
        """The numbers and the codes. Each has a column of zeros if it would have none."""
        numbers = np.zeros((len(table), max(1, len(self.of_numbers))), np.float32)
        codes = np.zeros((len(table), max(1, len(self.of_codes))), np.int64)
        of_numbers, of_codes = iter(numbers.T), zip(codes.T, self._codes, strict=False)
        parts = lru_cache(1)(partial(columns.parts, table))  # A date's features follow one another.
        for feature in self.features:
            if feature.knots is None:
                places, keys = columns.categories(table, feature.column)
            else:
                values = parts(feature.column, feature.kind, feature.zone)[feature.part]
                next(of_numbers)[:] = np.nan_to_num(np.interp(values, feature.knots, feature.ranks or ()))
                places, keys = ~np.isnan(values) * 1, ["", "present"]
            if feature.levels is not None:
                column, known = next(of_codes)
                column[:] = np.array([known.get(key) or known.get(columns.nearest(key), 0) for key in keys])[places]
                # Where most values are new, they are often just spelt otherwise.
                if 2 * np.count_nonzero(column) < len(column) and (key := keys[places[column.argmin()]]):
                    self._mention(feature, f"Training had no {key!r:.40} in", "Such values count as unknown.")
                if feature.knots is None and table.index is not None and (places == len(keys) - 1).any():
                    self._mention_lost_category(feature, known, keys)
            # One row may well have a gap where training had some.
            may_be_empty = feature.part not in ("", "time") or (len(table) == 1 and "" in (feature.levels or ()))
            if not (may_be_empty or any(keys[place] for place in places)):
                self._mention(feature, "There are no values in", "They count as missing.")
        return torch.from_numpy(numbers), torch.from_numpy(codes)

    def _mention_lost_category(self, feature: Feature, known: dict[str, int], keys: list[str]) -> None:
        """A DataFrame's missing values are ambiguous if training told them from a category such as "NA"."""
        for key in columns.BLANK_KEYS:
            if key in known and known[key] != known[""] and key not in keys:
                advice = "If pandas read the file, it may have merged the two. Pass the file, or keep_default_na=False."
                self._mention(feature, f"In training, {key.upper()!r} was not a missing value in", advice)

    def _mention(self, feature: Feature, problem: str, result: str) -> None:
        if feature.column not in self._mentioned:
            self._mentioned.add(feature.column)
            say(f"{problem} the column {feature.column!r}. {result}")

    def __call__(self, item: Any) -> tuple[Tensor, ...]:
        if not hasattr(item, "keys") or (isinstance(item, pd.DataFrame) and len(item) != 1):
            raise TypeError("predict takes one row, as a dict or a Series. For a DataFrame, use predict_df.")
        frame = item if isinstance(item, pd.DataFrame) else pd.DataFrame([dict(item)])
        return tuple(part[0] for part in self.encode(read_table(frame, like=self.reading)))

    def input_groups(self) -> dict[str, list[tuple[int, int]]]:
        """For each column, the places that hold it: which input, and where in that."""
        groups: dict[str, list[tuple[int, int]]] = {name: [] for name in self.columns}
        for which, features in enumerate((self.of_numbers, self.of_codes)):
            for at, feature in enumerate(features):
                groups[feature.column].append((which, at))
        return groups

    def to_json(self) -> dict[str, Any]:
        features = list(map(asdict, self.features))
        return {"kind": "table", "features": features, "y_names": self.y_names, "reading": self.reading}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Encoding:
        features, reading = [Feature(**feature) for feature in data["features"]], data.get("reading", {})
        if mark := data.get("decimal"):  # All that 0.2.0 stored of how a file was read.
            reading = {"delimiter": ";", "formats": {feature.column: {mark: mark} for feature in features}}
        return cls(features, data["y_names"], reading)

    @cached_property
    def checksum(self) -> int:
        """Weights mean something only under the encoding that they were trained with."""
        rounded = json.loads(json.dumps(self.to_json()["features"]), parse_float=lambda text: f"{float(text):.9g}")
        return crc32(json.dumps(rounded))

    def new_dataset(self, items: Any, target: Target | None) -> Rows:
        """For `test_dl`: a DataFrame, a CSV file or a list of rows. With a `target`, they have labels."""
        items = pd.DataFrame([dict(row) for row in items]) if isinstance(items, (list, tuple)) else items
        table = read_table(items, self.columns, numbers=True, like=self.reading)
        labels = [] if target is None else targets_in(table, self.y_names, target)[0]
        return Rows(table, self, np.arange(len(table)), *self.encode(table), *labels)

    def __repr__(self) -> str:
        return f"Encoding({len(self.columns)} columns)"


class Rows(TensorDataset):
    """Encoded rows of a table. `rows` are their positions in it."""

    def __init__(self, table: Table, encoding: Encoding, rows: Array, *tensors: Tensor) -> None:
        super().__init__(*tensors)
        self.table, self.encoding, self.rows = table, encoding, rows

    @property
    def items(self) -> Any:
        return self.table.frame.iloc[self.rows]

    def as_columns(self, indices: Sequence[int]) -> dict[str, list[str]]:
        """The raw values."""
        rows = self.rows[list(indices)]
        return {name: list(map(_as_text, self.table.series(name).iloc[rows])) for name in self.encoding.columns}


def _as_text(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.12g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")
