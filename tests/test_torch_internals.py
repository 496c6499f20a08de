"""One check of what the engine expects from each private torch API, so that a new torch fails here first."""

import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import CheckpointPolicy

from lightning_zero import torch_internals as internals

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    """Raises the name of every operator that it is given."""

    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise LookupError(str(op))


def wrapper(shape=(2, 3), stride=(3, 1), offset=0, kind=Wrapper):
    return internals.make_wrapper(kind, shape, stride, offset, None, torch.float16, torch.strided, torch.device("cpu"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def test_a_wrapper_has_the_given_layout_and_sends_operators_to_dispatch():
    tensor = wrapper((2, 3), (1, 2), 4)
    assert (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype) == ((2, 3), (1, 2), 4, torch.float16)
    with pytest.raises(LookupError, match=r"aten\.sin"):
        tensor.sin()


def test_a_dispatcher_on_the_object_comes_before_that_of_its_class():
    tensor = wrapper()
    tensor.__torch_dispatch__ = lambda *_: torch.ones(1)
    assert tensor.sin() == 1


def test_restride_changes_a_wrapper_without_dispatch():
    internals.restride(tensor := wrapper(), (3, 1, 2), (1, 1, 3), 0)
    assert (tensor.shape, tensor.stride()) == ((3, 1, 2), (1, 1, 3))


def test_refuse_pointers_makes_native_code_raise():
    internals.refuse_pointers(tensor := wrapper())
    with pytest.raises(RuntimeError, match="custom op"):
        torch.utils.dlpack.to_dlpack(tensor)


def test_native_references_counts_holders_in_cpp():
    grad, parameter = torch.ones(2), nn.Parameter(torch.ones(2))
    alone = internals.native_references(grad)
    parameter.grad = grad
    assert internals.native_references(grad) == alone + 1


def test_swap_contents_keeps_attributes_and_weak_references():
    first, second = nn.Parameter(torch.ones(5)), wrapper()
    first.note, reference = "kept", weakref.ref(first)
    internals.swap_contents(first, second)
    assert (type(first), first.shape, first.note) == (Wrapper, (2, 3), "kept") and reference() is first
    assert type(second) is nn.Parameter and second.sum() == 5


def test_hooks_move_between_tensors():
    first, second, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    assert internals.gradient_hooks(first) is None and internals.accumulation_hooks(first) is None
    first.register_hook(lambda grad: grad * 3)
    first.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.item()))
    internals.set_gradient_hooks(second, internals.gradient_hooks(first))
    internals.set_accumulation_hooks(second, internals.accumulation_hooks(first))
    second.backward()
    assert seen == [3]


def test_mark_as_parameter():
    tensor = wrapper()
    assert not isinstance(tensor, nn.Parameter)
    internals.mark_as_parameter(tensor)
    assert isinstance(tensor, nn.Parameter)


def test_storage_users_counts_aliases():
    tensor = torch.ones(4)
    alias = tensor.detach()
    assert internals.storage_users(tensor) == 2
    del alias
    assert internals.storage_users(tensor) == 1


def test_is_dense_allows_any_order_but_no_gap_or_overlap():
    tensor = torch.ones(4, 6)
    assert [internals.is_dense(each) for each in (tensor.t(), tensor[:, ::2], tensor[0].expand(2, 6))] == [1, 0, 0]


def test_version_counts_writes():
    before = internals.version(tensor := torch.ones(2))
    tensor[0].add_(1)
    assert internals.version(tensor) == before + 1


def test_schema_tells_what_an_operator_writes():
    arguments = internals.schema(aten.add.out).arguments
    assert [each.name for each in arguments if each.alias_info and each.alias_info.is_write] == ["out"]


def test_only_composite_operators_decompose():
    x, weight = torch.randn(2, 3), torch.randn(4, 3)
    assert torch.equal(internals.decomposition(aten.linear.default)(x, weight), x @ weight.t())
    assert internals.decomposition(aten.mm.default) is None


def test_allow_foreach_clipping_hands_over_a_list():
    class Gradient(Wrapper):
        pass

    internals.allow_foreach_clipping(Gradient)
    with pytest.raises(LookupError, match="_foreach_norm"):
        nn.utils.get_total_norm([wrapper(kind=Gradient)], foreach=True)


def test_after_backward_runs_when_the_gradients_are_there():
    leaf, seen = torch.ones(1, requires_grad=True), []
    loss = leaf * 2
    loss.register_hook(lambda _: internals.after_backward(lambda: seen.append(leaf.grad.item())))
    loss.backward()
    assert seen == [2]


def test_will_accumulate_tells_backward_from_grad():
    leaf, other, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    node, loss = torch.autograd.graph.get_gradient_edge(leaf).node, leaf * other
    loss.register_hook(lambda _: seen.append(internals.will_accumulate(node)))
    loss.backward(retain_graph=True)
    loss.backward(inputs=[other], retain_graph=True)
    torch.autograd.grad(loss, leaf)
    assert seen == [True, False, False]


