"""Cases shared by the tests of the reference, host, interpreted and GPU kernels."""

import importlib
import itertools
import math
import os
import random
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from lightning_zero_kernels import reference
from lightning_zero_kernels.layout import Layout
from lightning_zero_kernels.steps import AdamStep, SgdStep

BF16, FP16, FP32, FP64 = DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
GUARD = 16  # elements on each side of a buffer, which a kernel must leave alone
AWKWARD = 0, 1, 7, 8, 9, 0, 63, 4095, 4097, 13001, 0

# Sizes, world size, the dtype of `out`, and that of `previous` or "out" for `out` itself.
PARTITIONS = [
    (AWKWARD, 1, BF16, None),
    (AWKWARD, 2, FP16, FP32),
    (AWKWARD, 3, FP32, "out"),
    (AWKWARD, 3, FP64, BF16),
    ((5, 8 * 4096 + 3, 64), 8, FP32, None),
    ((70_001, 3, 40_000), 2, BF16, "out"),
    (tuple(range(70)), 1, FP32, None),
    ((0, 0), 2, FP32, None),
    ((), 2, FP32, None),
]
# Sizes, world size, and the dtypes of `packed` and `out`.
GATHERS = [
    (AWKWARD, 1, FP32, BF16),
    (AWKWARD, 2, BF16, FP16),
    (AWKWARD, 3, BF16, BF16),
    ((5, 8 * 4096 + 3, 64), 8, FP64, FP64),
    (tuple(range(40)), 2, FP16, FP32),
    ((0,), 2, FP32, FP32),
]
# The dtypes of the weight, the gradient and the copy, and the length.
UPDATES = [
    (FP32, FP32, None, 2051),
    (FP32, BF16, BF16, 2056),
    (FP32, FP16, FP16, 1),
    (FP32, FP32, BF16, 0),
    (FP64, FP64, None, 1032),
    (BF16, BF16, None, 2056),
    (FP16, FP32, None, 2056),
]
OPTIMIZERS = [
    (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3}),
    (torch.optim.AdamW, {"lr": 0.03, "eps": 1e-3, "weight_decay": 0.3}),
    # torch's CPU kernels round `alpha` to a 16-bit tensor's dtype and its GPU kernels do not, so these are exact.
    (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.375, "maximize": True, "betas": (0.3, 0.9)}),
    (torch.optim.SGD, {"lr": 0.09375}),
    (torch.optim.SGD, {"lr": 0.09375, "momentum": 0.9, "dampening": 0.25, "maximize": True}),
    (torch.optim.SGD, {"lr": 0.09375, "momentum": 0.875, "nesterov": True, "weight_decay": 0.375}),
]


def triton_kernels():
    """The Triton launchers, under the names that they have in `reference`."""
    names = "partition", "measure", "gather", "adam", "sgd"
    return SimpleNamespace(**{n: getattr(importlib.import_module(f"lightning_zero_kernels.{n}"), n) for n in names})


def use_interpreter():
    """Call this in a rank of `ranks.launch`, before it imports a kernel."""
    import triton.language

    os.environ["TRITON_INTERPRET"] = "1"
    # The fork server has imported Triton, whose own functions, such as `sum`, were then defined for the compiler.
    importlib.reload(triton.language.standard)
    importlib.reload(triton.language)


def compile_instead_of_launching(capability):
    """Returns a list that receives each kernel as its launcher specialises it."""
    import triton
    from triton.backends.compiler import GPUTarget

    target, run, compiled = GPUTarget("cuda", capability, 32), triton.JITFunction.run, []
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    triton.JITFunction.run = lambda *args, warmup, **options: compiled.append(run(*args, warmup=True, **options))
    return compiled


def assert_same(actual, expected):
    assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


class Buffers:
    """Makes tensors on a device, with NaN on both sides."""

    def __init__(self, device):
        self.device, self.guards = device, []

    def holding(self, values, shift=0):
        start = GUARD + shift
        whole = torch.full((start + len(values) + GUARD,), math.nan, dtype=values.dtype, device=self.device)
        self.guards += whole[:start], whole[-GUARD:]
        return whole[start:-GUARD].copy_(values)

    def dirty(self, numel, dtype):
        return self.holding(torch.full((numel,), 777.0, dtype=dtype))

    def assert_intact(self):
        assert torch.cat(self.guards).isnan().all()


