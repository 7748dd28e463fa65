"""Each of several inputs gets the statistics that are meant for it, also in the files of a release."""

import shutil
from pathlib import Path

import pytest
import torch

from learnkit import DataLoaders, Normalize, load_learner
from tests.fixtures import released_outputs as released

Y = torch.arange(40) % 2
BOTH_FORMS = pytest.mark.parametrize("form", ["images", "rows"])


@BOTH_FORMS
def test_a_second_input_like_the_first_is_a_question(form):
    with pytest.raises(ValueError, match=r"input=\[0, 1\].*input=0.*others=.*input=1"):
        released.learner(form).fit(1)
    a, b = released.inputs(form)
    with pytest.raises(ValueError, match=r"input=\['photo', 'mask'\]"):
        DataLoaders([{"photo": a, "mask": b, "y": Y}], normalize=Normalize(0.5, 0.25)).one_batch()


@BOTH_FORMS
@pytest.mark.parametrize(
    ("answer", "second"),
    [
        ({"input": (0, 1)}, lambda b: (b - 0.5) / 0.25),
        ({"input": 0}, torch.clone),
        ({"pairs": False}, torch.clone),
        ({"input": 0, "others": [Normalize(1, 2, input=1)]}, lambda b: (b - 1) / 2),
    ],
)
def test_each_answer_holds_in_saved_files_too(form, answer, second):
    learn, (a, b) = released.learner(form, **answer), released.inputs(form)
    expected = learn.model((a - 0.5) / 0.25, second(b)).softmax(1)[0]
    unanswered = released.learner(form)
    for each in (learn, load_learner(learn.export(), released.TwoInputs()), unanswered.load(learn.save("saved"))):
        torch.testing.assert_close(each.predict((a[0], b[0]))[2], expected)


def test_inputs_that_differ_and_a_list_of_images_are_no_question():
    images, rows, normalize = torch.rand(40, 3, 2, 2), torch.rand(40, 3), Normalize(0.5, 0.25)
    batch = DataLoaders([(images, images[:, :1], rows, Y)], normalize=normalize).one_batch()
    torch.testing.assert_close(batch[:3], ((images - 0.5) / 0.25, images[:, :1], rows))
    listed = [torch.rand(3, 5, 6), torch.rand(3, 7, 5)]
    found = DataLoaders([(listed, Y[:2])], normalize=normalize).one_batch()[0]
    torch.testing.assert_close(found, [(image - 0.5) / 0.25 for image in listed])


@pytest.mark.parametrize("beside", ["a uint8 image", "floats"])
def test_normalize_true_leaves_integers_other_than_like_images(beside):
    a, b = released.inputs("bytes")
    scaled, left = ((a, b), (b[:, :1],)) if beside == "a uint8 image" else ((torch.randn(40, 2) * 9,), (a, b))
    left = (*left, torch.arange(40))
    *found, _ = DataLoaders.from_arrays((*scaled, *left), Y, valid_pct=0, normalize=True).train.first()
    for x in found[: len(scaled)]:
        assert (x.mean().item(), x.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)
    torch.testing.assert_close(found[len(scaled) :], left)


def unpacked(name):
    shutil.unpack_archive(Path(released.__file__).with_name("outputs-0.2.0.zip"))
    return torch.load("expected.pt")[name]


@pytest.mark.parametrize("name", ["images", "rows", "bytes"])
def test_released_files_keep_the_rule_that_they_were_trained_with(name):
    expected, served = unpacked(name), load_learner(f"{name}.safetensors", released.TwoInputs())
    again = load_learner(served.export("again.safetensors"), released.TwoInputs())
    loaded = [released.learner(name).load(f"{name}.{suffix}") for suffix in ("pth", "safetensors")]
    for learn in (served, again, *loaded):
        dl = learn.dls.test_dl(tuple(x[:8] for x in released.inputs(name)))
        torch.testing.assert_close(learn.get_preds(dl)[0], expected["probs"])


@pytest.mark.parametrize(("name", "answer"), [("images", {"input": [0, 1]}), ("rows", {"input": 0}), ("bytes", {})])
def test_a_released_run_resumes(name, answer):
    expected, learn = unpacked(name), released.learner(name, **answer)
    if name == "bytes":
        learn.load("bytes-run.pth")
    torch.testing.assert_close(released.train(learn, name), expected["outputs"])
    assert learn.recorder.losses == pytest.approx(expected["losses"])
