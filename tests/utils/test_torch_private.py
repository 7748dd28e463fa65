"""Each private torch API still does what learnkit relies on."""

import copy
import time
import weakref

import pytest
import torch
from torch import DispatchKey, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from learnkit._utils import torch_private as private


def test_onednn_can_be_asked_about_half_dtypes():
    for dtype, name in [(torch.float16, "fp16"), (torch.bfloat16, "bf16")]:
        built = torch.backends.mkldnn.is_available()
        assert private.onednn_computes_in(dtype) == (
            built and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
        )


@pytest.mark.filterwarnings("ignore:.*(\n.*)*Overriding a previously registered kernel")
def test_a_kernel_is_overridden_while_its_registration_lives():
    stock, x = private.stock_kernel("mv"), torch.ones(2, 2)
    registration = private.override_kernels([("mv", DispatchKey.CPU, lambda keys, *args: -stock(keys, *args))])
    assert x.mv(x[0]).tolist() == [-2, -2]
    del registration
    assert x.mv(x[0]).tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:.*(\n.*)*Overriding a previously registered kernel")
def test_an_interrupted_override_is_undone_though_the_traceback_is_kept():
    def kernels():
        yield "mv", DispatchKey.CPU, lambda keys, a, b: b
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept:
        private.override_kernels(kernels())
    assert kept.tb and torch.ones(2, 2).mv(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:.*(\n.*)*Overriding a previously registered kernel")
def test_a_kernel_outlives_its_registration_for_threads_that_wait_in_it_and_is_then_freed(monkeypatch):
    def kernel(keys, a, b):
        return b

    def others_come_and_go(at):
        monkeypatch.setattr(private, "monotonic", lambda: at)
        for _ in range(200):
            private.override_kernels([("mv", DispatchKey.CPU, lambda keys, a, b: b)])  # torch keeps the last one.

    now, alive = time.monotonic(), weakref.ref(kernel)
    monkeypatch.setattr(private, "_retired_kernels", type(private._retired_kernels)())
    registration = private.override_kernels([("mv", DispatchKey.CPU, kernel)])
    del kernel
    others_come_and_go(at=now + 60)
    del registration
    others_come_and_go(at=now + 60.5)
    assert alive() is not None
    others_come_and_go(at=now + 62)
    assert alive() is None


@pytest.mark.parametrize("hidden", [False, True])
def test_the_compiler_skips_a_hidden_function_and_what_it_calls(hidden):
    graphs = []

    def inner(x):
        return x.sin()

    def outer(x):
        return inner(x.cos())

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    torch.compile(private.hide_from_compiler(outer) if hidden else outer, backend=backend)(torch.ones(2))
    assert len(graphs) == (0 if hidden else 1)


def test_saved_tensor_hooks_can_be_read():
    hooks = (lambda t: t, lambda t: t)
    assert private.current_saved_tensor_hooks() == (torch.Tensor.detach, torch.Tensor.detach)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert private.current_saved_tensor_hooks() == hooks


def test_torch_func_forbids_saved_tensor_hooks():
    seen = [private.can_hook_saved_tensors()]
    torch.func.grad(lambda x: seen.append(private.can_hook_saved_tensors()) or x)(torch.tensor(1.0))
    assert seen == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_backward_adds_to_the_gradients_and_frees_the_graph(dtype):
    w = torch.tensor([1.0, 2.0], dtype=dtype, requires_grad=True)
    for _ in range(2):
        private.backward(loss := w.square().sum())
    assert w.grad.tolist() == [4, 8]
    with pytest.raises(RuntimeError, match="a second time"):
        private.backward(loss)
    with pytest.raises(RuntimeError, match="does not require grad"):
        private.backward(loss.detach())


def test_a_callback_runs_after_the_whole_backward_pass():
    w, seen = torch.ones((), requires_grad=True), []
    out = 3 * w
    out.register_hook(lambda grad: private.after_this_backward(lambda: seen.append(w.grad.item())))
    out.backward()
    assert seen == [3]


def test_an_altered_loader_leaves_the_original_alone():
    loader = DataLoader(range(4), batch_size=2, num_workers=1, persistent_workers=True, timeout=60)
    altered = private.altered_loader(loader, batch_sampler=[[3], [0, 1]], num_workers=0)
    assert [batch.tolist() for batch in altered] == [[3], [0, 1]]
    assert list(loader.batch_sampler) == [[0, 1], [2, 3]] and loader.num_workers == 1


def test_the_tables_of_parameters_and_buffers_are_live():
    norm, weight, mean = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2)), torch.ones(2)
    private.own_parameters(norm)["weight"] = weight
    private.own_buffers(norm)["running_mean"] = mean
    assert norm.weight is weight and norm.running_mean is mean


