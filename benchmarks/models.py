"""The models that are measured, and their batches. Nothing is downloaded."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from llama import Llama
from torch import nn

CLASSES, TOKENS = 10, 1000
SIZES = ("tiny", "small", "cpu", "gpu")
ARCHITECTURES = {  # The family, vocabulary, width, feed-forward width, layers, heads, and heads for the keys.
    "MiniLM-L6": ("bert", 30522, 384, 1536, 6, 12),
    "BERT-base": ("bert", 30522, 768, 3072, 12, 12),
    "SmolLM2-135M": ("llama", 49152, 576, 1536, 30, 9, 3),
    "Llama-3.2-1B": ("llama", 128256, 2048, 8192, 16, 32, 8),
}


class Transformer(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, width, width // 64, 4 * width, 0.1, "gelu", batch_first=True)
        self.layers = nn.Sequential(nn.Embedding(TOKENS, width), *(layer() for _ in range(depth)))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens):
        return self.head(self.layers(tokens).mean(1))


class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(128, 256, 2, batch_first=True), nn.Linear(256, CLASSES)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def mlp(*widths):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def convnet(classes=CLASSES):
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in ((3, 16), (16, 32), (32, 64))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def from_torchvision(name, size):
    from torchvision.models import get_model

    return get_model(name, num_classes=CLASSES)


def unet(size):
    from learnkit.vision.models import UNet

    return UNet("resnet34" if size == "gpu" else "resnet18", 3, CLASSES, (64, 64), pretrained=False)


def thin_resnet50(size):
    from torchvision.models.resnet import Bottleneck

    def stage(depth):
        shortcut = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
        return nn.Sequential(Bottleneck(4, 1, downsample=shortcut), *(Bottleneck(4, 1) for _ in range(depth - 1)))

    stem = nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, *map(stage, (3, 4, 6, 3)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, CLASSES))


class ThinBert(nn.Module):
    def __init__(self, size):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        config = BertConfig(vocab_size=TOKENS, hidden_size=8, num_attention_heads=2, intermediate_size=8)
        config.num_labels = CLASSES
        self.bert = BertForSequenceClassification(config)

    def forward(self, tokens):
        return self.bert(tokens).logits


def from_timm(name, tiny, size):
    from timm import create_model

    return create_model(name, num_classes=CLASSES, **({} if size == "gpu" else tiny))


def tabular(size):
    """As `tabular_learner` builds it for California housing."""
    from learnkit.tabular.table_model import TabularModel

    return TabularModel(8, 1, CLASSES, [CLASSES], bins=32, members=8)


def transformers_config(name, size, **settings):
    """The published model's, and at any size but "gpu" a small one of its family."""
    from transformers import AutoConfig

    family, *sizes = ARCHITECTURES[name]
    sizes = sizes if size == "gpu" else (TOKENS, 32, 64, 2, 2, 2)
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    settings |= dict(zip(names, sizes, strict=False))
    if family == "llama":
        settings |= {"num_key_value_heads": sizes[-1], "tie_word_embeddings": True, "use_cache": False}
    return AutoConfig.for_model(family, **settings)


def text_classifier(name, size):
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_config(transformers_config(name, size, num_labels=CLASSES))


