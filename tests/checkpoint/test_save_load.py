"""`learn.save` and `learn.load`."""

import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from learnkit import CheckpointError, DataLoaders, Learner
from learnkit.callbacks import MixedPrecision
from tests.helpers import assert_same_bits, batches, blobs, exact_state, learner, mlp, switch

PRECISIONS = ["fp32", "fp16", "bf16"]


def moments(learn):
    return [dict(learn.opt.state.get(p, {})) for p in learn.model.parameters()]


def trained(precision="fp32", model=None, **options):
    learn = switch(learner(model, **options), precision)
    learn.fit(1)
    return learn


@pytest.mark.parametrize("switch_first", [True, False])
@pytest.mark.parametrize("saved, loaded", list(itertools.product(PRECISIONS, repeat=2)))
def test_every_bit_crosses_every_pair_of_precisions(saved, loaded, switch_first, device):
    source = trained(saved, device=device)
    for state in source.opt.state.values():
        state["exp_avg_sq"].fill_(1e-9)
    assert source.save("a") == Path("models/a.pth")
    target = learner(device=device)
    target = switch(target, loaded).load("a") if switch_first else switch(target.load("a"), loaded)
    assert target.precision == loaded
    assert_same_bits(exact_state(target), exact_state(source))
    assert_same_bits(moments(target), moments(source))
    assert all((state["exp_avg_sq"] == torch.tensor(1e-9)).all() for state in moments(target))
    assert torch.equal(target.model[1].weight.cpu(), exact_state(source)["1.weight"].to(target.dtype))
    target.fit(1, lr=0)
    assert_same_bits(exact_state(target)["1.weight"], exact_state(source)["1.weight"])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_training_goes_on_as_if_nothing_had_happened(precision):
    source = trained(precision)
    source.save("a")
    target = switch(learner(), precision).load("a")
    for learn in (source, target):
        torch.manual_seed(1)
        learn.fit_one_cycle(1)
    assert_same_bits(exact_state(target), exact_state(source))


def test_plain_torch_reads_the_weights():
    learn, model = trained("fp16"), mlp()
    model.load_state_dict(torch.load(learn.save("a"), weights_only=True)["model"])
    assert_same_bits(dict(model.state_dict()), exact_state(learn))


def test_an_edit_of_the_half_weights_is_saved():
    learn = trained("fp16")
    learn.model[1].weight.data.fill_(0.5)
    assert (learner().load(learn.save("a")).model[1].weight == 0.5).all()


def test_pins_and_the_loss_scale_are_kept():
    learner().to_fp16(keep_fp32=["1"], loss_scale=32).save("pinned")
    learn = learner().to_fp16(keep_fp32=["0.0"]).load("pinned")
    assert learn.pins.keys() == {"1", "0.0"}
    assert next(cb for cb in learn.cbs if isinstance(cb, MixedPrecision)).scaler.scale == 32
    later = learner().load("pinned").to_fp16()
    assert (later.model[0][0].weight.dtype, later.model[1].weight.dtype) == (torch.float16, torch.float32)


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tied_weights_stay_tied(precision):
    source = trained(precision, tied())
    target = switch(learner(tied()), precision).load(source.save("a"))
    assert target.model[2].weight is target.model[0].weight
    assert_same_bits(target.get_preds(), source.get_preds())
    save_file({k: v for k, v in exact_state(source).items() if k != "0.weight"}, "once.safetensors")
    assert_same_bits(exact_state(learner(tied()).load("once.safetensors")), exact_state(source))
    torch.save(exact_state(source) | {"2.weight": torch.zeros(8, 8)}, "untied.pt")
    with pytest.raises(CheckpointError, match="tied in the model, but differ in the file"):
        target.load("untied.pt")


@pytest.mark.parametrize("formats", list(itertools.permutations([torch.channels_last, torch.contiguous_format])))
def test_a_fused_optimizer_steps_rightly_after_a_change_of_memory_format(formats):
    x, y = blobs(16, features=48)

    def new(layout):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 3)).to(memory_format=layout)
        return Learner(DataLoaders(batches(x.view(-1, 3, 4, 4), y)), model, nn.CrossEntropyLoss())

    source = new(formats[0])
    source.fit(3)
    target = new(formats[1]).load(source.save("a"))
    assert target.model[0].weight.is_contiguous(memory_format=formats[1])
    source.fit(1)
    target.fit(1)
    torch.testing.assert_close(exact_state(target), exact_state(source), rtol=0, atol=1e-6)


