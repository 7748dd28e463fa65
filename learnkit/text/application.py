"""What an export needs in order to rebuild a text learner, with no network and none of a model's own code."""

import json
from collections.abc import Mapping
from typing import Any

import peft
import torch
import transformers
from torch import nn

from learnkit._utils.hugging_face import config_from_json, config_to_json, inert
from learnkit.export.applications import Application
from learnkit.learner import Learner
from learnkit.text.backbone import KIND, OWN_BASE, adapted, auto_class, unwrapped, usual_rate
from learnkit.text.classifier import TextClassifierLearner
from learnkit.text.head import body_and_head
from learnkit.text.language_model import LanguageModelLearner
from learnkit.text.mean_pooled import MeanPooled
from learnkit.text.merging import is_tied, untie
from learnkit.text.tokens.tokenize import Tokenize

_OF_LORA = (
    *("task_type", "r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "modules_to_save"),
    *("fan_in_fan_out", "bias", "lora_bias", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("trainable_token_indices", "ensure_weight_tying", "layers_to_transform", "layers_pattern", "target_parameters"),
)


def recipe_of(model: Any) -> dict[str, Any] | None:
    if (kind := vars(model).get(KIND)) is None:
        return None
    if any(getattr(part, "is_quantized", False) for part in (model, *model.children())):
        raise TypeError("An export cannot hold 4-bit weights. Write the adapters with learn.save_pretrained(folder).")
    recipe = {"kind": kind, "config": config_to_json(model.config)}
    if kind == "language_model":
        recipe["generation"] = inert(model.generation_config.to_diff_dict())
        recipe["untied"] = not is_tied(unwrapped(model))  # flan-t5's configuration says otherwise.
    if wrapped := adapted(model):
        if type(config := wrapped.active_peft_config) is not peft.LoraConfig:
            return None
        recipe["lora"] = json.loads(json.dumps({key: getattr(config, key) for key in _OF_LORA}, default=sorted))
    return recipe


def build_model(recipe: Mapping[str, Any]) -> nn.Module:
    config = config_from_json(recipe["config"])
    auto = auto_class(recipe["kind"], config)
    model = auto.from_config(config, trust_remote_code=False, dtype=torch.float32)
    if "generation" in recipe:
        model.generation_config = transformers.GenerationConfig(**inert(recipe["generation"]))  # type: ignore[no-untyped-call]
    if recipe.get("untied"):
        untie(model, [model.get_output_embeddings()])
    if "lora" in recipe:
        options = {key: value for key, value in recipe["lora"].items() if key in _OF_LORA}
        model = peft.get_peft_model(model, peft.LoraConfig(**options))
        setattr(model, OWN_BASE, True)
    if recipe["kind"] == "mean_pooled":
        model = MeanPooled(model, model.config.num_labels)
    setattr(model, KIND, recipe["kind"])
    return model  # type: ignore[no-any-return]


def make_learner(dls: Any, model: Any, loss_func: Any, **options: Any) -> Learner:
    options = {"lr": usual_rate(model), **options}
    if getattr(model, KIND) == "language_model":
        return LanguageModelLearner(dls, model, loss_func, **options)
    return TextClassifierLearner(dls, model, loss_func, **{"splitter": body_and_head, **options})


APPLICATION = Application((Tokenize,), build_model, Tokenize.from_json, make_learner, recipe_of)
