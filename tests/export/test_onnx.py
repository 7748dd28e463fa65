import json
import sys

import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from learnkit import DataLoaders, Learner, load_learner
from learnkit.callbacks import EMA
from learnkit.precision import set_pins
from tests.export.models import CASES, VOCAB, Sampling, TwoInputs, assert_agree, mlp, probs, table, trained
from tests.helpers import ReadsPadding, assert_same_bits, exact_state, padded_texts

pytestmark = pytest.mark.usefixtures("one_onnx_registry")


def feed(file, x):
    names = [value.name for value in onnx.load(file).graph.input]
    return {name: t.numpy() for name, t in zip(names, x if isinstance(x, tuple) else (x,), strict=True)}


def run(file, x):
    onnx.checker.check_model(file, full_check=True)
    return onnxruntime.InferenceSession(file).run(None, feed(file, x))


def dtypes(file):
    return {t.name: onnx.helper.tensor_dtype_to_np_dtype(t.data_type).name for t in onnx.load(file).graph.initializer}


@pytest.mark.parametrize("case", [case for case in CASES if case != "unusual"])
def test_a_half_graph_predicts_from_raw_inputs_at_any_batch_size(case):
    learn, x = trained(*CASES[case])
    file, expected = learn.export_onnx(precision="fp16"), probs(learn, x)
    assert "float16" in dtypes(file).values()
    for n in (1, 2, 60):
        rows = tuple(part[:n] for part in x) if isinstance(x, tuple) else x[:n]
        assert_agree(run(file, rows)[0], expected[:n], 1e-2)


@pytest.mark.parametrize("case", ["channels_last", "float64"])
def test_a_full_graph_is_exact(case):
    learn, x = trained(*CASES[case])
    file = learn.export_onnx()
    assert "float16" not in dtypes(file).values()
    assert_agree(run(file, x)[0], probs(learn, x), 1e-5)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_half_learner_exports_its_average_in_fp16_and_is_unchanged(precision, device):
    learn, x = trained(precision=precision, device=device, cbs=EMA(0.9, warmup=False))
    before, expected = exact_state(learn), probs(learn, x)
    random_state = torch.get_rng_state()
    file = learn.export_onnx()
    assert "float16" in dtypes(file).values() and learn.precision == precision
    assert torch.equal(torch.get_rng_state(), random_state) and torch.equal(probs(learn, x), expected)
    assert_same_bits(exact_state(learn), before)
    assert_agree(run(file, x)[0], expected, 1e-2)


