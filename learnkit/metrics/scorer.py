"""Score one validation pass with any mix of built-in metrics, functions and torchmetrics objects."""

import copy
import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.outputs import head_index, is_hugging_face_style, without_loss
from learnkit._utils.shapes import differ_in_unit_axes
from learnkit._utils.to_host import to_host
from learnkit._utils.tree import map_tensors
from learnkit.metrics.heads import Head, OnHead, PerHead
from learnkit.metrics.kept_batches import Columns, KeptBatches, Score, as_columns, as_numbers
from learnkit.metrics.sklearn_style import SklearnStyle, adapted
from learnkit.metrics.tally import NO_BAD_LABEL, Metric, Tally, bad_label_message, main_output
from learnkit.metrics.tokens import scored_tokens

RESERVED = ("epoch", "train_loss", "valid_loss", "time")


class Scorer:
    """Scores one pass: `update` with each batch, then read `result()`.

    `metrics` is a metric, a sequence of them or a dict from names to them. The other options are
    what is known of the data and the loss; they stand in for the options that a built-in class metric leaves unset.
    With several targets, `heads` has that for each, and a built-in metric scores those whose kind it suits.
    With `by_token`, metrics get a row for each label that counts, and with `shifts` too, the logits from before it.
    `activation` is the loss's own, which gives the class metrics their scores.
    """

    def __init__(
        self,
        metrics: Any,
        ignore_index: int | None = None,
        *,
        axis: int | None = None,
        sigmoid: bool | None = None,
        thresh: float | None = None,
        log_rates: bool | None = None,
        heads: Sequence[Head] = (),
        by_token: bool = False,
        shifts: bool | None = None,
        activation: Callable[[Tensor], Any] | None = None,
    ) -> None:
        named = _named([(name, _resolved(metric)) for name, metric in _listed(metrics)])
        self.names, self._by_token, self._shifts = list(named), by_token, bool(shifts)
        self._activation = activation
        self._of_classes = {name for name, metric in named.items() if _takes_probabilities(metric)}
        self._parts: list[_Tallied | _TorchMetric | KeptBatches | PerHead] = []
        of_outputs = {"axis": axis, "sigmoid": sigmoid, "thresh": thresh, "log_rates": log_rates}
        known = {"ignore_index": ignore_index, "shifts": shifts, **of_outputs}
        functions = {}
        for name, metric in named.items():
            if isinstance(metric, OnHead) or (heads and isinstance(metric, Metric)):
                self._parts.append(_per_head(name, metric, heads))
            elif part := _running(name, metric, known):
                self._parts.append(part)
            else:
                functions[name] = metric
        if functions:
            self._parts.append(KeptBatches(functions, spread=bool(heads)))

    def take_boxes_as_corners(self) -> None:
        """As batches and detectors give them, whatever format the labels were written in."""
        for part in self._parts:
            if isinstance(part, _TorchMetric) and hasattr(part.metric, "box_format"):
                part.metric.box_format = "xyxy"

    @torch.no_grad()
    def update(self, pred: Any, y: Any) -> None:
        """Count one batch."""
        if not self._parts:
            return
        pred = without_loss(pred)
        probs = self._probabilities(pred)
        if isinstance(y, Tensor) and is_hugging_face_style(pred) and isinstance(pred.get("logits"), Tensor):
            pred = pred["logits"]
        if self._by_token and isinstance(y, Tensor) and main_output(pred).ndim == y.ndim + 1 == 3:
            pred, y = scored_tokens(main_output(pred), y, self._shifts)
            if not len(y):
                return
        for part in self._parts:
            takes_probs = probs is not None and isinstance(part, _Tallied) and part.name in self._of_classes
            part.update(probs if takes_probs else pred, y)

    def _probabilities(self, pred: Any) -> Tensor | None:
        if self._activation is None or self._by_token or not self._of_classes or not isinstance(pred, Tensor):
            return None
        probs = self._activation(pred.clone())
        return probs if isinstance(probs, Tensor) and probs.is_floating_point() else None

    @torch.no_grad()
    def result(self, gather: Callable[[Any], list[Any]] | None = None, vocab: Sequence[Any] = ()) -> dict[str, float]:
        """Each metric's value, or NaN if nothing was counted. `gather(obj)` lists every rank's `obj`.

        A metric with several values gives `name_key` for each, where a position in `vocab` stands for that class.
        """
        own = [part.state() for part in self._parts]
        ranks = [own] if gather is None else gather(own)
        scores: dict[str, Score] = {}
        for part, states in zip(self._parts, zip(*ranks, strict=True), strict=True):
            scores |= part.scores([state for state in states if state is not None])
        return {column: value for name in self.names for column, value in as_columns(name, scores[name], vocab).items()}


