"""Files from 0.2.0 of classifiers that were given a `peft.LoraConfig`.

That release made the head's hidden layers identities, but did not add them to the adapters' `modules_to_save`.
"""

from typing import Any

from peft.utils import ModulesToSaveWrapper
from torch import nn

from learnkit.checkpoint.frozen import mark_as_published
from learnkit.text.folders.saved_folder import BASE_SAMPLES, CLASSES, file_in
from learnkit.text.head import hidden_layers, make_identity


def restore_unsaved_layers(model: nn.Module, source: Any) -> None:
    """For adapters from such a folder, on a base that has no output layer of its own."""
    unsaved = [layer for name, layer in hidden_layers(model).items() if ".modules_to_save." not in name]
    if unsaved and file_in(source, CLASSES) and not file_in(source, BASE_SAMPLES):
        mark_as_published(model, [".original_module."])  # So that files keep this edit, or refuse to lose it.
        for layer in unsaved:
            make_identity(layer)


def accept_unwrapped_layers(model: nn.Module) -> None:
    """Let a checkpoint hold a layer that is now among the `modules_to_save` under its plain name."""
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            module.register_load_state_dict_pre_hook(_fill_both_copies)  # type: ignore[no-untyped-call]


def _fill_both_copies(wrapper: Any, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, own in wrapper.original_module.state_dict().items():
        if prefix + name in weights:
            weights[f"{prefix}modules_to_save.{wrapper.active_adapters[0]}.{name}"] = weights.pop(prefix + name)
            weights[f"{prefix}original_module.{name}"] = own
