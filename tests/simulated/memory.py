"""Device memory with a caching allocator's hazards, and host memory whose every use is seen."""

import math
import weakref
from typing import ClassVar

import torch
from torch import Tensor

from lightning_zero.sharding.operands import tensors_in
from lightning_zero.torch_internals import decomposition, schema
from simulated.ordering import Block, Span, machine

DEVICE = "simulated"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


class DeviceBlock(Block):
    """The worst allocator: a new block may be any that its stream allocated before and has since been freed."""

    used = peak = 0

    def __init__(self, values):
        super().__init__(on_host=False)
        self.values, self._size, self._stream = values, values.nbytes(), machine.stream
        self.accesses = {(each, -1, math.inf, True): work for each, work in self._stream.freed.copy().items()}
        DeviceBlock.used += self._size
        DeviceBlock.peak = max(DeviceBlock.peak, DeviceBlock.used)

    def __del__(self):
        type(self).used -= self._size
        freed = self._stream.freed
        for work in self.accesses.values():
            if work.timeline not in freed or freed[work.timeline].tick < work.tick:
                freed[work.timeline] = work


def replaced(replace, value):
    """`value` with each tensor replaced. A recursive closure would be a cycle, and put off the freeing of blocks."""
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, dict):
        return {name: replaced(replace, each) for name, each in value.items()}
    return type(value)(replaced(replace, each) for each in value) if type(value) in (list, tuple) else value


def call_with(replace, function, args, kwargs):
    return function(*replaced(replace, args), **replaced(replace, kwargs))


def is_on_device(tensor):
    return tensor.device.type == DEVICE


def point_at(tensor, values):
    """Gives a device tensor a new block, whose contents are the CPU tensor `values`."""
    memory = values.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.block = DeviceBlock(memory)
    _set_storage.redispatch(CPU_KERNEL, tensor, storage, values.storage_offset(), values.shape, values.stride())
    return tensor


def to_device(values):
    return point_at(torch._C._acc.create_empty_tensor((0,), values.dtype), values)


def uninitialised(values):
    """Reads as NaN."""
    values.untyped_storage().fill_(255)
    return to_device(values)


def values_of(tensor):
    """A plain CPU tensor over the same memory, whose uses are not seen."""
    storage = tensor.untyped_storage()
    storage = storage.block.values if is_on_device(tensor) else storage
    values = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return values.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def spans(tensors):
    """Host memory outside the arenas is left out: no stream or update thread uses it."""
    blocks = ((getattr(tensor.untyped_storage(), "block", None), tensor) for tensor in tensors)
    return [Span.of(block, tensor) for block, tensor in blocks if block is not None]


def reads_and_writes(op, args, kwargs):
    reads, writes = [], []
    overwrites = op.overloadpacket.__name__ in ("copy_", "zero_", "fill_")
    for position, argument in enumerate(schema(op).arguments):
        tensors = list(tensors_in([args[position] if position < len(args) else kwargs.get(argument.name)]))
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        writes += tensors if is_written else []
        reads += [] if is_written and (overwrites or argument.is_out) else tensors
    return reads, writes


class ArenaTensor(Tensor):
    """An arena's buffer, or a view of one."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    blocks: ClassVar = weakref.WeakKeyDictionary()  # the size of each that is alive
    pinned: ClassVar = set()  # addresses

    @classmethod
    def watch(cls, buffer):
        storage = buffer.untyped_storage()
        storage.block = Block(on_host=True)
        cls.blocks[storage.block] = buffer.nbytes
        with torch.inference_mode(False):
            return Tensor._make_subclass(cls, buffer)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if set(types) != {cls}:
            return NotImplemented
        if decomposed := decomposition(op):
            return decomposed(*args, **kwargs)
        if op.is_view:
            with torch.inference_mode(False):
                views = call_with(values_of, op, args, kwargs)
                if isinstance(views, Tensor):
                    return Tensor._make_subclass(cls, views)
                return [Tensor._make_subclass(cls, view) for view in views]
        reads, writes = reads_and_writes(op, args, kwargs)
        is_transfer = any(map(is_on_device, reads + writes)) or getattr(kwargs.get("device"), "type", "") == DEVICE
        if not is_transfer and not op.overloadpacket.__name__.endswith(("_like", "new_empty", "new_zeros")):
            machine.run("host", str(op), spans(reads), spans(writes))
        result = call_with(lambda each: values_of(each) if type(each) is cls else each, op, args, kwargs)
        return writes[0] if len(writes) == 1 and isinstance(result, Tensor) else result

    def numpy(self, *, force=False):
        machine.run("host", "numpy", spans([self]))
        return values_of(self).numpy()


def is_pinned(tensor):
    return tensor.untyped_storage().data_ptr() in ArenaTensor.pinned
