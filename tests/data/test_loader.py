"""What every Loader promises, whatever it wraps."""

import copy
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from learnkit.data import Category, DataLoaders, Loader, Normalize, to_half

N = 100
X, Y = torch.arange(N * 2.0).view(N, 2), torch.arange(N)


class Noisy:
    """Draws from all three generators, and counts its reads."""

    def __init__(self, n=N):
        self.n, self.reads = n, 0

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        self.reads += 1
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()]).float(), i


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Unsized:
    def __iter__(self):
        return zip(X.split(32), Y.split(32), strict=True)


MAKERS = {
    "arrays": lambda: DataLoaders.from_arrays(X, Y, valid_pct=0, bs=32),
    "dataset": lambda: DataLoaders.from_dsets(list(zip(X, Y, strict=True)), bs=32),
    "torch": lambda: DataLoaders(DataLoader(TensorDataset(X, Y), 32, shuffle=True, drop_last=True)),
    "stream": lambda: DataLoaders(DataLoader(Stream(), 32, drop_last=True)),
    "list": lambda: DataLoaders(list(Unsized())),
    "unsized": lambda: DataLoaders(Unsized()),
}


@pytest.fixture(params=MAKERS)
def dls(request):
    return MAKERS[request.param]()


def ids(batches):
    return [batch[-1].tolist() for batch in batches]


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def test_ordered_gives_every_item_once_in_order(dls):
    assert ids(dls.train.ordered().exact()) == [part.tolist() for part in Y.split(32)]


def test_first_and_take_pick_items_and_leave_the_random_state(dls):
    dls.train.add_tfm(lambda b: (b[0] + 0 * torch.rand(()), b[1]))
    before = random_state()
    assert dls.train.first(4)[1].tolist() == [0, 1, 2, 3]
    assert len(dls.train.first(1000)[1]) == 32
    assert torch.equal(dls.train.take([99, 3, 40, 3])[0], X[[99, 3, 40, 3]])
    assert random_state() == before
    with pytest.raises(IndexError, match="no item 100"):
        dls.train.take([100])


def test_skipping_gives_the_rest_of_the_same_epoch(dls):
    torch.manual_seed(1)
    whole = ids(dls.train.exact())
    torch.manual_seed(1)
    rest = dls.train.exact(skip=2)
    torch.manual_seed(2)
    assert ids(rest) == whole[2:]
    assert dls.train.n_batches in (None, len(whole))


@pytest.mark.parametrize("world", [2, 3, 5])
def test_evaluation_shards_deal_out_the_ordered_batches(dls, world):
    whole = ids(dls.train.ordered().exact())
    for rank in range(world):
        shard = dls.train.shard(rank, world, training=False)
        assert ids(shard.exact()) == ids(shard.ordered().exact()) == whole[rank::world]
        assert shard.n_batches in (None, len(whole[rank::world]))


def test_a_view_follows_its_owner_and_shares_transforms(dls, device):
    owner = SimpleNamespace(device=device, dtype=torch.float32)
    view = dls.view(owner)
    early = view.test_dl(X)
    owner.dtype = torch.float16
    dls.train.add_tfm(negate)
    x, y = view.one_batch()
    assert (x.dtype, y.dtype, x.device.type) == (torch.float16, torch.int64, device.type)
    assert torch.equal(x[:, 0].float(), -2.0 * y)
    assert next(iter(early))[0].dtype == torch.float16
    assert next(view.train.exact())[0].dtype == dls.one_batch()[0].dtype == torch.float32
    view.train.remove_tfm(negate)
    assert dls.one_batch()[0].min() >= 0


def negate(batch):
    return -batch[0], *batch[1:]


def test_loaders_survive_copying_and_pickling(dls):
    for twin in (copy.deepcopy(dls), pickle.loads(pickle.dumps(dls))):
        assert ids(twin.train.ordered()) == ids(dls.train.ordered())


def test_to_half_by_hand_rounds_only_what_the_user_iterates():
    dl = Loader([(torch.tensor([2049.0]), torch.tensor([70000.0]), torch.tensor([True]), torch.tensor([3]))])
    dl.add_tfm(to_half)
    assert [(t.item(), t.dtype) for t in next(iter(dl))] == [
        (2048, torch.float16),
        (70000, torch.float32),
        (True, torch.bool),
        (3, torch.int64),
    ]
    assert next(dl.exact())[0].item() == 2049
    assert to_half(torch.eye(2).to_sparse()).dtype == to_half(torch.tensor([-torch.inf])).dtype == torch.float16


