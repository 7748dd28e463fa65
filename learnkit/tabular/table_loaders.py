"""Loaders over the rows of a table."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from learnkit._utils.fastai_hints import refuse_options
from learnkit._utils.notices import say
from learnkit.data import DataLoaders, Loader, Target
from learnkit.data.sources.indexed import Indexed
from learnkit.data.sources.resident import Resident
from learnkit.data.sources.sampling import Weights, as_classes, training_weights
from learnkit.data.splits import Splits, find_copies, given_split, split_rows
from learnkit.data.tables.label_columns import targets_in
from learnkit.data.tables.table import LABEL_HEADINGS, Column, Table, listed, read_table
from learnkit.data.targets.heads import Kinds, as_target, kinds_in
from learnkit.tabular import columns
from learnkit.tabular.columns import Kind
from learnkit.tabular.encoding import Encoding, Rows, fitted
from learnkit.tabular.migrations import OldLoaders

Columns = Column | Sequence[Column] | None


class TabularDataLoaders(DataLoaders):
    """Numbers, categories, booleans, dates and missing values, each handled by its column's dtype.

    dls = TabularDataLoaders.from_df(df, y_names="price")
    """

    as_in_0_2: OldLoaders | None = None

    @classmethod
    def from_csv(cls, file: str | os.PathLike[str], y_names: Columns = None, **options: Any) -> TabularDataLoaders:
        """As `from_df`, with the options `delimiter` and `encoding` too."""
        return cls.from_df(file, y_names, **options)

    @classmethod
    def from_df(
        cls,
        df: Any,
        y_names: Columns = None,
        *,
        cat_names: Columns = None,
        cont_names: Columns = None,
        ignore: Columns = None,
        bs: int | None = None,
        valid: Any = None,
        valid_col: Column | None = None,
        valid_pct: float = 0.2,
        seed: int | None = 0,
        groups: Any = None,
        weights: Weights = None,
        target: Kinds | None = None,
        vocab: Sequence[Any] | None = None,
        **reading: Any,
    ) -> TabularDataLoaders:
        """Every column but the targets `y_names` is an input, unless it holds free text or ids, or counts the rows.

        cat_names, cont_names: columns to take as categories or as numbers, whatever they hold. With both, no others.
        ignore: columns to leave out.
        bs: by default from 16 to 256, so that an epoch has 32 steps or more.
        groups: a column, or a value for each row. Equal values stay on one side of the split; by default, duplicates.
        reading: `decimal`, the mark in numbers that are text.
        """
        refuse_options(name for name in reading if name not in ("delimiter", "decimal", "encoding"))
        named = [*listed(y_names), *listed(cat_names), *listed(cont_names), valid_col]
        table = read_table(df, named, numbers=True, **reading)
        ys = [table.title(column) for column in listed(y_names) or [table.pick("y_names", LABEL_HEADINGS, ())]]
        labels, found = targets_in(table, ys, as_target(target), vocab)
        others = [*ys, *(column for column in (valid_col, groups) if isinstance(column, Column)), *listed(ignore)]
        kinds = _input_kinds(table, others, cat_names, cont_names)
        if given := table.split(valid, valid_col, weights):
            splits = given_split(given[1], len(table), groups=table.groups(groups))  # Refuses a group on both sides.
        else:
            inputs = (table.distinct(name)[0] for name in kinds)
            copies = find_copies(inputs, labels) if valid_pct and groups is None else None
            splits = split_rows(len(table), valid_pct, seed, table.groups(groups), copies)
        build = partial(cls._encoded, table, ys, found, labels, weights, bs)
        dls = build(kinds, splits)
        dls.as_in_0_2 = OldLoaders(build, table, others, kinds, splits, None if given else (valid_pct, seed))
        return dls

    @classmethod
    def _encoded(
        cls,
        table: Table,
        ys: list[str],
        target: Target,
        labels: Sequence[Tensor],
        weights: Weights,
        bs: int | None,
        kinds: dict[str, Kind],
        splits: Splits,
    ) -> TabularDataLoaders:
        encoding = Encoding(fitted(table, kinds, splits[0].numpy()), ys, table.reading)
        drawn = training_weights(weights, splits[0], len(table), as_classes(labels[0], kinds_in(target)[0]))
        tensors, size = (*encoding.encode(table), *labels), bs or min(max(len(splits[0]) // 32, 16), 256)

        def loader(rows: Tensor, size: int, **options: Any) -> Loader:
            data = Rows(table, encoding, rows.numpy(), *(part[rows] for part in tensors))
            return Loader.from_dataset(data, size, labelled=True, **options).read_by(Resident)

        held_out = loader(splits[1], bs or 1024) if len(splits[1]) else None
        train = loader(splits[0], size, training=True, weights=drawn)
        dls = cls(train, held_out, target=target, preprocess=encoding, n_inp=2)
        dls.set_splits(splits, table.index)
        return dls


def _input_kinds(table: Table, others: list[Any], cat_names: Columns, cont_names: Columns) -> dict[str, Kind]:
    taken, cats, conts = (list(map(table.title, listed(names))) for names in (others, cat_names, cont_names))
    if len({*taken, *cats, *conts}) < len({*taken}) + len(cats) + len(conts):
        raise ValueError("A column is named twice among y_names, cat_names, cont_names, ignore, valid_col and groups.")
    kinds: dict[str, Kind] = {}
    left_out = []
    inputs = [name for name in table.header if name not in taken]
    for name in inputs:
        if name in cats:
            kinds[name] = "category"
        elif name in conts:
            kinds[name] = "date" if columns.kind_of(table, name) == "date" else "number"
        elif cat_names is not None and cont_names is not None:
            left_out.append(repr(name))
        elif why := columns.why_useless(table, name, kind := columns.kind_of(table, name), len(inputs) == 1):
            left_out.append(f"{name!r} ({why})")
        else:
            kinds[name] = kind
    if left_out:
        say(f"Left out {', '.join(left_out)}. To use such a column, name it in cat_names= or cont_names=.")
    if not kinds:
        raise ValueError(f"{table.source} has no column left to predict from.")
    return kinds


def reencoded(dl: Loader, encoding: Encoding) -> Loader:
    """The same rows under the encoding that a model was trained with."""
    source, old = dl.source, dl.dataset
    if not (isinstance(source, Indexed) and isinstance(old, Rows)) or old.encoding is encoding:
        return dl
    inputs = (part[old.rows] for part in encoding.encode(old.table))
    return dl.with_source(replace(source, data=Rows(old.table, encoding, old.rows, *inputs, *old.tensors[2:])))