def padded(tensors, layout, dtype):
    """Each tensor with a row for each rank."""
    blocks = [torch.zeros(layout.world_size, chunk, dtype=dtype) for chunk in layout.chunks]
    for block, tensor in zip(blocks, tensors, strict=True):
        if tensor is not None:
            block.view(-1)[: len(tensor)] = tensor
    return blocks


def rank_major(blocks, layout, dtype):
    return torch.cat([torch.empty(layout.world_size, 0, dtype=dtype), *blocks], dim=1).flatten()


def assert_stats(stats, blocks):
    expected = [(block.double().square().sum(), not block.isfinite().all()) for block in blocks]
    assert_close(stats.cpu(), torch.tensor(expected, dtype=FP64).view(-1, 2), rtol=1e-12, atol=0, equal_nan=True)


def check_partition(kernels, device, numels, world_size, dtype, previous_dtype):
    torch.manual_seed(0)
    pick, buffers, layout = random.Random(world_size), Buffers(device), Layout(numels, world_size)
    kinds = itertools.cycle((BF16, FP32, FP16, FP64, None, FP32))
    sources = [kind and torch.randn(numel, dtype=FP64).to(kind) for numel, kind in zip(numels, kinds, strict=False)]
    tensors = [None if source is None else buffers.holding(source, pick.choice((0, 0, 1, 3))) for source in sources]
    wide = torch.promote_types(dtype, FP32)
    # Adding is exact with or without a fused multiply when the scale is a power of two.
    scale = 0.25 if previous_dtype else 1 / 3
    blocks = [block * scale for block in padded(sources, layout, wide)]
    out, previous = buffers.dirty(world_size * layout.size, dtype), None
    if previous_dtype:
        kind = dtype if previous_dtype == "out" else previous_dtype
        earlier = padded([torch.randn(numel) for numel in numels], layout, kind)
        previous = buffers.holding(rank_major(earlier, layout, kind))
        out = previous if previous_dtype == "out" else out
        blocks = [block + before.to(wide) for block, before in zip(blocks, earlier, strict=True)]
    blocks = [block.to(dtype) for block in blocks]
    stats = buffers.dirty(2 * len(numels), FP64).view(-1, 2)

    kernels.partition(tensors, layout, out, scale=scale, previous=previous, stats=stats)
    assert_same(out, rank_major(blocks, layout, dtype))
    assert_stats(stats, blocks)

    kernels.measure(out.view(world_size, layout.size)[-1], layout, stats)
    assert_stats(stats, [block[-1] for block in blocks])
    buffers.assert_intact()


def check_special_values(kernels, device, dtype):
    """Ties go to even, NaNs of any bits survive, and the flag follows what was stored."""
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(FP32)
    ties = 1 + torch.arange(64) / 2048
    others = [[math.inf], [1.0, -math.inf], [1e30, -1e30], [3.4e38], [1e-39, 1e-7]]
    sources = [ties, *nans.split(1), *map(torch.tensor, others)]
    layout = Layout(map(len, sources), 2)
    out = torch.empty(2 * layout.size, dtype=dtype, device=device)
    stats = torch.empty(len(sources), 2, dtype=FP64, device=device)
    blocks = padded(sources, layout, dtype)
    for options in {}, {"stats": stats}:
        kernels.partition([source.to(device) for source in sources], layout, out.fill_(777), **options)
        assert_same(out, rank_major(blocks, layout, dtype))
    assert_stats(stats, blocks)


def check_in_place(kernels, device):
    layout = Layout((5, 16, 40_001, 3), 1)
    out = torch.arange(1.0, layout.size + 1, device=device)
    tensors = [out[offset : offset + numel] for offset, numel in zip(layout.offsets, layout.numels, strict=True)]
    expected = rank_major(padded([tensor.cpu() for tensor in tensors], layout, FP32), layout, FP32)
    for scale in 1, 2:
        kernels.partition(tensors, layout, out, scale=scale)
        assert_same(out, expected * scale)


def check_gather(kernels, device, numels, world_size, packed_dtype, dtype):
    torch.manual_seed(0)
    buffers, layout = Buffers(device), Layout(numels, world_size)
    blocks = padded([torch.randn(numel, dtype=FP64) for numel in numels], layout, packed_dtype)
    out = buffers.dirty(world_size * layout.size, dtype)
    kernels.gather(buffers.holding(rank_major(blocks, layout, packed_dtype)), layout, out)
    assert_same(out, torch.cat([block.flatten() for block in blocks]).to(dtype))
    buffers.assert_intact()


