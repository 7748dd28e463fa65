"""A user's own torch DataLoader, and sharding."""

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from learnkit.data import DataLoaders, Loader, Normalize

DATA = TensorDataset(torch.arange(100.0)[:, None], torch.arange(100))
EVERY = list(range(100))


def ids(batches):
    return [batch[-1].tolist() for batch in batches]


def flat(batches):
    return [i for batch in ids(batches) for i in batch]


class Shuffled:
    def __init__(self, items, replacement=False):
        self.items, self.replacement = torch.tensor(items), replacement

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        n = len(self)
        return iter(self.items[torch.randint(n, (n,)) if self.replacement else torch.randperm(n)].tolist())


class Buckets:
    def __len__(self):
        return 10

    def __iter__(self):
        return (list(range(start, 100, 10)) for start in torch.randperm(10).tolist())


def test_a_torch_loader_is_read_as_a_hand_written_loop_reads_it():
    def run(wrap):
        torch.manual_seed(0)
        dl = wrap(DataLoader(DATA, 32, shuffle=True))
        return ids(dl), ids(dl), torch.rand(()).item()

    assert run(lambda dl: DataLoaders(dl, normalize=Normalize(0, 1)).train) == run(lambda dl: dl)


@pytest.mark.parametrize(
    ("options", "items"),
    [
        ({"batch_size": 8, "sampler": SubsetRandomSampler([50, 7, 9])}, [7, 9, 50]),
        ({"batch_size": 8, "sampler": [50, 7, 9]}, [50, 7, 9]),
        ({"batch_size": 8, "sampler": Shuffled([50, 7, 9])}, [7, 9, 50]),
        ({"batch_size": 8, "sampler": Shuffled(EVERY, replacement=True)}, EVERY),
        ({"batch_size": 8, "sampler": WeightedRandomSampler(torch.ones(100), 20)}, EVERY),
        ({"batch_size": 8, "sampler": DistributedSampler(DATA, 3, 1)}, EVERY),
        ({"batch_sampler": Buckets()}, EVERY),
        ({"batch_size": None, "sampler": BatchSampler(RandomSampler(DATA), 8, drop_last=True)}, EVERY),
        ({"batch_size": 8, "shuffle": True, "num_workers": 1, "persistent_workers": True}, EVERY),
    ],
)
def test_ordered_with_any_sampler(options, items):
    plain = DataLoader(DATA, **options)
    dl, n_batches = Loader(plain), len(ids(plain))
    assert flat(dl.ordered()) == items
    assert dl.n_items == len(items)
    assert dl.first(2)[1].tolist() == items[:2]
    assert dl.take([2, 0])[1].tolist() == [items[2], items[0]]
    assert len(ids(plain)) == n_batches


def test_ordered_keeps_the_collation_and_the_subclass():
    class Doubling(DataLoader):
        def __iter__(self):
            return ((x, 2 * y) for x, y in super().__iter__())

    dl = Loader(Doubling(range(5), 2, shuffle=True, collate_fn=lambda items: (torch.tensor(items),) * 2))
    assert flat(dl.ordered()) == [0, 2, 4, 6, 8]


def test_a_loaders_own_generator_is_listed_and_not_disturbed():
    generator = torch.Generator().manual_seed(3)
    dl = Loader(DataLoader(DATA, 8, shuffle=True, generator=generator))
    state = generator.get_state()
    dl.first(2), dl.take([1]), list(dl.ordered())
    assert dl.generators() == [generator]
    assert torch.equal(generator.get_state(), state)


SHUFFLED = {
    "arrays": lambda n, bs: DataLoaders.from_arrays(*DATA[:n], valid_pct=0, bs=bs).train,
    "dataset": lambda n, bs: Loader.from_dataset([DATA[i] for i in range(n)], bs, training=True),
    "torch": lambda n, bs: Loader(DataLoader(TensorDataset(*DATA[:n]), bs, shuffle=True)),
    "generator": lambda n, bs: Loader(
        DataLoader(TensorDataset(*DATA[:n]), bs, shuffle=True, generator=torch.Generator().manual_seed(5))
    ),
}


