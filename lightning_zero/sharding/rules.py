"""Chooses how each torch operator runs on sharded tensors, and holds the rules that change no shard."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_zero import torch_internals as internals
from lightning_zero.sharding import elementwise, handover, writes
from lightning_zero.sharding.operands import Args, Kwargs, borrowed
from lightning_zero.sharding.shard import lazy_cast
from lightning_zero.sharding.tensor import ShardedTensor, Window, wrap
from lightning_zero.torch_internals import Op

aten = torch.ops.aten
Rule = Callable[[Op, Args, Kwargs], Any]

# Their schemas do not say that they return views.
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.lift}
_LIKE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like}
_READ_NO_VALUES = _LIKE | {
    *(aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided),
}
HALF = (torch.bfloat16, torch.float16)
# Told of each cast that autocast makes of a parameter, and of that parameter.
on_cast: list[Callable[[ShardedTensor, ShardedTensor], None]] = []


def read(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op(*borrowed(args), **(dict(zip(kwargs, borrowed(kwargs.values()), strict=True)) if kwargs else kwargs))


def _meta(tensor: ShardedTensor) -> Tensor:
    source, window, _ = tensor._zero
    return window.on(torch.empty(source.shard.numel, dtype=source.dtype, device="meta"))


@functools.lru_cache(maxsize=2**14)
def _windows(op: Op, window: Window, numel: int, args: Args, kwargs: Args) -> Window | list[Window]:
    views = op(window.on(torch.empty(numel, dtype=window.dtype, device="meta")), *args, **dict(kwargs))
    if isinstance(views, Tensor):
        return Window.of(views, int(views.storage_offset()))
    return [Window.of(view, view.storage_offset()) for view in views]


def view(op: Op, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    if type(base) is not ShardedTensor:
        return read(op, args, kwargs)
    if base.is_inference() != torch.is_inference_mode_enabled():  # a view is an inference tensor when its base is
        with torch.inference_mode(base.is_inference()):
            return view(op, args, kwargs)
    source, window, device = base._zero
    if op is _DETACH:
        if not source.shard.world.computing and (kind := handover.subclass_being_made()):
            return base.whole().as_subclass(kind)
        return wrap(source, window, device)
    rest = tuple([tuple(each) if type(each) is list else each for each in args[1:]])
    numel = source.shard.numel * source.dtype.itemsize // window.dtype.itemsize
    result = _windows(op, window, numel, rest, tuple(kwargs.items()))
    if type(result) is Window:
        return wrap(source, result, device)
    return [wrap(source, each, device) for each in result]  # type: ignore[arg-type]


_DETACH = aten.detach.default


def sharded_or(fallback: Rule) -> Rule:
    """In lockstep, an elementwise result stays sharded; that is how optimizers get sharded state."""

    def rule(op: Op, args: Args, kwargs: Kwargs) -> Any:
        result = elementwise.out_of_place(op, args, kwargs)
        return fallback(op, args, kwargs) if result is None else result

    return rule


def without_values(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op(_meta(args[0]), *args[1:], **{**kwargs, "device": kwargs.get("device") or args[0].device})


def like(op: Op, args: Args, kwargs: Kwargs) -> Any:
    world = args[0].shard.world
    if world.making_optimizers:
        with world.writing(f"optimizer state for shard {args[0].shard.id}") as together:
            if together:
                with world.lockstep("new optimizer state"):
                    return sharded_or(without_values)(op, args, kwargs)
    return sharded_or(without_values)(op, args, kwargs)


def to_copy(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """A 16-bit cast inside a step stays a reference to the shard, or autograd would keep a copy of every weight."""
    tensor, dtype = args[0], kwargs.get("dtype")
    source, window, device = tensor._zero
    world = source.shard.world
    if (
        dtype in HALF
        and world.computing
        and not world.in_lockstep
        and window.dense
        and source.is_shard
        and source.is_weight
        and window.dtype is source.dtype is not dtype
        and window.dtype.is_floating_point
        and (len(kwargs) == 1 or elementwise.keeps_layout(tensor, kwargs))
    ):
        cast = wrap(
            lazy_cast(source.shard, dtype, device), Window(window[0], window[1], window[2], dtype, True), device
        )
        for callback in on_cast:
            callback(cast, tensor)
        return cast
    return sharded_or(read)(op, args, kwargs)


def each_alone(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """A `_foreach_` reduction, without holding every whole at once."""
    return [read(op, ([tensor], *args[1:]), kwargs)[0] for tensor in args[0]]


def batch_norm(op: Op, args: Args, kwargs: Kwargs) -> Any:
    running_mean, running_var, training = args[3:6]
    updates_a_shard = training and ShardedTensor in (type(running_mean), type(running_var))
    return (writes.write if updates_a_shard else read)(op, args, kwargs)


def reshapes_in_place(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if type(args[0]) is not ShardedTensor:
        return op(args[0], *(each.whole() if type(each) is ShardedTensor else each for each in args[1:]), **kwargs)
    if op.overloadpacket is aten.detach_:
        return args[0]
    tensor, (source, _, device) = args[0], args[0]._zero
    if op.overloadpacket is aten.resize_ and tensor.shape == tuple(args[1]):
        return tensor
    if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
        raise RuntimeError(
            f"`{op.overloadpacket.__name__}` cannot give a sharded tensor other memory. Assign to `.data` instead, or "
            "call it inside `with lightning_zero.gathered(module):`."
        )
    reshaped = op(_meta(tensor), *args[1:], **kwargs)
    window = Window.of(reshaped, reshaped.storage_offset())
    internals.restride(tensor, *window[:3])
    tensor._zero = source, window, device
    return tensor


def _rule_for(op: Op) -> Rule:
    packet, schema = op.overloadpacket, internals.schema(op)
    if op is handover.CAN_TAKE_DATA:
        return lambda _, args, kwargs: handover.can_take_data(*args)
    if decomposed := internals.decomposition(op):
        return lambda _, args, kwargs: decomposed(*args, **kwargs)
    if packet in (aten._conj, aten._neg_view):  # they set a flag, which a window does not have
        return lambda _, args, kwargs: op(args[0].whole())
    if op.is_view or packet in _UNDECLARED_VIEWS:
        return view
    if torch.Tag.inplace_view in op.tags or packet is aten.set_:
        return reshapes_in_place
    if packet is aten._cudnn_rnn_flatten_weight:  # cuDNN copies the weights together at each call instead
        return lambda _, args, kwargs: args[0][0].new_empty(0)
    if any(each.name == "scalars" and str(each.type) == "Tensor" for each in schema.arguments):
        # `_foreach_addcmul` and its kin, with their scalars in one plain vector.
        return lambda _, args, kwargs: packet.ScalarList(*args[:-1], args[-1].tolist(), **kwargs)
    if op in writes.BATCH_NORMS:
        return batch_norm
    if schema.is_mutable or op.namespace == "c10d":
        return writes.write
    if packet is aten._to_copy:
        return to_copy
    if packet in _READ_NO_VALUES:
        return like if packet in _LIKE else without_values
    if packet in elementwise.FOREACH_REDUCTIONS:
        return each_alone
    if elementwise.is_elementwise(op) and [str(each.type) for each in schema.returns] in (["Tensor"], ["List[Tensor]"]):
        return sharded_or(read)
    return read


class _Rules(dict[Op, Rule]):
    def __missing__(self, op: Op) -> Rule:
        self[op] = _rule_for(op)
        return self[op]


ShardedTensor.rules = _Rules()


def shortcut(*ops: Op) -> Callable[[Rule], Rule]:
    """Puts a faster rule in front of an operator's general one. It returns NotImplemented to pass."""

    def register(fast: Rule) -> Rule:
        def rule(op: Op, args: Args, kwargs: Kwargs) -> Any:
            result = fast(op, args, kwargs)
            return general[op](op, args, kwargs) if result is NotImplemented else result

        general = {op: ShardedTensor.rules[op] for op in ops}
        ShardedTensor.rules.update(dict.fromkeys(ops, rule))
        return fast

    return register
