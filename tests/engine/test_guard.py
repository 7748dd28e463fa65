"""A bad label, id or probability in an ordinary step reaches no kernel, and the GPU stays usable."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from learnkit import CancelEpochException, CancelFitException, CancelTrainException, DataLoaders, Learner, accuracy
from learnkit.callbacks import Checkpoint, GradientAccumulation, MixUp
from tests.helpers import (
    ReadsPadding,
    assert_same_bits,
    at,
    batches,
    blobs,
    exact_state,
    mlp,
    padded_texts,
    relative,
    switch,
    throw,
)
from tests.precision.hard_models import Code
from tests.test_devices import Reads

pytestmark = pytest.mark.cuda
BOTH = pytest.mark.parametrize("precision", ["fp32", "fp16"])
X, Y = blobs(64)


def assert_gpu_works():
    assert torch.ones(2, device="cuda").sum().item() == 2


def on_gpu(data):
    return [tuple(t.cuda() for t in batch) for batch in data]


def with_transform(f):
    dls = DataLoaders(batches(X, Y), batches(X, Y))
    for dl in (dls.train, dls.valid):
        dl.add_tfm(f)
    return dls


WRONG_THROUGHOUT = {
    "a torch loader": lambda: (DataLoaders(*[DataLoader(TensorDataset(X, Y + 1), 16)] * 2), mlp()),
    "a transform": lambda: (with_transform(lambda batch: (batch[0], batch[1] + 1)), mlp()),
    "a transform in place": lambda: (with_transform(lambda batch: (batch[0], batch[1].add_(1))), mlp()),
    "data on the GPU": lambda: (DataLoaders(*[on_gpu(batches(X, Y + 1))] * 2), mlp()),
    "one output too few": lambda: (DataLoaders.from_arrays(X, Y + 1, bs=16, vocab=list("abcd")), mlp()),
}
LOSSES = {
    "the default": None,
    "with weights": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])),
    "a function": lambda pred, y: -pred.log_softmax(1).gather(1, y[:, None]).mean(),
}


@BOTH
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("source", WRONG_THROUGHOUT)
def test_labels_from_1_are_named_before_the_first_step(source, loss, precision):
    learn = switch(Learner(*WRONG_THROUGHOUT[source](), LOSSES[loss], metrics=accuracy), precision)
    before = exact_state(learn)["1.weight"]
    for call in (lambda: learn.fit(1), learn.validate, lambda: learn.fit(1, cbs=[GradientAccumulation(32), MixUp()])):
        with pytest.raises(ValueError, match=r"(label|index) 3\b"):
            call()
        assert_gpu_works()
    assert_same_bits(exact_state(learn)["1.weight"], before)


def tagger():
    return nn.Sequential(nn.Embedding(10, 8), nn.Flatten(), nn.Linear(16, 3))


def scores_itself():
    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y)

    return type("ScoresItself", (nn.Module,), {"forward": forward})()


@BOTH
@pytest.mark.parametrize("where", ["host", "GPU"])
@pytest.mark.parametrize("bad", ["label", "id"])
@pytest.mark.parametrize("kind", ["plain", "model's loss", "custom step", "no audit"])
def test_one_bad_value_in_a_later_batch_is_named(kind, bad, where, precision):
    ids, y, model = torch.randint(10, (64, 2)), Y.clone(), tagger()
    (y if bad == "label" else ids)[40] = 17
    if kind == "model's loss":
        model, net = scores_itself(), model
        model.net = net
    step = (lambda run: run.update(F.cross_entropy(run.model(*run.xb), *run.yb))) if kind == "custom step" else None
    data = batches(ids, y) if where == "host" else on_gpu(batches(ids, y))
    learn, done = Learner(DataLoaders(data, data), model, step=step), []
    switch(learn, precision, **{"audit": False} if (kind, precision) == ("no audit", "fp16") else {})
    with pytest.raises(ValueError, match=f"{bad} 17"):
        learn.fit(2, cbs=at(batch_done=lambda run: done.append(run.iter)))
    assert done == ([0, 1, 2, 3] if (where, precision) == ("GPU", "fp32") else [0, 1])
    with pytest.raises(ValueError, match=f"{bad} 17"):
        learn.validate()
    assert_gpu_works()


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 0), ("fp16", 1)])
@pytest.mark.parametrize("where", ["host", "GPU"])
def test_the_guard_adds_no_read_to_a_step_and_changes_no_bit(where, precision, allowed):
    data, model = batches(torch.randint(10, (64, 2)), Y) * 3, tagger().cuda()
    plain, reads, counts = copy.deepcopy(model), Reads(device="cuda"), []
    dls = DataLoaders(data if where == "host" else on_gpu(data))
    learn = switch(Learner(dls, model, nn.CrossEntropyLoss(), torch.optim.SGD), precision)
    with reads.modes[0], reads.modes[1]:
        learn.fit(1, 0.1, cbs=at(batch_done=lambda run: counts.append(len(reads.names))))
    assert counts[-1] - counts[0] == allowed * 11
    opt = torch.optim.SGD(plain.parameters(), 0.1)
    for x, y in on_gpu(data):
        opt.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        opt.step()
    torch.testing.assert_close(exact_state(learn), plain.cpu().state_dict(), rtol=0, atol=2e-3 * allowed)


def squares(m, x):
    """Past 256, the square overflows in half, and the difference is NaN."""
    h = m.first(x) * m.gain
    return m.last((h * h - (h + 1) * (h + 1)) / m.gain).sigmoid()


@pytest.mark.parametrize("kind", ["loss_func", "custom step", "validation"])
def test_a_nan_before_bce_in_a_later_batch_is_pinned(kind):
    def trained(precision):
        torch.manual_seed(0)
        model = Code(squares, first=nn.Linear(8, 4), last=nn.Linear(4, 1))
        model.gain, data = 1.0, batches(X, (Y == 0).float()[:, None])
        step = None
        if kind == "custom step":
            step = lambda run: run.update(F.binary_cross_entropy(run.model(*run.xb), *run.yb))  # noqa: E731
        learn = switch(Learner(DataLoaders(data, data), model, nn.BCELoss(), torch.optim.SGD, step=step), precision)

        def louder(run):
            if run.iter == 2 and run.training == (kind != "validation"):
                model.gain = 1000.0

        learn.fit(1, 0.01, cbs=at(before_batch=louder))
        return learn

    half, full = trained("fp16"), trained("fp32")
    assert half.pins and not half.recorder.skipped
    assert half.recorder.history[0]["valid_loss"] == pytest.approx(full.recorder.history[0]["valid_loss"], rel=2e-2)
    assert relative(exact_state(half)["last.weight"], exact_state(full)["last.weight"]) < 1e-2


LOOKUPS = {
    "an embedding": lambda m, ids: m.table(ids),
    "F.embedding": lambda m, ids: F.embedding(ids, m.table.weight) + m.table(ids * 0),
    "indexing": lambda m, ids: m.table.weight[ids],
    "one_hot": lambda m, ids: F.one_hot(ids, 10).float() @ m.table.weight,
}


@BOTH
@pytest.mark.parametrize("row", [0, 40])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_bad_index_in_the_models_own_code_is_named(lookup, row, precision):
    ids = torch.randint(10, (64,))
    ids[row] = 17
    model = Code(lambda m, ids: LOOKUPS[lookup](m, ids + 0), table=nn.Embedding(10, 3))
    learn = switch(Learner(DataLoaders(*[batches(ids, Y)] * 2), model), precision)
    for call in (lambda: learn.fit(1), learn.get_preds):
        with pytest.raises(ValueError, match=r"(id|index|label) 17\b"):
            call()
        assert_gpu_works()


@BOTH
def test_labels_that_are_made_valid_through_data_are_not_refused(precision):
    def loss_func(pred, y):
        y.data.sub_(1)
        return F.cross_entropy(pred, y)

    model = nn.Linear(8, 3)
    expected = F.cross_entropy(model(X), Y).item()
    learn = switch(Learner(DataLoaders(*[batches(X, Y + 1)] * 2), model, loss_func), precision)
    assert learn.validate()["valid_loss"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_index_that_only_half_rounds_out_of_range_is_pinned(lookup, training):
    x = torch.full((64,), 0.55)
    x[40] = 0.9999
    model = Code(lambda m, x: LOOKUPS[lookup](m, (x * 10).long()), table=nn.Embedding(10, 3))
    half, full = (Learner(DataLoaders(*[batches(x, Y)] * 2), copy.deepcopy(model)) for _ in range(2))
    for learn in (half.to_fp16(), full) if training else ():
        learn.fit(1)
    assert relative(half.to_fp16().get_preds()[0], full.get_preds()[0]) < 2e-3
    assert half.pins and not half.recorder.skipped


@BOTH
def test_a_graph_is_shown_whole_and_one_row_of_it_is_refused(precision):
    model = Code(lambda m, x: m.head(x + x[m.neighbour]), head=nn.Linear(8, 3))
    model.register_buffer("neighbour", torch.randperm(32))
    dls = DataLoaders.from_arrays(X, Y, bs=32, valid_pct=0.5)
    learn = switch(Learner(dls, model), precision)
    assert learn.show_results().axes
    with pytest.raises(ValueError, match="given the index"):
        learn.predict(X[0])
    assert_gpu_works()


@BOTH
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_guarded_encoder_treats_padding_as_the_fused_one_does(precision):
    dls, model = padded_texts(), ReadsPadding().eval()
    ids = next(iter(dls.valid))[0]
    with torch.no_grad():
        expected = model(ids).softmax(1)[1]
    assert relative(switch(Learner(dls, model), precision).predict(ids[1])[2], expected) < 2e-3


def test_lazy_modules_and_a_models_loss_are_found_on_a_whole_batch():
    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.LazyLinear(3)

        def forward(self, x, neighbour, y=None):
            scores = self.head(x + x[neighbour])
            return scores if y is None else (F.cross_entropy(scores, y), scores)

    data = [(X, torch.randperm(64), Y)]
    learn = Learner(DataLoaders(data, data), Graph()).to_fp16()
    expected = copy.deepcopy(learn.model).float()(*on_gpu(data)[0])[0].item()
    assert learn.validate()["valid_loss"] == pytest.approx(expected, rel=2e-3)


def late_bad_id():
    ids = torch.randint(10, (64, 2), generator=torch.Generator().manual_seed(0))
    ids[20] = 77
    torch.manual_seed(0)
    return Learner(DataLoaders(on_gpu(batches(ids, Y))), tagger())


@pytest.mark.parametrize("signal", [CancelTrainException, CancelEpochException, CancelFitException])
def test_a_cancel_does_not_lose_a_flag_that_is_still_on_the_gpu(signal):
    with pytest.raises(ValueError, match="id 77"):
        late_bad_id().fit(2, cbs=at(after_batch=throw(signal, lambda run: run.iter == 2)))


def test_no_checkpoint_is_written_past_a_replaced_value():
    for _ in range(2):
        with pytest.raises(ValueError, match="id 77"):
            late_bad_id().fit(1, cbs=Checkpoint("run.pth", every=1))


def remapped():
    table = nn.Embedding(5, 8)
    table.forward = lambda ids: F.embedding(ids % 5, table.weight)
    return table


def checkpointed_bce(pred, y):
    return checkpoint(F.binary_cross_entropy, pred.sigmoid(), F.one_hot(y, 3).float(), use_reentrant=False)


VALID = {
    "a parametrized embedding": (lambda: spectral_norm(nn.Embedding(10, 8)), F.cross_entropy),
    "another forward": (remapped, F.cross_entropy),
    "vmap": (lambda: Code(lambda m, x: torch.func.vmap(m.table)(x), table=nn.Embedding(10, 8)), F.cross_entropy),
    "a checkpointed loss": (lambda: nn.Embedding(10, 8), checkpointed_bce),
}


@pytest.mark.parametrize("kind", VALID)
def test_valid_code_trains_to_the_bits_of_plain_torch(kind):
    def new_model():
        torch.manual_seed(0)
        return nn.Sequential(make(), nn.Flatten(), nn.Linear(16, 3)).cuda()

    (make, loss_func), data = VALID[kind], on_gpu(batches(torch.randint(10, (64, 2)), Y))
    (learn := Learner(DataLoaders(data), new_model(), loss_func, torch.optim.SGD)).fit(1, 0.1)
    opt = torch.optim.SGD((plain := new_model()).parameters(), 0.1)
    for x, y in data:
        opt.zero_grad()
        loss_func(plain(x), y).backward()
        opt.step()
    assert_same_bits(exact_state(learn), dict(plain.state_dict()))


def test_without_the_audit_a_finite_probability_above_1_is_still_an_error():
    data = batches(X, torch.ones(64, 1))
    learn = Learner(DataLoaders(data), nn.Linear(8, 1), lambda pred, y: F.binary_cross_entropy(pred * 0 + 2.5, y))
    with pytest.raises(ValueError, match=r"probability 2\.5"):
        learn.to_fp16(audit=False).fit(1)
