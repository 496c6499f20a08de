"""A tensor with a parameter's true shape, dtype and device, that holds one slice of its values."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_zero import torch_internals as internals
from lightning_zero.runtime.device import HOST, allocate
from lightning_zero.sharding import pointers
from lightning_zero.sharding.shard import Shard, Source


class Window(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    dense: bool  # no gaps and no overlaps, in any order of dimensions

    @classmethod
    def of(cls, tensor: Tensor, offset: int = 0) -> "Window":
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, internals.is_dense(tensor))

    def on(self, flat: Tensor) -> Tensor:
        if flat.dtype is not self.dtype:  # a wider dtype may not divide the whole
            flat = flat[: len(flat) - flat.nbytes % self.dtype.itemsize // flat.itemsize].view(self.dtype)
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)

    def orders_like(self, other: "Window | Tensor") -> bool:
        """Whether both lay the same elements out in the same order."""
        stride = other.stride if isinstance(other, Window) else other.stride()
        return self.shape == other.shape and (
            self.stride == stride
            or all(n < 2 or a == b for n, a, b in zip(self.shape, self.stride, stride, strict=True))
        )

    def flatten(self, tensor: Tensor) -> Tensor:
        """A plain tensor, broadcast to this dense window, as a flat one in the window's memory order."""
        if not self.orders_like(tensor):
            tensor = torch.empty_strided(self.shape, self.stride, dtype=tensor.dtype, device=tensor.device).copy_(
                tensor
            )
        return tensor.as_strided((tensor.numel(),), (1,))