def with_lora(model):
    """Rank 8 on the queries and the values. The adapters are fp32."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))


def lora(name, size):
    from transformers import AutoModelForCausalLM

    return with_lora(AutoModelForCausalLM.from_config(transformers_config(name, size), dtype=torch.float16))


def labelled(*dims):
    return torch.randn(dims), torch.randint(CLASSES, dims[:1])


def labelled_tokens(*dims):
    return torch.randint(TOKENS, dims), torch.randint(CLASSES, dims[:1])


def with_masks(rows, channels, *pixels):
    return torch.randn(rows, channels, *pixels), torch.randint(CLASSES, (rows, *pixels))


def with_a_label_for_each_token(rows, length):
    return torch.randint(TOKENS, (rows, length)), torch.randint(CLASSES, (rows * length,))


def table_rows(rows, columns):
    return torch.rand(rows, columns) * 2 - 1, torch.randint(CLASSES, (rows, 1)), torch.randint(CLASSES, (rows,))


def labelled_texts(*dims):
    ids, labels = labelled_tokens(*dims)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def text_blocks(*dims):
    batch = labelled_texts(*dims)
    return batch | {"labels": batch["input_ids"].clone()}


class Workload(NamedTuple):
    build: Callable[[str], nn.Module]
    shapes: tuple[tuple[int, ...], ...]  # Of the first input, for each of SIZES.
    batch: Callable[..., Any] = labelled  # From that shape.
    is_large: bool = False  # It is built on its device, since a CPU takes long to draw its weights.


def images(*sizes):
    return tuple((rows, 3, side, side) for rows, side in sizes)


WORKLOADS = {
    "mlp": Workload(lambda size: mlp(32, 64, CLASSES), ((32, 32),) * 4),
    "wide_mlp": Workload(lambda size: mlp(*[1024] * 13, CLASSES), ((2, 1024), (2, 1024), (512, 1024), (4096, 1024))),
    "convnet": Workload(lambda size: convnet(), images((4, 16), (16, 32), (64, 32), (512, 32))),
    "alexnet": Workload(partial(from_torchvision, "alexnet"), images((2, 64), (8, 128), (32, 224), (128, 224))),
    "wide_resnet": Workload(
        partial(from_torchvision, "wide_resnet50_2"), images((4, 64), (4, 64), (8, 128), (32, 224))
    ),
    "resnet18": Workload(partial(from_torchvision, "resnet18"), images((4, 64), (8, 64), (16, 128), (64, 224))),
    "resnet50": Workload(partial(from_torchvision, "resnet50"), images((4, 64), (8, 64), (8, 128), (64, 224))),
    "unet": Workload(unet, ((2, 3, 64, 64), (4, 3, 64, 64), (8, 3, 96, 128), (8, 3, 352, 448)), with_masks),
    "transformer": Workload(
        lambda size: Transformer(*{"tiny": (64, 1), "gpu": (512, 6)}.get(size, (256, 2))),
        ((8, 16), (8, 64), (16, 128), (64, 512)),
        labelled_tokens,
    ),
    "lora_llama": Workload(
        lambda size: Llama(*{"tiny": (64, 1, TOKENS), "gpu": (1024, 12, 32000)}.get(size, (256, 4, TOKENS))),
        ((2, 16), (4, 64), (4, 128), (8, 512)),
        with_a_label_for_each_token,
    ),
    "thin_resnet50": Workload(thin_resnet50, images((2, 8)) * 4),
    "thin_bert": Workload(ThinBert, ((2, 4),) * 4, labelled_tokens),
    "lstm": Workload(lambda size: LSTM(), ((4, 4, 128), (16, 32, 128), (32, 64, 128), (256, 128, 128))),
}


def only_on_gpu(tiny, full):
    return tiny, tiny, tiny, full


GPU_WORKLOADS = {  # Common jobs, on the libraries' own models. Some batches are dicts, or have two inputs.
    "tabular": Workload(tabular, only_on_gpu((8, 8), (256, 8)), table_rows),
    "resnet18_small": Workload(partial(from_torchvision, "resnet18"), images(*only_on_gpu((4, 32), (128, 32)))),
    "resnet18": WORKLOADS["resnet18"],
    "resnet50": WORKLOADS["resnet50"],
    "convnext_tiny": Workload(
        partial(from_timm, "convnext_tiny", {"depths": (1, 1, 2, 1), "dims": (8,) * 4}),
        images(*only_on_gpu((2, 32), (64, 224))),
    ),
    "vit_small": Workload(
        partial(from_timm, "vit_small_patch16_224", {"depth": 2, "embed_dim": 48, "img_size": 32}),
        images(*only_on_gpu((2, 32), (64, 224))),
    ),
    "unet": WORKLOADS["unet"],
    "minilm": Workload(partial(text_classifier, "MiniLM-L6"), only_on_gpu((4, 8), (32, 32)), labelled_texts),
    "bert": Workload(partial(text_classifier, "BERT-base"), only_on_gpu((4, 8), (32, 128)), labelled_texts, True),
    "lora_135m": Workload(partial(lora, "SmolLM2-135M"), only_on_gpu((2, 8), (8, 128)), text_blocks, True),
    "lora_1b": Workload(partial(lora, "Llama-3.2-1B"), only_on_gpu((2, 8), (4, 512)), text_blocks, True),
}
_ALL = WORKLOADS | GPU_WORKLOADS


def shape(name, size):
    return _ALL[name].shapes[SIZES.index(size)]


def label(name, size):
    return f"{name}, {'×'.join(map(str, shape(name, size)))}"


def workload(name, size, device="cpu", n_batches=4):
    """A model, on the CPU unless it is large, and a few batches on `device`. They are the same in every process."""
    torch.manual_seed(0)
    with torch.device(device) if _ALL[name].is_large else nullcontext():
        model = _ALL[name].build(size)
    return model, [_on(device, _ALL[name].batch(*shape(name, size))) for _ in range(n_batches)]


def _on(device, batch):
    if isinstance(batch, dict):
        return {key: t.to(device) for key, t in batch.items()}
    return tuple(t.to(device) for t in batch)
