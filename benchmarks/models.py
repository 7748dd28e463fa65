"""The models that are measured, and their batches. Nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from llama import Llama
from torch import nn

CLASSES, TOKENS = 10, 1000
SIZES = ("tiny", "small", "cpu", "gpu")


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


class Workload(NamedTuple):
    build: Callable[[str], nn.Module]
    shapes: tuple[tuple[int, ...], ...]  # Of x, for each of SIZES.
    tokens: bool = False
    targets: Callable[..., tuple[int, ...]] = lambda rows, *rest: (rows,)  # The shape of y, from that of x.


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
    "resnet18": Workload(partial(from_torchvision, "resnet18"), images((4, 64), (8, 64), (16, 128), (128, 224))),
    "resnet50": Workload(partial(from_torchvision, "resnet50"), images((4, 64), (8, 64), (8, 128), (64, 224))),
    "unet": Workload(
        unet,
        ((2, 3, 64, 64), (4, 3, 64, 64), (8, 3, 96, 128), (32, 3, 352, 480)),
        targets=lambda rows, channels, *pixels: (rows, *pixels),
    ),
    "transformer": Workload(
        lambda size: Transformer(*{"tiny": (64, 1), "gpu": (512, 6)}.get(size, (256, 2))),
        ((8, 16), (8, 64), (16, 128), (64, 512)),
        tokens=True,
    ),
    "lora_llama": Workload(
        lambda size: Llama(*{"tiny": (64, 1, TOKENS), "gpu": (1024, 12, 32000)}.get(size, (256, 4, TOKENS))),
        ((2, 16), (4, 64), (4, 128), (8, 512)),
        tokens=True,
        targets=lambda rows, length: (rows * length,),
    ),
    "thin_resnet50": Workload(thin_resnet50, images((2, 8)) * 4),
    "thin_bert": Workload(ThinBert, ((2, 4),) * 4, tokens=True),
    "lstm": Workload(lambda size: LSTM(), ((4, 4, 128), (16, 32, 128), (32, 64, 128), (256, 128, 128))),
}


def shape(name, size):
    return WORKLOADS[name].shapes[SIZES.index(size)]


def label(name, size):
    return f"{name}, {'×'.join(map(str, shape(name, size)))}"


def workload(name, size, device="cpu", n_batches=4):
    """A model on the CPU and a few batches on `device`, the same in every process."""
    torch.manual_seed(0)
    model, dims, batches = WORKLOADS[name].build(size), shape(name, size), []
    for _ in range(n_batches):
        x = torch.randint(TOKENS, dims) if WORKLOADS[name].tokens else torch.randn(dims)
        y = torch.randint(CLASSES, WORKLOADS[name].targets(*dims))
        batches.append((x.to(device), y.to(device)))
    return model, batches
