import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from learnkit import Callback, DataLoaders, Learner, accuracy, load_learner
from learnkit.callbacks import EMA
from tests.export.models import (
    CASES,
    VOCAB,
    Attention,
    Constants,
    Sampling,
    Tied,
    assert_agree,
    mlp,
    probs,
    table,
    trained,
)
from tests.helpers import needs_real_kernels

pytestmark = pytest.mark.filterwarnings("error:.*holds no code")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("precision", "within"), [("fp32", 1e-6), ("fp16", 1e-2), ("bf16", 5e-2)])
def test_a_loaded_learner_predicts_as_the_live_one(case, precision, within):
    learn, x = trained(*CASES[case])
    loaded = load_learner(learn.export(precision=precision), model=CASES[case][0]())
    assert loaded.precision == "fp32"
    assert_agree(probs(loaded, x), probs(learn, x), within)
    assert_agree(probs(loaded.to_fp16(), x), probs(learn, x), max(within, 1e-2))


@pytest.mark.parametrize("case", [case for case in CASES if case != "float64"])
def test_a_half_learner_exports_in_its_own_precision(case, device):
    if case == "unusual":
        needs_real_kernels(device)
    learn, x = trained(*CASES[case], precision="fp16", device=device)
    probs(learn, x)  # A layer may need a pin only once its weights are half.
    halves = {name for name, p in learn.model.named_parameters() if p.dtype == torch.float16}
    file = learn.export()
    assert {name for name, t in load_file(file).items() if t.dtype == torch.float16} == halves
    loaded = load_learner(file, model=CASES[case][0](), device=device)
    assert loaded.precision == ("fp32" if device.type == "cpu" else "fp16")
    assert_agree(probs(loaded, x), probs(learn, x), 1e-2)