def test_collectives_issued_counts_those_of_the_default_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        before = internals.collectives_issued(torch.distributed.group.WORLD)
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
        assert internals.collectives_issued(torch.distributed.group.WORLD) == before + 1
    finally:
        dist.destroy_process_group()


def test_a_modules_tables_are_live():
    module = nn.BatchNorm1d(2)
    internals.own_buffers(module)["running_mean"] = buffer = torch.ones(2)
    internals.set_own_parameters(module, table := dict(internals.own_parameters(module)))
    table["weight"] = weight = nn.Parameter(torch.ones(2))
    assert module.running_mean is buffer and module.weight is weight


def test_names_ignored_by_ddp():
    module = nn.Linear(2, 2)
    assert not list(internals.names_ignored_by_ddp(module))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    with internals.ignored_by_ddp(module, {"weight"}):
        assert list(internals.names_ignored_by_ddp(module)) == ["bias", "weight"]
    assert list(internals.names_ignored_by_ddp(module)) == ["bias"]


def stepper(kind):
    parameters = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    for parameter in parameters:
        parameter.grad = torch.ones(1)
    return parameters, kind(parameters, lr=0.5)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_filter_step_groups_leaves_parameters_out_until_it_is_undone(kind):
    parameters, optimizer = stepper(kind)
    internals.filter_step_groups(optimizer, lambda group: {**group, "params": group["params"][:1]})
    optimizer.step()
    assert parameters[0] != 0 and parameters[1] == 0
    internals.filter_step_groups(optimizer, None)
    optimizer.step()
    assert parameters[1] != 0


def test_add_first_post_hook():
    optimizer, seen = stepper(torch.optim.SGD)[1], []
    optimizer.register_step_post_hook(lambda *_: seen.append("theirs"))
    internals.add_first_post_hook(optimizer, lambda *_: seen.append("ours"))
    optimizer.step()
    assert seen == ["ours", "theirs"]


def test_steps_like_sees_an_overridden_step():
    class Renamed(torch.optim.Adam):
        pass

    class Changed(torch.optim.Adam):
        def step(self):
            super().step()

    kinds = torch.optim.Adam, torch.optim.AdamW, Renamed, Changed, torch.optim.SGD
    assert [internals.steps_like(stepper(kind)[1], torch.optim.Adam) for kind in kinds] == [1, 1, 1, 0, 0]


def test_is_profiling():
    with torch.profiler.profile():
        assert internals.is_profiling()
    assert not internals.is_profiling()


def test_compiler_is_asking_knows_the_compiler_from_others():
    answers = []

    class Asked(Wrapper):
        @property
        def __tensor_flatten__(self):
            answers.append(internals.compiler_is_asking())
            raise AttributeError

    is_traceable_wrapper_subclass(tensor := wrapper(kind=Asked))
    assert answers == [False]
    torch.compile(lambda each: each, backend="eager")(tensor)
    assert answers[1:] and all(answers[1:])


def test_never_compile_covers_methods_and_what_they_call():
    def callee(x):
        return x.cos()

    @internals.never_compile
    class Plain:
        def method(self, x):
            return callee(x.sin())

    counter, plain = CompileCounter(), Plain()
    torch.compile(lambda x: plain.method(x + 1), backend=counter)(torch.ones(2))
    assert counter.op_count == 1


def test_graph_break_leaves_a_call_out_of_the_graph():
    @torch.library.custom_op("tests::untraceable", mutates_args=())
    def untraceable(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @untraceable.register_fake
    def _(x):
        raise internals.graph_break(torch.ops.tests.untraceable.default)

    counter = CompileCounter()
    assert torch.compile(lambda x: torch.ops.tests.untraceable(x + 1) + 1, backend=counter)(torch.ones(1)) == 5
    assert counter.frame_count == 2


def test_recompute_in_backward_marks_the_latest_call():
    def traced(x):
        x = x.sin().sin()
        internals.recompute_in_backward(aten.sin.default)
        return x

    nodes = [node for node in make_fx(traced)(torch.ones(1)).graph.nodes if node.op == "call_function"]
    assert [node.meta.get("recompute") for node in nodes] == [None, CheckpointPolicy.MUST_RECOMPUTE]


def test_as_view_result_shares_the_storage():
    class Traceable(Wrapper):
        __tensor_flatten__ = __tensor_unflatten__ = None

    base = wrapper(kind=Traceable)
    view = internals.as_view_result(aten.t.default, (base,), {}, wrapper((3, 2), (1, 3), kind=Traceable))
    assert view.untyped_storage() is base.untyped_storage()


def test_a_shared_gradient_is_told_from_a_private_one():
    is_shared, verdicts = internals.shared_gradient_test(), []
    weight, x = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3, requires_grad=True)
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_prehook(lambda grads: verdicts.append(is_shared(grads[0])))
    for use in (torch.nn.functional.linear, torch.mul, torch.add, lambda x, weight: x + weight.t()):
        use(x.exp(), weight).exp().sum().backward()
    assert verdicts == [False, False, True, True]
