"""Validation may skip work and change its order, as long as only learnkit's own metrics see its batches."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from learnkit._utils.origin import is_from, is_known
from learnkit._utils.torch_private import module_hooks
from learnkit.callbacks import Recorder
from learnkit.callbacks.scores import Scores
from learnkit.data import Loader
from learnkit.data.sources.indexed import Indexed
from learnkit.engine.events import IN_A_BATCH, INFERENCE_EVENTS, Callback, Run, hook_table
from learnkit.metrics.tally import Metric
from learnkit.text.data.texts import TokenizedTexts


class SortValidation(Callback):
    """Scores texts in order of length, which halves the tokens of a typical pass."""

    predictable = training_only = True

    def before_validate(self, run: Run) -> None:
        source, data = run.dl.source, run.dl.dataset
        if not isinstance(source, Indexed) or not isinstance(data, TokenizedTexts) or data.is_packed:
            return
        if (
            source.rows is None
            and is_only_scored_by(run, Metric)
            and may_reorder(run.model, run.dl, run.independent_rows)
        ):
            run.dl = run.dl.with_source(replace(source, rows=data.lengths.argsort(stable=True)))


def may_reorder(model: nn.Module, dl: Loader, independent_rows: bool) -> bool:
    """Whether no hook, transform, layer or loss of the user's would see the items in another order."""
    return independent_rows and not dl.tfms and all(map(is_known, module_hooks(model.modules())))


def is_only_scored_by(run: Run, kind: type) -> bool:
    """Whether the run's validation is for built-in metrics of this kind, and no code of the user's sees a batch."""
    scorers, table = [cb for cb in run.cbs if isinstance(cb, (Recorder, Scores))], hook_table(run.cbs)
    metrics = [metric for cb in scorers for metric in _listed(cb.metrics)]
    hooks = [hook for event in IN_A_BATCH.intersection(INFERENCE_EVENTS) for _, hook in table[event]]
    if not scorers or run.custom_step is not None or not all(isinstance(metric, kind) for metric in metrics):
        return False
    return all(is_from("learnkit", code) for code in (*hooks, *map(type, metrics)))


def _listed(metrics: Any) -> list[Any]:
    if isinstance(metrics, Mapping):
        return list(metrics.values())
    return list(metrics) if isinstance(metrics, (list, tuple)) else [] if metrics is None else [metrics]
