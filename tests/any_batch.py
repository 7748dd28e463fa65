"""What the tests of batches with any number of targets share."""

import copy

import pytest
import torch
from matplotlib.text import Text
from torch import nn

from tests.helpers import blobs, exact_state, switch

BOTH = pytest.mark.parametrize("precision", ["fp32", "fp16"])
NAMES = ["ant", "bee", "cat"]


def two_targets(n=48):
    x, y = blobs(n)
    return x, y, x[:, 3] - x[:, 4]


class TwoHeads(nn.Module):
    def __init__(self, first=3, second=1, pack=tuple):
        super().__init__()
        self.body, self.pack = nn.Sequential(nn.Linear(8, 16), nn.Tanh()), pack
        self.heads = nn.ModuleList([nn.Linear(16, first), nn.Linear(16, second)])

    def forward(self, x):
        hidden = self.body(x)
        return self.pack([head(hidden) for head in self.heads])


class MaskAndLabel(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask, self.label = nn.Conv2d(3, 2, 3, padding=1), nn.Linear(3, 3)

    def forward(self, x):
        return self.mask(x), self.label(x.mean((2, 3)))


def scenes(n=16):
    """Images with a square, its mask, and the channel that it is in."""
    x, masks, labels = torch.rand(n, 3, 16, 16) / 4, torch.zeros(n, 16, 16, dtype=torch.int64), torch.arange(n) % 3
    for i, (top, left) in enumerate(torch.randint(8, (n, 2)).tolist()):
        x[i, labels[i], top : top + 8, left : left + 8] = masks[i, top : top + 8, left : left + 8] = 1
    return x, masks, labels


def language_model(kind):
    import transformers as hf

    bert = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    calm = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if kind == "causal":
        return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, **bert))
    if kind == "masked":
        return hf.BertForMaskedLM(hf.BertConfig(vocab_size=20, **bert, **calm))
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=20, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


def padded(rows):
    labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def close(found, truth, precision="fp32"):
    tolerance = 1e-5 if precision == "fp32" else 5e-3
    torch.testing.assert_close(found, truth, atol=tolerance, rtol=tolerance, check_device=False)


def assert_trains_as_by_hand(learn, precision, data, loss_of, lr=0.1, **options):
    """One epoch of plain SGD on `loss_of(model, batch)`. Returns the model that was trained by hand."""
    plain = copy.deepcopy(learn.model).train()
    opt = torch.optim.SGD(plain.parameters(), lr)
    for batch in data:
        loss_of(plain, batch).backward()
        opt.step()
        opt.zero_grad()
    switch(learn, precision).fit(1, lr, **options)
    close(exact_state(learn), dict(plain.state_dict()), precision)
    return plain.eval()


def texts(figure):
    return {line for text in figure.findobj(Text) for line in text.get_text().splitlines()}
