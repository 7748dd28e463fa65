"""Classification and regression of texts."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from learnkit.data import Category, MultiCategory, Number
from learnkit.learner import take_options
from learnkit.metrics import accuracy, accuracy_multi, rmse
from learnkit.pretrained import Unfrozen
from learnkit.text import backbone
from learnkit.text.text_learner import TextLearner, check_loaders
from learnkit.text.text_loaders import TextDataLoaders

_PROBLEMS = {Category: "single_label_classification", MultiCategory: "multi_label_classification", Number: "regression"}


class TextClassifierLearner(TextLearner):
    def _head(self) -> nn.Module | None:
        """A decoder's head has no bias, and scores every token."""
        last = [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]
        return last if last.bias is not None else None

    def _unfrozen_defaults(self, head_is_solved: bool, base_lr: float | None) -> Unfrozen:
        return Unfrozen(2 * backbone.usual_rate(self.model), 1)


def text_classifier_learner(
    dls: TextDataLoaders,
    model: Any = "sentence-transformers/all-MiniLM-L6-v2",
    *,
    tokenizer: Any = None,
    lora: Any = None,
    checkpointing: bool = False,
    load_in_4bit: bool = False,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> TextClassifierLearner:
    """A Learner for a Hugging Face encoder, in its own class for sequence classification.

        learn = text_classifier_learner(dls, "distilbert/distilbert-base-uncased").to_fp16()
        learn.fine_tune(1)

    model: a name on the Hugging Face Hub, a folder, or a model for sequence classification.
    lora: train adapters of this rank, or of this `peft.LoraConfig`, and the head.
    checkpointing: compute activations again in the backward pass, rather than keep them.
    Other arguments go to `Learner`, or else to `from_pretrained`.
    """
    check_loaders(dls, for_language_model=False)
    target, y = dls.target, dls.train.dataset.labels
    assert target is not None
    names = [str(name) for name in target.vocab or range(y[0].numel())]
    config = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    config |= {"problem_type": _PROBLEMS[type(target)], **take_options(options)}
    net, new = backbone.load("text_classifier", model, lora, load_in_4bit, dtype, **config)
    if net.config.num_labels != len(names):
        raise ValueError(f"The model has {net.config.num_labels} outputs, but the data needs {len(names)}.")
    tokenize = backbone.tokenize_for(dls, net, tokenizer)
    if getattr(net.config, "pad_token_id", None) is None:  # A decoder looks for the last token that is not padding.
        net.config.pad_token_id = tokenize.pad_id
    top = _top_layers(net)
    if new:
        _initialize(top, new, y.reshape(len(y), -1) if isinstance(target, Number) else None)
    net = backbone.prepared("text_classifier", net, lora, checkpointing, net is not model, list(top))
    metric = accuracy if isinstance(target, Category) else accuracy_multi if isinstance(target, MultiCategory) else rmse
    usual = {"loss_func": target.loss(), "lr": backbone.usual_rate(net), "splitter": body_and_head, "metrics": metric}
    return TextClassifierLearner(dls.tokenized(tokenize), net, **usual | options)


def _top_layers(model: Any) -> dict[str, nn.Linear]:
    """Those from the encoder's output to the scores."""
    linear = ((name, module) for name, module in model.named_modules() if type(module) is nn.Linear)
    return {name: m for name, m in linear if ".pooler" in name or not name.startswith(f"{model.base_model_prefix}.")}


@torch.no_grad()
def _initialize(layers: dict[str, nn.Linear], new: set[str], amounts: torch.Tensor | None) -> None:
    """Square layers before a new head pass the features on as they are. A regression starts from the targets' mean."""
    *inner, (last, head) = layers.items()
    for _, layer in inner if f"{last}.weight" in new else ():
        if layer.in_features == layer.out_features:
            nn.init.eye_(layer.weight)
            if layer.bias is not None:
                layer.bias.zero_()
    if amounts is not None and head.bias is not None and f"{last}.weight" in new:
        head.weight *= amounts.std(0, correction=0)[:, None].to(head.weight)
        head.bias.copy_(amounts.mean(0))


def body_and_head(model: nn.Module) -> list[list[nn.Parameter]]:
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    own = set(head.parameters())
    return [[p for p in model.parameters() if p not in own], list(head.parameters())]
