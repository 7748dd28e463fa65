"""Arrays and tables are copied to the GPU once, and give way to whatever needs the memory."""

import copy
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from learnkit import Category, DataLoaders, Learner
from learnkit._utils.host_copies import host_copy
from learnkit._utils.memory import release_caches
from learnkit.tabular import TabularDataLoaders
from tests.data.gpu_counts import counting, free_memory
from tests.helpers import assert_same_bits, at, blobs, mlp

pytestmark = pytest.mark.cuda
ROWS, COLUMNS = 96, 256
SIZE = ROWS * (4 * COLUMNS + 8)


@pytest.fixture(autouse=True)
def _no_other_data():
    release_caches()


def arrays(device="cuda", **options):
    return DataLoaders.from_arrays(*blobs(ROWS, COLUMNS), 0, 8, target=Category(list("abc")), device=device, **options)


def table(device="cuda"):
    x, y = blobs(ROWS)
    df = pd.DataFrame(x.numpy()).add_prefix("x").assign(town=list("abc") * (ROWS // 3), label=y.numpy())
    dls = TabularDataLoaders.from_df(df, bs=8, valid_pct=0)
    return dls.view(SimpleNamespace(device=torch.device(device), dtype=torch.float32))


def epoch(dl, **options):
    return [[part.cpu() for part in batch] for batch in dl.exact(seed=1, **options)]


@pytest.mark.parametrize("make", [arrays, table])
def test_a_later_epoch_sends_only_its_order_and_takes_one_kernel_for_each_part(make):
    dl = make().train
    with counting() as first:
        (parts,) = {len(batch) for batch in dl.exact()}
    with counting() as second:
        batches = list(dl.exact())
    assert first["h2d"] == sum(t.nbytes for t in dl.dataset.tensors) + 8 * ROWS and not first["blocking_h2d"]
    assert (second["h2d"], second["reads"], second["blocking_h2d"]) == (8 * ROWS, 0, 0)
    assert second["ops"] == 1 + parts * len(dl)
    for batch in batches:
        assert_same_bits(host_copy(batch[-1]), batch[-1])


@pytest.mark.parametrize("options", [{}, {"weights": "balanced"}, {"drop_last": True, "shuffle": False}])
@pytest.mark.parametrize(
    "view",
    [
        lambda dl: dl,
        lambda dl: dl.ordered(),
        lambda dl: dl.shard(1, 2, True),
        lambda dl: dl.shard(1, 2, False),
        lambda dl: dl.with_bs(7),
        lambda dl: dl.select(torch.tensor([5, 3, 90] * 6)),
        copy.deepcopy,
    ],
)
def test_the_batches_are_those_of_the_cpu(view, options):
    on_gpu, on_cpu = (view(arrays(device, **options).train) for device in ("cuda", "cpu"))
    for skip in (0, 2):
        assert_same_bits(epoch(on_gpu, skip=skip), epoch(on_cpu, skip=skip))


def test_an_edit_is_seen_at_the_next_batch_and_a_transform_cannot_reach_the_data():
    dl = arrays(shuffle=False).train.add_tfm(lambda batch: (batch[0].add_(1), batch[1]))
    x, batches = dl.dataset.tensors[0], dl.exact()
    assert_same_bits(next(batches)[0], x[:8] + 1)
    x[8:] = 5
    assert (next(batches)[0] == 6).all()
    for _ in range(2):
        assert_same_bits(torch.cat([batch[0] for batch in dl]), x + 1)


def test_a_users_own_tensors_may_be_edited_through_numpy():
    x, y = blobs()
    dl = DataLoaders.from_dsets(TensorDataset(x, y), device="cuda").train
    list(dl)
    x.numpy()[:] = 3
    assert (next(iter(dl))[0] == 3).all()


@pytest.mark.parametrize("columns", [COLUMNS, 2**16], ids=["small", "checked in threads"])
def test_an_edit_that_torch_does_not_count_is_seen_at_the_next_epoch(columns):
    dl = DataLoaders.from_arrays(*blobs(ROWS, columns), 0, ROWS, shuffle=False, device="cuda").train
    x, y = dl.dataset.tensors
    edits = [lambda: x.numpy()[-1, -1:].fill(3), lambda: x.data[:, 1].neg_(), lambda: y.numpy()[::-1].sort()]
    epoch(dl)
    for edit in edits:
        edit()
        assert_same_bits(epoch(dl), [[x, y]])
    with counting() as counts:
        epoch(dl)
    assert counts["h2d"] == 8 * ROWS


def test_a_bad_label_is_named_without_a_read():
    dls = arrays()
    dls.train.dataset.tensors[1][40] = 3
    with counting() as counts, pytest.raises(ValueError, match=r"label 3 .* only 3 classes"):
        list(dls.train.exact())
    assert counts["h2d"] >= SIZE and not counts["reads"]


def test_loaders_together_keep_to_their_share_of_the_free_memory():
    one, two = arrays(), arrays()
    with free_memory(6 * SIZE), counting() as counts:
        assert_same_bits(epoch(one.train), epoch(two.train))
    assert counts["now"] == SIZE
    with counting() as counts:
        one.gpu_share = 0
        epoch(one.train)
    assert counts["now"] == -SIZE
    with pytest.raises(ValueError, match="gpu_share"):
        one.gpu_share = 25


def test_the_data_gives_way_to_a_transform_and_does_not_come_back_to_fail_again():
    tries = []

    def hungry(batch):
        tries.append(batch[0].add_(1))
        tries[-1] = torch.empty(int(4.5 * SIZE), dtype=torch.uint8, device=batch[0].device).numel()
        return batch

    dl, expected = arrays().train.add_tfm(hungry), epoch(arrays("cpu").train.add_tfm(hungry))
    tries.clear()
    with free_memory(5 * SIZE):
        for _ in range(2):
            assert_same_bits(epoch(dl), expected)
    assert len(tries) == 2 * len(dl) + 1
    with free_memory(SIZE), pytest.raises(torch.OutOfMemoryError):
        epoch(dl)


def test_a_step_that_cannot_be_retried_leaves_the_data_a_tenth_of_its_share():
    learn = Learner(arrays(), mlp(COLUMNS), step=lambda run: run.update(run.compute_loss(run.forward())), device="cuda")
    learn.new_loop()
    for free, kept in ((30 * SIZE, 0), (50 * SIZE, SIZE)):
        with free_memory(free), counting() as counts:
            epoch(learn.dls.train)
        assert counts["now"] == kept


def kept_by_an_epoch(dls):
    with counting() as counts:
        epoch(dls.train)
    return counts["now"]


def test_setting_the_share_frees_at_once_what_a_dropped_learner_left():
    dls = arrays()
    assert kept_by_an_epoch(Learner(dls, mlp(COLUMNS)).dls) == SIZE
    with counting() as counts:
        dls.gpu_share = 1e-9
    assert counts["now"] == -SIZE and kept_by_an_epoch(dls) == 0


def test_a_learner_with_a_lower_share_or_on_the_cpu_frees_what_another_kept():
    dls = arrays()
    learn = Learner(dls, mlp(COLUMNS))
    learn.dls.gpu_share = 1e-9
    for other in (learn, Learner(dls, mlp(COLUMNS), device="cpu")):
        assert (kept_by_an_epoch(dls), kept_by_an_epoch(other.dls)) == (SIZE, -SIZE)


@pytest.mark.parametrize("restart", [lambda dls: setattr(dls, "gpu_share", 0.25), lambda dls: Learner(dls, mlp())])
def test_setting_the_share_or_making_a_learner_undoes_the_halving(restart):
    dls = arrays()
    with free_memory(6 * SIZE):
        assert kept_by_an_epoch(dls) == SIZE and release_caches() and kept_by_an_epoch(dls) == 0
        restart(dls)
        assert kept_by_an_epoch(dls) == SIZE


def test_memory_that_torch_has_reserved_but_does_not_use_counts_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: torch.cuda.memory_allocated() + 5 * SIZE)
    dls = arrays()
    with free_memory(2 * SIZE):
        assert kept_by_an_epoch(dls) == SIZE


def test_the_data_gives_way_to_a_new_learners_model():
    dls = arrays()
    assert kept_by_an_epoch(dls) == SIZE
    with free_memory(SIZE // 2):
        learn = Learner(arrays(), torch.nn.Linear(COLUMNS, ROWS))
    assert learn.model.weight.is_cuda and not release_caches()


def test_a_callback_that_runs_out_frees_the_data_and_is_told_how_to_keep_it_off():
    learn = Learner(arrays(), mlp(COLUMNS))
    hungry = at(after_epoch=lambda run: torch.empty(100 * SIZE, dtype=torch.uint8, device="cuda"))
    with free_memory(50 * SIZE), pytest.raises(torch.OutOfMemoryError, match=r"released.*gpu_share = 0"):
        learn.fit(1, cbs=hungry)
    assert not release_caches()


def test_the_memory_is_freed_with_the_loaders():
    with counting() as counts:
        epoch(arrays().train)
    assert counts["now"] == 0 and counts["h2d"] >= SIZE
