"""A head for encoders that were trained to give a text's embedding as the mean over its tokens."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from learnkit.engine.calls.model_call import without_cache
from learnkit.text.folders.saved_folder import file_in


class MeanPooled(nn.Module):
    _options: Mapping[str, Any] = {}

    def __init__(self, encoder: Any, n_out: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, n_out)
        self._options = without_cache(encoder)

    @property
    def config(self) -> Any:
        return self.encoder.config

    def get_input_embeddings(self) -> Any:
        return self.encoder.get_input_embeddings()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        others = dict(self._options) | ({} if token_type_ids is None else {"token_type_ids": token_type_ids})
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **others).last_hidden_state
        shares = attention_mask / attention_mask.sum(1, keepdim=True)
        return self.head((states * shares[..., None]).sum(1))  # type: ignore[no-any-return]

    def load_head(self, source: Any) -> None:
        if file := file_in(source, "2_Dense/model.safetensors"):
            self.head.load_state_dict({name.removeprefix("linear."): t for name, t in load_file(file).items()})

    def save_pretrained(self, folder: str | os.PathLike[str], **options: Any) -> None:
        """In sentence-transformers' layout, since transformers' classifiers read only the first token."""
        self.encoder.save_pretrained(folder, **options)
        n_in, n_out = self.head.in_features, self.head.out_features
        pooling = {"word_embedding_dimension": n_in, "pooling_mode_mean_tokens": True}
        dense = {"in_features": n_in, "out_features": n_out, "activation_function": "torch.nn.modules.linear.Identity"}
        parts = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
        modules = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(parts.items())
        ]
        for name, content in (
            ("modules.json", modules),
            ("1_Pooling/config.json", pooling),
            ("2_Dense/config.json", dense),
        ):
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(json.dumps(content, indent=2), "utf-8")
        weights = {f"linear.{name}": t.cpu() for name, t in self.head.state_dict().items()}
        save_file(weights, Path(folder, "2_Dense/model.safetensors"))