@pytest.mark.parametrize(
    "cast",
    [nn.Module.half, lambda m: m.to(torch.float16), lambda m: m.type(torch.HalfTensor)],
    ids=["half", "to", "type"],
)
def test_casts_are_caught_on_one_instance_and_can_be_passed_on(cast):
    caught, other, seen = nn.Linear(2, 2), nn.Linear(2, 2), []
    private.catch_casts(caught, lambda convert: seen.append(convert) or caught)
    cast(caught)
    cast(nn.Sequential(caught, other))
    assert (len(seen), caught.weight.dtype, other.weight.dtype) == (2, torch.float32, torch.float16)
    private.stock_cast(caught, seen[0])
    assert caught.weight.dtype == torch.float16


def test_uncompiled():
    model = nn.Linear(2, 2)
    assert private.uncompiled(torch.compile(model, backend="eager")) is model
    assert private.uncompiled(model) is model


def test_edits_in_place_are_counted_but_not_those_through_data():
    tensor = torch.zeros(2)
    before = private.version(tensor)
    tensor.data.add_(1)
    assert private.version(tensor) == before
    tensor.detach()[0] = 2
    assert private.version(tensor) > before


def test_gradient_hooks():
    w = torch.ones(2, requires_grad=True)
    assert private.gradient_hook_tables(w)[0] is None
    w.register_hook(torch.neg)
    assert list(private.gradient_hook_tables(w)[0].values()) == [torch.neg]
    private.gradient_hook_tables(w)[0].clear()
    w.sum().backward()
    assert w.grad.tolist() == [1, 1]


def test_hooks_after_accumulation_have_a_table_of_their_own():
    w, seen = torch.ones(2, requires_grad=True), []
    w.register_post_accumulate_grad_hook(seen.append)
    assert list(private.gradient_hook_tables(w)[1].values()) == [seen.append]
    private.gradient_hook_tables(w)[1].clear()
    w.sum().backward()
    assert seen == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_reentrant_checkpoint_is_told_by_its_node(reentrant):
    out = torch.utils.checkpoint.checkpoint(torch.sin, torch.ones(2, requires_grad=True), use_reentrant=reentrant)
    assert private.is_reentrant_checkpoint(out.grad_fn) == reentrant


@pytest.mark.parametrize("wrap", [lambda m: m, torch.jit.script], ids=["plain", "scripted"])
def test_state_dict_hooks(wrap):
    def note(module, state, *rest):
        seen.append((module, list(state)))

    model, seen = wrap(nn.Linear(1, 1, bias=False)), []
    private.add_state_dict_hooks(model, after_save=note, before_load=note)
    model.load_state_dict(model.state_dict())
    assert seen == [(model, ["weight"])] * 2
    assert [entry.hook for entry in private.load_hooks(vars(model)).values()] == [note]
    plain = private.without_state_dict_hooks(vars(model), note)
    assert not (plain["_state_dict_hooks"] or private.load_hooks(plain)) and private.load_hooks(vars(model))


def test_compiled_code_notices_an_unfrozen_weight():
    torch.compiler.reset()
    model = nn.Linear(2, 2).requires_grad_(False)
    compiled = torch.compile(lambda x: model(x), backend="aot_eager")
    assert not compiled(torch.ones(2)).requires_grad
    private.recheck_when_compiled(model.requires_grad_())
    assert compiled(torch.ones(2)).requires_grad


def test_forward_pre_hooks_are_noticed():
    layer, hooks = nn.Linear(2, 2), [lambda *args: None for _ in range(5)]
    assert private.module_hooks([layer]) == []
    for kind, hook in zip(("forward_pre", "forward", "full_backward_pre", "full_backward"), hooks, strict=False):
        getattr(layer, f"register_{kind}_hook")(hook)
    with nn.modules.module.register_module_forward_hook(hooks[4]):
        assert set(private.module_hooks([layer])) == set(hooks)


def test_spectral_norms():
    old, new = (
        nn.utils.spectral_norm(nn.Linear(2, 3)),
        nn.utils.parametrizations.spectral_norm(nn.ConvTranspose1d(4, 5, 2)),
    )
    found = [(w.shape, dim, len(u), len(v)) for w, dim, u, v in private.spectral_norms(nn.Sequential(old, new))]
    assert found == [((3, 2), 0, 3, 2), ((4, 5, 2), 1, 5, 8)]


def test_replace_children():
    model, other = nn.Sequential(nn.ReLU()), nn.Tanh()
    shallow = copy.copy(model)
    private.replace_children(shallow, {model[0]: other})
    assert (list(shallow), type(model[0])) == ([other], nn.ReLU)


