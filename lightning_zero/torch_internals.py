"""The private torch APIs that the engine relies on. `tests/test_torch_internals.py` checks each of them."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _foreach_utils, _python_dispatch
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.hooks import RemovableHandle

Op = OpOverload
_Target = TypeVar("_Target")
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunction
make_wrapper: Any = Tensor._make_wrapper_subclass
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_IGNORED = "_ddp_params_and_buffers_to_ignore"


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Swaps what two tensor objects are, and leaves each its attributes.

    `torch.utils.swap_tensors` refuses a tensor with a weak reference, as every RNN weight has.
    """
    first.__class__, second.__class__ = second.__class__, first.__class__
    torch._C._swap_tensor_impl(first, second)


def gradient_hooks(tensor: Tensor) -> Any:
    """What `register_hook` has added to a tensor, or None."""
    return tensor._backward_hooks


def set_gradient_hooks(tensor: Tensor, hooks: Any) -> None:
    tensor._backward_hooks = hooks


def accumulation_hooks(tensor: Tensor) -> Any:
    """What `register_post_accumulate_grad_hook` has added to a tensor, or None."""
    return tensor._post_accumulate_grad_hooks


def set_accumulation_hooks(tensor: Tensor, hooks: Any) -> None:
    tensor._post_accumulate_grad_hooks = hooks


