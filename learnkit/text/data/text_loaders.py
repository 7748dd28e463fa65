"""Loaders over texts. They hold the raw texts, and a learner makes tokenized ones of them for its model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from learnkit._utils.notices import say
from learnkit.data import Category, DataLoaders, Loader, Target
from learnkit.data.sources.indexed import Indexed
from learnkit.data.sources.sampling import Weights, as_classes, training_weights
from learnkit.data.splits import count_valid, given_split, split_by_name
from learnkit.data.tables.label_columns import labels_in
from learnkit.data.tables.table import LABEL_HEADINGS, Column, Table, listed, read_table
from learnkit.data.targets.labels import Place, check_spelling, encode_labels
from learnkit.text.data.json_rows import frame_from_json
from learnkit.text.data.table_columns import (
    MESSAGES_HEADINGS,
    PROMPT_HEADINGS,
    TEXT_HEADINGS,
    mention_unused,
    text_columns_in,
)
from learnkit.text.data.texts import Texts, TokenizedTexts
from learnkit.text.data.token_batches import TokenBatches, set_widths
from learnkit.text.tokens.conversation import Conversation
from learnkit.text.tokens.raw_text import checked_row, checked_text, joined
from learnkit.text.tokens.tokenize import Task, Tokenize

_VALID_FOLDERS = {"valid", "val", "validation"}


class TextDataLoaders(DataLoaders):
    """Texts with their labels, or for a language model. Every constructor also takes the options of `from_lists`.

    dls = TextDataLoaders.from_df(df, text_col="text", label_col="category")
    """

    task: Task = "classify"
    columns: Sequence[str] = ("text",)
    seq_len: int | None = None
    reading: Mapping[str, Any] = {}

    @classmethod
    def from_df(cls, df: Any, *, decimal: str | None = None, **options: Any) -> TextDataLoaders:
        """From a DataFrame or a `datasets.Dataset`. Columns are given by heading or by position.

        text_col: the texts, or two columns for pairs of them. With `prompt_col`, the answers.
        label_col, label_delim, valid_col, groups: as for any table.
        messages_col: conversations, each a list of messages with a `role` and a `content`.
        is_lm: for a language model. `prompt_col` and `messages_col` imply it.
        """
        return cls._from_table(read_table(df, decimal=decimal), **options)

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        csv_fname: str | None = None,
        *,
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
        **options: Any,
    ) -> TextDataLoaders:
        """As `from_df`, for the file `path`, or `path/csv_fname`."""
        keys = ("text_col", "prompt_col", "messages_col", "label_col", "valid_col")
        named = [column for key in keys for column in listed(options.get(key))]
        table = read_table(
            Path(path, csv_fname or ""),
            named,
            headings=(*TEXT_HEADINGS, *MESSAGES_HEADINGS, *PROMPT_HEADINGS),
            delimiter=delimiter,
            decimal=decimal,
            encoding=encoding,
        )
        return cls._from_table(table, **options)

    @classmethod
    def from_json(cls, path: str | os.PathLike[str], *, encoding: str = "utf-8-sig", **options: Any) -> TextDataLoaders:
        """As `from_df`, for a JSON Lines file, or a JSON file with a list of rows."""
        frame = frame_from_json(_read(Path(path), encoding), Path(path))
        return cls._from_table(replace(read_table(frame), source=str(path), index=None), **options)

    @classmethod
    def _from_table(
        cls,
        table: Table,
        *,
        text_col: Column | Sequence[Column] | None = None,
        prompt_col: Column | None = None,
        messages_col: Column | None = None,
        label_col: Column | Sequence[Column] | None = None,
        label_delim: str | None = None,
        valid_col: Column | None = None,
        valid: Any = None,
        groups: Any = None,
        is_lm: bool = False,
        target: Target | None = None,
        **options: Any,
    ) -> TextDataLoaders:
        of_split = valid_col, groups if isinstance(groups, (int, str)) else None
        columns, is_lm = text_columns_in(table, text_col, prompt_col, messages_col, listed(label_col), of_split, is_lm)
        rows, labels = zip(*map(table.texts, columns), strict=True), None
        texts = [checked_row(row, table.place(i), is_lm) for i, row in enumerate(rows)]
        if messages_col is not None and isinstance(texts[0], str):
            raise ValueError(f"{table.place(0)} has the text {texts[0]!r:.60}, not a list of messages. Use text_col=.")
        if is_lm and not isinstance(texts[0], str):
            mention_unused(table, columns)
        if not is_lm:
            of_labels = listed(label_col) or [table.pick("label_col", LABEL_HEADINGS, (*columns, *of_split))]
            labels, target = labels_in(table, of_labels, label_delim, target, options.get("vocab") is not None)
        splits, titles = table.split(valid, valid_col, options.get("weights")), list(map(table.title, columns))
        options |= {"valid": splits and splits[1], "groups": table.groups(groups), "target": target}
        dls = cls._build(texts, labels, table.place, titles, table.index, **options)
        dls.reading = table.reading
        return dls

    @classmethod
    def from_folder(
        cls, path: str | os.PathLike[str], *, is_lm: bool = False, encoding: str = "utf-8-sig", **options: Any
    ) -> TextDataLoaders:
        """The .txt files in `path/<class>`, or in `path/train/<class>` with `path/valid/<class>`.

        `valid` may name the validation folder, as in `valid="test"`.
        With `is_lm` they need no class folders, and `path` may be one file, of which the end is for validation.
        """
        root = Path(path)
        files = [root] if root.is_file() else [f for f in sorted(root.rglob("*")) if _is_text(f.relative_to(root))]
        if not files:
            raise FileNotFoundError(f"There are no .txt files under {root.absolute()}.")
        if is_lm and len(files) == 1:
            return cls._from_one_text(_read(files[0], encoding), str(files[0]), **options)
        folders = {file: [part.lower() for part in file.relative_to(root).parts[:-1]] for file in files}
        tops = {parts[0] for parts in folders.values() if parts}
        named = options.pop("valid").lower() if isinstance(options.get("valid"), str) else None
        if named and not {"train", named} <= tops:
            raise FileNotFoundError(f"{root} needs the folders 'train' and {named!r}; it has {sorted(tops)}.")
        held_out, others = {named} if named else tops & _VALID_FOLDERS, tops - {"train", "test", named} - _VALID_FOLDERS
        # Beside car/ and bus/, train/ is a class like them, unless it has class folders of its own.
        has_classes = not is_lm and any(parts[0] == "train" for parts in folders.values() if len(parts) > 1)
        if nested := "train" in tops and bool(named or not others or (has_classes and tops - others != {"train"})):
            if others and not is_lm:
                say(f"Left out the folders {sorted(others)}, which are beside train/ in {root}.")
            used = {"train", *held_out, *(others if is_lm else ())}
            files = [file for file in files if used.intersection(folders[file][:1])]
            if held_out and "valid_pct" not in options:
                options.setdefault("valid", [folders[file][0] in held_out for file in files])
        if not is_lm and (loose := [file for file in files if len(folders[file]) <= nested]):
            raise ValueError(f"{loose[0]} is in no class folder. Move it, or pass is_lm=True for a language model.")
        labels = None if is_lm else [file.relative_to(root).parts[nested] for file in files]
        check_spelling(labels or (), lambda i: str(files[i]))
        return cls._build([_read(file, encoding) for file in files], labels, lambda i: str(files[i]), **options)

    @classmethod
    def _from_one_text(cls, text: str, name: str, valid_pct: float = 0.2, **options: Any) -> TextDataLoaders:
        cut = len(text) - count_valid(len(text), valid_pct)
        cut = text.rfind("\n", cut // 2, cut) + 1 or cut
        parts = [text[:cut], text[cut:]] if valid_pct else [text]
        return cls._build(parts, None, lambda _: name, valid=[1] if valid_pct else None, valid_pct=0, **options)

    @classmethod
    def from_lists(cls, texts: Sequence[Any], labels: Sequence[Any] | None = None, **options: Any) -> TextDataLoaders:
        """Texts or pairs of them, with their labels.

        With no labels they are for a language model: texts, (prompt, answer) pairs, or lists of messages.

        bs: 32 for a classifier, and 8 for a language model.
        seq_len: the most tokens in an item. By default the model's limit, up to 512; and 128 for packed blocks.
        The others are `valid`, `valid_pct`, `seed`, `groups`, `weights`, `vocab` and `target`.
        """
        return cls._build(list(texts), None if labels is None else list(labels), "Item {}".format, **options)

    @classmethod
    def _build(
        cls,
        items: list[Any],
        labels: list[Any] | None,
        place: Place,
        titles: list[str] | None = None,
        index: Any = None,
        *,
        bs: int | None = None,
        seq_len: int | None = None,
        valid: Any = None,
        valid_pct: float = 0.2,
        seed: int = 0,
        groups: Any = None,
        weights: Weights = None,
        vocab: Sequence[Any] | None = None,
        target: Target | None = None,
    ) -> TextDataLoaders:
        if not items:
            raise ValueError("There are no texts.")
        if labels is not None and len(labels) != len(items):
            raise ValueError(f"There are {len(items)} texts, but {len(labels)} labels.")
        if seq_len is not None and not (isinstance(seq_len, int) and seq_len > 1):
            raise ValueError(f"seq_len is a number of tokens from 2 up; got {seq_len!r}.")
        texts = [checked_text(item, place(i)) for i, item in enumerate(items)]
        _check_kinds(texts, place, has_labels=labels is not None)
        y, target = (None, None) if labels is None else encode_labels(labels, place, target, vocab)
        if type(target) is Category and vocab is None and len(target.vocab or ()) > max(20, len(texts) / 2):
            raise ValueError(
                "Most labels occur only once, so they are hardly classes. For prompts and answers, pass prompt_col=; "
                "else check label_col=, or name the classes with vocab=."
            )
        task: Task = "classify" if y is not None else "continue" if isinstance(texts[0], str) else "answer"
        # A table's cells that differ only in the spaces around them are duplicates.
        names = [joined(text).strip() if titles else joined(text) for text in texts]
        titles = titles or (
            ["text"] if isinstance(texts[0], str) else ["prompt", "answer"] if y is None else ["text", "text_pair"]
        )
        if weights is not None and task == "continue":
            raise ValueError("Plain texts are packed into blocks, so they cannot have weights.")
        classes = y.tolist() if y is not None and type(target) is Category else None
        if valid is None:
            splits = split_by_name(names, valid_pct, seed, classes, groups)
        else:
            splits = given_split(valid, len(texts), groups=groups)
        drawn = training_weights(weights, splits[0], len(texts), as_classes(y, target))

        def loader(rows: torch.Tensor, **options: Any) -> Loader:
            data = Texts([texts[i] for i in rows.tolist()], None if y is None else y[rows], titles)
            return Loader.from_dataset(data, bs or (8 if y is None else 32), labelled=y is not None, **options)

        held_out = loader(splits[1]) if len(splits[1]) else None
        dls = cls(loader(splits[0], training=True, weights=drawn), held_out, target=target)
        dls.set_splits(splits, index)
        dls.task, dls.seq_len = task, seq_len
        dls.columns = titles[:1] if y is None else titles
        return dls

    def tokenized(self, tokenize: Tokenize) -> TextDataLoaders:
        """The same texts as a model's inputs. Training batches hold texts of similar length, to save padding."""
        train = tokenized_loader(self.train, tokenize)
        valid = self.valid and tokenized_loader(self.valid, tokenize)
        dls = type(self)(train, valid, target=self.target or Category(), preprocess=tokenize, device=self.device)
        dls.task, dls.columns, dls.seq_len = self.task, self.columns, tokenize.seq_len
        dls.gpu_share, dls.reading = self.gpu_share, self.reading
        dls.splits = None if self.task == "continue" else self.splits
        data = [dl.dataset for dl in (train, valid) if dl]
        set_widths(tokenize, data)
        total = sum(map(len, data))
        if n_cut := sum(part.n_cut for part in data):
            say(f"{n_cut:,} of {total:,} texts were cut to {tokenize.seq_len} tokens. To keep more, raise seq_len.")
        if n_unknown := sum(part.count_unknown_answers() for part in data):
            say(
                f"{n_unknown:,} of {total:,} answers have characters that this model has no token for, so cannot write."
            )
        return dls


