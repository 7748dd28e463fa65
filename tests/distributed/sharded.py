"""A small transformer that needs a pin, sharded and in one process."""

import torch
from torch import nn

from learnkit import DataLoaders, Learner, RocAuc, accuracy
from learnkit._utils import shards
from tests.distributed.shared import SGD
from tests.helpers import switch


class Block(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(16, 2, 31, 0.0, batch_first=True, norm_first=True)


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        return x + self.norm(self.up(x) * 1e6)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 3)
        self.blocks = nn.ModuleList([Block(), Overflowing(), Block()])

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


def learner(precision="fp16", bs=6, prepare=lambda model: model, rows=72, **options):
    """With these training `rows`, and 13 for validation: three batches, the last of one row."""
    torch.manual_seed(0)
    ids = torch.randint(11, (rows + 13, 5))
    dls = DataLoaders.from_arrays(ids, ids.sum(1) % 3, valid=range(13), bs=bs, vocab=list("abc"))
    options = {"opt_func": SGD, "lr": 0.05, "metrics": [accuracy, RocAuc], **options}
    return switch(Learner(dls, prepare(Transformer()), **options), precision)


def weights(learn):
    return {name: t.cpu().clone() for name, t in shards.whole(dict(learn.model.state_dict())).items()}


def assert_matches_one_process(precision="fp16", cbs=lambda size: (), **options):
    learn = learner(precision, rows=36, **options).shard()
    alone = learner(precision, 6 * learn.world.size, rows=36)
    with alone.alone():
        torch.manual_seed(1)
        alone.fit(2, cbs=cbs(learn.world.size))
        scores, (preds, y) = alone.validate(), alone.get_preds()
    torch.manual_seed(1)
    learn.fit(2, cbs=cbs(1))
    atol = 1e-5 if precision == "fp32" else 3e-3
    torch.testing.assert_close(weights(learn), weights(alone), atol=atol, rtol=0)
    torch.testing.assert_close(learn.get_preds(), (preds, y), atol=atol, rtol=0)
    torch.testing.assert_close(learn.validate(), scores, atol=10 * atol, rtol=0)
    assert set(learn.pins) == set(alone.pins) == ({"blocks.1"} if precision == "fp16" else set())
    return learn
