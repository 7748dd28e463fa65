"""When the replaced kernels are in force, and what they coexist with."""

import copy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import learnkit
from learnkit.precision.cpu_kernels import overrides as kernels
from learnkit.precision.cpu_kernels.overrides import cpu_kernels, cpu_kernels_in_backward, has_cpu_arithmetic

FP16, BF16 = torch.float16, torch.bfloat16
SAME = torch.zeros(4096, dtype=torch.long)


@pytest.fixture(autouse=True)
def _torch_is_left_as_it_was():
    ops = [*kernels.SLOW, *kernels.INEXACT, *kernels.RECURRENT, *kernels.BULKY]
    before = [torch._C._dispatch_dump_table(f"aten::{op}") for op in ops]
    kernels._kernels.cache_clear()
    yield
    kernels._kernels.cache_clear()
    assert [torch._C._dispatch_dump_table(f"aten::{op}") for op in ops] == before


def in_force(dtype=FP16):
    return torch.zeros(1, dtype=dtype).index_add_(0, SAME, torch.ones(4096, dtype=dtype)).item() == 4096


def run_python(code):
    root = Path(learnkit.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_blocks_nest_and_can_be_entered_again():
    block = cpu_kernels(FP16)
    for _ in range(2):
        with block:
            with block, cpu_kernels(BF16), cpu_kernels(FP16, backward=False):
                assert in_force(FP16) and in_force(BF16)
            assert in_force()
        assert not in_force()


def test_blocks_may_end_in_any_order():
    first, second = cpu_kernels(FP16), cpu_kernels(BF16)
    first.__enter__()
    second.__enter__()
    first.__exit__()
    assert in_force(BF16)
    second.__exit__()
    assert not in_force(BF16)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_that_is_kept_ends_the_block(error):
    with pytest.raises(error) as kept, cpu_kernels(FP16):
        raise error
    assert kept.tb and not in_force()


def test_ctrl_c_inside_a_kernel(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept, cpu_kernels(FP16), monkeypatch.context() as patch:
        patch.setattr("learnkit.precision.cpu_kernels.widened._wide", interrupt)
        in_force()
    assert kept.tb and not in_force()


def test_ctrl_c_while_entering(monkeypatch):
    build = kernels._kernels

    def interrupted(dtype, for_backward):
        if for_backward:
            raise KeyboardInterrupt
        return build(dtype, for_backward)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:
        patch.setattr(kernels, "_kernels", interrupted)
        cpu_kernels(FP16).__enter__()
    assert kept.tb and not in_force()


@pytest.mark.parametrize("fails", [False, True])
def test_a_hook_covers_the_rest_of_its_backward_pass(fails):
    w = torch.ones(1, 1, dtype=FP16, requires_grad=True)
    out = F.embedding(SAME, w)
    out.register_hook(lambda grad: cpu_kernels_in_backward(FP16))
    w.register_post_accumulate_grad_hook(lambda w: 1 / 0 if fails else None)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        out.sum().backward()
    assert w.grad.item() == 4096 and not in_force()


def test_one_thread_leaving_does_not_end_anothers_block():
    entered, left = threading.Event(), threading.Event()

    def stay():
        with cpu_kernels(FP16):
            entered.set()
            assert left.wait(60)
            return in_force()

    with ThreadPoolExecutor(1) as pool:
        with cpu_kernels(FP16):
            stayed = pool.submit(stay)
            assert entered.wait(60)
        left.set()
        assert stayed.result()
    assert not in_force()


def test_threads_compute_while_others_enter_and_leave_and_nothing_is_printed():
    run_python("""
import sys, torch
from concurrent.futures import ThreadPoolExecutor
from learnkit.precision.cpu_kernels.overrides import cpu_kernels

def half(dtype):
    for _ in range(300):
        with cpu_kernels(dtype):
            ones = torch.ones(4096, dtype=dtype)
            assert ones.new_zeros(1).index_add_(0, torch.zeros(4096, dtype=torch.long), ones).item() == 4096

def full(x):
    while not all(job.done() for job in jobs):
        assert (x @ x)[0, 0] == 8

sys.setswitchinterval(1e-4)
with ThreadPoolExecutor(4) as pool:
    jobs = [pool.submit(half, dtype) for dtype in (torch.float16, torch.float16, torch.bfloat16)]
    for job in [*jobs, pool.submit(full, torch.ones(8, 8))]:
        job.result()
assert "torch._dynamo" not in sys.modules
""")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("native", [False, True])
def test_this_torch_accepts_every_override(native, monkeypatch):
    monkeypatch.setattr(kernels, "has_cpu_arithmetic", lambda dtype: native)
    stock = torch._C._dispatch_dump("aten::mm")
    with cpu_kernels(FP16):
        assert (torch._C._dispatch_dump("aten::mm") == stock) is native
        assert in_force()


def test_an_op_that_torch_lacks_costs_only_itself(monkeypatch):
    monkeypatch.setattr(kernels, "INEXACT", ("no_such_op", *kernels.INEXACT))
    with pytest.warns(UserWarning, match="kernels of no_such_op in") as warned:
        for _ in range(2):
            with cpu_kernels(FP16):
                assert in_force()
    assert len(warned) == 1


@pytest.mark.parametrize("name", ["_dispatch_library", "_dispatch_get_computed_kernel_for_dispatch_key", "_dynamo"])
def test_without_a_private_api_the_stock_kernels_run(name, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="cannot replace"):
        patch.delattr(torch._C, name)
        with cpu_kernels(FP16):
            assert (torch.ones(2, 2).half() @ torch.ones(2, 2).half()).tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    ("features", "onednn", "expected"),
    [
        (["avx2"], False, False),
        (["avx2"], True, False),
        (["avx2", "avx512_f"], True, False),
        (["avx2", "avx512_f", "avx512_bf16"], True, True),
        (["avx2", "avx512_f", "avx512_bf16"], False, False),
        (["neon", "bf16"], True, True),
    ],
)
def test_which_cpus_have_arithmetic(features, onednn, expected, monkeypatch):
    assert {"avx2", "avx512_bf16"} <= set(torch.cpu.get_capabilities()) or "neon" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(kernels, "onednn_computes_in", lambda dtype: onednn)
    assert has_cpu_arithmetic(BF16) is expected


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.LayerNorm(3), nn.Linear(3, 2)

    def forward(self, x):
        x = F.max_pool2d(self.conv(x), 2)
        return self.head(self.norm(x + F.scaled_dot_product_attention(x[:, 0], x[:, 1], x[:, 2])[:, None]))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_makes_one_graph_and_still_works_after_the_block(backend):
    if backend == "inductor" and not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    reference, x = Mixed().half().float(), torch.randn(4, 3, 8, 8).half()
    model = copy.deepcopy(reference).half()
    model.norm.float()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=counting, fullgraph=True)
    reference(x.float()).square().sum().backward()
    for _ in range(2):
        model.zero_grad()
        with cpu_kernels(FP16):
            with torch.autocast("cpu", FP16):
                out = compiled(x)
            out.float().square().sum().backward()
    assert len(graphs) == 1 and out.dtype == FP16
    exact = reference.conv.weight.grad.clone()
    assert (model.conv.weight.grad - exact).norm() < 0.02 * exact.norm()

    reference.zero_grad()
    torch.compile(reference, backend="aot_eager", fullgraph=True)(x.float()).square().sum().backward()
    torch.testing.assert_close(reference.conv.weight.grad, exact, rtol=1e-3, atol=1e-3)


def test_a_compiled_model_with_a_recurrent_layer():
    model, x = nn.LSTM(4, 4).half(), torch.randn(5, 2, 4)
    torch.compiler.reset()
    grads = []
    for f in (model, torch.compile(lambda x: model(x * 1), backend="aot_eager")):
        with cpu_kernels(FP16), torch.autocast("cpu", FP16):
            grads.append(torch.autograd.grad(f(x)[0].sum(), model.weight_hh_l0)[0])
    assert torch.equal(*grads)
