"""Which images of a folder lie in class folders, and which of those are for validation."""

from __future__ import annotations

import re
import warnings
from pathlib import Path

from learnkit.data.targets.labels import check_spelling
from learnkit.vision.files import Folder, first_few, image_names

_VALID = ("valid", "val", "validation")
_TEST = ("test", "testing")


def class_folders(path: Folder, train: str | None, valid: str | None) -> tuple[list[str], list[str], str | None]:
    """The images' relative names, their classes, and the validation folder if there is one."""
    names = image_names(path)
    train, valid = _split_folders(path, names, train, valid)
    depth = 0 if train is None else 1
    used, left_out = [], []
    for name in names:
        parts = name.split("/")
        if len(parts) > depth + 1 and (train is None or parts[0] in (train, valid)):
            used.append(name)
        elif train is None or parts[0].lower() not in _TEST:
            left_out.append(name)
    if not used:
        raise ValueError(
            f"The images under {path} are not in class folders: {first_few(names, 3)}. Put them in a folder for "
            "each class, or label them with ImageDataLoaders.from_csv or from_path_func."
        )
    if left_out:
        warnings.warn(f"Left out of {path}, as they are in no class folder: {first_few(left_out)}.", stacklevel=3)
    labels = [name.split("/")[depth] for name in used]
    check_spelling(labels, used.__getitem__)
    return used, labels, valid


def _split_folders(
    path: Folder, names: list[str], train: str | None, valid: str | None
) -> tuple[str | None, str | None]:
    """The folders of training and of validation images, where there are such."""
    tops = sorted({name.split("/")[0] for name in names if "/" in name})
    for given in (train, valid):
        if given is not None and given not in tops:
            raise FileNotFoundError(f"{path} has no folder of images called {given!r}; it has {first_few(tops)}.")
    trains = [train] if train else [top for top in tops if top.lower() in ("train", "training")]
    valids = [valid] if valid else [top for top in tops if top.lower() in _VALID]
    others = [top for top in tops if top not in trains + valids and top.lower() not in _TEST]
    nested = {name.split("/")[0] for name in names if name.count("/") > 1}
    # Beside car/ and bus/, train/ is a class like them.
    if not (train or valid) and (not trains or (others and not valids and trains[0] not in nested)):
        flat = {name.split("/")[0] for name in names if name.count("/") == 1}
        if flat or not any(re.search(r"(?<![a-z])(train|test|val)", top.lower()) for top in tops):
            return None, None
        trains = []  # Such as training_set/<class> beside test_set/<class>.
    if len(trains) != 1 or len(valids) > 1:
        raise ValueError(f"{path} has the folders {first_few(tops)}. Say which to use with train= and valid=.")
    for top in trains + valids:
        if top not in nested:
            raise ValueError(
                f"The images in {Path(path, top)} are not in class folders. Put them in a folder for each class, or "
                "label them with ImageDataLoaders.from_csv or from_path_func."
            )
    return trains[0], valids[0] if valids else None
