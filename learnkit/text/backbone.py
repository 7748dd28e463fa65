"""Load a Hugging Face model, with adapters, 4-bit layers or activation checkpointing."""

from __future__ import annotations

import copy
import os
from typing import Any

import peft
import torch
import transformers
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from peft.utils.constants import SEQ_CLS_HEAD_NAMES
from torch import nn

from learnkit._utils.collectives import own_device
from learnkit._utils.extras import require
from learnkit._utils.hugging_face import from_pretrained
from learnkit._utils.notices import add_context
from learnkit.checkpoint.frozen import mark_as_published
from learnkit.text.folders.adapter_base import load_adapters, restore_base
from learnkit.text.folders.saved_folder import base_of
from learnkit.text.mean_pooled import MeanPooled

KIND = "learnkit_kind"
"""The attribute that marks a model as one of these, which an export can rebuild."""
OWN_BASE = "learnkit_own_base"
"""The attribute that marks adapters whose base is in no folder: it came from an export, or from another learner."""
_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    None: "AutoModel",
}
_T5_FAMILY = ("t5", "mt5", "umt5", "longt5")


def auto_class(kind: str, config: Any) -> Any:
    """The class of transformers that builds this kind of model from this configuration."""
    return getattr(transformers, _AUTO_CLASSES[_task(kind, config)])


def _task(kind: str, config: Any) -> str | None:
    """As peft names it."""
    if kind == "language_model":
        return "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"
    return {"text_classifier": "SEQ_CLS", "mean_pooled": None}[kind]


def load(
    kind: str, source: Any, lora: Any, load_in_4bit: bool, dtype: Any, device: Any, **config: Any
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that are new."""
    if isinstance(source, (transformers.PreTrainedModel, peft.PeftModel)):
        return source, set()
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"Pass a model's name on the Hugging Face Hub, its folder, or the model; got {source!r:.60}.")
    if base := base_of(source):
        try:
            model, new = load(kind, base, True, load_in_4bit, dtype, device, **config)
        except OSError as error:
            add_context(error, f"{source} holds adapters for the base model {base!r}, as its adapter_config.json says.")
            raise
        restore_base(model, source)
        return model, new
    model_config = config.get("config") or transformers.AutoConfig.from_pretrained(source, **config)
    auto = auto_class(kind, model_config)
    if load_in_4bit:
        if not lora:
            raise ValueError("4-bit weights cannot be trained. Pass lora=8 too.")
        require("text", "bitsandbytes")
        head = _beside_base(auto, model_config, config.get("trust_remote_code")) if kind == "text_classifier" else None
        config["quantization_config"] = transformers.BitsAndBytesConfig(  # type: ignore[no-untyped-call]
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, llm_int8_skip_modules=head
        )
        # These weights are quantized where they are loaded, and transformers would choose GPU 0 on every rank.
        is_any_gpu = device is None or torch.device(device) == torch.device("cuda")
        config.setdefault("device_map", {"": own_device() if is_any_gpu else torch.device(device)})
    # A frozen base stays as it was published. Weights that are to be trained need fp32 masters anyway.
    config["dtype"] = dtype or ("auto" if lora else torch.float32)
    is_classifier = kind == "text_classifier"
    return from_pretrained(auto, source, is_classifier, ignore_mismatched_sizes=is_classifier, **config)


def _beside_base(auto: Any, config: Any, trust_remote_code: bool | None) -> list[str]:
    """The modules that a class adds to its base model, found before any weight is loaded."""
    with torch.device("meta"):
        model = auto.from_config(config, trust_remote_code=trust_remote_code)
    return [name for name, child in model.named_children() if child is not model.base_model]


def prepared(kind: str, source: Any, model: Any, lora: Any, checkpointing: bool, head: list[str]) -> Any:
    """`model` is what `load` made of `source`. Adapters that came with it continue to train.

    head: the names of the layers that are trained whole beside new adapters, and saved with them.
    """
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):  # bitsandbytes' layers then compute in their input's dtype.
            module.compute_dtype, module.compute_type_is_set = None, True
            # In eval mode on such a CPU they would repack their weights for good, for a kernel that has no backward.
            module.support_avx512bf16_for_cpu = False
    if checkpointing:
        # transformers 5 renamed it midway.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    is_published = model is not source
    if base_of(source):
        model = load_adapters(model, source)
    elif lora and not adapted(model):
        was_trained = KIND in vars(model)
        model = peft.get_peft_model(model, _adapter_config(kind, model, lora, head))
        setattr(model, OWN_BASE, was_trained)
    if adapted(model) and model.config.model_type == "reformer":
        model.enable_input_require_grads()  # Its reversible layers have no backward pass otherwise.
    if kind == "mean_pooled":
        model = MeanPooled(model, model.config.num_labels)
    if adapted(model) and is_published:
        mark_as_published(model, ["pooler.", *(f".{name}." for name in head)])
    setattr(model, KIND, kind)
    return model


def _adapter_config(kind: str, model: Any, lora: Any, head: list[str]) -> Any:
    config: Any = copy.deepcopy(lora) if isinstance(lora, peft.PeftConfig) else _usual_lora(kind, model, lora)
    if kind == "text_classifier":
        config.task_type = _task(kind, model.config)
        # peft adds its own names for heads, and fails on a layer that is inside another one to save.
        saved = list(config.modules_to_save or ())
        outer = [*saved, *SEQ_CLS_HEAD_NAMES]
        config.modules_to_save = saved + [name for name in head if not any(f".{o}." in f".{name}." for o in outer)]
    return config


def _usual_lora(kind: str, model: Any, rank: Any) -> Any:
    if type(rank) is not int or rank < 1:
        raise TypeError(f"lora is the adapters' rank, such as 8, or a peft.LoraConfig; got {rank!r}.")
    targets: Any = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, "all-linear")
    # Phi-MoE's router is an nn.Linear that returns a tuple.
    routers = [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and "Router" in type(m).__name__]
    return peft.LoraConfig(
        task_type=_task(kind, model.config),
        r=rank,
        lora_alpha=2 * rank,
        target_modules=targets,
        exclude_modules=routers or None,
        fan_in_fan_out=any(isinstance(module, transformers.pytorch_utils.Conv1D) for module in model.modules()),
    )


def adapted(model: nn.Module) -> Any:
    """The part of the model that peft has wrapped, or None."""
    return next((part for part in (model, *model.children()) if isinstance(part, peft.PeftModel)), None)


def unwrapped(model: nn.Module) -> Any:
    """The model of transformers that peft has wrapped, or else `model` itself. Its layers keep their adapters."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def usual_rate(model: Any) -> float:
    """For Adam. 1e-4 for MiniLM, 3e-5 for BERT and 1e-5 for its large form, as is usual for them."""
    if adapted(model):
        return 5e-4
    if model.config.model_type in _T5_FAMILY:  # Adafactor left their weights far larger than other models'.
        return 3e-4
    config = model.config.get_text_config()
    return float(f"{min(0.24 / (config.hidden_size * config.num_hidden_layers), 1e-3):.1g}")
