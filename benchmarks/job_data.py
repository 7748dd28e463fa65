"""The files of the jobs in jobs.py. Each function writes one job's into `folder`, and returns whether they are real.

They come from `source`, if that has them, and are otherwise made up at the same size.
"""

import json
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

import numpy as np
import torch
from models import transformers_config
from PIL import Image

CODES = ["sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "person", "cyclist", "void"]
BLOCK = 128  # Tokens.


def photos(folder, source, tiny):
    if not (folder / "photos").exists():
        _class_folders(folder / "photos", *((20, 10, (50, 38)) if tiny else (4800, 1200, (500, 375))))
    return False


def cifar(folder, source, tiny):
    if not (is_real := _unpack(source, "cifar10.tar.gz", folder, 200 if tiny else 1)):
        _class_folders(folder / "cifar10", *((20, 10) if tiny else (10_000, 2000)), (32, 32))
    return is_real


def camvid(folder, source, tiny):
    if is_real := _unpack(source, "camvid.tar.gz", folder, 30 if tiny else 1):
        return is_real
    for part, count in zip(("train", "val"), (16, 4) if tiny else (367, 101), strict=True):
        _write(_photo, [folder / "CamVid" / part / f"{i}.jpg" for i in range(count)], (240, 180))
        _write(_mask, [folder / "CamVid" / f"{part}annot" / f"{i}.png" for i in range(count)], (240, 180))
    return is_real


def housing(folder, source, tiny):
    import pandas as pd

    if file := _find(source, "housing.csv"):
        df = pd.read_csv(file)
    else:
        draw = np.random.default_rng(0)
        df = pd.DataFrame(draw.lognormal(size=(20_640, 8))).add_prefix("column")
        df = df.assign(median_house_value=1e5 * df.mean(axis=1), place=draw.choice(list("abcde"), len(df)))
    df["median_house_value"] /= 1e5  # In fastai, the prices would overflow fp16.
    df.sample(700 if tiny else len(df), random_state=0).to_csv(folder / "housing.csv", index=False)
    return file is not None


def banking77(folder, source, tiny):
    import pandas as pd
    from transformers import AutoModel

    if file := _find(source, "banking77.csv"):
        df = pd.read_csv(file)
    else:
        df = pd.DataFrame({"text": _sentences(4000), "category": [f"class {i % 77}" for i in range(4000)]})
    df = df.sample(100 if tiny else 4000, random_state=0)
    df.to_csv(folder / "banking77.csv", index=False)
    _save_model(folder / "encoder", AutoModel, "MiniLM-L6", tiny, torch.float32, list(df.text))
    return file is not None


def wikitext(folder, source, tiny):
    """35 steps of 8 blocks for training, and 9 for validation."""
    from transformers import AutoModelForCausalLM

    file = _find(source, "wikitext.txt")
    text = file.read_text("utf-8")[:400_000] if file else "\n".join(_sentences(6000))
    tokenizer = _save_model(folder / "decoder", AutoModelForCausalLM, "SmolLM2-135M", tiny, torch.bfloat16, [text])
    spans = tokenizer(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    # A few tokens short, since a library may add one at the end of a text.
    cut, end = (spans[8 * BLOCK * steps - 4 * i][0] for i, steps in enumerate((2, 3) if tiny else (35, 44), 1))
    (folder / "wikitext.json").write_text(json.dumps([text[:cut], text[cut:end]]), "utf-8")
    return file is not None


def table(file):
    """A DataFrame, and the positions of its last fifth, which is for validation."""
    import pandas as pd

    df = pd.read_csv(file)
    return df, list(range(len(df) * 4 // 5, len(df)))


def _find(source, name):
    return source / name if source is not None and (source / name).is_file() else None


def _unpack(source, name, folder, every):
    """About one in `every` of an archive's files, chosen by their stems. Returns whether there is such an archive."""
    if file := _find(source, name):
        with tarfile.open(file) as archive:
            kept = [m for m in archive if m.isfile() and zlib.crc32(PurePath(m.name).stem.encode()) % every == 0]
            archive.extractall(folder, kept, filter="data")
    return file is not None


def _class_folders(root, n_train, n_valid, size):
    for part, count in (("train", n_train), ("valid", n_valid)):
        _write(_photo, [root / part / f"class{i % 10}" / f"{i}.jpg" for i in range(count)], size)


def _write(make, files, size):
    for parent in {file.parent for file in files}:
        parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed, file: make(np.random.default_rng(seed), size).save(file), range(len(files)), files))


def _photo(draw, size):
    """Blobs with fine detail. As a JPEG it is about as large as a photo, and so about as slow to decode."""
    coarse, fine = (_noise(draw, 256, (size[1] // step + 1, size[0] // step + 1, 3)) for step in (32, 2))
    return Image.blend(coarse.resize(size, Image.BICUBIC), fine.resize(size, Image.BILINEAR), 0.3)


def _mask(draw, size):
    return _noise(draw, len(CODES), (6, 8)).resize(size, Image.NEAREST)


def _noise(draw, values, shape):
    return Image.fromarray(draw.integers(values, size=shape, dtype=np.uint8))


def _sentences(count):
    """Their lengths have a long tail, as those of customers' questions do."""
    draw = np.random.default_rng(0)
    lengths = draw.lognormal(2.35, 0.5, count).clip(2, 90).astype(int)
    return [" ".join(f"word{i}" for i in draw.zipf(1.3, n) % 2000) for n in lengths]


def _save_model(folder, auto_class, name, tiny, dtype, texts):
    """With random weights, and a tokenizer that is trained on `texts`, which is returned."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    config = transformers_config(name, "tiny" if tiny else "gpu", pad_token_id=0, bos_token_id=2, eos_token_id=2)
    with torch.device("cuda" if torch.cuda.is_available() and not tiny else "cpu"):
        auto_class.from_config(config, dtype=dtype).save_pretrained(folder)
    special, backend = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}, Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"vocab_size": config.vocab_size, "special_tokens": list(special.values()), "show_progress": False}
    backend.train_from_iterator(texts, trainers.BpeTrainer(**options))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **special
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
