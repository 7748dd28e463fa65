"""Classification and regression of texts."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.origin import is_known
from learnkit._utils.shards import whole
from learnkit.data import Category, Loader, MultiCategory, Number
from learnkit.engine.events import INFERENCE_EVENTS, hooks
from learnkit.learner import take_options
from learnkit.precision.masters import exact_values
from learnkit.pretrained import Unfrozen, usual_metric
from learnkit.text import backbone
from learnkit.text.data.text_loaders import TextDataLoaders
from learnkit.text.folders.saved_folder import CLASSES, base_of, embeds_by_mean, has_head_for, json_in
from learnkit.text.head import (
    body_and_head,
    head_layers,
    hidden_layers,
    layers_to_save,
    make_identity,
    output_layer,
    reading_features,
    start_from_the_mean,
)
from learnkit.text.mean_pooled import MeanPooled
from learnkit.text.migrations import accept_unwrapped_layers, restore_unsaved_layers
from learnkit.text.padding import padding_changes_scores, share_padding
from learnkit.text.text_learner import TextLearner, check_loaders
from learnkit.text.tokenizer_choice import tokenize_for
from learnkit.text.validation import may_reorder

_PROBLEMS = {Category: "single_label_classification", MultiCategory: "multi_label_classification", Number: "regression"}


class TextClassifierLearner(TextLearner):
    _as_loaded: Mapping[str, Tensor] = {}
    """The weights of the head's hidden layers before any training, if its output layer is new."""

    def _solve_head(self) -> float:
        """A hidden layer that is still another task's, as BERT's pooler is, would hide much of the features."""
        for name, layer in hidden_layers(self.model).items():
            if name in self._as_loaded and _values(layer).equal(self._as_loaded[name]):
                make_identity(layer)
        return super()._solve_head()

    def _head(self) -> nn.Linear:
        return output_layer(self.model)

    def _reading_features(self, head: nn.Linear) -> Any:
        return reading_features(self.model, head)

    def _by_head(self, dl: Loader) -> Any:
        """For `predict_df`, in order of length: most of a batch of texts in any other order is padding."""
        is_watched = not all(is_known(hook) for event in INFERENCE_EVENTS for _, hook in hooks(self.cbs, event))
        can_sort = not is_watched and may_reorder(self.model, dl, self.independent_rows)
        if not can_sort or (texts := dl.item_names) is None or dl.n_items != len(texts):
            return super()._by_head(dl)
        order = torch.tensor([len(text) for text in texts], device="cpu").argsort(stable=True)
        return super()._by_head(dl.select(order))[order.argsort()]

    def _unfrozen_defaults(self, head_is_solved: bool, base_lr: float | None) -> Unfrozen:
        # Embeddings that were trained for texts as a whole need little change.
        return Unfrozen((1 if isinstance(self.model, MeanPooled) else 2) * backbone.usual_rate(self.model), 1)