def mark_as_parameter(tensor: Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` hold for a tensor subclass."""
    tensor._is_param = True  # type: ignore[attr-defined]


def storage_users(tensor: Tensor) -> int:
    """How many tensors share this one's memory, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def native_references(tensor: Tensor) -> int:
    """How many holders a tensor has in C++, such as a `.grad` slot or an autograd node."""
    return tensor._use_count()  # type: ignore[attr-defined]


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a range of memory, in any order of dimensions."""
    return torch.ops.aten.is_non_overlapping_and_dense(tensor)


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def decomposition(op: Op) -> Callable[..., Any] | None:
    """The kernel that spells `op` in other operators. Under `inference_mode`, torch leaves that step to us."""
    if torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _COMPOSITE
    ):
        return lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)
    return None


def allow_foreach_clipping(tensor_type: type) -> None:
    """Lets `clip_grad_norm_` hand over all gradients of this type in one call."""
    _foreach_utils._foreach_supported_types.append(tensor_type)  # type: ignore[arg-type]


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the backward pass that is running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward pass writes to this leaf's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # `autograd.grad` asked for this leaf
        return False


@functools.cache
def shared_gradient_test() -> Callable[[Tensor], bool]:
    """A test, for use in a node's pre-hook, of whether anything else holds the gradient that it was handed."""

    def references(grad: Any) -> tuple[int, int]:
        return native_references(grad), 0 if grad._base is None else native_references(grad._base)

    # What autograd itself holds differs between releases, so it is counted on a gradient that nothing shares.
    counts = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(2, 2, dtype=torch.float32, device="cpu", requires_grad=True)
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        node.register_prehook(lambda grads: counts.append(references(grads[0])))
        (2 * leaf.t()).sum().backward()
    ((own, of_base),) = counts

    def is_shared(grad: Tensor) -> bool:
        if grad.layout is not torch.strided:
            return False
        count, base_count = references(grad)
        return count > own or base_count > of_base or storage_users(grad) > 1 + bool(base_count)

    return is_shared


def collectives_issued(group: Any) -> int:
    """How many collectives this rank has started on a process group."""
    return group._get_sequence_number_for_group()


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table behind `module.buffers(recurse=False)`."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table behind `module.parameters(recurse=False)`."""
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def names_ignored_by_ddp(module: nn.Module) -> Iterator[str]:
    yield from getattr(module, _IGNORED, ())


@contextmanager
def ignored_by_ddp(module: nn.Module, names: set[str]) -> Iterator[None]:
    """Adds to `names_ignored_by_ddp` for a while."""
    earlier = vars(module).get(_IGNORED)
    vars(module)[_IGNORED] = [*names_ignored_by_ddp(module), *names]
    try:
        yield
    finally:
        del vars(module)[_IGNORED]
        if earlier is not None:
            vars(module)[_IGNORED] = earlier


def filter_step_groups(optimizer: torch.optim.Optimizer, keep: Callable[[dict], dict] | None) -> None:
    """Has a stock Adam or SGD step over `keep(group)` instead of each group. None undoes it.

    This sits inside `step`, so closures, step hooks and schedulers see the optimizer as they always do.
    """
    vars(optimizer).pop("_init_group", None)
    if keep is not None:
        collect = optimizer._init_group  # type: ignore[attr-defined]
        vars(optimizer)["_init_group"] = lambda group, *lists: collect(keep(group), *lists)


def add_first_post_hook(optimizer: torch.optim.Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    """`register_step_post_hook`, ahead of the hooks that are already there."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def steps_like(optimizer: torch.optim.Optimizer, stock: type) -> bool:
    """Whether an optimizer's step is that of the class `stock`."""

    def original(function: Any) -> Any:
        # torch wraps each class's `step` the first time that the class is used.
        return original(function.__wrapped__) if getattr(function, "hooked", False) else function

    kind: Any = type(optimizer)
    return (
        isinstance(optimizer, stock)
        and original(kind.step) is original(stock.step)  # type: ignore[attr-defined]
        and inspect.unwrap(kind._init_group) is inspect.unwrap(stock._init_group)  # type: ignore[attr-defined]
    )


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def restride(tensor: Tensor, shape: tuple[int, ...], stride: tuple[int, ...], offset: int) -> None:
    """Changes the shape that a wrapper tensor reports."""
    with torch._C._DisableTorchDispatch():
        Tensor.as_strided_(tensor, shape, stride, offset)


def refuse_pointers(wrapper: Tensor) -> None:
    """Has C++ code that asks for a wrapper tensor's memory raise, and recommend a custom operator, and not crash."""
    torch._C._set_throw_on_mutable_data_ptr(wrapper)


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place, as autograd counts it."""
    return tensor._version


_COMPILER = (
    *("torch._dynamo", "torch._functorch._aot", "torch._subclasses", "torch._inductor", "torch._guards"),
    *("torch._higher_order_ops", "torch.fx.experimental"),
)


def compiler_is_asking() -> bool:
    """Whether `torch.compile`'s own code has called the function that calls this one."""
    frame: Any = sys._getframe(2)
    while frame.f_globals is vars(_python_dispatch):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_COMPILER)


def never_compile(target: _Target) -> _Target:
    """`torch.compiler.disable` for a function, or for each method and property of a class, at no cost to a call."""
    for member in vars(target).values() if isinstance(target, type) else [target]:
        accessors = (
            (member.fget, member.fset) if isinstance(member, property) else [getattr(member, "__func__", member)]
        )
        for function in filter(inspect.isfunction, accessors):
            vars(function)["_torchdynamo_disable"] = True
            strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
            torch._C._dynamo.eval_frame.set_code_exec_strategy(inspect.unwrap(function).__code__, strategy)
    return target


def graph_break(op: Op) -> Exception:
    """Raised while tracing, it has `torch.compile` leave this call out of the graph."""
    return UnsupportedOperatorException(op)


def recompute_in_backward(op: Op) -> None:
    """Has a compiled backward repeat the call of `op` that was just traced, where it would have saved the result."""
    if mode := get_proxy_mode():
        node = next(node for node in reversed(mode.tracer.graph.nodes) if node.target is op)
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=2**31)


def as_view_result(op: Op, args: Any, kwargs: Any, result: Any) -> Any:
    """Has the wrapper tensors that a view operator returns share their base's storage, as the compiler expects."""
    return _python_dispatch.return_and_correct_aliasing(op, args, kwargs, result)
