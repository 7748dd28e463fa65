"""Which files of a folder belong to an earlier model, whoever saved it. All others are the user's, and stay."""

import filecmp
import os
import re
from collections.abc import Iterable
from pathlib import Path

from learnkit.checkpoint.atomic_folder import files_in
from learnkit.text.folders.saved_folder import ADAPTER_CONFIG, BASE_SAMPLES, CLASSES, GENERATION_CONFIG, POOLING_CONFIG

_SHARD = "-" + "[0-9]" * 5 + "-of-" + "[0-9]" * 5
_WEIGHTS = (
    *("model.safetensors", f"model{_SHARD}.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", f"pytorch_model{_SHARD}.bin", "pytorch_model.bin.index.json"),
)
# Without `vocab.txt` and its like, which may be the user's, and which transformers ignores beside a `tokenizer.json`.
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_BESIDE_WEIGHTS = (*_TOKENIZER, GENERATION_CONFIG, CLASSES)
_PARTS = {
    "config.json": (*_WEIGHTS, *_BESIDE_WEIGHTS),
    ADAPTER_CONFIG: ("adapter_model.safetensors", "adapter_model.bin", BASE_SAMPLES, *_BESIDE_WEIGHTS),
    "tokenizer_config.json": _TOKENIZER,
    POOLING_CONFIG: (
        *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
        *(f"[0-9]_Dense/{name}" for name in ("config.json", *_WEIGHTS)),
    ),
}
"""The file that marks each part of a saved model, and the patterns of the part's other files."""
_CONTENTS = {"config.json": rb'"(transformers_version|architectures)":', CLASSES: rb'\A\{"0": "'}
"""What tells a model's file from the user's, for names that many projects use."""


def replaced_files(folder: Path, new: Path) -> set[Path]:
    """The earlier model's files. Raises if one of the user's would be overwritten, or be loaded with those in `new`."""
    written = files_in(new)
    # peft gives each further adapter a subfolder.
    places = {Path(), *(name.parent for name in written if name.name == ADAPTER_CONFIG)}
    earlier = {place / name for place in places for name in _model_files(folder / place)}
    for name in sorted((written | _found(folder, _TOKENIZER)) - earlier):
        file = folder / name
        if os.path.lexists(file) and not (name in written and file.is_file() and filecmp.cmp(file, new / name, False)):
            fate = "replace it" if name in written else "have it loaded with the new one"
            raise FileExistsError(
                f"{file} is no part of a saved model, and saving would {fate}. Move it, or save to another folder."
            )
    return earlier


def _model_files(folder: Path) -> set[Path]:
    parts = [(marker, *others) for marker, others in _PARTS.items() if _found(folder, [marker])]
    return {name for patterns in parts for name in _found(folder, patterns)}


def _found(folder: Path, patterns: Iterable[str]) -> set[Path]:
    files = {file.relative_to(folder): file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return {
        name
        for name, file in files.items()
        if str(name) not in _CONTENTS or re.search(_CONTENTS[str(name)], file.read_bytes())
    }
