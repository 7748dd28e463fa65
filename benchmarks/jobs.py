"""Whole jobs as each library's users write them. Call these in a worker: each library is imported only where it runs.

A job takes the folder of job_data.py, whether the run is tiny, the device, and a function to call after each epoch. It
builds its loaders and its model, and returns the call that trains.
"""

import copy
import json
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import job_data
import torch
from job_data import BLOCK, CODES
from models import CLASSES, from_torchvision, with_lora

EPOCHS = 3
OFFLINE = {"use_kernels": False}  # On a GPU, transformers would download kernels.


class Times(NamedTuple):
    set_up: float
    epochs: list[float]
    whole: float  # The call that trains.


class Recipe(NamedTuple):
    imports: tuple[str, ...]  # Made before the clock starts.
    build: Callable[..., Callable[[], None]]


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(recipe, folder, tiny, device):
    for module in recipe.imports:
        import_module(module)
    torch.manual_seed(0)
    torch.zeros(1, device=device)  # Starts CUDA.
    start, marks = now(device), []
    train = recipe.build(folder, tiny, device, lambda: marks.append(now(device)))
    marks.append(now(device))
    train()
    if len(marks) != EPOCHS + 1:
        raise RuntimeError(f"The job ran {len(marks) - 1} epochs.")
    return Times(marks[0] - start, [end - begin for begin, end in pairwise(marks)], now(device) - marks[0])


# learnkit.


def our_fit(learn, after_epoch):
    from learnkit import Callback

    class Stopwatch(Callback):
        def epoch_done(self, run):
            after_epoch()

    return partial(learn.to_fp16().fit_one_cycle, EPOCHS, cbs=Stopwatch())


def our_images(name, side, augmented, folder, tiny, device, after_epoch):
    from learnkit.vision import ImageDataLoaders, aug_transforms, vision_learner

    size, bs = (32, 8) if tiny else (side, 64)
    dls = ImageDataLoaders.from_folder(folder / name, size=size, bs=bs, augment=aug_transforms() if augmented else True)
    return our_fit(vision_learner(dls, "resnet18", pretrained=False, device=device), after_epoch)


def our_camvid(folder, tiny, device, after_epoch):
    from learnkit.vision import SegmentationDataLoaders, unet_learner

    train, valid = ((folder / "CamVid" / part, folder / "CamVid" / f"{part}annot") for part in ("train", "val"))
    size = (32, 32) if tiny else (180, 240)
    dls = SegmentationDataLoaders.from_folders(*train, valid, codes=CODES, ignore="void", size=size, bs=8)
    return our_fit(unet_learner(dls, "resnet18", pretrained=False, device=device), after_epoch)


def our_housing(folder, tiny, device, after_epoch):
    from learnkit.tabular import TabularDataLoaders, tabular_learner

    df, valid = job_data.table(folder / "housing.csv")
    dls = TabularDataLoaders.from_df(df, "median_house_value", valid=valid, bs=256)
    return our_fit(tabular_learner(dls, device=device), after_epoch)


def our_banking77(folder, tiny, device, after_epoch):
    from learnkit.text import TextDataLoaders, text_classifier_learner

    df, valid = job_data.table(folder / "banking77.csv")
    options = {"text_col": "text", "label_col": "category", "vocab": sorted(set(df.category))}
    dls = TextDataLoaders.from_df(df, valid=valid, bs=32, **options)
    return our_fit(text_classifier_learner(dls, folder / "encoder", device=device), after_epoch)


def our_wikitext(folder, tiny, device, after_epoch):
    from learnkit.text import TextDataLoaders, language_model_learner

    texts = json.loads((folder / "wikitext.json").read_text("utf-8"))
    dls = TextDataLoaders.from_lists(texts, valid=[1], seq_len=BLOCK, bs=8)
    return our_fit(language_model_learner(dls, folder / "decoder", lora=8, device=device), after_epoch)


# fastai.


def fastai_fit(learn, after_epoch):
    from fastai.callback.core import Callback

    class Stopwatch(Callback):
        order = 100  # After the row of the table is shown.

        def after_epoch(self):
            after_epoch()

    return partial(learn.to_fp16().fit_one_cycle, EPOCHS, cbs=Stopwatch())


def fastai_images(name, side, augmented, folder, tiny, device, after_epoch):
    from fastai.vision import all as fa

    size, bs = (32, 8) if tiny else (side, 64)
    transforms = {"item_tfms": fa.Resize(size), "batch_tfms": fa.aug_transforms() if augmented else None}
    dls = fa.ImageDataLoaders.from_folder(folder / name, bs=bs, device=device, **transforms)
    return fastai_fit(fa.vision_learner(dls, fa.resnet18, pretrained=False, metrics=fa.accuracy), after_epoch)


def fastai_camvid(folder, tiny, device, after_epoch):
    from fastai.vision import all as fa

    void = CODES.index("void")
    dls = fa.DataBlock(
        (fa.ImageBlock, fa.MaskBlock(CODES)),
        get_y=lambda file: file.parent.with_name(f"{file.parent.name}annot") / f"{file.stem}.png",
        splitter=fa.FuncSplitter(lambda file: file.parent.name == "val"),
        item_tfms=fa.Resize((32, 32) if tiny else (180, 240), "squish"),
        batch_tfms=fa.Flip(),
    ).dataloaders(fa.get_image_files(folder / "CamVid", folders=["train", "val"]), bs=8, device=device)

    def accuracy(pred, y):
        return (pred.argmax(1) == y)[y != void].float().mean()

    loss = fa.CrossEntropyLossFlat(axis=1, ignore_index=void)
    return fastai_fit(
        fa.unet_learner(dls, fa.resnet18, pretrained=False, loss_func=loss, metrics=accuracy), after_epoch
    )


