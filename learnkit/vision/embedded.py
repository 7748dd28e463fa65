"""Images that have no file of their own. The loaders keep one of these wherever they would keep a path."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from learnkit.state.checksum import crc32


@dataclass(eq=False, repr=False)
class Embedded:
    """A PIL image, an array, or a file's bytes."""

    item_name: str
    held: Any

    def __post_init__(self) -> None:
        if isinstance(self.held, Image.Image):
            self.held.load()  # Threads and forked workers cannot share its open file.

    def load(self) -> Any:
        """What the reader takes."""
        return self.held

    def key(self) -> str:
        """Tells this image from others, for the split and for checkpoints."""
        content = self.load()
        data = content if isinstance(content, bytes | Tensor) else np.asarray(content).tobytes()
        return f"{len(data)} {crc32(data)}"

    def version(self) -> int:
        """For the caches: it changes when the image is edited in place."""
        return hash(self.key())

    def __repr__(self) -> str:
        return self.item_name


@dataclass(eq=False, repr=False)
class InDataset(Embedded):
    """A row of `held`, a `datasets.Dataset` of one Image column in Arrow format. It stays there until it is read."""

    row: int
    name_and_size: str | None
    """If it has a name of its own. That spares reading a whole dataset in order to split it."""

    def load(self) -> Any:
        cell, (feature,) = self.held[self.row].column(0)[0].as_py(), self.held.features.values()
        if cell["bytes"] is not None and feature.mode is None:
            return cell["bytes"]
        return type(feature)(mode=feature.mode).decode_example(cell)  # It also opens paths within archives.

    def key(self) -> str:
        return self.name_and_size or super().key()

    def version(self) -> int:
        return 1  # Arrow tables cannot be edited.


def image_in_row(row: Mapping[str, Any], column: str | None) -> Any:
    """The image in a dataset's row, or in one of its undecoded cells."""
    if row.keys() == {"bytes", "path"}:
        return row["bytes"] or row["path"]
    found = [column] if column in row else [name for name in row if isinstance(row[name], Image.Image)]
    if len(found) != 1:
        raise TypeError(f"Which of the columns {list(row)} holds the image is not known. Pass the image itself.")
    image = row[str(found[0])]
    if isinstance(image, Tensor | np.ndarray):
        raise TypeError(
            "This row's image is an array, which no longer says if it held a palette or CMYK. "
            "Take the row from dataset.with_format(None), or call predict_df(dataset)."
        )
    return image_in_row(image, None) if isinstance(image, Mapping) else image