@pytest.mark.parametrize("part", ["whole", "submodule"])
def test_compiled_models_have_plain_keys(part):
    def compiled():
        model = mlp()
        if part == "whole":
            return torch.compile(model, backend="eager")
        model[0] = torch.compile(model[0], backend="eager")
        return model

    source = trained("fp16")
    middle = learner(compiled()).to_fp16().load(source.save("a"))
    assert torch.load(middle.save("b"))["model"].keys() == mlp().state_dict().keys()
    assert_same_bits(middle.get_preds(), source.get_preds())
    target = learner().load("b")
    assert_same_bits((exact_state(target), moments(target)), (exact_state(source), moments(source)))


def test_the_optimizer_keeps_its_own_groups_and_settings():
    source = trained()
    target = learner(splitter=None, opt_func=partial(torch.optim.Adam, betas=(0.5, 0.6))).load(source.save("a"))
    assert_same_bits(moments(target), moments(source))
    assert [(group["betas"], group["fused"]) for group in target.opt.param_groups] == [((0.5, 0.6), None)]
    target.fit(1)


@pytest.mark.parametrize("opt_func", [partial(torch.optim.SGD, momentum=0.9), partial(torch.optim.Adam, amsgrad=True)])
def test_another_kind_of_optimizer_starts_afresh(opt_func):
    source, target = trained(), trained(opt_func=opt_func)
    with pytest.warns(UserWarning, match="its optimizer is Adam, so this .* starts afresh"):
        target.load(source.save("a"))
    assert not any(moments(target))
    assert_same_bits(exact_state(target), exact_state(source))
    target.fit(1)


def test_with_opt():
    source, target = trained(), trained()
    before = moments(target)
    assert_same_bits(moments(target.load(source.save("a"), with_opt=False)), before)
    assert source.save("b", with_opt=False).stat().st_size < Path("models/a.pth").stat().st_size
    assert not any(moments(target.load("b")))  # The old moments belong to other weights.


def test_strict_false_takes_what_fits_and_names_the_rest():
    source, target = trained(), learner(mlp(classes=5))
    head = exact_state(target)["1.weight"]
    with pytest.warns(UserWarning, match=r"1\.weight is \(3, 16\) in the file and \(5, 16\) in the model"):
        target.load(source.save("a"), strict=False)
    assert_same_bits(exact_state(target)["0.0.weight"], exact_state(source)["0.0.weight"])
    assert_same_bits(exact_state(target)["1.weight"], head)
    target.fit(1)
    with pytest.raises(CheckpointError, match="another model"):
        learner(nn.Linear(8, 3), splitter=None).load("a", strict=False)


def test_names_and_paths():
    learn = learner(path="project")
    paths = {"lr-0.1": "project/models/lr-0.1.pth", "x/y": "project/models/x/y.pth", "z.pt": "project/z.pt"}
    for name, path in paths.items():
        assert learn.save(name) == Path(path)
        assert learn.load(name) is learn.load(path) is learn
    learn.load("lr-0.1.pth")
    assert learn.export("z.safetensors").parent == learn.save("z.pt").parent
    outside = learn.save(Path("outside.pth").absolute())
    with pytest.raises(FileNotFoundError, match=r"Relative paths start at learn\.path"):
        learn.load(outside.name)
    learn.load(outside)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint project.models.best\.pth.*has lr-0\.1"):
        learn.load("best")
    with pytest.raises(ValueError, match=r"learn\.export"):
        learn.save("a.safetensors")


@pytest.mark.cuda
def test_files_cross_devices():
    source = trained("fp16", device="cuda")
    middle = learner(device="cpu").load(source.save("a"))
    middle.fit(1)
    target = learner(device="cuda").to_fp16().load(middle.save("b"))
    assert_same_bits(exact_state(target), exact_state(middle))
    target.fit(1)