def test_has_compiled_part():
    plain, in_place = nn.Linear(2, 2), nn.Linear(2, 2)
    in_place.compile()
    found = [private.has_compiled_part([module]) for module in (plain, in_place, torch.compile(plain))]
    assert found == [False, True, True]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_is_eager():
    seen, x = [], torch.ones(2, requires_grad=True)

    def f(t):
        seen.append((private.is_eager([t], "cpu"), private.in_func_transform()))
        return t * 2

    f(x)
    torch.func.vmap(f)(x)
    torch.jit.trace(f, x, check_trace=False)
    f(x.to("meta"))
    with private.watching_results(lambda *args: None):
        f(x)
    x.register_hook(f)
    x.sum().backward()
    assert seen == [(True, False), (False, True), *[(False, False)] * 4]


def test_a_view_knows_its_base():
    t = torch.ones(2, 2)
    assert private.view_base(t.T) is t and private.view_base(t) is None


def test_operations_on_lists(device):
    targets = [torch.zeros(2, device=device), torch.zeros(1, device=device)]
    halves = [torch.full_like(t, 2048, dtype=torch.float16) for t in targets]
    private.copy_each(targets, halves)
    private.add_each(targets, [half / 2048 for half in halves])
    private.scale_each(targets, 2.0)
    assert torch.cat(targets).tolist() == [4098] * 3
    private.copy_each([], [])
    private.add_each([], [])
    private.scale_each([], 2.0)


@pytest.mark.parametrize(("value", "raised"), [(4.0, 0), (float("inf"), 1), (float("nan"), 1)])
def test_scale_and_check(value, raised, device):
    targets = [torch.tensor([2.0], device=device), torch.tensor([value], device=device)]
    alarm = torch.zeros((), device=device)
    private.scale_and_check(targets, torch.tensor(0.5, device=device), alarm)
    assert (targets[0].item(), alarm.item()) == (1, raised)


def test_a_function_mode_does_not_see_an_unwatched_block():
    seen, x = [], torch.ones(2)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Watch():
        with private.unwatched():
            torch.sin(x)
        torch.cos(x)
    assert seen == [torch.cos]


def test_plain_names_are_those_of_the_uncompiled_model():
    plain = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(1, 1)))
    compiled = torch.compile(torch.nn.Sequential(torch.compile(plain[0])))
    assert [private.plain_name(key) for key in compiled.state_dict()] == list(plain.state_dict())


def test_module_versions_reach_the_module_that_loads():
    norm = torch.nn.BatchNorm1d(1)
    state = norm.state_dict()
    assert private.module_versions(state) == {"": {"version": 2}}
    del state["num_batches_tracked"]
    assert norm.load_state_dict(state, strict=False).missing_keys
    private.set_module_versions(state, {"": {"version": 1}})  # From before there was such a count.
    assert not norm.load_state_dict(state, strict=False).missing_keys


def test_all_modules_finds_each_module_once():
    shared = torch.nn.Linear(1, 1)
    model = torch.nn.Sequential(shared, torch.nn.Sequential(shared, torch.nn.ReLU()))
    model.register_module("absent", None)
    assert sorted(map(id, private.all_modules(model))) == sorted(map(id, model.modules()))


def test_unsaved_buffers_are_those_that_a_state_dict_leaves_out():
    norm = torch.nn.BatchNorm1d(1)
    norm.register_buffer("carry", torch.zeros(1), persistent=False)
    assert private.unsaved_buffers(norm) == dict(norm.named_buffers()).keys() - norm.state_dict().keys() == {"carry"}


def test_results_are_watched_in_backward_too():
    w, results = torch.ones(3, requires_grad=True), []
    loss = (w * torch.tensor([1.0, 2.0, 3.0])).sum()
    with private.watching_results(lambda args, result: results.append(result)):
        loss.backward()
    assert any(torch.equal(result, w.grad) for result in results)


def test_tensors_with_gradient_hooks_are_found():
    plain, before, after = (torch.ones(1, requires_grad=True) for _ in range(3))
    before.register_hook(torch.neg)
    after.register_post_accumulate_grad_hook(print)
    assert list(map(id, private.with_gradient_hooks([plain, before, after]))) == [id(before), id(after)]