def update(kernels, optimizer, number, weight, grad, state, **options):
    """Takes the step that `optimizer` would."""
    group = SimpleNamespace(**optimizer.param_groups[0])
    if isinstance(optimizer, torch.optim.SGD):
        step = SgdStep(*(getattr(group, name) for name in SgdStep._fields[:-1]), first=number == 1)
        kernels.sgd(weight, grad, state.get("momentum_buffer"), step, **options)
    else:
        step = AdamStep(group.lr, *group.betas, *(getattr(group, name) for name in AdamStep._fields[3:-1]), number)
        kernels.adam(weight, grad, state["exp_avg"], state["exp_avg_sq"], step, **options)


def assert_matches(actual, expected):
    """Equal but for fused multiplies. Those rarely change a 16-bit result, while a missed rounding often does."""
    epsilon = torch.finfo(actual.dtype).eps
    assert_close(actual.cpu(), expected, rtol=2 * epsilon, atol=2 * epsilon, equal_nan=True)
    if actual.element_size() == 2:
        assert ((actual.cpu() != expected) & ~expected.isnan()).sum() <= len(actual) // 100


def check_update(kernels, device, case, optimizer_case, as_factor=None):
    """Compares three steps with `torch.optim`, each from torch's own state. The first has no `grad_factor`."""
    torch.manual_seed(0)
    (dtype, grad_dtype, copy_dtype, numel), (optimizer_class, options) = case, optimizer_case
    buffers, wide = Buffers(device), torch.promote_types(dtype, FP32)
    parameter = torch.randn(numel, dtype=FP64).to(dtype)
    optimizer = optimizer_class([parameter], foreach=False, **options)
    sgd_names = ["momentum_buffer"] if "momentum" in options else []
    names = sgd_names if optimizer_class is torch.optim.SGD else ["exp_avg", "exp_avg_sq"]
    for number, factor in enumerate((None, 0.3, 0.7), start=1):
        grad = torch.randn(numel, dtype=FP64).to(grad_dtype)
        grad[100:101] = math.nan
        # SGD must ignore what its buffer holds before the first step.
        start = torch.full_like(parameter, math.nan if sgd_names else 0)
        state = {name: buffers.holding(optimizer.state[parameter].get(name, start)) for name in names}
        weight, given = buffers.holding(parameter), buffers.holding(grad)
        extras = {"copy": copy_dtype and buffers.dirty(numel, copy_dtype)}
        if factor:
            extras["grad_factor"] = as_factor(factor) if as_factor else torch.tensor(factor, dtype=FP64, device=device)
        update(kernels, optimizer, number, weight, given, state, **extras)

        parameter.grad = (grad.to(wide) * (factor or 1)).to(dtype)
        optimizer.step()
        assert_matches(weight, parameter)
        for name in names:
            assert_matches(state[name], optimizer.state[parameter][name])
        assert_same(given, grad)
        if copy_dtype:
            assert_same(extras["copy"], weight.to(copy_dtype))
    buffers.assert_intact()


def check_agrees_with_reference(kernels, device, numels, world_size):
    """Many tiles, and twice the same bits."""
    torch.manual_seed(0)
    layout = Layout(numels, world_size)
    tensors = [torch.randn(numel, device=device, dtype=BF16) for numel in numels]
    results = []
    for module in reference, kernels, kernels:
        packed = torch.full((world_size * layout.size,), 777, device=device, dtype=BF16)
        out, stats = packed.clone(), torch.empty(len(numels), 2, dtype=FP64, device=device)
        module.partition(tensors, layout, packed, scale=0.3, stats=stats)
        module.gather(packed, layout, out)
        results.append((packed, out, stats))
    expected, first, second = results
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, first[:2], expected[:2]))
    assert_close(first[2], expected[2], rtol=1e-12, atol=0)


# Each check takes the kernels and a device, and then one entry of its list.
CHECKS = {
    check_partition: PARTITIONS,
    check_special_values: [(dtype,) for dtype in DTYPES],
    check_in_place: [()],
    check_gather: GATHERS,
    check_update: list(itertools.product(UPDATES, OPTIMIZERS)),
}
EACH_CASE = [
    pytest.param(check, case, id=f"{check.__name__}-{index}")
    for check, cases in CHECKS.items()
    for index, case in enumerate(cases)
]
