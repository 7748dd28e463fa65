"""What to write in place of the fastai names and options that learnkit lacks. Each is raised as an error."""

import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

_HINTS = {  # fastai's names, with spaces between them. An option ends with "=".
    "DataBlock ImageBlock CategoryBlock MaskBlock TextBlock parent_label RegexLabeller using_attr": (
        "Choose the constructor by where the labels are. For a folder for each class: "
        "ImageDataLoaders.from_folder(path, valid_pct=0.2, seed=42, item_tfms=Resize(224)). "
        "There are also from_name_func, from_name_re, from_df and from_lists."
    ),
    "MultiCategoryBlock RegressionBlock PointBlock BBoxBlock y_block=": (
        "Pass the loaders target=Category(), MultiCategory(), Number(), Points() or Boxes(), from learnkit."
    ),
    "RandomSplitter GrandparentSplitter IndexSplitter ColSplitter splitter= splits= valid_idx=": (
        "Pass the loaders valid_pct=0.2 and seed=42; or valid=, a mask or the positions of the validation rows."
    ),
    "RandomResizedCrop": "Pass the loaders size=224, augment=aug_transforms(min_scale=0.5).",
    "ResizeMethod": "Name the method: Resize(224, 'crop'), 'squish' or 'pad'.",
    "imagenet_stats": "Leave it out: vision_learner normalizes as its pretrained weights expect.",
    "PILImage": "Pass the path itself, as in learn.predict('bird.jpg'). Bytes and PIL images work too.",
    "PILImageBW img_cls=": "For grey images, pass the loaders channels=1.",
    "untar_data URLs": (
        "Download the archive with torchvision.datasets.utils.download_and_extract_archive(url, 'data'), and pass the "
        "folder. Or pass datasets.load_dataset(name) to from_df."
    ),
    "download_images resize_images": "Save the images in a folder for each class. The loaders resize and cache them.",
    "cnn_learner": "Use vision_learner.",
    "resnet18 resnet34 resnet50": "Import it from torchvision.models, or name it: vision_learner(dls, 'resnet18').",
    "ImageClassifierCleaner": "interp.top_losses(20, items=True) names the files to relabel or delete.",
    "Categorify FillMissing procs=": "Leave out procs=: categories, missing values and scaling are always handled.",
    "TabularPandas": "Use TabularDataLoaders.from_df(df, y_names='salary').",
    "path=": "Leave it out. The learner takes path=, the folder for what it saves.",
    "device=": "Leave it out. The learner takes device=, and its loaders follow it.",
    "AWD_LSTM": (
        "Name a Hugging Face model, with no drop_mult: text_classifier_learner(dls, "
        "'distilbert/distilbert-base-uncased'). Then call fine_tune(2) with no rate: 1e-2 is far too high for it."
    ),
    "skm_to_fastai": "Use skm_to_learnkit, from learnkit.",
    "CrossEntropyLossFlat MSELossFlat BCEWithLogitsLossFlat": "Leave out loss_func, or pass one from torch.nn.",
}
_BY_NAME = {name: hint for names, hint in _HINTS.items() for name in names.split()}


def refuse_options(names: Iterable[str]) -> None:
    """Raise for the first of these unknown options of a DataLoaders constructor, if there is one."""
    for name in names:
        raise TypeError(f"These loaders have no option {name}=. {_BY_NAME.get(f'{name}=', '')}".strip())


def missing_from(package: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a package. `from package import name` would drop the message of an AttributeError."""

    def refuse(name: str) -> NoReturn:
        if name in _BY_NAME:
            raise ImportError(f"learnkit has no {name}. {_BY_NAME[name]}")
        if name in getattr(sys.modules["learnkit"], "__all__", ()):
            raise ImportError(f"{name} is not in {package}. Write: from learnkit import {name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return refuse