def fastai_housing(folder, tiny, device, after_epoch):
    from fastai.tabular import all as fa

    df, valid = job_data.table(folder / "housing.csv")
    conts, cats = fa.cont_cat_split(df, dep_var="median_house_value")
    columns = {"cat_names": cats, "cont_names": conts, "y_names": "median_house_value"}
    procs = [fa.Categorify, fa.FillMissing, fa.Normalize]
    dls = fa.TabularDataLoaders.from_df(df, procs=procs, valid_idx=valid, bs=256, device=device, **columns)
    return fastai_fit(fa.tabular_learner(dls, metrics=fa.rmse), after_epoch)


# transformers' Trainer.


def trainer_fit(model, train, valid, bs, device, after_epoch, **options):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Stopwatch(TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            after_epoch()

    arguments = TrainingArguments(
        "trainer",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=bs,
        per_device_eval_batch_size=bs,
        fp16=device.type == "cuda",
        use_cpu=device.type == "cpu",
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        label_names=["labels"],
    )
    return Trainer(model, arguments, train_dataset=train, eval_dataset=valid, callbacks=[Stopwatch()], **options).train


def trainer_banking77(folder, tiny, device, after_epoch):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    df, valid = job_data.table(folder / "banking77.csv")
    tokenizer, (labels, classes) = AutoTokenizer.from_pretrained(folder / "encoder"), df.category.factorize()
    tokens = tokenizer(list(df.text))
    items = [{key: rows[i] for key, rows in tokens.items()} | {"labels": int(y)} for i, y in enumerate(labels)]
    model = AutoModelForSequenceClassification.from_pretrained(folder / "encoder", num_labels=len(classes), **OFFLINE)

    def accuracy(found):
        return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}

    parts = items[: valid[0]], items[valid[0] :]
    return trainer_fit(model, *parts, 32, device, after_epoch, processing_class=tokenizer, compute_metrics=accuracy)


def trainer_wikitext(folder, tiny, device, after_epoch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def blocks(text):
        ids = tokenizer(text)["input_ids"]
        rows = (ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK + 1, BLOCK))
        return [{"input_ids": row, "labels": row} for row in rows]

    tokenizer = AutoTokenizer.from_pretrained(folder / "decoder")
    model = with_lora(AutoModelForCausalLM.from_pretrained(folder / "decoder", dtype=torch.float16, **OFFLINE))
    train, valid = map(blocks, json.loads((folder / "wikitext.json").read_text("utf-8")))
    return trainer_fit(model, train, valid, 8, device, after_epoch)


class Job(NamedTuple):
    title: str
    prepare: Callable[..., bool]
    ours: Recipe
    peer: str
    theirs: Recipe


def with_fastai(title, prepare, application, ours, theirs):
    ours, theirs = Recipe((f"learnkit.{application}",), ours), Recipe((f"fastai.{application}.all",), theirs)
    return Job(title, prepare, ours, "fastai", theirs)


def on_images(title, prepare, *settings):
    return with_fastai(title, prepare, "vision", partial(our_images, *settings), partial(fastai_images, *settings))


def with_trainer(title, prepare, ours, theirs):
    ours, theirs = Recipe(("learnkit.text",), ours), Recipe(("transformers.trainer", "peft"), theirs)
    return Job(title, prepare, ours, "transformers", theirs)


JOBS = {
    "photos": on_images("6,000 photos of 500×375, resnet18 at 224 px", job_data.photos, "photos", 224, False),
    "augmented": on_images("The same with `aug_transforms()`", job_data.photos, "photos", 224, True),
    "cifar": on_images("12,000 CIFAR files, resnet18", job_data.cifar, "cifar10", 32, False),
    "camvid": with_fastai(
        "CamVid at 180×240, a U-Net on resnet18", job_data.camvid, "vision", our_camvid, fastai_camvid
    ),
    "housing": with_fastai("California housing", job_data.housing, "tabular", our_housing, fastai_housing),
    "banking77": with_trainer("4,000 rows of BANKING77, MiniLM", job_data.banking77, our_banking77, trainer_banking77),
    "wikitext": with_trainer("WikiText, LoRA on a 135M Llama", job_data.wikitext, our_wikitext, trainer_wikitext),
}


def predict_overhead(tiny, device):
    """Milliseconds of `predict` on an array, less those of a plain `model.half()` on the same input and a wait."""
    from report import interleaved

    from learnkit import DataLoaders, Learner

    model, x = from_torchvision("resnet18", "gpu").eval(), torch.rand(CLASSES, 3, *[32 if tiny else 224] * 2)
    bare, half = copy.deepcopy(model).to(device, torch.float16), x[:1].to(device, torch.float16)
    dls = DataLoaders.from_arrays(x, torch.arange(CLASSES), valid_pct=0, normalize=True)
    learn = Learner(dls, model, device=device).to_fp16()
    calls = [partial(learn.predict, x[0]), torch.no_grad()(partial(bare, half))]
    ours, theirs = interleaved(calls, 3 if tiny else 300, partial(now, device))
    return 1e3 * median(a - b for a, b in zip(ours, theirs, strict=True))
