"""What users saved with an earlier release opens whole. The scripts in `fixtures/` wrote the files."""

import copy
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torchvision.transforms import v2

from learnkit import CheckpointError, DataLoaders, Learner, callbacks, load_learner
from tests.fixtures import released, released_runs
from tests.helpers import assert_same_bits, at, exact_state

FIXTURES = Path(__file__).parent / "fixtures"
RUNS = FIXTURES / "runs-0.2.0"


@pytest.fixture
def expected():
    return torch.load(FIXTURES / "expected-0.1.0.pt")


def test_a_checkpoint_with_every_callback_resumes(expected):
    saved = torch.load(shutil.copy(FIXTURES / "every-callback-0.1.0.pth", "run.pth"))
    built_in = {name for name, cb in vars(callbacks).items() if hasattr(cb, "state_dict")} - {"TrackerCallback"}
    assert built_in - saved["callbacks"].keys() == {"MLflowCallback", "WandbCallback"}  # Those came later.
    learn, steps = released.learner("."), []
    released.train(learn, at(after_step=lambda run: steps.append(run.step)))
    assert steps == [6, 7, 8]
    assert learn.recorder.losses[:10] == expected["losses"][:10]
    assert learn.recorder.losses == pytest.approx(expected["losses"], abs=2e-3)
    assert (learn.recorder.lrs, learn.recorder.loss_scales) == (pytest.approx(expected["lrs"]), expected["loss_scales"])
    torch.testing.assert_close(exact_state(learn), expected["weights"], atol=2e-3, rtol=0)
    assert len(Path("history.csv").read_text().splitlines()) == 1 + 4
    assert [cb.batches for cb in learn.cbs if isinstance(cb, released.Noise)] == [16]


@pytest.mark.parametrize(("name", "augment"), [("flips", True), ("turns", v2.RandomRotation(10))])
def test_a_checkpoint_of_augmented_images_resumes(name, augment):
    shutil.copy(FIXTURES / f"masks-{name}-0.1.0.pth", "run.pth")
    steps = []
    released.train_on_masks(".", augment, at(after_step=lambda run: steps.append(run.step)))
    assert steps == [6, 7, 8]
    with pytest.raises(CheckpointError, match="the augmentation"):
        released.train_on_masks(".", v2.RandomRotation(20))


