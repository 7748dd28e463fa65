"""Every method of the Learner over every kind of data."""

import io
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from learnkit import Category, ClassificationInterpretation, DataLoaders, Learner, Normalize, accuracy, to_half

X = torch.randn(100, 4, generator=torch.Generator().manual_seed(0)) * 10 + 50
Y = X[:, :3].argmax(1)
PAIRS = list(zip(X, Y, strict=True))
OPTIONS = {"normalize": Normalize(50, 10), "vocab": ["a", "b", "c"]}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


MAKERS = {
    "arrays": lambda: DataLoaders.from_arrays(X.double().numpy(), np.array(list("abc"))[Y], bs=32, **OPTIONS),
    "dataset": lambda: DataLoaders.from_dsets(PAIRS, PAIRS, bs=32, **OPTIONS),
    "dicts": lambda: DataLoaders.from_dsets(*[[{"input": x, "label": y} for x, y in PAIRS]] * 2, bs=32, **OPTIONS),
    "torch": lambda: DataLoaders(DataLoader(PAIRS, 32, shuffle=True), DataLoader(PAIRS, 32), **OPTIONS),
    "stream": lambda: DataLoaders(DataLoader(Stream(), 32), DataLoader(Stream(), 32), **OPTIONS),
    "list": lambda: DataLoaders(list(DataLoader(PAIRS, 32)), list(DataLoader(PAIRS, 32)), **OPTIONS),
}


@pytest.mark.parametrize("switch", ["to_fp32", "to_fp16"])
@pytest.mark.parametrize("kind", MAKERS)
def test_every_method(kind, switch, device):
    learn = Learner(MAKERS[kind](), nn.Linear(4, 3), metrics=accuracy, device=device)
    items = [{"input": x} for x in X] if kind == "dicts" else X
    test = learn.dls.test_dl(items)
    getattr(learn, switch)()
    learn.fit(3, 0.1)
    learn.fit_one_cycle(lr_max=0.1, **{"steps": 12} if kind == "stream" else {"n_epoch": 3})
    preds, y = learn.get_preds()
    assert learn.validate()["accuracy"] == pytest.approx((preds.argmax(1) == y).double().mean().item())
    assert learn.validate()["accuracy"] >= 0.8
    matrix = ClassificationInterpretation.from_learner(learn).confusion_matrix()
    assert matrix.trace() == (preds.argmax(1) == y).sum()

    weight, bias = (p.detach().cpu().float() for p in learn.model.parameters())
    expected = F.linear((X - 50) / 10, weight, bias).softmax(1)
    found, nothing = learn.get_preds(test)
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)
    name, index, probs = learn.predict(items[7])
    assert (name, nothing) == ("abc"[index], None)
    torch.testing.assert_close(probs, expected[7], atol=5e-3, rtol=0)
    for fig in (learn.show_results(3), learn.show_results(3, dl=test), learn.dls.show_batch(3)):
        fig.savefig(io.BytesIO(), dpi=20)


@pytest.mark.parametrize(
    "wrap", [lambda d: DataLoaders.from_dsets(d, d), lambda d: DataLoaders(*[DataLoader(d, 3)] * 2)]
)
def test_regression_targets_are_never_rounded(wrap):
    y, seen = torch.tensor([2049, 1000.3, 70000]), []

    def spy(pred, target):
        seen.extend(target.flatten().tolist())
        return (pred - target).abs().mean()

    learn = Learner(wrap(TensorDataset(torch.randn(3, 2), y)), nn.Linear(2, 1), spy, metrics=spy).to_fp16()
    learn.dls.valid.add_tfm(to_half)
    learn.fit(1)
    assert len(seen) >= 9 and set(seen) == set(y.tolist())
    assert torch.equal(learn.get_preds()[1], y)


def test_get_preds_on_a_shuffled_loader_that_drops_its_last_batch():
    shuffled = DataLoader(TensorDataset(X, torch.arange(100.0)), 32, shuffle=True, drop_last=True)
    learn = Learner(DataLoaders(shuffled), nn.Linear(4, 1), nn.MSELoss(), device="cpu")
    for dl in (shuffled, learn.dls.train):
        preds, y = learn.get_preds(dl)
        assert y.tolist() == list(range(100))
        torch.testing.assert_close(preds, learn.model(X))


@pytest.mark.parametrize(
    "wrap", [lambda d: DataLoaders.from_dsets(d, d, 8), lambda d: DataLoaders(*[DataLoader(d, 8)] * 2)]
)
@pytest.mark.parametrize("independent", [False, True])
def test_show_results_reads_one_batch_or_only_the_independent_rows_that_it_shows(wrap, independent):
    reads, rows = [], []

    class Lazy:
        def __len__(self):
            return 2000

        def __getitem__(self, i):
            reads.append(i)
            return X[i % 100], Y[i % 100]

    learn = Learner(wrap(Lazy()), nn.Linear(4, 3), independent_rows=independent)
    learn.model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    assert learn.target == Category()
    reads.clear()
    assert len(learn.show_results(max_n=4).axes[0].texts) == 6 * (4 + 1)
    assert rows == [4 if independent else 8] and len(set(reads)) == rows[0]


def test_a_label_outside_the_vocabulary_is_named_and_leaves_the_learner_usable(device):
    y = Y.clone()
    y[5] = 255
    data = TensorDataset(X, y)
    dls = DataLoaders.from_dsets(data, data, target=Category(list("abc")))
    learn = Learner(dls, nn.Linear(4, 3), device=device)
    with pytest.raises(ValueError, match=r"label 255 .* ignore_index=255"):
        learn.fit(1)
    learn.loss_func = nn.CrossEntropyLoss(ignore_index=255)
    learn.fit(1)
    assert np.isfinite(learn.validate()["valid_loss"])


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[1][0]


@pytest.mark.parametrize("join", [pad_sequence, partial(pack_sequence, enforce_sorted=False)])
def test_time_first_and_packed_batches_are_never_cut_along_time(join):
    def collate(items):
        return join([x for x, _ in items]), torch.tensor([y for _, y in items])

    data = [(torch.randn(12, 4), i % 2) for i in range(10)]
    plain = DataLoader(data, 5, collate_fn=collate)
    for dl in (plain, list(plain)):
        learn = Learner(DataLoaders(dl, dl), Recurrent(4, 2))
        shown = " ".join(text.get_text() for text in learn.show_results(2).axes[0].texts)
        assert all(f"({p:.2f})" in shown for p in learn.get_preds()[0][:2].amax(1))
        with pytest.raises(ValueError, match="does more than stack"):
            learn.predict(data[0][0])


def test_lists_of_numbers_in_a_dataset_become_rows():
    for data in ([([1, 2, 3], 0)] * 2, [{"ids": [1, 2, 3], "label": 0}] * 2):
        batch = DataLoaders.from_dsets(data).one_batch()
        assert batch["ids" if isinstance(batch, dict) else 0].tolist() == [[1, 2, 3]] * 2