def test_pinned_code_stays_fp32_on_a_runtime_that_really_computes_in_half():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.head = nn.Linear(6, 3), nn.Linear(3, 3)

        def forward(self, x):
            h = self.a(x)
            return self.head((h + h) / 1e5)

    learn, x = trained(Sum)
    learn.model.a.bias.data.fill_(50_000)
    file = learn.export_onnx(precision="fp16")
    assert dtypes(file)["model.a.weight_fp16"] == "float16"
    # onnxruntime widens half ops on a CPU, which would hide the overflow.
    assert_agree(ReferenceEvaluator(str(file)).run(None, feed(file, x))[0], probs(learn, x), 1e-2)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_pin_covers_a_modules_own_code_but_not_its_children(pinned):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(8, 8)

        def forward(self, x):
            return x + self.inner(x)

    learn, _ = trained(lambda: nn.Sequential(nn.Linear(6, 8), Block(), nn.Linear(8, 3)))
    if pinned:
        set_pins(learn.model, {"1": "for this test"})
    graph = onnx.load(learn.export_onnx(precision="fp16")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    half = [node.op_type for node in graph.node if types.get(node.output[0]) == onnx.TensorProto.FLOAT16]
    assert (half.count("Gemm"), "Add" in half) == (3, not pinned)


def test_folding_batchnorm_never_overflows_a_weight():
    learn, x = trained()
    with torch.no_grad():
        learn.model[0].weight *= 2e4
        learn.model[1].running_var.fill_(1e-3)
        learn.dls.normalize._std *= 1e7
    file = learn.export_onnx(precision="fp16")
    assert_agree(ReferenceEvaluator(str(file)).run(None, feed(file, x))[0], probs(learn, x), 1e-2)


def test_the_file_describes_itself_and_holds_no_path(tmp_path):
    file = trained(*CASES["attention"])[0].export_onnx("new/folder/model.onnx")
    model = onnx.load(file)
    notes = json.loads({entry.key: entry.value for entry in model.metadata_props}["learnkit"])
    assert notes["target"]["vocab"] == VOCAB
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["input", "output"]
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert b".py" not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes()
    assert [path.name for path in file.parent.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("case", ["tied", "lstm"])
def test_other_axes_can_be_dynamic(case):
    learn, x = trained(*CASES[case])
    longer = torch.cat([x, x], 1)
    learn.export_onnx()  # What torch caches in one export must not bind the next.
    file = learn.export_onnx(precision="fp16", dynamic_axes=[1])
    assert_agree(run(file, longer)[0], learn.get_preds([(longer,)])[0], 1e-2)
    with pytest.raises(ValueError, match="dynamic_axes"):
        learn.export_onnx(dynamic_axes=[3])


def test_dict_inputs_keep_their_names_and_several_outputs_their_order():
    items = [{"ids": torch.tensor(i % 3), "amounts": row / 20, "labels": i % 3} for i, row in enumerate(table())]
    learn = Learner(DataLoaders.from_dsets(items, bs=20), TwoInputs())
    file = learn.export_onnx(act=lambda logits: (logits, logits.argmax(1)))
    x = torch.arange(60) % 3, torch.stack([item["amounts"] for item in items])
    assert list(feed(file, x)) == ["ids", "amounts"]
    logits, index = run(file, x)
    assert_agree(logits, learn.model.eval()(*x).detach(), 1e-5)
    assert (index == logits.argmax(1)).all()


def test_a_loaded_learner_exports_without_data():
    learn, x = trained()
    loaded = load_learner(learn.export(precision="fp16"), model=mlp())
    assert_agree(run(loaded.export_onnx(precision="fp16"), x)[0], probs(learn, x), 1e-2)


def test_a_transform_and_a_random_model_are_named():
    def clip(batch):
        return batch[0].clamp(0, 30), *batch[1:]

    learn, x = trained(Sampling)
    learn.dls.valid.add_tfm(clip)
    with pytest.warns(UserWarning, match="lacks the batch transform clip"), pytest.warns(match="are unchecked"):
        assert run(learn.export_onnx(), x)[0].shape == (60, 3)


class Branching(Sampling):
    def forward(self, x):
        return self.head(x if x.sum() > 0 else -x)


class Inconsistent(Sampling):
    def forward(self, x):
        return self.head(-x if torch.compiler.is_exporting() else x)


@pytest.mark.parametrize(("model", "message"), [(Branching, "branches on a tensor"), (Inconsistent, "is off by")])
def test_a_graph_that_would_be_wrong_is_not_written(model, message, tmp_path):
    learn, x = trained(model, precision="fp16")
    before, file = probs(learn, x), tmp_path / "model.onnx"
    file.write_text("earlier")
    with pytest.raises(RuntimeError, match=message):
        learn.export_onnx(file)
    assert file.read_text() == "earlier" and learn.precision == "fp16" and torch.equal(probs(learn, x), before)


def test_a_graph_that_would_treat_padding_otherwise_than_get_preds_is_not_written(device):
    with pytest.raises(RuntimeError, match="is off by"):
        Learner(padded_texts(), ReadsPadding(), device=device).export_onnx()


def test_bf16_and_a_missing_extra_are_refused(monkeypatch):
    learn, _ = trained()
    with pytest.raises(ValueError, match='precision="fp16"'):
        learn.export_onnx(precision="bf16")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r'needs onnxscript.*"\.\[onnx\]"'):
        learn.export_onnx()
