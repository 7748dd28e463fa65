"""Where a model goes wrong: the largest losses, the confusion matrix, and each class's scores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from learnkit._utils.outputs import head_index, head_outputs, head_targets, without_loss
from learnkit._utils.tree import count_rows, take_rows
from learnkit.analysis.guard import explained, guarded
from learnkit.analysis.importance import permutation_importance
from learnkit.data import Category, DataLoaders, Heads, Loader, MultiCategory
from learnkit.data.batches import count_items, has_rows, is_list_of_images
from learnkit.data.targets.heads import kinds_in
from learnkit.data.targets.losses import ignored_by
from learnkit.display.captions import number, true_classes
from learnkit.display.confusion import confusion_figure
from learnkit.display.plots import importance_figure
from learnkit.display.results import check_count
from learnkit.engine import inference
from learnkit.engine.calls.loss_call import compute_loss, counted_targets, takes_scores
from learnkit.engine.calls.model_loss import ModelLoss
from learnkit.engine.events import Callback, Callbacks, Run
from learnkit.engine.loop import Loop
from learnkit.metrics import confusion, main_output, main_target

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

Self = TypeVar("Self", bound="Interpretation")
MOST_CLASSES = 5000


class Learner(Protocol):
    """The part of a Learner that an interpretation uses."""

    @property
    def dls(self) -> DataLoaders: ...

    def loader(self, dl: Iterable[Any] | None = None) -> Loader: ...

    def validate(self, dl: Iterable[Any] | None = None) -> dict[str, float]: ...

    def new_loop(self, cbs: Callbacks = (), *, loss: bool = True, single: bool = False) -> Loop: ...


class Interpretation:
    """The loss of each item in `dl` or the validation data, from one pass that keeps one number per item.

        interp = Interpretation.from_learner(learn)
        interp.plot_top_losses(9)

    Plots predict their items again, so make a new one after more training.
    """

    def __init__(self, learn: Learner, dl: Iterable[Any] | None = None) -> None:
        self.learn, self.dl = learn, learn.loader(dl).ordered()
        if not self.dl.labelled and not (learn.dls.has_data and not learn.dls.train.labelled):
            raise ValueError("Interpretation needs targets. Make the loader with test_dl(items, with_labels=True).")
        loop = learn.new_loop()
        run, self.target = loop.run, loop.objective.known_target
        self._prepare(loop)
        losses: list[list[float]] = []
        self._counts = torch.zeros((), dtype=torch.int64)

        if one_at_a_time := isinstance(run.loss_func, ModelLoss):  # The model gives only the mean over its rows.
            run.cbs.append(_GuardSingleItems())

        def read() -> Iterator[Any]:
            for batch in run.dl.exact():
                losses.append([])
                run.n_iter = None if one_at_a_time else run.n_iter
                yield from _items(batch) if one_at_a_time else [batch]

        def note(run: Run) -> None:
            losses[-1] += _item_losses(run).tolist()
            self._counts = self._counts + self._count(run)

        with explained("A model with its own loss is run on one item at a time.") if one_at_a_time else nullcontext():
            inference.each_batch(loop, self.dl, note, read)
        parts = run.world.gather((losses, self._counts))
        turns = zip_longest(*(own for own, _ in parts), fillvalue=())
        self.losses = torch.tensor([loss for turn in turns for batch in turn for loss in batch])
        self._counts = torch.as_tensor(sum(counts for _, counts in parts))

    @classmethod
    def from_learner(cls: type[Self], learn: Learner, dl: Iterable[Any] | None = None, **options: Any) -> Self:
        return cls(learn, dl, **options)

    def _prepare(self, loop: Loop) -> None: ...

    def _count(self, run: Run) -> Tensor | int:
        return 0

    def top_losses(self, k: int | None = None, largest: bool = True, items: bool = False) -> tuple[Any, ...]:
        """The `k` largest losses, or all, and their indices in the loader; with `items`, also the items' names."""
        if k is not None and k < 1:
            raise ValueError(f"k must be at least 1, not {k}.")
        losses, indices = self.losses.sort(descending=largest, stable=True)
        return (losses[:k], indices[:k], self._item_names(indices[:k])) if items else (losses[:k], indices[:k])

    def _item_names(self, indices: Sequence[int] | Tensor) -> list[str]:
        """An image's file, or else the item's index."""
        names = self.dl.item_names
        return [f"item {int(i)}" if names is None else names[int(i)] for i in indices]

    def plot_top_losses(self, k: int = 9, largest: bool = True, **layout: Any) -> Any:
        """Draw the items with the largest losses. Only they are read and predicted again."""
        return self.show_results(self.top_losses(k, largest)[1], **layout)

    def show_results(self, idxs: Sequence[int] | Tensor, **layout: Any) -> Any:
        """Draw the items at these indices in the loader. `layout` is `nrows`, `ncols` and `figsize`."""
        check_count(len(idxs))
        names = (name if len(name) <= 30 else f"…{name[-29:]}" for name in self._item_names(idxs))
        titles = [f"{name}\nloss {number(float(self.losses[i]))}" for name, i in zip(names, idxs, strict=True)]
        loop = self.learn.new_loop(loss=False, single=True)
        with explained("The items are predicted as one new batch."), guarded(loop.run):
            return inference.batch_figure(loop, self.dl, self.dl.take(idxs), len(idxs), idxs, titles, **layout)

    def permutation_importance(self, repeats: int = 3) -> dict[str, float]:
        """For a table: how much the loss rises when a column is shuffled among the rows, the largest rise first."""
        run = self.learn.new_loop().run

        def loss_on(dl: Loader) -> float:
            with explained("A column is shuffled among the rows."), guarded(run):
                return self.learn.validate(dl)["valid_loss"]

        return permutation_importance(self.learn.dls, self.dl, loss_on, repeats)

    def plot_importance(self, max_n: int = 20, repeats: int = 3) -> Figure:
        """Bars for the `max_n` most important columns."""
        check_count(max_n)
        return importance_figure(dict(list(self.permutation_importance(repeats).items())[:max_n]))