def test_a_checkpoint_gives_its_average_to_load():
    saved = torch.load(FIXTURES / "every-callback-0.1.0.pth")
    learn = released.learner(".").load(FIXTURES / "every-callback-0.1.0.pth")
    assert_same_bits(exact_state(learn), dict(saved["model"]))
    with learn.as_predicted():
        assert_same_bits(exact_state(learn)["1.weight"], saved["callbacks"]["EMA"]["average"]["1.weight"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_vision_export_rebuilds_itself(precision, expected):
    learn = load_learner(FIXTURES / "vision-0.1.0.safetensors", precision=precision)
    found = [learn.predict(image) for image in (released.images()[0][:3] * 255).byte()]
    torch.testing.assert_close(torch.stack([probs for *_, probs in found]), expected["probs"], atol=5e-3, rtol=0)
    assert ([label for label, *_ in found], list(learn.pins)) == (["red", "green", "blue"], ["head"])


@pytest.mark.parametrize("then", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_pickled_half_model_keeps_its_masters_and_pins(then, expected):
    model = then(torch.load(FIXTURES / "half-model-0.1.0.pt", weights_only=False))
    x, y = released.images()
    assert (model[1].weight.dtype, model[3].weight.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(model(x[:4]), expected["output"], atol=2e-3, rtol=0)
    learn = Learner(DataLoaders([(x, y)]), model, device="cpu")
    assert (learn.precision, learn.pins) == ("fp16", {"3": "keep_fp32 names it"})
    assert_same_bits(exact_state(learn), expected["weights"])
    learn.fit(1)
    assert not torch.equal(exact_state(learn)["1.weight"], expected["weights"]["1.weight"])


def test_a_checkpoint_of_version_2_resumes_and_knows_edited_data():
    """This fails if the digests change, which would refuse every run or miss every edit."""
    shutil.copy(FIXTURES / "checkpoint-v2.pth", "run.pth")
    edited = released.learner(".")
    edited.dls.train.dataset.tensors[0][1, 0, 0, 0] += 0.1
    with pytest.raises(CheckpointError, match="its inputs differ"):
        released.train(edited)
    steps = []
    released.train(released.learner("."), at(after_step=lambda run: steps.append(run.step)))
    assert steps == [6, 7, 8]


@pytest.mark.parametrize("name", ["checkpoint-v2.pth", "saved-v2.pth", "export-v2.safetensors"])
def test_files_of_version_2_give_their_classes_and_statistics(name):
    x, y = released.images()
    served = load_learner(FIXTURES / "export-v2.safetensors", released.model())
    learn = Learner(DataLoaders.from_arrays(x * 2, y, normalize=True), released.model()).load(FIXTURES / name)
    torch.testing.assert_close(learn.predict(x[0])[2], served.predict(x[0])[2], atol=1e-3, rtol=0)
    other = Learner(DataLoaders.from_arrays(x, y, vocab=["red", "blue", "green"]), released.model())
    with pytest.raises(CheckpointError, match="number 1 was 'green'"):
        other.load(FIXTURES / name)


def unpacked(name):
    shutil.unpack_archive(RUNS / f"{name}.zip", ".")
    return released_runs.SCENARIOS[name], torch.load("expected.pt")


@pytest.mark.parametrize("name", released_runs.SCENARIOS)
def test_an_interrupted_run_loads_and_resumes_to_the_result_of_its_release(name):
    scenario, expected = unpacked(name)
    close = partial(torch.testing.assert_close, rtol=0, atol=2e-3 if name == "three-fits" else 1e-5)  # That is fp16.
    close(scenario.build().load("saved.pth").get_preds()[0], expected["saved_preds"])
    saved = {file: torch.load(file)["model"] for file in Path().glob("after-*.pth")}
    steps = released_runs.train(scenario, learn := scenario.build())
    close(released_runs.results(learn), {key: expected[key] for key in ("losses", "preds")})
    assert steps == expected["steps_left"] + (8 if name == "loop-of-fits" else 0)  # It lacks the files of two fits.
    close({file: torch.load(file)["model"] for file in saved}, saved)
    results = torch.load("run.pth")["moment"]["results"]  # A pass that fails would be left out silently.
    assert all(results[mode]["outputs"] and results[mode]["loss"] for mode in ("eval", "train"))
    assert released_runs.train(scenario, scenario.build()) == 0


def test_an_interrupted_run_under_a_chat_template_resumes_to_the_result_of_its_release():
    shutil.unpack_archive(RUNS / "chat.zip")
    learn, expected = released_runs.CHAT.build(), torch.load("expected.pt")
    assert released_runs.train(released_runs.CHAT, learn) == expected["steps_left"]
    found = released_runs.results(learn)
    torch.testing.assert_close(found["losses"], expected["losses"], rtol=0, atol=1e-5)
    torch.testing.assert_close(found["preds"][:, :-1], expected["preds"], rtol=0, atol=1e-5)


def test_keep_skips_the_fits_whose_files_a_release_had_deleted():
    scenario, expected = unpacked("loop-of-fits")
    learn, counter = scenario.build(), released_runs.CountSteps()
    for _ in range(7):
        learn.fit(1, cbs=[callbacks.Checkpoint("run.pth", keep=4), counter])
    assert counter._steps == expected["steps_left"]
    torch.testing.assert_close(learn.get_preds()[0], expected["preds"])


@pytest.mark.parametrize("name", ["text", "adapters"])
def test_a_text_learners_saved_folder_opens(name):
    scenario, expected = unpacked(name)
    learn = scenario.build("pretrained", **({"lora": None} if name == "adapters" else {}))
    torch.testing.assert_close(learn.get_preds()[0], expected["saved_preds"])


def test_a_sharded_checkpoint_loads_in_one_process():
    shutil.unpack_archive(RUNS / "sharded.zip", ".")
    learn = released_runs.small(cbs=callbacks.EMA(0.5)).load("run.pth")
    torch.testing.assert_close(learn.get_preds()[0], torch.load("expected.pt")["saved_preds"], atol=0.05, rtol=0)
    learn.load("saved.pth")
    torch.testing.assert_close(learn.get_preds()[0], torch.load("expected.pt")["saved_preds"])


def test_a_half_model_and_a_state_without_frozen_weights_open():
    expected, model = (
        torch.load(RUNS / "half-model-expected.pt"),
        torch.load(RUNS / "half-model.pt", weights_only=False),
    )
    torch.testing.assert_close(model(released_runs.rows(4)[0]), expected["output"], atol=2e-3, rtol=0)
    unpickled = Learner(DataLoaders([released_runs.rows()]), model, device="cpu")
    for learn in (unpickled, released_runs.small().to_fp16().load(RUNS / "without-frozen.pth")):
        assert (learn.precision, list(learn.pins)) == ("fp16", ["1"])
        assert_same_bits(exact_state(learn), expected["weights"])
        learn.fit(1)
    (other := released_runs.small()).model[0][0].weight.data += 1e-6
    with pytest.raises(CheckpointError, match="leaves out the frozen weights"):
        other.load(RUNS / "without-frozen.pth")
