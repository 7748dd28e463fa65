"""What the replaced kernels compute. Their lifetime is tested in test_kernel_scope.py."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from learnkit.precision.cpu_kernels import overrides as kernels
from learnkit.precision.cpu_kernels import widened
from learnkit.precision.cpu_kernels.overrides import cpu_kernels

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


@pytest.fixture(autouse=True)
def _cpu_without_half_arithmetic(monkeypatch):
    monkeypatch.setattr(kernels, "has_cpu_arithmetic", lambda dtype: False)
    kernels._kernels.cache_clear()
    yield
    kernels._kernels.cache_clear()


def outputs_and_grads(f, inputs, dtype, upstream):
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    out = f(*inputs)
    if not out.requires_grad:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, inputs, upstream(out.shape).to(dtype))]


def error(found, exact):
    return max(float((a.float() - b).abs().max() / b.abs().max()) for a, b in zip(found, exact, strict=True))


def signs(shape):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(1))


def into_out(f):
    return torch.no_grad()(lambda *args: f(*args, out=args[0].new_empty(0)))


attention = F.scaled_dot_product_attention
MATRICES, BATCHES = [(7, 40), (40, 9)], [(3, 7, 40), (3, 40, 9)]
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
SLOW = [
    ("mm", torch.mm, MATRICES),
    ("mm", F.linear, [(1, 5000), (9, 5000)]),
    ("addmm", F.linear, [(1, 5000), (9, 5000), (9,)]),
    ("addmm", partial(torch.addmm, beta=0.5, alpha=2), [(9,), *MATRICES]),
    ("addmm", F.linear, [(2, 7, 40), (9, 40), (9,)]),
    ("addmm_", lambda c, a, b: c.clone().addmm_(a, b, alpha=2), [(7, 9), *MATRICES]),
    ("_addmm_activation", torch.no_grad()(partial(torch._addmm_activation, use_gelu=True)), [(9,), *MATRICES]),
    ("bmm", torch.bmm, BATCHES),
    ("baddbmm", partial(torch.baddbmm, beta=2), [(1, 9), *BATCHES]),
    ("baddbmm_", lambda c, a, b: c.clone().baddbmm_(a, b), [(3, 7, 9), *BATCHES]),
    ("addbmm", torch.addbmm, [(7, 9), *BATCHES]),
    ("mm.out", into_out(torch.mm), MATRICES),
    ("addmm.out", into_out(torch.addmm), [(9,), *MATRICES]),
    ("bmm.out", into_out(torch.bmm), BATCHES),
    ("baddbmm.out", into_out(torch.baddbmm), [(9,), *BATCHES]),
    ("pow.Tensor_Scalar", lambda x: x**3, [(7, 40)]),
    ("convolution", partial(F.conv1d, dilation=2), [(2, 4, 20), (6, 4, 3)]),
    ("convolution", partial(F.conv2d, stride=2, padding=1, groups=2), [(2, 4, 9, 9), (6, 2, 3, 3), (6,)]),
    ("convolution_backward", F.conv3d, [(2, 2, 5, 5, 5), (3, 2, 3, 3, 3), (3,)]),
    ("convolution_backward", partial(F.conv_transpose2d, stride=2), [(2, 4, 5, 5), (4, 3, 2, 2), (3,)]),
    (FLASH, partial(attention, is_causal=True, scale=0.2), [(2, 2, 12, 8)] * 3),
    (FLASH, partial(attention, enable_gqa=True), [(2, 4, 12, 8), (2, 2, 12, 8), (2, 2, 12, 8)]),
    (f"{FLASH}_backward", partial(attention, attn_mask=torch.ones(12, 12).triu().bool()), [(2, 2, 12, 8)] * 3),
]

N = 6000
SAME = torch.zeros(N, dtype=torch.long)


def peak(size):
    image = torch.zeros(1, 1, size, size)
    image[..., size // 2, size // 2] = 1
    return image


def ramps():
    return torch.arange(4.0).repeat(N, 1)


# Each adds thousands of like terms into one element, in the forward or the backward pass.
INEXACT = [
    ("_index_put_impl_", lambda w: w[SAME], [torch.ones(2, 3)]),
    ("_index_put_impl_", lambda w: w[:, SAME], [torch.ones(2, 3)]),
    ("put_", lambda w: w.take(SAME), [torch.ones(2)]),
    ("index_add_", lambda w: w.repeat_interleave(torch.tensor([N])), [torch.ones(1)]),
    ("index_add", lambda x: x.new_zeros(2).index_add(0, SAME, x, alpha=2), [torch.ones(N)]),
    ("col2im", lambda x: F.unfold(x, 60, padding=59), [torch.ones(1, 1, 1, 1)]),
    ("unfold_backward", lambda x: x.unfold(0, 3000, 1), [torch.ones(N)]),
    (
        "native_layer_norm_backward",
        lambda x, w, b: F.layer_norm(x, (4,), w, b),
        [ramps(), torch.eye(4)[0], torch.ones(4)],
    ),
    ("embedding_dense_backward", partial(F.embedding, SAME, padding_idx=1), [torch.ones(2, 3)]),
    ("_embedding_bag_dense_backward", partial(F.embedding_bag, SAME[:, None]), [torch.ones(2, 3)]),
    ("avg_pool2d_backward", lambda x: F.avg_pool2d(x, 64, 1, 32), [torch.ones(1, 1, 64, 64)]),
    ("_adaptive_avg_pool2d_backward", lambda x: F.adaptive_avg_pool2d(x, 64), [torch.ones(1, 1, 1, 1)]),
    ("max_pool2d_with_indices_backward", lambda x: F.max_pool2d(x, 63, 1, 31), [peak(63)]),
    ("adaptive_max_pool2d_backward", lambda x: F.adaptive_max_pool2d(x, 64), [torch.ones(1, 1, 1, 1)]),
]


def ids(cases):
    return [op for op, _, _ in cases]


def test_every_widened_op_has_a_case():
    assert set(ids(SLOW)) == set(kernels.SLOW)
    assert set(ids(INEXACT)) == set(kernels.INEXACT)


@halves
@pytest.mark.parametrize(("op", "f", "shapes"), SLOW, ids=ids(SLOW))
def test_slow_ops_match_fp32(op, f, shapes, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    with cpu_kernels(dtype), torch.profiler.profile() as profile:
        found = outputs_and_grads(f, inputs, dtype, signs)
    assert f"aten::{op.split('.')[0]}" in {event.name for event in profile.events()}
    assert {t.dtype for t in found} == {dtype}
    assert error(found, outputs_and_grads(f, inputs, torch.float32, signs)) <= 2 * torch.finfo(dtype).eps


@halves
@pytest.mark.parametrize(("op", "f", "inputs"), INEXACT, ids=ids(INEXACT))
def test_long_sums_are_right_only_with_the_override(op, f, inputs, dtype, monkeypatch):
    exact = outputs_and_grads(f, inputs, torch.float32, torch.ones)
    with cpu_kernels(dtype):
        found = outputs_and_grads(f, inputs, dtype, torch.ones)
    assert {t.dtype for t in found} == {dtype}
    assert error(found, exact) < 0.02

    monkeypatch.setattr(kernels, "INEXACT", [other for other in kernels.INEXACT if other != op])
    kernels._kernels.cache_clear()
    with cpu_kernels(dtype):
        assert error(outputs_and_grads(f, inputs, dtype, torch.ones), exact) > 0.1


@halves
def test_fp32_and_float64_keep_their_bits(dtype):
    cases = [(f, [torch.randn(shape) for shape in shapes]) for _, f, shapes in SLOW]
    cases += [(f, inputs) for _, f, inputs in INEXACT]
    for f, inputs in cases:
        for wide in (torch.float32, torch.float64):
            before = outputs_and_grads(f, inputs, wide, signs)
            with cpu_kernels(dtype):
                assert_close(outputs_and_grads(f, inputs, wide, signs), before, rtol=0, atol=0)


@halves
@pytest.mark.parametrize(
    "norm", [lambda x, w, b: F.layer_norm(x, (4,), w, b), lambda x, w, b: F.group_norm(x, 2, w, b)]
)
@pytest.mark.parametrize("affine", [(True, True), (True, False), (False, False)])
def test_norm_layers_with_fp32_parameters(norm, affine, dtype):
    x = (ramps()[:, None] + torch.rand(N, 4, 4)).to(dtype)
    weights = [torch.randn(4, requires_grad=True) if present else None for present in affine]
    results = []
    for wide, scope in [(torch.float32, nullcontext()), (dtype, cpu_kernels(dtype))]:
        inputs = x.to(wide).requires_grad_()
        with scope:
            out = norm(inputs, *weights)
            wanted = [inputs, *(w for w in weights if w is not None)]
            results.append(torch.autograd.grad(out, wanted, (signs(out.shape) + 1).to(wide)))
    exact, found = results
    assert [t.dtype for t in found] == [dtype, *[torch.float32] * sum(affine)]
    assert error(found, exact) < 4 * torch.finfo(dtype).eps


@halves
@pytest.mark.parametrize(("m", "n"), [(1100, 30), (30, 1100), (600, 600)])
@pytest.mark.parametrize("bias", ["none", "row", "column", "full"])
def test_large_products_are_computed_in_blocks(m, n, bias, dtype, monkeypatch):
    monkeypatch.setattr(widened, "BLOCK", 1)
    added = {"none": [], "row": [(n,)], "column": [(m, 1)], "full": [(m, n)]}[bias]
    inputs = [torch.randn(shape).to(dtype) for shape in [*added, (m, 20), (20, n)]]
    f = partial(torch.addmm, beta=0.5) if added else torch.mm
    with cpu_kernels(dtype):
        found = outputs_and_grads(f, inputs, dtype, signs)
    assert error(found, outputs_and_grads(f, inputs, torch.float32, signs)) <= torch.finfo(dtype).eps


@halves
@pytest.mark.parametrize("bias", [[], [(40,)]], ids=["no bias", "bias"])
@pytest.mark.parametrize("frozen", [None, 0, 1], ids=["both", "only the weight", "only the input"])
def test_large_convolutions_get_their_gradients_in_blocks(frozen, bias, dtype, monkeypatch):
    def gradients(dtype):
        leaves = [t.detach().to(dtype).requires_grad_(i != frozen) for i, t in enumerate(inputs)]
        out = F.conv2d(*leaves, padding=1)
        return torch.autograd.grad(out, [t for t in leaves if t.requires_grad], signs(out.shape).to(dtype))

    monkeypatch.setattr(widened, "BLOCK", 1)
    inputs = [torch.randn(shape).to(dtype) for shape in [(2, 4, 5, 5), (40, 4, 3, 3), *bias]]
    with cpu_kernels(dtype):
        found = gradients(dtype)
    assert error(found, gradients(torch.float32)) <= torch.finfo(dtype).eps


def test_the_memory_format_is_kept():
    x = torch.randn(2, 4, 8, 8).half().to(memory_format=torch.channels_last).requires_grad_()
    with cpu_kernels(torch.float16):
        out = F.conv2d(x, torch.randn(4, 4, 3, 3).half())
        (grad,) = torch.autograd.grad(out, x, out)
    assert out.is_contiguous(memory_format=torch.channels_last) and grad.stride() == x.stride()


def test_ops_in_place_write_through_views_and_round_once():
    base = torch.zeros(2, 3, dtype=torch.float16)
    with cpu_kernels(torch.float16):
        column = base[:, 1]
        assert column.index_add_(0, SAME, torch.ones(N).half()) is column
        base[torch.tensor([1]), 2] = 5
    assert base.tolist() == [[0, N, 0], [0, 0, 5]]


def test_sparse_gradients_and_second_derivatives():
    w = torch.ones(3, 2, dtype=torch.float16, requires_grad=True)
    with cpu_kernels(torch.float16):
        (sparse,) = torch.autograd.grad(F.embedding(torch.tensor([1, 1]), w, sparse=True).sum(), w)
        (first,) = torch.autograd.grad((w @ w.T).sum(), w, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), w)
    assert sparse.to_dense().tolist() == [[0, 0], [2, 2], [0, 0]]
    assert first.tolist() == second.tolist() == [[6, 6]] * 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: torch.ones(2, 2).half() @ torch.ones(2, 2), "same dtype"),
        (lambda: torch.ones(2, 2) @ torch.ones(2, 2).half(), "same dtype"),
        (lambda: torch.ones(2, 3).half() @ torch.ones(2, 3).half(), r"\(2x3 and 2x3\)"),
        (lambda: torch.ones(9000, 3000).half() @ torch.ones(2, 3).half(), r"\(9000x3000 and 2x3\)"),
        (lambda: torch.ones(2).half().index_add_(0, SAME[:2], torch.ones(2)), "same scalar type"),
        (lambda: F.conv1d(torch.ones(1, 1, 3).half(), torch.ones(1, 1, 3)), "should be the same|expected scalar type"),
    ],
)
def test_mistakes_get_torchs_own_error(mistake, message):
    with cpu_kernels(torch.float16), pytest.raises(RuntimeError, match=message):
        mistake()


def test_other_dtypes_are_refused():
    with pytest.raises(ValueError, match=r"not torch\.float32"), cpu_kernels(torch.float32):
        pass