def tokenized_loader(dl: Loader, tokenize: Tokenize) -> Loader:
    source = dl.source
    assert isinstance(source, Indexed)
    data = TokenizedTexts(source.data if isinstance(source.data, Texts) else source.data.raw, tokenize)
    if not len(data):
        raise ValueError("There is too little text for one block. Add more, or pass valid_pct=0.")
    options = {"training": source.training, "weights": source.weights, "collate_fn": tokenize.collate}
    loader = Loader.from_dataset(data, source.size, labelled=True, **options)  # type: ignore[arg-type]
    assert isinstance(loader.source, Indexed)
    loader.source = replace(loader.source, lengths=None if data.is_packed else data.lengths)
    loader.index = None if data.is_packed else dl.index
    return loader.read_by(TokenBatches)


def _check_kinds(texts: list[Any], place: Place, has_labels: bool) -> None:
    for i, text in enumerate(texts):
        if isinstance(text, str) != isinstance(texts[0], str):
            one, other = (i, 0) if isinstance(text, str) else (0, i)
            raise ValueError(f"{place(one)} is one text, but {place(other)} has several. Make all items alike.")
        if isinstance(text, Conversation):
            if has_labels:
                raise ValueError(
                    f"{place(i)} is a conversation, but a classifier takes texts. Join its turns into one."
                )
            text.last_answer()


def _is_text(name: Path) -> bool:
    return name.suffix.lower() == ".txt" and not any(part.startswith((".", "__MACOSX")) for part in name.parts)


def _read(file: Path, encoding: str) -> str:
    try:
        return file.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{file} is not {encoding} text. Pass its encoding, such as encoding='cp1252'.") from error
