import errno
import json
import pickle
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from learnkit import ExportError, load_learner
from tests.export.models import VOCAB, assert_agree, description_of, mlp, rewritten, trained

FIXTURE = Path(__file__).parents[1] / "fixtures" / "export_v1.safetensors"


def test_the_first_format_still_loads():
    learn = load_learner(FIXTURE, model=nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))
    # (3, 6) normalizes to (1, 2). The first layer doubles it, and the second swaps the two and adds 0.5 to the first.
    label, index, probs = learn.predict({"height": 6.0, "width": 3.0})
    assert (label, int(index), list(learn.pins)) == ("tall", 0, ["2"])
    assert_agree(probs, torch.tensor([4.5, 2.0]).softmax(0), 1e-6)


def test_a_file_cut_anywhere_is_called_truncated():
    content = FIXTURE.read_bytes()
    for length in (0, 3, 8, 9, 100, len(content) - 30, len(content) - 1):
        Path("cut").write_bytes(content[:length])
        with pytest.raises(ExportError, match="cut is truncated"):
            load_learner("cut")


def test_no_flipped_bit_goes_unnoticed():
    learn, x = trained()
    content, rng = learn.export(precision="fp16").read_bytes(), random.Random(0)
    expected = load_learner("export.safetensors", model=mlp()).predict(x[0])[2]
    for _ in range(300):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        Path("damaged").write_bytes(damaged)
        try:
            loaded = load_learner("damaged", model=mlp())
        except ExportError:
            continue
        assert torch.equal(loaded.predict(x[0])[2], expected)


class MakesAFile:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(MakesAFile())), "a zip or a pickle"),
        (lambda path: torch.save(MakesAFile(), path), "learn.load"),
        (lambda path: save_file(mlp().state_dict(), path), "learn.export did not write it"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: path.write_text("<!doctype html><title>Not found</title>"), "not a learnkit export"),
        (lambda path: save_file({}, path, {"learnkit.export": "3"}), "format 3, which is newer.*Update learnkit"),
        (lambda path: path.write_bytes((2**60).to_bytes(8, "little") + b"{}"), "truncated or damaged"),
    ],
)
def test_a_foreign_file_is_named_and_never_run(write, message):
    write(Path("file"))
    with pytest.raises(ExportError, match=message):
        load_learner("file", model=mlp())
    assert not Path("ran").exists()


def test_a_missing_file_and_a_folder():
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_learner("nowhere")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        trained()[0].export(".")


@pytest.mark.parametrize(
    "change",
    [
        {"loss": {"name": "Module", "options": {}}},
        {"loss": {"name": "exec", "options": None}},
        {"target": {"kind": "os.system"}},
        {"preprocess": {"kind": "os.system"}},
        {"preprocess": {"kind": "array", "inputs": [{"shape": [6], "dtype": "load"}]}},
        {"normalize": {"mean": [[0.0]] * 200_000, "std": [1.0] * 200_000, "axis": None, "input": None, "others": []}},
        {"precision": "fp8"},
        {"pins": []},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_description_can_name_only_what_learnkit_knows(change):
    file = trained()[0].export()
    with pytest.raises(ExportError, match="cannot build"):
        load_learner(rewritten(file, description_of(file) | change), model=mlp())


def test_a_test_input_of_any_size_is_not_made():
    file = trained()[0].export()
    inputs = [{"key": None, "shape": [4096, 4096, 4096, 6], "dtype": "float32"}]
    with pytest.raises(ValueError, match="too large"):
        load_learner(rewritten(file, description_of(file) | {"inputs": inputs}), model=mlp())


def test_any_value_in_any_field_loads_or_gets_a_value_error():
    file = trained()[0].export(precision="fp16")
    original = description_of(file)
    places = [(key,) for key in original]
    places += [(key, inner) for key, value in original.items() if isinstance(value, dict) for inner in value]
    refused = 0
    for *outer, key in places:
        for value in (None, -1, "x", [], [[]], ["x"], {}, {"x": "y"}):
            description = json.loads(json.dumps(original))
            (description[outer[0]] if outer else description)[key] = value
            try:
                load_learner(rewritten(file, description), model=mlp())
            except ValueError:
                refused += 1
    assert refused > 100


def test_the_file_holds_no_path_and_no_row_of_the_data(tmp_path):
    learn, x = trained(path=tmp_path / "project")
    file = learn.export("models/mine.safetensors")
    assert file == tmp_path / "project/models/mine.safetensors"
    content = file.read_bytes()
    assert b"project" not in content and str(tmp_path).encode() not in content
    assert not any(row.numpy().tobytes() in content for row in (*x, *learn.dls.normalize(x)))
    assert description_of(file)["target"]["vocab"] == VOCAB


@pytest.mark.parametrize("verb", ["export", "export_onnx"])
def test_a_full_disk_leaves_the_earlier_file(verb, monkeypatch, tmp_path):
    def write_half(path, content):
        with open(path, "wb") as stream:
            stream.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    learn, _ = trained()
    Path("model").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="No space left"):
        getattr(learn, verb)("model", "fp16")
    assert Path("model").read_text() == "earlier" and learn.precision == "fp32"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