def _takes_probabilities(metric: Any) -> bool:
    """A metric of classes does, unless the user has said how it is to read the outputs."""
    of_classes = isinstance(metric, Metric) and {"category", "multi_category", "mask"} & set(metric.kinds)
    return bool(of_classes) and getattr(metric, "sigmoid", None) is None


def _running(name: str, metric: Any, known: dict[str, Any]) -> "_Tallied | _TorchMetric | None":
    """The part for a metric that keeps running sums; None for a plain function."""
    if isinstance(metric, Metric):
        unset = {option: value for option, value in known.items() if getattr(metric, option, 0) is None}
        return _Tallied(name, dataclasses.replace(metric, **unset))
    is_torchmetric = all(hasattr(metric, method) for method in ("update", "compute", "reset", "metric_state"))
    return _TorchMetric(name, metric) if is_torchmetric else None


def _per_head(name: str, metric: OnHead | Metric, heads: Sequence[Head]) -> PerHead:
    if isinstance(metric, Metric):
        chosen = [i for i, head in enumerate(heads) if head.kind in metric.kinds] or [0]
        return PerHead(name, {i: _running(name, metric, heads[i].options) for i in chosen}, heads)
    # Where nothing is known of the heads, they have only positions.
    heads = heads or [Head(str(i)) for i in range(metric.head + 1 if isinstance(metric.head, int) else 0)]
    if not heads:
        return PerHead(name, {}, heads)
    i = head_index(metric.head, [head.name for head in heads])
    part = _running(name, metric.metric, heads[i].options) or KeptBatches({name: metric.metric})
    return PerHead(name, {i: part}, heads)


class _Tallied:
    def __init__(self, name: str, metric: Metric) -> None:
        self.name, self.metric = name, metric
        self.total: Tally | None = None

    def update(self, pred: Any, y: Any) -> None:
        tally = self.metric.tally(pred, y)
        self.total = tally if self.total is None else self.metric.add(self.total, tally)

    def state(self) -> Any:
        return to_host(self.total)

    def scores(self, states: list[Tally]) -> dict[str, float]:
        return {self.name: self.metric.finish(reduce(self.metric.add, states)) if states else math.nan}


class _TorchMetric:
    """A private copy of a torchmetrics object. Its own syncing is off: it hangs on a rank that had no batch."""

    def __init__(self, name: str, metric: Any) -> None:
        self.name, self.metric = name, copy.deepcopy(metric)
        self.metric.reset()
        self.members = [member for member in self.metric.modules() if hasattr(member, "metric_state")]
        for member in self.members:
            member.distributed_available_fn = lambda: False
        self.device: torch.device | None = None
        self.bad_label = torch.tensor(NO_BAD_LABEL, device="cpu")

    def update(self, pred: Any, y: Any) -> None:
        output = main_output(pred)
        if self.device != output.device:
            self.device = output.device
            self.metric.to(self.device)
        y = map_tensors(lambda t: t.to(self.device), y)
        if isinstance(y, Tensor):
            pred = output.reshape(y.shape) if differ_in_unit_axes(output, y) else output
            y = self._valid_labels(y)
        self.metric.update(pred, y)

    def _valid_labels(self, y: Tensor) -> Tensor:
        """torchmetrics passes labels on to `one_hot` and `bincount`, where a bad one is fatal on a GPU."""
        counts = (getattr(member, "num_classes", None) for member in self.members)
        n_classes = next((n for n in counts if isinstance(n, int) and n > 1), None)
        if n_classes is None or y.is_floating_point() or y.dtype == torch.bool or not y.numel():
            return y
        is_valid = (y >= 0) & (y.long() < n_classes)
        for member in self.members:
            if isinstance(ignored := getattr(member, "ignore_index", None), int):
                is_valid |= y.long() == ignored
        self.bad_label = y.float().masked_fill(is_valid, NO_BAD_LABEL).amax().maximum(self.bad_label)
        return y.where(is_valid, 0)

    def state(self) -> Any:
        states = [member.metric_state for member in self.members]
        return to_host((self.bad_label, states)) if self.device else None

    def scores(self, states: list[Any]) -> dict[str, Score]:
        if not states:
            return {self.name: math.nan}
        if (bad := max(label for label, _ in states)) != NO_BAD_LABEL:
            raise ValueError(bad_label_message(self.name, bad))
        states = [state for _, state in states]
        if len(states) == 1 and self.device:
            return {self.name: self._as_score(self.metric.compute())}
        merged = copy.deepcopy(self.metric).cpu()
        members = [member for member in merged.modules() if hasattr(member, "metric_state")]
        for member, ranks in zip(members, zip(*states, strict=True), strict=True):
            # The public `merge_state` refuses custom metrics and some stock ones, so do what its syncing does.
            member._update_count, member._computed = 1, None
            for key, reduction in member._reductions.items():
                values = [rank[key] for rank in ranks]
                joined = torch.stack(values) if isinstance(values[0], Tensor) else list(chain(*values))
                setattr(member, key, reduction(joined) if reduction and len(joined) else joined)
        return {self.name: self._as_score(merged.compute())}

    def _as_score(self, value: Any) -> Score:
        if not (isinstance(value, Mapping) and {"map", "map_50", "map_75"} <= value.keys()):
            return as_numbers(self.name, value)
        # Mean average precision has fifteen results, most of them for objects of one size, and a list of the classes.
        prefix = "" if self.name == "mean_average_precision" else f"{self.name}_"
        columns = {key: float(value[key]) for key in ("map", "map_50", "map_75")}
        if getattr(self.metric, "class_metrics", False):
            each = zip(*(value[key].reshape(-1).tolist() for key in ("classes", "map_per_class")), strict=True)
            columns |= {f"map_of_{index}": score for index, score in each}
        return Columns({prefix + key: score for key, score in columns.items()})