def text_classifier_learner(
    dls: TextDataLoaders,
    model: Any = "sentence-transformers/all-MiniLM-L6-v2",
    *,
    tokenizer: Any = None,
    mean_pooled: bool | None = None,
    lora: Any = None,
    checkpointing: bool = False,
    load_in_4bit: bool = False,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> TextClassifierLearner:
    """A Learner for a Hugging Face model under a new head.

        learn = text_classifier_learner(dls, "distilbert/distilbert-base-uncased").to_fp16()
        learn.fine_tune(1)

    model: a name on the Hugging Face Hub, a folder, or a model for sequence classification.
    mean_pooled: put the head on the mean over the tokens, rather than use the model's own class for sequence
        classification. By default that is done for sentence-transformers' models that were trained so.
    lora: train adapters of this rank, or of this `peft.LoraConfig`, and the head.
    checkpointing: compute activations again in the backward pass, rather than keep them.
    Other arguments go to `Learner`, or else to `from_pretrained`.
    """
    check_loaders(dls, for_language_model=False)
    target, y = dls.target, dls.train.dataset.labels
    assert target is not None
    names = [str(name) for name in target.vocab or range(y[0].numel())]
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    config = {**labels, "problem_type": _PROBLEMS[type(target)], **take_options(options)}
    kind, is_tuned = _kind_of(model, mean_pooled, len(names)), has_head_for(model, names)
    net, new = backbone.load(kind, model, lora, load_in_4bit, dtype, options.get("device"), **config)
    if net.config.num_labels != len(names):
        raise ValueError(f"The model has {net.config.num_labels} outputs, but the data needs {len(names)}.")
    net.config.update(labels)  # Those of a model that was passed as an object.
    tokenize = tokenize_for(dls, model, net, tokenizer)
    share_padding(net, tokenize)
    if kind == "mean_pooled":
        net, has_new_head = backbone.prepared(kind, model, net, lora, checkpointing, []), not is_tuned
        if is_tuned:
            net.load_head(model)
    else:
        net, has_new_head = _with_own_head(model, net, new, lora, checkpointing)
    if has_new_head and isinstance(target, Number):
        start_from_the_mean(output_layer(net), y.reshape(len(y), -1))
    usual = {"loss_func": target.loss(), "lr": backbone.usual_rate(net), "splitter": body_and_head}
    learn = TextClassifierLearner(dls.tokenized(tokenize), net, **{"metrics": usual_metric(target), **usual, **options})
    if has_new_head:
        learn._as_loaded = {name: _values(layer) for name, layer in hidden_layers(net).items()}
    if options.get("independent_rows", True):
        _check_padding(learn, is_trained=is_tuned and not has_new_head)
    return learn


def _kind_of(source: Any, mean_pooled: bool | None, n_out: int) -> str:
    """Raises where the source's adapters, which come with their head, cannot serve as that kind."""
    by_mean = embeds_by_mean(source)
    if mean_pooled and hasattr(source, "classifier"):
        raise TypeError("With mean_pooled=True, pass the model's name or its folder, not a classifier.")
    if (
        base_of(source)
        and (classes := json_in(source, CLASSES))
        and (len(classes) != n_out or mean_pooled == (not by_mean))
    ):
        raise ValueError(
            f"The adapters in {source} have a head for {len(classes)} outputs with mean_pooled={by_mean}. For another "
            "head, load them as they were trained, save them with merge=True, and start from that folder."
        )
    return "mean_pooled" if (by_mean if mean_pooled is None else mean_pooled) else "text_classifier"


def _with_own_head(source: Any, model: Any, new: set[str], lora: Any, checkpointing: bool) -> tuple[Any, bool]:
    """The model as it is to be trained, and whether its output layer is new."""
    output = output_layer(model)
    is_new = any(f"{name}.weight" in new for name, layer in head_layers(model).items() if layer is output)
    for layer in head_layers(model).values() if lora or base_of(source) else ():
        if type(layer) is nn.Linear:  # A half base's head would round what it is filled with: 2004 becomes 2008.
            layer.float()
    for name, layer in hidden_layers(model).items():
        if f"{name}.weight" in new:
            make_identity(layer)
    model = backbone.prepared("text_classifier", source, model, lora, checkpointing, layers_to_save(model, new))
    accept_unwrapped_layers(model)
    if is_new and base_of(source):  # The adapters brought one.
        restore_unsaved_layers(model, source)
        return model, False
    return model, is_new


def _values(layer: nn.Linear) -> Tensor:
    """The same in any precision, on any device, and on every rank."""
    weight: Tensor = whole(exact_values(layer.weight))
    return weight.detach().to("cpu", torch.float32, copy=True)


def _check_padding(learn: TextClassifierLearner, is_trained: bool) -> None:
    """A model that is already trained on these classes is still of use, so it gets only a warning."""
    if not padding_changes_scores(learn.model, learn.dls.train.dataset):
        return
    message = (
        f"Padding changes this {type(backbone.unwrapped(learn.model)).__name__}'s scores, so a text's prediction "
        "depends on the other texts in its batch. Use another model, or pass independent_rows=False to accept that."
    )
    if not is_trained:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)
