"""A second torch device type. Its operators are the CPU's, noted as work on the current stream."""

import functools
import warnings

import torch
from torch.utils import backend_registration

from lightning_zero.sharding.operands import tensors_in
from simulated import memory
from simulated.memory import CPU_KERNEL, DEVICE, call_with, is_on_device, replaced, spans, to_device, values_of
from simulated.ordering import machine

aten = torch.ops.aten
# Their results or shapes go back to the host.
_SYNCHRONIZING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}
_LOW_PRECISION, _FULL_PRECISION = ("linear", "matmul", "mm", "addmm", "bmm"), ("mse_loss", "layer_norm")


def require_one_device(name, reads, writes):
    """As under CUDA, a CPU tensor may only be a scalar operand."""
    if any(each.ndim and not is_on_device(each) for each in reads) or not all(map(is_on_device, writes)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {DEVICE}:0 and cpu")


def _compute(op, args, kwargs):
    reads, writes = memory.reads_and_writes(op, args, kwargs)
    require_one_device(op, reads, writes)
    aliases = {id(each): values_of(each) if is_on_device(each) else each for each in reads + writes}
    result = call_with(
        lambda each: aliases[id(each)], op, args, kwargs | ({"device": "cpu"} if "device" in kwargs else {})
    )
    originals = {id(aliases[id(each)]): each for each in writes}
    for each in writes:
        if each.shape != aliases[id(each)].shape:
            memory.point_at(each, aliases[id(each)].clone())
    result = replaced(lambda each: originals[id(each)] if id(each) in originals else to_device(each), result)
    machine.queue("kernel", str(op), spans(reads), spans([*writes, *tensors_in([result])]))
    if op.overloadpacket in _SYNCHRONIZING:
        machine.synchronize(machine.record(), str(op))
    return result


def _copy(source, target, non_blocking=False):
    values_of(target).copy_(values_of(source))
    reads, writes = spans([source]), spans([target])
    if is_on_device(source) and is_on_device(target):
        machine.queue("kernel", "copy", reads, writes)
        return target
    kind, on_host = ("upload", source) if is_on_device(target) else ("download", target)
    # CUDA converts and packs on the host, through a pageable temporary.
    is_direct = memory.is_pinned(on_host) and source.dtype is target.dtype and on_host.is_contiguous()
    if kind == "upload" and not is_direct:
        machine.run("host", "staging", reads)
        reads = []
    machine.queue(kind, kind, reads, writes)
    if not non_blocking or (kind == "download" and not is_direct):
        machine.synchronize(machine.record(), f"a blocking {kind}")
    return target


def _resize(tensor, size, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    assert not tensor.numel(), "only empty tensors can be resized"
    return memory.point_at(tensor, torch.empty(size, dtype=tensor.dtype, device="cpu"))


def _kernel(name):
    packet, _, overload = name.partition(".")

    def kernel(*args, **kwargs):
        op = getattr(getattr(aten, packet), overload or "default")
        if op.is_view or packet == "set_":
            return op.redispatch(CPU_KERNEL, *args, **kwargs)
        if packet in ("empty", "empty_strided"):
            return memory.uninitialised(op(*args, **{**kwargs, "device": "cpu"}))
        return _compute(op, args, kwargs)

    return _resize if name == "resize_" else kernel


def _autocast(op, narrow, *args, **kwargs):
    dtype = torch.get_autocast_dtype(DEVICE) if narrow else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return call_with(lambda each: each.to(dtype), op, args, kwargs)


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


@functools.cache  # which also keeps the libraries alive
def register():
    """For the life of the process, so call it only in a rank."""
    backend_registration._setup_privateuseone_for_python_backend(DEVICE, _Module())
    operators, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
            if name.startswith("aten::") and not torch._C._dispatch_has_kernel_for_dispatch_key(
                name, "CompositeImplicitAutograd"
            ):
                operators.impl(name, _kernel(name.removeprefix("aten::")), "PrivateUse1")
    operators.impl("_copy_from", _copy, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _LOW_PRECISION + _FULL_PRECISION:
        cast = functools.partial(_autocast, getattr(aten, name).default, name in _LOW_PRECISION)
        operators.impl(name, cast, "AutocastPrivateUse1")
    return operators, everything