@pytest.mark.parametrize("make", SHUFFLED.values(), ids=SHUFFLED)
def test_two_ranks_see_what_one_process_sees_at_twice_the_batch(make):
    alone = make(100, 32)
    torch.manual_seed(1)
    expected = [[sorted(batch) for batch in ids(alone.exact())] for _ in range(2)]
    shards = [make(100, 16).shard(rank, 2, training=True) for rank in range(2)]
    torch.manual_seed(1)
    for epoch in expected:
        seed = shards[0].draw_seed()
        a, b = (ids(shard.exact(seed=seed)) for shard in shards)
        assert [sorted(left + right) for left, right in zip(a, b, strict=True)] == epoch


@pytest.mark.parametrize("make", SHUFFLED.values(), ids=SHUFFLED)
@pytest.mark.parametrize("world", [2, 3])
def test_ranks_get_equally_many_batches_and_no_row_twice(make, world):
    for n in range(2 * world, 30):
        shards = [make(n, 4).shard(rank, world, training=True) for rank in range(world)]
        epochs = [ids(shard.exact(seed=n)) for shard in shards]
        assert {len(epoch) for epoch in epochs} == {len(shard) for shard in shards} == {len(epochs[0])}
        rows = [i for epoch in epochs for batch in epoch for i in batch]
        assert n - 2 * world < len(rows) == len(set(rows))
        assert min(len(batch) for epoch in epochs for batch in epoch) >= 2


def test_a_distributed_sampler_is_not_sharded_again_and_reshuffles():
    shards = [Loader(DataLoader(DATA, 10, sampler=DistributedSampler(DATA, 2, r))).shard(r, 2, True) for r in range(2)]
    assert sorted(flat(shards[0].exact(seed=1)) + flat(shards[1].exact(seed=1))) == EVERY
    assert flat(shards[0].exact(seed=1)) != flat(shards[0].exact(seed=2))


@pytest.mark.parametrize("batches", [DataLoader(DATA, batch_sampler=Buckets()), list(DataLoader(DATA, 10))])
def test_ready_made_batches_are_dealt_out_whole(batches):
    epochs = [flat(Loader(batches).shard(rank, 3, training=True).exact(seed=1)) for rank in range(3)]
    assert [len(rows) for rows in epochs] == [30] * 3
    assert len({i for rows in epochs for i in rows}) == 90


def test_what_cannot_be_sharded_says_so():
    class Stream:
        def __iter__(self):
            yield DATA[:2]

    for dl in (Loader(Stream()), SHUFFLED["arrays"](1, 4), SHUFFLED["torch"](1, 4)):
        with pytest.raises(ValueError, match="cannot be sharded across 2 processes"):
            dl.shard(0, 2, training=True)


def pad(items):
    xs, ys = zip(*items, strict=True)
    return torch.nn.utils.rnn.pad_sequence(xs, batch_first=True), torch.tensor(ys)


def test_a_test_set_is_collated_like_the_validation_set():
    data = Subset([(torch.ones(n), n) for n in (1, 3)], [0, 1])
    dls = DataLoaders(DataLoader(data, 2, collate_fn=pad))
    assert [t.tolist() for t in next(iter(dls.test_dl(data)))] == [[[1, 0, 0], [1, 1, 1]]]
    assert ids(dls.test_dl(data, with_labels=True)) == [[1, 3]]
    assert dls.item_batch(torch.ones(5))[0].shape == (1, 5)


def test_a_collation_that_preprocesses_is_not_silently_left_out():
    dls = DataLoaders.from_dsets([(torch.ones(2), 0)], collate_fn=lambda items: (pad(items)[0] / 255, pad(items)[1]))
    with pytest.raises(ValueError, match="preprocess="):
        dls.item_batch(torch.ones(2))


def test_a_transform_on_a_test_loader_stays_there():
    dls = DataLoaders.from_dsets(DATA, DATA)
    for dl in (dls.test_dl(DATA), dls.valid.ordered()):
        dl.add_tfm(lambda batch: 1 / 0)
    assert flat(dls.valid) == EVERY
