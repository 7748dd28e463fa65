"""Loaders, normalization and kinds of target. Needs no Learner, Pillow or torchvision.

To build loaders for a new kind of file, such as images:

    def loader(files, training):
        return Loader.from_dataset(
            Files(files),                    # item -> (uint8 image, label), with no augmentation
            bs, training=training, num_workers="auto", labelled=True,
            augmented=Files(files, flips),   # optional: the same items, augmented one by one
            augment=jitter,                  # optional: collated batch -> batch, on the host
        )
    dls = DataLoaders(loader(train, True), loader(valid, False), target=..., normalize=..., preprocess=ReadImage(size))

- Reading, collating and `augment` run in a worker with torch, random and numpy seeded for that batch, so they may
  use the global generators freely. An error there reaches the user with its type and message.
- `augmented` and `augment` are used in training and by `Loader.augmented()`. Give them to the validation loader too,
  so that `tta` has them.
- "auto" workers that are spawned need a dataset that pickles without `__main__`; any other is read in this process.
  So work out labels at construction rather than keep the user's lambda.
- If `preprocess.pixels` is true, uint8 inputs cross to the device as they are, and are divided by 255 there, then
  transformed and normalized. uint8 targets become int64 there, or 0..1 for a `Picture`.
- `predict` and `test_dl` pass raw items through `preprocess`; with a `to_json()` it can be exported. `test_dl` takes
  over the validation loader's workers, its `augment`, and the `preprocess` of its `augmented` dataset.
- `preprocess` may also have `collate(items)`; `items_in(folder)`, a dict from names to items; `with_label(item, label,
  target)`, for labels that are resized with their item; and `on_photo(item, target, decoded, probs)`, which undoes
  that for a prediction.
- A dataset may have `item_names` and `raw_item(i)`, for `predict_df` and the largest losses; `items`; and
  `independent_items = True`, with which `show_results` spreads its items over the data.
- To keep data on the GPU, give `Loader.read_by` a subclass of `Indexed` that overrides `prepared`, as `Resident` does.
"""

from learnkit.data.batches import split_batch, to_half
from learnkit.data.items import ArrayItem
from learnkit.data.loader import Loader
from learnkit.data.loaders import DataLoaders
from learnkit.data.normalize import Normalize
from learnkit.data.splits import split_rows
from learnkit.data.targets.heads import Heads, target_from_json
from learnkit.data.targets.kinds import Boxes, Category, Mask, MultiCategory, Number, Picture, Points, Target
from learnkit.data.targets.losses import HeadsLoss

__all__ = [
    "ArrayItem",
    "Boxes",
    "Category",
    "DataLoaders",
    "Heads",
    "HeadsLoss",
    "Loader",
    "Mask",
    "MultiCategory",
    "Normalize",
    "Number",
    "Picture",
    "Points",
    "Target",
    "split_batch",
    "split_rows",
    "target_from_json",
    "to_half",
]