def test_an_optimizers_step_hooks_are_found():
    opt = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    with (
        opt.register_step_pre_hook(abs),
        opt.register_step_post_hook(min),
        register_optimizer_step_pre_hook(max),
        register_optimizer_step_post_hook(sum),
    ):
        assert {abs, min, max, sum} <= set(private.step_hooks(opt))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_device_leaves_a_fused_step_out(kind, device):
    w = torch.ones(2, requires_grad=True, device=device)
    opt, w.grad = kind([w], 0.5, weight_decay=0, fused=True), torch.full_like(w, torch.inf)
    private.step_unless(opt, torch.ones((), device=device))
    w.grad = torch.ones_like(w)
    private.step_unless(opt, torch.zeros((), device=device))
    assert w.tolist() == pytest.approx([0.5, 0.5]) and opt.state[w]["step"] == 1 and not hasattr(opt, "found_inf")


@pytest.fixture
def sharded():
    """One of two ranks, in a process group that sends nothing."""
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    yield fully_shard(nn.Sequential(fully_shard(model[0], mesh=mesh), model[1]), mesh=mesh)
    torch.distributed.destroy_process_group()


def test_fsdp_tells_its_shards_and_the_order_of_its_gather(sharded):
    layer = sharded[0]
    assert private.local_shard(layer.weight) is private.local_shard(layer.weight)
    assert private.local_shard(layer.weight).shape == (2, 4)
    assert private.gathered_weights(layer) == [([layer], 2, 8), ([layer], 1, 2)]


def test_fsdp_frees_the_weights_of_a_pass_that_had_no_backward(sharded):
    private.prepare_fsdp(sharded)
    shard = sharded[1].weight
    sharded(torch.ones(1, 4))
    assert sharded[1].weight is not shard
    private.reset_fsdp(sharded)
    assert sharded[1].weight is shard


def test_fsdps_class_and_hooks_are_told_from_the_users(sharded):
    (layer := sharded[0]).register_forward_hook(print)
    assert [private.is_fsdp_hook(hook) for hook in layer._forward_hooks.values()] == [True, False]
    kind, attributes = private.without_fsdp(layer)
    assert kind is nn.Linear and attributes.keys() == vars(nn.Linear(1, 1)).keys()
    assert list(attributes["_forward_hooks"].values()) == [print] and not attributes["_forward_pre_hooks"]


def test_the_first_parameter_is_the_one_that_torch_lists_first():
    model = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(2, affine=False), nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2))
    for part in (model, torch.jit.script(model), model[1]):
        assert private.first_parameter(part) is next(part.parameters(), None)


def test_a_routed_call_replaces_the_modules_own_and_is_not_copied():
    layer, x = nn.Linear(1, 1), torch.ones(1)
    layer.register_forward_hook(lambda layer, args, y: y * 0)
    private.route_call(layer, call := lambda x: private.plain_call(layer, x) + 5)
    assert layer(x) == 5 and private.routed_call(layer) is call and private.is_compiled(layer)
    assert private.routed_call(copy.deepcopy(layer)) is None
    private.route_call(layer, None)
    assert layer(x) == 0 and not private.is_compiled(layer)


def test_the_tables_of_a_module_show_each_kind_of_edit():
    layer = nn.BatchNorm1d(1)
    tables = private.module_tables([layer])
    edits = [
        lambda: setattr(layer, "note", 1),
        lambda: setattr(layer, "more", nn.Parameter(torch.ones(1))),
        lambda: layer.register_buffer("seen", None),
        lambda: layer.add_module("child", None),
        lambda: layer.register_forward_hook(print),
        lambda: layer.register_full_backward_hook(print),
    ]
    for edit in edits:
        before = sum(map(len, tables))
        edit()
        assert sum(map(len, tables)) == before + 1


def test_modes_and_saved_tensor_hooks_are_seen():
    assert not private.function_modes() and not private.saved_tensors_are_hooked()
    with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode() as mode, torch.autograd.graph.save_on_cpu():
        assert private.function_modes() == [mode] and private.saved_tensors_are_hooked()


def test_where_a_backward_pass_ends():
    x, found = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: found.append(private.backward_ends_at(y.grad_fn)))
    for wanted in (y, x):
        torch.autograd.grad(y * 3, wanted, retain_graph=True)
    y.backward()
    assert found == [True, False, False]


def test_copies_and_counts_of_many_tensors(device):
    sources = [torch.tensor([torch.nan, -0.0], device=device), torch.tensor(2**53 + 1, device=device)]
    copies = private.clone_each(sources)
    torch.testing.assert_close(copies, sources, equal_nan=True, rtol=0, atol=0)
    private.add_each(copies, 1)
    assert copies[1] == sources[1] + 1 == 2**53 + 2


@pytest.mark.cuda
def test_cublas_goes_on_without_its_workspaces():
    x = torch.ones(2, 2, device="cuda")
    before = x @ x
    private.forget_cublas_workspaces()
    assert (x @ x).equal(before)
