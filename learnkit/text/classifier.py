"""Classification and regression of texts."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from learnkit._utils.origin import is_known
from learnkit.data import Category, Loader, MultiCategory, Number
from learnkit.engine.events import INFERENCE_EVENTS, hooks
from learnkit.learner import take_options
from learnkit.pretrained import Unfrozen, usual_metric
from learnkit.text import backbone
from learnkit.text.mean_pooled import MeanPooled
from learnkit.text.saved_folder import embeds_by_mean, has_head_for
from learnkit.text.text_learner import TextLearner, check_loaders
from learnkit.text.text_loaders import TextDataLoaders
from learnkit.text.tokenizer_choice import tokenize_for
from learnkit.text.validation import may_reorder

_PROBLEMS = {Category: "single_label_classification", MultiCategory: "multi_label_classification", Number: "regression"}


class TextClassifierLearner(TextLearner):
    def _head(self) -> nn.Module | None:
        """A decoder's head has no bias, and scores every token."""
        last = _last_linear(self.model)
        return last if last.bias is not None else None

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
    """A Learner for a Hugging Face encoder under a new head.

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
    config = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    config |= {"problem_type": _PROBLEMS[type(target)], **take_options(options)}
    kind = "mean_pooled" if (embeds_by_mean(model) if mean_pooled is None else mean_pooled) else "text_classifier"
    is_tuned = has_head_for(model, names)
    net, new = backbone.load(kind, model, lora, load_in_4bit, dtype, options.get("device"), **config)
    if net.config.num_labels != len(names):
        raise ValueError(f"The model has {net.config.num_labels} outputs, but the data needs {len(names)}.")
    tokenize = tokenize_for(dls, model, net, tokenizer)
    # A decoder looks for the last token that is not padding.
    if (pad_id := getattr(net.config, "pad_token_id", None)) is None or pad_id >= tokenize.n_embeddings:
        net.config.pad_token_id = tokenize.pad_id
    top = _top_layers(net) if kind == "text_classifier" else {}
    has_new_head = not top or f"{list(top)[-1]}.weight" in new
    for layer in list(top.values())[:-1] if has_new_head else ():
        _pass_features_on(layer)
    net = backbone.prepared(kind, model, net, lora, checkpointing, list(top))
    if is_tuned and isinstance(net, MeanPooled):
        net.load_head(model)
    if has_new_head and not is_tuned and isinstance(target, Number):
        _start_from_the_mean(_last_linear(net), y.reshape(len(y), -1))
    usual = {"loss_func": target.loss(), "lr": backbone.usual_rate(net), "splitter": body_and_head}
    return TextClassifierLearner(dls.tokenized(tokenize), net, **{"metrics": usual_metric(target), **usual, **options})


def _top_layers(model: Any) -> dict[str, nn.Linear]:
    """Those from the encoder's output to the scores."""
    linear = ((name, module) for name, module in model.named_modules() if type(module) is nn.Linear)
    return {name: m for name, m in linear if ".pooler" in name or not name.startswith(f"{model.base_model_prefix}.")}


@torch.no_grad()
def _pass_features_on(layer: nn.Linear) -> None:
    if layer.in_features == layer.out_features:
        nn.init.eye_(layer.weight)
        if layer.bias is not None:
            layer.bias.zero_()


@torch.no_grad()
def _start_from_the_mean(head: nn.Linear, amounts: torch.Tensor) -> None:
    head.weight *= amounts.std(0, correction=0)[:, None].to(head.weight)
    if head.bias is not None:
        head.bias.copy_(amounts.mean(0))


def _last_linear(model: nn.Module) -> nn.Linear:
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


def body_and_head(model: nn.Module) -> list[list[nn.Parameter]]:
    head = list(_last_linear(model).parameters())
    return [[p for p in model.parameters() if not any(p is own for own in head)], head]