class ClassificationInterpretation(Interpretation):
    """Also counts how each class is predicted: for one label per item, several labels, or a label per token.

    head: with several targets, the position or name of the one to count. None is the first that has classes.
    """

    normalized = False
    """Whether `plot_confusion_matrix` shows shares rather than counts."""

    def __init__(self, learn: Learner, dl: Iterable[Any] | None = None, head: int | str | None = None) -> None:
        self.head = head
        super().__init__(learn, dl)

    def _prepare(self, loop: Loop) -> None:
        self.target, self._loss_func, self._ignored = loop.objective.target, loop.run.loss_func, loop.run.ignore_index
        self._names = self.target.names_with(self._loss_func) if isinstance(self.target, Heads) else ["0"]
        self._index = head_index(self._usual_head() if self.head is None else self.head, self._names)
        if isinstance(heads := self.target, Heads):
            self.target, self._loss_func = heads[self._index], heads.losses_in(self._loss_func)[self._index]
            self._ignored = self.target.ignore_index if self._loss_func is None else ignored_by(self._loss_func)
        of_labels, self.target = self.target, kinds_in(loop.objective.output_kind)[self._index]
        if self.target.kind != of_labels.kind:
            raise ValueError(
                f"{type(self).__name__} needs class scores, but the loss does not take the outputs as such. Give it an "
                "activation(pred) method that returns probabilities, or use Interpretation for the largest losses."
            )
        if not isinstance(self.target, (Category, MultiCategory)):
            raise ValueError(
                f"{type(self).__name__} needs classes, but the targets are of the kind {type(self.target).__name__}. "
                "Use Interpretation for the largest losses."
            )

    def _usual_head(self) -> int:
        """The first mask for a segmentation, and else the first head with classes."""
        wanted = ("mask",) if isinstance(self, SegmentationInterpretation) else ("category", "multi_category", "mask")
        return next((i for i, kind in enumerate(kinds_in(self.target)) if kind.kind in wanted), 0)

    def _count(self, run: Run) -> Tensor:
        target, pred, y = self.target, without_loss(run.pred), run.yb[0]
        if self._names[1:]:
            pred, y = head_outputs(pred, self._names)[self._index], head_targets(run.yb)[self._index]
        probs, y = target.activate(main_output(pred), self._loss_func), main_target(y)
        probs = probs if probs.ndim else probs[None]
        if isinstance(target, MultiCategory):
            cells = 2 * (y.reshape(len(y), -1) > 0.5) + (probs.reshape(len(y), -1) > target.threshold)
            return torch.stack([(cells == cell).sum(0) for cell in range(4)], 1).view(-1, 2, 2).cpu()
        assert isinstance(target, Category)
        guesses = target.classes(probs)
        n_classes = max(2, probs.numel() // guesses.numel(), len(target.vocab or ()))
        if n_classes > MOST_CLASSES:
            raise ValueError(
                f"A confusion matrix holds at most {MOST_CLASSES} classes, not {n_classes}. "
                "Use Interpretation for the largest losses."
            )
        return confusion(guesses, true_classes(target, y), n_classes, self._ignored)

    @property
    def vocab(self) -> list[str]:
        return [self.target.name(i) for i in range(len(self._counts))]

    def confusion_matrix(self) -> NDArray[np.int64]:
        """`[i, j]` counts class `i` predicted as class `j`. With multi-label targets, a 2 × 2 matrix per class."""
        return self._counts.numpy().copy()

    def _square(self) -> NDArray[np.int64]:
        if self._counts.ndim > 2:
            raise ValueError("With multi-label targets, classes are not confused in pairs. Use class_scores().")
        return self.confusion_matrix()

    def most_confused(self, min_val: int = 1) -> list[tuple[str, str, int]]:
        """`(actual, predicted, count)` for each mistake made at least `min_val` times, most frequent first."""
        matrix, names = self._square(), self.vocab
        np.fill_diagonal(matrix, 0)
        pairs = [(names[i], names[j], int(matrix[i, j])) for i, j in np.argwhere(matrix >= max(min_val, 1))]
        return sorted(pairs, key=lambda pair: -pair[2])

    def plot_confusion_matrix(
        self, normalize: bool | None = None, title: str | None = None, cmap: str = "Blues", **figure: Any
    ) -> Figure:
        """`normalize` shows each row as shares of its class. Other options, such as `figsize`, go to the Figure."""
        matrix, names = self._square(), self.vocab
        kept = [i for i in range(len(names)) if i != self._ignored or matrix[:, i].any()]
        shares = self.normalized if normalize is None else normalize
        return confusion_figure(matrix[np.ix_(kept, kept)], [names[i] for i in kept], shares, title, cmap, figure)

    def class_scores(self) -> dict[str, dict[str, float]]:
        """Each class's precision, recall, f1, iou and support. A score that would be 0 / 0 is 0."""
        counts = self.confusion_matrix()
        if counts.ndim > 2:
            hits, actual, guessed = counts[:, 1, 1], counts[:, 1].sum(1), counts[:, :, 1].sum(1)
        else:
            hits, actual, guessed = counts.diagonal(), counts.sum(1), counts.sum(0)
        scores = {
            "precision": hits / np.maximum(guessed, 1),
            "recall": hits / np.maximum(actual, 1),
            "f1": 2 * hits / np.maximum(actual + guessed, 1),
            "iou": hits / np.maximum(actual + guessed - hits, 1),
            "support": actual,
        }
        # As in scikit-learn, a class that is neither there nor predicted has no scores.
        scored = [i for i in range(len(hits)) if i != self._ignored and (counts.ndim > 2 or actual[i] + guessed[i])]
        return {self.target.name(i): {key: column[i].item() for key, column in scores.items()} for i in scored}

    def print_classification_report(self) -> None:
        """Print `class_scores()` as a table, with averages."""
        scores, keys = self.class_scores(), ["precision", "recall", "f1"]
        if self.target.kind == "mask":
            keys.append("iou")
        support = np.array([row["support"] for row in scores.values()])
        values, total = np.array([[row[key] for key in keys] for row in scores.values()]), int(support.sum())
        if not total:
            raise ValueError("No target counts, so there is nothing to report.")
        rows = [*zip(scores, values, support, strict=True)]
        rows += [("macro avg", values.mean(0), total), ("weighted avg", support @ values / total, total)]
        width = max(len(name) for name, _, _ in rows)
        lines = [" " * width + "".join(f"{key:>11}" for key in (*keys, "support"))]
        lines += [f"{name:>{width}}" + "".join(f"{v:11.3f}" for v in row) + f"{n:11}" for name, row, n in rows]
        lines.insert(-2, "")
        if self._counts.ndim == 2:
            accuracy = int(self._counts.trace()) / total
            lines.insert(-2, f"{'accuracy':>{width}}{accuracy:{11 * len(keys)}.3f}{total:11}")
        print("\n".join(lines))


class SegmentationInterpretation(ClassificationInterpretation):
    """Counts pixels. Classes differ so much in area that the matrix is drawn as shares."""

    normalized = True


class _GuardSingleItems(Callback):
    training_only = True

    def around_batch(self, run: Run) -> AbstractContextManager[None]:
        return guarded(run)


def _items(batch: Any) -> Iterator[Any]:
    """Batches of one item each."""
    if isinstance(batch, (tuple, list)) and is_list_of_images(batch[0]) and not has_rows(batch):
        return (tuple(part[i : i + 1] for part in batch) for i in range(len(batch[0])))
    return (take_rows(batch, slice(i, i + 1)) for i in range(count_rows(batch)))


def _item_losses(run: Run) -> Tensor:
    """Calling the loss on one row at a time suits any loss, with a `reduction` option or without."""
    assert run.loss_func is not None
    n = count_items(run.xb, run.yb)
    losses = []
    guard = nullcontext() if takes_scores(run.loss_func) else guarded(run)  # The step has checked those labels.
    with explained("An item's loss is the loss of its row alone."), guard:
        for row in (slice(i, i + 1) for i in range(n)):
            yb = take_rows(run.yb, row)
            loss = run.loss if n == 1 else compute_loss(run.loss_func, take_rows(run.pred, row), yb)
            counted = counted_targets(run.loss_func, (), yb)
            losses.append(loss.where(counted > 0, 0.0) if isinstance(counted, Tensor) else loss)
    return torch.stack(losses)