def _listed(metrics: Any) -> Iterator[tuple[str | None, Any]]:
    """Each metric, with the name that the user gave it, if any."""
    if hasattr(metrics, "items"):  # A dict, or a torchmetrics collection.
        yield from ((str(name), metric) for name, metric in metrics.items())
    elif isinstance(metrics, Iterable) and not callable(metrics) and not isinstance(metrics, str):
        for metric in metrics:
            yield from _listed(metric)
    elif metrics is not None:
        yield None, metrics


def _resolved(metric: Any) -> Any:
    """Classes become instances, and a partial of a built-in becomes that built-in with other options."""
    if isinstance(metric, OnHead):
        return OnHead(_resolved(metric.metric), metric.head)
    target, options = (metric.func, metric.keywords) if isinstance(metric, partial) else (metric, {})
    if isinstance(target, type):
        metric = metric()
    elif isinstance(target, Metric):
        metric = dataclasses.replace(target, **options)
    if not callable(metric):
        raise TypeError(f"{metric!r} is not a metric. Pass one such as learnkit.accuracy, or a function f(pred, y).")
    return adapted(metric)


def _named(metrics: list[tuple[str | None, Any]]) -> dict[str, Any]:
    """Give each metric a name of its own. Equal names are told apart by their options, or else by number."""
    uses = Counter(_name(metric) if given is None else given for given, metric in metrics)
    chosen = {given for given, _ in metrics}
    named: dict[str, Any] = {}
    for given, metric in metrics:
        name = _name(metric) if given is None else given
        if given is None and uses[name] > 1:
            name = "_".join([name, *map(str, _options(metric))])
        taken = {*RESERVED, *named, *(chosen - {given})}
        named[next(n for n in chain([name], (f"{name}_{i}" for i in count(2))) if n not in taken)] = metric
    return named


def _name(metric: Any) -> str:
    if isinstance(metric, OnHead):
        return f"{_name(metric.metric)}_{metric.head}"
    name: str | None = getattr(metric, "__name__", None)
    if name is not None:
        return "metric" if name == "<lambda>" else name
    if isinstance(metric, partial):
        return _name(metric.func)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(metric).__name__).lower()


def _options(metric: Any) -> list[Any]:
    if isinstance(metric, SklearnStyle):
        return [*_options(metric.func), *([] if metric.thresh is None else [metric.thresh])]
    if isinstance(metric, Metric):
        return [value for f in dataclasses.fields(metric) if (value := getattr(metric, f.name)) != f.default]
    options = metric.keywords.values() if isinstance(metric, partial) else ()
    return [value for value in options if isinstance(value, (str, int, float))]
