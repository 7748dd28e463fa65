"""A file that is whole but makes no sense is refused at load, before anything changes."""

import json
import random
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import optim

from learnkit import CheckpointError, ExportError, load_learner
from learnkit.callbacks import Checkpoint
from learnkit.export import container
from tests.helpers import assert_same_bits, exact_state, learner, mlp
from tests.resuming import Break, Crash, new_learner

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_load_finds_any_flipped_bit_in_an_export():
    source, target, rng = learner(), learner(), random.Random(0)
    content = source.export().read_bytes()
    version = content.index(b"learnkit.export")
    for place in (version, version + 10, *rng.sample(range(len(content)), 150)):
        damaged = bytearray(content)
        damaged[place] ^= 1 << rng.randrange(7)
        Path("a.safetensors").write_bytes(damaged)
        try:
            target.load("a.safetensors")
        except CheckpointError:
            continue
        assert place < len(content) - sum(t.nbytes for t in exact_state(source).values())  # Nothing reads that part.
        assert_same_bits(exact_state(target), exact_state(source))


OPTIMIZERS = [
    *(optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax, optim.Adadelta, optim.Adagrad, optim.Adafactor, optim.ASGD),
    *(optim.Rprop, partial(optim.Adam, amsgrad=True, fused=True), partial(optim.RMSprop, centered=True, momentum=0.9)),
    partial(optim.SGD, momentum=0.9, fused=True),
]


@pytest.mark.parametrize("opt_func", OPTIMIZERS)
def test_optimizer_state_of_the_wrong_shape_or_missing_is_refused(opt_func):
    source, target = learner(opt_func=opt_func), learner(opt_func=opt_func)
    source.fit(1)
    file, before = source.save("a"), exact_state(target)
    for key in source.opt.state[source.model[1].weight]:
        for missing in (False, True)[: 1 if isinstance(source.opt, optim.SGD) else 2]:
            saved = torch.load(file)
            state = saved["optimizer"]["state"]["1.weight"]
            state.pop(key) if missing else state.update({key: torch.ones(2)})
            torch.save(saved, "bad.pth")
            with pytest.raises(CheckpointError, match=rf"{key} of 1\.weight is.*with_opt=False"):
                target.load("bad.pth")
    assert_same_bits(exact_state(target), before)
    target.load("bad.pth", with_opt=False).load(file).fit(1)


def test_a_resume_checks_the_optimizer_state_too():
    with pytest.raises(Crash):
        new_learner().fit(2, cbs=[Checkpoint("run.pth"), Break(14)])
    saved = torch.load("run.pth")
    saved["optimizer"]["state"]["1.weight"]["exp_avg"] = torch.ones(1)
    torch.save(saved, "run.pth")
    with pytest.raises(CheckpointError, match=r"exp_avg of 1\.weight is \(1,\) and should be \(3, 16\)"):
        new_learner().fit(2, cbs=Checkpoint("run.pth"))


def zipped(file):
    with zipfile.ZipFile(file) as plain, zipfile.ZipFile("small.pth", "w", zipfile.ZIP_DEFLATED) as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name))
    return "small.pth"


def test_a_file_that_unpacks_far_past_its_size_is_refused():
    learn = learner()
    learn.load(zipped(learn.save("a")))
    torch.save(mlp().state_dict() | {"big": torch.zeros(1).expand(2**20, 2**20)}, "expanded.pth")
    torch.save(mlp().state_dict() | {"big": torch.zeros(2**24 + 2**21)}, "zeros.pth")
    for file in ("expanded.pth", zipped("zeros.pth")):
        with pytest.raises(CheckpointError, match=r"would unpack to .* past the limit of 20 times"):
            learn.load(file, strict=False)


def edited(file, edit):
    with safe_open(file, "pt") as opened:
        description = json.loads(opened.metadata()["learnkit.description"])
    description.setdefault("meaning", {"vocab": None})
    description.setdefault("callbacks", [])
    edit(description)
    container.write(Path("edited"), load_file(file), description)
    return "edited"


@pytest.mark.parametrize("names", ["ab", "abcd"])
def test_a_vocabulary_of_the_wrong_length_is_refused(names):
    def edit(description):
        description["target"]["vocab"] = list(names)

    with pytest.raises(ExportError, match=f"vocabulary has {len(names)} names, but it was trained on 3"):
        load_learner(edited(learner().export(), edit), mlp())
    with pytest.raises(ExportError, match=f"vocabulary has {len(names)} names, but the model has 3 outputs"):
        load_learner(edited(FIXTURES / "vision-0.1.0.safetensors", edit))


def test_a_model_with_spare_outputs_is_named_at_export():
    with pytest.warns(UserWarning, match="3 names, but the model has 5 outputs.*check=False"):
        file = learner(mlp(classes=5)).export()
    before = (model := mlp(classes=5))[1].weight.clone()
    with pytest.raises(ExportError, match="5 outputs"):
        load_learner(file, model)
    assert torch.equal(model[1].weight, before)
    load_learner(file, model, check=False)


@pytest.mark.parametrize(
    "part, side, message",
    [
        ("preprocess", 8192, "limit of 4096"),
        ("recipe", 8192, "limit of 4096"),
        ("preprocess", 65, r"took images of \[32"),
    ],
)
def test_an_image_size_that_does_not_fit_is_refused(part, side, message):
    file = edited(FIXTURES / "vision-0.1.0.safetensors", lambda about: about[part].update(size=[side, side]))
    with pytest.raises(ExportError, match=message):
        load_learner(file)


def test_statistics_that_do_not_fit_the_inputs_are_refused():
    file = edited(learner().export(), lambda about: about["normalize"].update(mean=[0.0] * 5, std=[1.0] * 5))
    with pytest.raises(ExportError, match="statistics for 5 channels or columns"):
        load_learner(file, mlp())
