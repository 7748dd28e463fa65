"""Write a text model and its tokenizer as a folder for `from_pretrained`."""

import json
from pathlib import Path
from typing import Any

from learnkit.checkpoint.atomic_folder import atomic_files
from learnkit.checkpoint.frozen import edited
from learnkit.checkpoint.state_dicts import some
from learnkit.text.backbone import OWN_BASE, adapted
from learnkit.text.folders.adapter_base import is_resized, saved_shapes, write_base
from learnkit.text.folders.replaced_files import replaced_files
from learnkit.text.folders.saved_folder import CLASSES
from learnkit.text.merging import adapter_layers, merged


def save_pretrained(path: Path, model: Any, tokenizer: Any, merge: bool, with_classes: bool) -> None:
    if path.is_file():
        raise FileExistsError(f"{path} is a file. save_pretrained takes a folder.")
    wrapper = adapted(model)
    has_adapters = bool(adapter_layers(model) or (wrapper and wrapper.active_peft_config.is_prompt_learning))
    if has_adapters:
        _check_is_not_base(path, model.config.name_or_path)
    if has_adapters and not merge and getattr(wrapper, OWN_BASE, False):
        raise ValueError("The base under these adapters came from an export or another learner. Pass merge=True.")
    # `merge_and_unload()` leaves peft's wrapper around a model with no adapters, of which it would save nothing.
    if merge if has_adapters else wrapper:
        model = merged(model)
    with atomic_files(path, replaced_files) as folder:
        if adapters := adapted(model):
            model.save_pretrained(folder, save_embedding_layers=is_resized(adapters) or "auto")
            (folder / "README.md").unlink()  # peft's empty model card would replace the user's.
            _check_base_is_unedited(model, folder)
            write_base(adapters, folder)
        else:
            model.save_pretrained(folder)
        # transformers saves only the options that the tokenizer was made with.
        tokenizer.init_kwargs["truncation_side"] = tokenizer.truncation_side
        tokenizer.save_pretrained(folder)
        if with_classes:
            (folder / CLASSES).write_text(json.dumps(model.config.id2label), "utf-8")


def _check_is_not_base(path: Path, base: str) -> None:
    if base and Path(base).is_dir() and path.is_dir() and path.samefile(base):
        raise ValueError(
            f"{path} holds the base model, which these adapters and their checkpoints need. Save to another folder."
        )


def _check_base_is_unedited(model: Any, folder: Path) -> None:
    saved, untied = tuple(saved_shapes(folder)), dict(model.named_parameters())
    if lost := [name for name in edited(model) if name in untied and not name.endswith(saved)]:
        raise ValueError(
            f"A folder of adapters would lose the changes to their base model: {some(lost)}. Pass merge=True."
        )