@pytest.mark.parametrize("workers", [1, 2, "auto"])
def test_augmentation_is_the_same_for_any_number_of_workers(workers):
    def epoch(count, skip=0):
        dl = Loader.from_dataset(
            Noisy(), 8, training=True, num_workers=count, augment=lambda b: (b[0] + torch.rand(()), b[1])
        )
        torch.manual_seed(0)
        batches = dl.exact(skip)
        before = random_state()
        values = torch.cat([x for x, _ in batches])
        assert random_state() == before
        return values

    alone = epoch(0)
    assert torch.equal(epoch(workers), alone)
    assert torch.equal(epoch(workers, skip=3), alone[24:])
    assert len(alone.unique()) > 0.99 * alone.numel()


def test_skipped_batches_are_not_read_and_epochs_differ():
    data = Noisy()
    dl = Loader.from_dataset(data, 10, training=True)
    assert ids(dl.exact(skip=9)) != ids(dl.exact(skip=9))
    assert data.reads == 20


def test_augmentation_is_on_only_in_training_and_on_request():
    plain, flipped = [(1.0, i) for i in range(4)], [(2.0, i) for i in range(4)]
    for training in (True, False):
        dl = Loader.from_dataset(plain, 4, training=training, augmented=flipped, augment=negate)
        assert next(dl.exact())[0].tolist() == [-2.0 if training else 1.0] * 4
        assert next(dl.ordered().exact())[0].tolist() == dl.first(4)[0].tolist() == [1.0] * 4
        assert [t.tolist() for t in next(dl.augmented().exact())] == [[-2.0] * 4, [0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("n", "bs", "sizes"), [(9, 4, [4, 4]), (10, 4, [4, 4, 2]), (1, 4, [1]), (3, 4, [3]), (3, 1, [1, 1, 1]), (3, 2, [2])]
)
def test_training_never_ends_on_one_row(n, bs, sizes):
    dl = DataLoaders.from_arrays(X[:n], Y[:n], valid_pct=0, bs=bs).train
    assert [len(y) for _, y in dl] == sizes
    assert (len(dl), dl.n_items) == (len(sizes), n)


def test_work_in_place_does_not_reach_the_data():
    x = X.clone()
    dls = DataLoaders.from_dsets(TensorDataset(x, Y), TensorDataset(x, Y))
    for batch in (*dls.valid, dls.valid.first(3), dls.item_batch(x[0]), *dls.test_dl(x)):
        batch[0].zero_()
    assert torch.equal(x, X)


def test_a_look_at_a_stream_loses_nothing():
    class Once:
        stream = iter(Unsized())

        def __iter__(self):
            return self.stream

    dl = Loader(Once())
    assert dl.first(2)[1].tolist() == dl.first(2)[1].tolist() == [0, 1]
    assert len(ids(dl.exact())) == 4


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ((b for b in ()), "only once"),
        (TensorDataset(X, Y), "from_dsets"),
        (X, "from_arrays"),
        ("folder", "not a str"),
        ([], "training loader is empty"),
        (DataLoader(TensorDataset(X, Y), 128, drop_last=True), "drop_last"),
    ],
)
def test_what_is_no_loader_is_refused(train, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoaders(train)


def test_mappings_keep_their_keys_and_their_target():
    data = [{"ids": torch.tensor([i]), "x": torch.tensor([3.0]), "labels": 5.0} for i in range(4)]
    dls = DataLoaders.from_dsets(data, normalize=Normalize(1, 2))
    batch = dls.train.first(1)
    assert {key: t.item() for key, t in batch.items()} == {"ids": 0, "x": 1.0, "labels": 5.0}
    assert list(dls.item_batch(data[0])) == list(next(iter(dls.test_dl(data)))) == ["ids", "x"]
    assert dls.train.labelled and not dls.test_dl(data).labelled


def test_names_in_a_dataset_become_indices():
    data = [(X[0], "dog"), (X[1], "cat")]
    assert DataLoaders.from_dsets(data, vocab=["cat", "dog"]).train.first(2)[1].tolist() == [1, 0]
    with pytest.raises(ValueError, match="'dog' is not in the vocabulary"):
        DataLoaders.from_dsets(data, vocab=["cat"]).one_batch()


def test_a_bad_label_is_caught_before_it_reaches_an_accelerator():
    batches = [(X[:3], torch.tensor([0, 255, 7]))]
    dls = DataLoaders(batches, target=Category(["a", "b"], ignore_index=255), device="meta")
    with pytest.raises(ValueError, match=r"label 7 in row 2 .* only 2 classes .*ignore_index=7"):
        dls.one_batch()
    batches[0][1][2] = 1
    assert all(t.is_meta for t in dls.one_batch())


def test_check_labels_names_the_item_of_an_array():
    dl = DataLoaders.from_arrays(X, Y, valid_pct=0).train
    dl.check_labels(torch.tensor([0, -100, 98]), 99, -100)
    with pytest.raises(ValueError, match="label 99 in item 99"):
        dl.check_labels(torch.tensor([99]), 99, -100)