@pytest.mark.parametrize("ema", [False, True])
@pytest.mark.parametrize("trained_in", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_exports_in_and_between_fits_change_no_bit(trained_in, precision, ema):
    class Exporting(Callback):
        def after_batch(self, run):
            if run.iter == 1:
                learn.export(precision=precision)

    results = []
    for exports in (False, True):
        torch.manual_seed(0)
        learn, x = trained(precision=trained_in, cbs=[EMA()] * ema)
        learn.model.train()[3].eval()
        if exports:
            learn.export(precision=precision)
        modes = [module.training for module in learn.model.modules()]
        learn.fit(2, cbs=[Exporting()] * exports)
        weights = [*learn.model.state_dict().values(), *learn.model.buffers(), probs(learn, x)]
        results.append(((learn.precision, learn.pins, modes), weights))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


def test_pins_that_an_export_finds_go_into_the_file_only():
    learn, x = trained(*CASES["overflowing"])
    loaded = load_learner(learn.export(precision="fp16"), model=CASES["overflowing"][0]())
    assert (learn.pins, learn.precision, list(loaded.pins)) == ({}, "fp32", [""])
    assert_agree(probs(loaded.to_fp16(audit=False), x), probs(learn, x), 1e-2)


def test_a_float64_learner_stays_float64():
    learn, _ = trained(*CASES["float64"])
    before = copy.deepcopy(learn.model.state_dict())
    learn.export(precision="fp16")
    torch.testing.assert_close(learn.model.state_dict(), before, rtol=0, atol=0)


def test_an_fp32_export_of_a_half_learner_holds_the_masters():
    learn, _ = trained(precision="fp16")
    stored = load_file(learn.export(precision="fp32"))
    torch.testing.assert_close(stored, dict(learn.to_fp32().model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("trained_in", ["fp32", "fp16"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_export_holds_the_average_that_was_scored(trained_in, precision):
    learn, x = trained(precision=trained_in, cbs=EMA(0.9, warmup=False))
    loaded, averaged = load_learner(learn.export(precision=precision), model=mlp()), probs(learn, x)
    assert_agree(probs(loaded, x), averaged, 2e-3)
    assert (probs(learn.remove_cb(EMA), x) - averaged).abs().max() > 0.05


@pytest.mark.parametrize("tie", [True, False])
def test_tied_weights_are_stored_once_and_come_back_tied(tie):
    learn, _ = trained(*CASES["tied"], precision="fp16")
    assert set(load_file(learn.export())) == {"embed.weight", "mix.weight", "mix.bias"}
    model = load_learner("export.safetensors", model=Tied(tie)).model
    assert model.out.weight is model.embed.weight


def test_a_compiled_model_has_plain_keys():
    learn, x = trained(lambda: torch.compile(mlp(), backend="eager"))
    assert load_file(learn.export()).keys() == mlp().state_dict().keys()
    for model in (mlp(), torch.compile(mlp(), backend="eager")):
        assert_agree(probs(load_learner("export.safetensors", model=model), x), probs(learn, x), 1e-6)


def test_a_compiled_layer_has_plain_keys():
    def partly_compiled():
        model = mlp()
        model[0] = torch.compile(model[0], backend="eager")
        return model

    learn, x = trained(partly_compiled)
    assert load_file(learn.export(precision="fp16")).keys() == mlp().state_dict().keys()
    for model in (mlp(), partly_compiled()):
        assert_agree(probs(load_learner("export.safetensors", model=model), x), probs(learn, x), 1e-2)


def test_constants_are_stored_and_cached_batches_are_not():
    learn, _ = trained(Constants)
    assert set(load_file(learn.export())) == {"head.weight", "head.bias", "projection", "phase"}


def test_a_weight_past_halfs_range_is_kept_though_the_batch_never_reads_it():
    learn, _ = trained(lambda: Tied(tie=False), lambda: torch.randint(2, (60, 5)))
    learn.model.embed.weight.data[2] = 1e6
    assert load_file(learn.export(precision="fp16"))["embed.weight"][2, 0] == 1e6


@pytest.mark.parametrize(
    ("case", "other", "message"),
    [
        ("mlp", lambda: mlp(n_out=4), r"4.weight is \(3, 32\) in the file and \(4, 32\) in the model"),
        ("mlp", lambda: mlp()[:3], "the model lacks 4.bias, 4.weight"),
        ("mlp", lambda: mlp().append(nn.PReLU()), "the file lacks 5.weight"),
        ("mlp", lambda: mlp(act=nn.Tanh), "on a test input its output is off by"),
        ("attention", lambda: Attention(heads=3), "on a test input its output is off by"),
    ],
)
def test_another_model_is_refused_and_left_as_it_was(case, other, message):
    file, model = trained(*CASES[case])[0].export(precision="fp16"), other()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_learner(file, model=model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


def test_a_model_tied_where_the_file_is_not_is_refused():
    file = trained(lambda: Tied(tie=False), CASES["tied"][1])[0].export()
    with pytest.raises(ValueError, match="tied in the model, but differ in the file"):
        load_learner(file, model=Tied())


def test_the_check_can_be_turned_off_and_spares_random_models():
    learn, _ = trained()
    loaded = load_learner(learn.export(), model=mlp(act=nn.Tanh), check=False)
    assert torch.equal(loaded.model[0].weight, learn.model[0].weight)
    learn, _ = trained(Sampling)
    assert torch.equal(load_learner(learn.export(), model=Sampling()).model.head.bias, learn.model.head.bias)


def test_a_model_that_is_half_already_takes_the_exact_weights():
    learn, x = trained()
    assert_agree(probs(load_learner(learn.export(), model=mlp().half()), x), probs(learn, x), 1e-6)


def test_the_usual_mistakes_get_a_clear_error():
    learn, _ = trained()
    with pytest.raises(ValueError, match=r"weights of a Sequential.*model=\.\.\."):
        load_learner(learn.export())
    with pytest.raises(TypeError, match=r"model=Net\(\)"):
        load_learner(learn.export(), model=Tied)
    for call in (lambda: learn.export(precision="half"), lambda: load_learner("export.safetensors", precision="half")):
        with pytest.raises(ValueError, match="'fp32', 'fp16', 'bf16', not 'half'"):
            call()


def test_a_loaded_learner_validates_draws_and_goes_on_training():
    learn, x = trained(loss_func=nn.CrossEntropyLoss(label_smoothing=0.2), metrics=accuracy)
    loaded, y = load_learner(learn.export(), model=mlp(), metrics=accuracy), torch.arange(60) % 3
    labelled = loaded.dls.test_dl((x, y), with_labels=True)
    assert loaded.validate(labelled) == pytest.approx(learn.validate(learn.dls.test_dl((x, y), with_labels=True)))
    assert loaded.predict(x[0].numpy())[0] == learn.predict(x[0])[0] and loaded.dls.vocab == VOCAB
    assert loaded.show_results(dl=labelled).axes
    with pytest.raises(ValueError, match="came without data"):
        loaded.fit(1)
    loaded.dls = DataLoaders.from_arrays(x, y, valid_pct=0, vocab=VOCAB)
    before = loaded.validate(labelled)["valid_loss"]
    loaded.fit(10, 1e-2)
    assert loaded.validate(labelled)["valid_loss"] < before


@pytest.mark.parametrize("case", ["mlp", "constants", "overflowing", "two_inputs"])
def test_a_loaded_learner_exports_the_same_file_again(case):
    first = trained(*CASES[case])[0].export("first", "fp16")
    loaded = load_learner(first, model=CASES[case][0]())
    second = loaded.export("second", "fp16")
    torch.testing.assert_close(load_file(second), load_file(first), rtol=0, atol=0)
    assert load_learner(second, model=CASES[case][0]()).pins == loaded.pins


def test_halving_a_loaded_fp32_export_needs_a_batch():
    learn, x = trained(*CASES["overflowing"])
    loaded = load_learner(learn.export(), model=CASES["overflowing"][0]())
    with pytest.raises(ValueError, match=r"dl=learn\.dls\.test_dl"):
        loaded.export("half", "fp16")
    file = loaded.export("half", "fp16", dl=loaded.dls.test_dl(x))
    assert list(load_learner(file, model=CASES["overflowing"][0]()).pins) == [""]


def test_dict_batches_and_a_model_with_its_own_loss():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, amounts, mask, labels=None):
            logits = self.body(amounts * mask)
            return {"logits": logits} | ({} if labels is None else {"loss": nn.CrossEntropyLoss()(logits, labels)})

    items = [{"amounts": row / 20, "mask": row > 15, "labels": i % 3} for i, row in enumerate(table())]
    learn = Learner(DataLoaders.from_dsets(items, items[:8], bs=20, vocab=VOCAB), Net())
    learn.fit(1)
    loaded = load_learner(learn.export(precision="fp16"), model=Net())
    assert_agree(loaded.predict(items[0])[2], learn.predict(items[0])[2], 1e-2)
    assert_agree(probs(loaded, items), probs(learn, items), 1e-2)
