"""`learn.benchmark()`, and that the commands in benchmarks/ run. No time is asserted."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

from learnkit import CancelFitException, DataLoaders, Learner
from learnkit.callbacks import CSVLogger, GradientAccumulation
from learnkit.precision.cpu_kernels.overrides import has_cpu_arithmetic
from tests.distributed.launching import finish, run_script, start
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, switch, throw
from tests.test_lr_find import busy_learner, outcome

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("interrupted", [None, "fp32", "bf16"])
def test_a_fit_has_the_same_bits_after_it(precision, interrupted, device):
    results = []
    for measure in (False, True):
        learn = busy_learner(precision, device)
        learn.fit(1)
        cbs, history = learn.cbs.copy(), learn.recorder.history.copy()
        if measure and interrupted:
            stop = at(after_step=throw(KeyboardInterrupt, lambda run, learn=learn: learn.precision == interrupted))
            with pytest.raises(KeyboardInterrupt):
                learn.add_cb(stop).benchmark(2)
            learn.remove_cb(stop)
        elif measure:
            learn.benchmark(2)
        assert (learn.precision, learn.cbs, learn.recorder.history) == (precision, cbs, history)
        results.append(outcome(learn))
    assert_same_bits(*results)


def test_each_row_is_trained_in_its_own_precision(device, capsys):
    seen, outputs, model = [], [], mlp()
    model[1].register_forward_hook(lambda layer, args, out: outputs.append(out.dtype))
    note = at(after_step=lambda run: seen.append(outputs[-1]))
    found = learner(model, cbs=[note, CSVLogger()], device=device).to_bf16().benchmark(steps=2)
    assert seen == [torch.float32] * 9 + [torch.float16] * 9 + [torch.bfloat16] * 9
    assert all(row.seconds > 0 and row.rows == 16 and not row.failed for row in found.values())
    assert capsys.readouterr().out == f"{found}\n"
    assert [line.split()[0] for line in str(found).splitlines()[:4]] == ["precision", "fp32", "fp16", "bf16"]
    assert not list(Path().iterdir())


def test_memory_follows_the_weights():
    found = Learner(DataLoaders(batches(*blobs(), bs=2)), deep(256), device="cpu").benchmark(1)
    weights = sum(p.numel() for p in deep(256).parameters())
    assert found["fp32"].memory / weights == pytest.approx(16, abs=0.3)
    assert found["fp16"].memory / weights == pytest.approx(16, abs=0.3)


def test_memory_follows_the_activations():
    found = Learner(DataLoaders([blobs(8192)]), deep(32), device="cpu").benchmark(1)
    assert found["fp32"].memory == pytest.approx(8192 * 32 * 4 * 14, rel=0.15)
    assert found["bf16"].memory / found["fp32"].memory == pytest.approx(0.5, abs=0.05)


def deep(width):
    hidden = [layer for _ in range(11) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), *hidden, nn.Linear(width, 3))


def test_a_step_is_all_the_batches_that_it_accumulates():
    assert learner(cbs=GradientAccumulation(32)).benchmark(4, "fp32")["fp32"].rows == 32


def test_pins_are_counted_and_taken_back():
    x, y = blobs()
    learn = Learner(DataLoaders(batches(x * 1e5, y)), mlp())
    assert learn.benchmark(1)["fp16"].pins > 0
    assert learn.pins == {}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_frozen_and_compiled_learners_stay_so(precision):
    learn = switch(learner(), precision).freeze().compile(backend="eager")
    before = exact_state(learn), [p.requires_grad for p in learn.model.parameters()]
    assert not any(row.failed for row in learn.benchmark(1).values())
    assert_same_bits((exact_state(learn), [p.requires_grad for p in learn.model.parameters()]), before)


def test_a_precision_that_does_not_fit_gets_a_note_and_the_others_their_figures():
    learn = learner()
    learn.add_cb(at(after_pred=throw(torch.OutOfMemoryError("out of memory"), lambda run: learn.precision == "fp32")))
    found = learn.benchmark(1)
    assert "out of memory" in found["fp32"].failed and "out of memory" in str(found)
    assert found["fp16"].memory > 0 and learn.precision == "fp32"


def test_a_broken_model_raises_as_in_a_fit():
    learn = learner(mlp(features=5)).to_fp16()
    with pytest.raises(RuntimeError, match="shapes"):
        learn.benchmark()
    assert learn.precision == "fp16"


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(ValueError, match="steps must be"):
        learner().benchmark(0)
    with pytest.raises(ValueError, match="'fp8'"):
        learner().benchmark(precisions=["fp8"])
    with pytest.raises(ValueError, match="frozen"):
        learner(train_bn=False).freeze_to(2).benchmark()
    with pytest.raises(ValueError, match="cancelled"):
        learner(cbs=at(after_step=throw(CancelFitException))).benchmark()


def run_without(hidden, *arguments):
    sys.modules.update(dict.fromkeys(hidden))
    sys.stdout.reconfigure(encoding="utf-8")
    run_script(*arguments)


def table_of(command, hidden=("fastai", "lightning", "accelerate")):
    """The cells of each row that a command prints, in a Python from which the `hidden` peers are missing."""
    Path("sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    paths, (script, *args) = os.pathsep.join([str(Path.cwd()), str(ROOT)]), command.split()
    status = finish(start(run_without, [hidden, ROOT / "benchmarks" / script, *args], "log", PYTHONPATH=paths))
    output = Path("log").read_text("utf-8")
    assert status == 0 and "failed" not in output, output
    return [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| ")]


PEERS = "peers.py --models mlp --rounds 1 --turn 0.01 --device cpu"


def test_missing_peers_are_reported_as_missing():
    rows = [row for row in table_of(PEERS) if row[0].startswith("mlp")]
    assert [re.sub(r"[\d.]+ ", "", " ".join(row[2:])) for row in rows] == [
        f"({dtype}) ({dtype}) missing missing missing" for dtype in ("fp32", "fp32", "fp16", "fp16")
    ]


@pytest.mark.skipif(not all(map(find_spec, ["fastai", "lightning", "accelerate"])), reason="needs the bench extra")
def test_the_dtype_that_each_peer_really_computes_in_is_shown():
    assert [cell.split()[1] for cell in table_of(PEERS, hidden=())[-1][4:]] == ["(fp32)", "(bf16)", "(fp32)"]


def test_every_cpu_target_gets_a_figure():
    _, *rows = table_of("cpu_targets.py --models convnet --size tiny --rounds 1 --steps 8")
    native = has_cpu_arithmetic(torch.bfloat16)
    missing = ["missing: bf16 arithmetic"] * (not native) + ["missing: --images"]
    assert [row[1] for row in rows if row[3] == "not measured"] == missing
    assert len([row for row in rows if row[3] in ("met", "MISSED")]) == 25 + native
    assert [float(row[1]) for row in rows if row[0].startswith("Host reads")] == [0, 1]


def test_the_gpu_steps_have_a_dry_run_on_a_cpu():
    rows = table_of("gpu_targets.py --models tabular --device cpu --rounds 1 --turn 0.01")
    speeds = [float(row[3]) for row in rows if row[0].startswith("tabular")]
    means = [float(row[1]) for row in rows if "geometric mean" in row[0]]
    assert len(speeds) == 2 and means == pytest.approx(speeds, abs=0.006)
    assert [row[1] for row in rows if row[3] == "not measured"] == ["no such job"]  # None reserves 2 GB.


def test_the_gpu_jobs_have_a_dry_run_on_a_cpu_that_names_a_missing_peer():
    _, job, _, *targets = table_of("gpu_jobs.py --jobs housing --device cpu")
    assert job[2] == "missing: fastai" and re.fullmatch(r"\([\d.]+\) [\d.]+, [\d.]+, [\d.]+", job[3])
    assert [row[1] for row in targets[:3]] == ["no figure for housing"] * 3 and targets[3][1].endswith(" ms")


@pytest.mark.parametrize("script", ["gpu_targets.py", "gpu_jobs.py"])
def test_the_gpu_commands_say_what_they_cut(script):
    rows = table_of(f"{script} --device cpu --minutes 0.002")
    assert all("cut: out of time" in row for row in rows if "×" in row[0])
    assert {row[3] for row in rows if row[2].startswith("at ")} == {"not measured"}