def extent(tensor: Tensor) -> int:
    """How many elements of memory lie between a tensor's first and its last, both included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0


def wrap(source: Source, window: Window, device: torch.device) -> "ShardedTensor":
    shape, stride, offset, dtype, _ = window
    tensor = internals.make_wrapper(ShardedTensor, shape, stride, offset, None, dtype, torch.strided, device)
    tensor._zero = source, window, device
    return tensor


@internals.never_compile
class ShardedTensor(Tensor):
    """Elementwise in-place operators run on the slice, and views write through. Any other operator gathers."""

    __torch_function__ = internals.NO_TORCH_FUNCTION  # type: ignore[assignment]
    rules: ClassVar[dict[internals.Op, Callable[..., Any]]]
    # Told of a parameter that became plain, or of a plain copy of one, since either should be sharded when possible.
    on_plain_parameter: ClassVar[list[Callable[[Tensor], None]]] = []
    building: ClassVar[bool] = False  # inside the Init context
    _zero: tuple[Source, Window, torch.device]

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries rebuild a parameter as `type(parameter)(values)`."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.rules[op](op, args, kwargs or {})

    @property
    def source(self) -> Source:
        return self._zero[0]

    @property
    def window(self) -> Window:
        return self._zero[1]

    @property
    def shard(self) -> Shard:
        return self._zero[0].shard

    def covers_shard(self) -> bool:
        """Whether this tensor is all of its shard, and not a part, a cast or an old value of it."""
        source, window, _ = self._zero
        shard = source.shard
        return source.is_shard and window.dense and window.dtype is shard.dtype and self.numel() == shard.numel

    def borrow(self) -> Tensor:
        """The plain whole, which may share memory with the engine and must not be written to."""
        source, window, device = self._zero
        if source.frozen is not None:
            return window.on(source.frozen)
        buffer, offset = source.shard.lend(source.dtype, device)
        if window.dtype is not source.dtype:
            return window.on(buffer.as_strided((source.shard.numel,), (1,), offset))
        return buffer.as_strided(window.shape, window.stride, offset + window.offset)

    def whole(self, device: torch.device | None = None) -> Tensor:
        """A plain copy. Any rank may call this without the others."""
        if device == HOST and self.covers_shard() and (self.shard.world.size == 1 or not self.shard.home):
            return self.window.on(self.shard.collect(HOST)).clone()
        return self.borrow().to(device or self.device, copy=True)

    @property
    def data(self) -> Tensor:
        data = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        internals.refuse_pointers(data)
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        source, window, device = self._zero
        is_sharded = isinstance(value, ShardedTensor)
        if value is self or (is_sharded and value._zero == self._zero):  # type: ignore[attr-defined]
            return
        if is_sharded and self.building and not self.shard.home:  # no engine yet minds whose shard this is
            become(self, wrap(*value._zero))  # type: ignore[attr-defined]
            return
        alike = value.dtype is window.dtype and value.device == device and value.layout is torch.strided
        owns = isinstance(self, nn.Parameter) or not source.is_weight
        if not (alike and owns and self.covers_shard() and window.orders_like(value)):
            make_plain(self, value.whole() if isinstance(value, ShardedTensor) else value.detach())
            return
        # Whoever kept the old `.data` must go on seeing the old values.
        self._zero, earlier = (Source(source.shard), window, device), weakref.ref(source)
        self.source.is_weight = source.is_weight
        vars(self).pop(HANDLE, None)
        del source
        if (kept := earlier()) is not None:
            kept.freeze(device)
        with torch.no_grad():
            self.data.copy_(value)
        if isinstance(value, ShardedTensor) and value.covers_shard() and isinstance(self, nn.Parameter):
            self.source.donor = weakref.ref(value.source)
            announce_plain(self)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        self.data = self.new_empty(0).set_(*args, **kwargs) if len(args) != 1 or kwargs else args[0]
        return self

    def resize_(self, *args: Any, **kwargs: Any) -> Tensor:
        if (shape := self.new_empty(0, device="meta").resize_(*args, **kwargs).shape) != self.shape:
            self.data = self.whole().requires_grad_(self.requires_grad).resize_(shape)
        return self

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """Autograd would call the hook before the gradient has been reduced, so the engine calls it instead."""
        hooks = vars(self).setdefault(ACCUMULATION_HOOKS, OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def data_ptr(self) -> int:
        """The address of a gathered copy, for kernels that read."""
        world = self.shard.world
        if world.in_lockstep:
            raise RuntimeError(
                "This optimizer updates weights through raw pointers, which cannot reach a sharded tensor. "
                "Use an optimizer that is written in torch operators, such as torch.optim.AdamW."
            )
        if world.computing:
            return pointers.held(world, self.borrow()).data_ptr()
        return self.window.on(pointers.lasting_copy(self.source, self.device)).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        if "_zero" not in vars(self) or internals.compiler_is_asking():
            return super().untyped_storage()
        return pointers.lasting_copy(self.source, self.device).untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        whole = self.window.on(pointers.lasting_copy(self.source, self.device))
        return whole.requires_grad_(self.requires_grad).__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.whole().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # a write would not reach the shard
        return array

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __float__(self) -> float:
        return float(self.borrow())  # `torch.tensor([a, b])` calls this with dispatch turned off

    def share_memory_(self) -> "ShardedTensor":
        return self

    def record_stream(self, stream: Any) -> None:
        pass

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.ndim == 0 else super().__format__(specification)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def _plain_copy(self, device: torch.device | None = None) -> Tensor:
        whole = self.whole(device)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(whole, self.requires_grad)
        return whole.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:  # type: ignore[override]
        if id(self) not in memo:
            if self.shard.world.in_lockstep and not isinstance(self, nn.Parameter):
                memo[id(self)] = self.detach().clone()
                return memo[id(self)]
            memo[id(self)] = result = self._plain_copy()
            vars(result).update(copy.deepcopy(user_attributes(self), memo))
            if isinstance(result, nn.Parameter):
                announce_plain(result)
        return memo[id(self)]

    def __copy__(self) -> Tensor:
        result = self.detach().requires_grad_(self.requires_grad)
        vars(result).update(user_attributes(self))
        return nn.Parameter(result, self.requires_grad) if isinstance(self, nn.Parameter) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.shard.world.size > 1 and self.source.is_shard:
            raise RuntimeError(
                "A sharded tensor cannot be pickled, since this rank holds only a slice of it. Call "
                "`lightning_zero.full_state_dict(module)` on every rank and save its result, or call "
                "`trainer.save_checkpoint(path)` on every rank."
            )
        return self._plain_copy(HOST).__reduce_ex__(protocol)


ACCUMULATION_HOOKS = "_zero_accumulation_hooks"
HANDLE = "_zero_handle"  # what stands for a tensor's source in compiled graphs
internals.allow_foreach_clipping(ShardedTensor)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_zero") and name != "_is_param"}


def announce_plain(parameter: Tensor) -> None:
    for callback in ShardedTensor.on_plain_parameter:
        callback(parameter)


def become(tensor: Tensor, new: Tensor) -> Tensor:
    """Turns the object `tensor` into `new`, keeping its attributes and hooks. Returns what it was, with its `.grad`."""
    was_parameter, hooks = isinstance(tensor, nn.Parameter), internals.gradient_hooks(tensor)
    after = vars(tensor).pop(ACCUMULATION_HOOKS, None) or internals.accumulation_hooks(tensor)
    if was_parameter and not isinstance(new, ShardedTensor | nn.Parameter):
        new = nn.Parameter(new, requires_grad=False)
    new.requires_grad_(tensor.requires_grad and (new.is_floating_point() or new.is_complex()))
    states = vars(tensor).pop("_zero", None), vars(new).pop("_zero", None)
    vars(tensor).pop("_is_param", None)
    vars(tensor).pop(HANDLE, None)
    vars(new).pop(HANDLE, None)
    internals.swap_contents(tensor, new)
    for each, state in zip((new, tensor), states, strict=True):
        if state is not None:
            vars(each)["_zero"] = state
    if hooks is not None:
        internals.set_gradient_hooks(tensor, hooks)
    if isinstance(tensor, ShardedTensor):
        if was_parameter:
            internals.mark_as_parameter(tensor)
            internals.refuse_pointers(tensor)
            tensor.source.is_weight = True
        if after is not None:
            vars(tensor)[ACCUMULATION_HOOKS] = after
    elif after is not None:
        internals.set_accumulation_hooks(tensor, after)
    return new


def make_plain(tensor: ShardedTensor, value: Tensor) -> None:
    """What `tensor.data = value` does to a plain tensor, when `value` cannot go into the same shard."""
    grad = tensor.grad if tensor.is_leaf else None
    # `.grad` must match its tensor when it is assigned, though not afterwards.
    become(tensor, allocate(1, tensor.dtype, tensor.device).reshape(()).expand(tensor.shape))
    tensor.grad = grad
    tensor.data = value
    if isinstance(tensor, nn.Parameter):
        announce_plain(tensor)


def empty_sharded_like(like: ShardedTensor, dtype: torch.dtype | None = None) -> ShardedTensor:
    """Uninitialised, with its slice in the same place as `like`'s. Only in lockstep."""
    shard, dtype = like.shard, dtype or like.dtype
    new = Shard.empty(shard.world, shard.numel, dtype, shard.read().device)
    return wrap(Source(new), like.window._replace(dtype=dtype), like.device)
