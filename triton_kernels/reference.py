"""The kernels as torch operations. CPU ranks run these, and the Triton kernels are tested against them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from .checks import check_flat, check_partition, check_stats, momentum_in_use
from .coefficients import adam_coefficients, sgd_coefficients
from .layout import ALIGNMENT, Layout
from .runs import Run, runs
from .steps import AdamStep, SgdStep

# Elements in a temporary. On a CPU it should stay in the cache; on a GPU it should be worth a launch.
_CPU_BLOCK, _GPU_BLOCK = 1 << 16, 1 << 24
# Up to this many elements, one more copy in the cache costs less than a torch call.
_SMALL = 1 << 15


def _runs(layout: Layout) -> tuple[Run, ...]:
    return runs(layout, _SMALL, 2 * _CPU_BLOCK)


def _blocks(tensor: Tensor) -> Iterator[slice]:
    """Cuts the last dimension so that a temporary is small."""
    width = tensor.shape[-1]
    count = -(-tensor.numel() // (_CPU_BLOCK if tensor.is_cpu else _GPU_BLOCK))
    step = -(-width // count) if count else 1
    return (slice(start, start + step) for start in range(0, width, step))


def _store(source: Tensor, out: Tensor, previous: Tensor | None, scale: float) -> None:
    wide = torch.promote_types(out.dtype, torch.float32)
    if source.data_ptr() == out.data_ptr() and source.dtype == out.dtype and out.is_contiguous():
        source = out  # `copy_` then does nothing
    if previous is None and scale == 1:
        out.copy_(source)
    elif previous is None and source.dtype == out.dtype == wide:
        torch.mul(source, scale, out=out)
    elif previous is not None and source.dtype == out.dtype == previous.dtype == wide:
        torch.add(previous, source, alpha=scale, out=out)
    else:
        for block in _blocks(out):
            values = source[..., block].to(wide)
            values = values * scale if previous is None else previous[..., block].to(wide).add(values, alpha=scale)
            out[..., block].copy_(values)


def _partition_one(tensor: Tensor | None, rows: Tensor, previous: Tensor | None, scale: float) -> None:
    if tensor is None or not tensor.numel():
        rows.copy_(rows.new_zeros(()) if previous is None else previous)
        return
    chunk = rows.shape[1]
    full, rest = divmod(tensor.numel(), chunk)
    _store(tensor[: full * chunk].view(full, chunk), rows[:full], None if previous is None else previous[:full], scale)
    if full < len(rows):
        _store(tensor[full * chunk :], rows[full, :rest], None if previous is None else previous[full, :rest], scale)
        rows[full, rest:].zero_()
        rows[full + 1 :].zero_()


def _join(tensors: Sequence[Tensor | None], layout: Layout, run: Run, like: Tensor) -> Tensor:
    """A run's tensors side by side, with a row for each rank."""
    ranks, pieces = layout.world_size, []
    for tensor, numel, chunk in zip(
        tensors[run.tensors], layout.numels[run.tensors], layout.chunks[run.tensors], strict=True
    ):
        if tensor is None:
            pieces.append(like.new_zeros(ranks, chunk))
        else:
            padding = ranks * chunk - numel
            pieces.append((pad(tensor, (0, padding)) if padding else tensor).view(ranks, chunk))
    return torch.cat(pieces, dim=1)


@torch.no_grad()
def partition(
    tensors: Sequence[Tensor | None],
    layout: Layout,
    out: Tensor,
    *,
    scale: float = 1.0,
    previous: Tensor | None = None,
    stats: Tensor | None = None,
) -> None:
    """Writes `tensors * scale + previous` to the rank-major buffer `out`, with zeros as padding.

    `None` stands for zeros. `previous` is laid out like `out`, padding included, and may be `out` itself.
    `stats` receives what `measure` gives, for the values as stored and over all ranks.
    """
    check_partition(tensors, layout, out, previous, stats)
    rows = out.view(layout.world_size, layout.size)
    previous_rows = None if previous is None else previous.view_as(rows)
    for run in _runs(layout):
        target, first = rows[:, run.columns], tensors[run.tensors.start]
        earlier = None if previous_rows is None else previous_rows[:, run.columns]
        if run.single:
            _partition_one(first, target, earlier, scale)
        elif first is not None and first.data_ptr() == target.data_ptr():
            # In place already, so joining would only add copies.
            chunks = list(layout.chunks[run.tensors])
            befores = [None] * len(chunks) if earlier is None else earlier.split(chunks, 1)
            for tensor, part, before in zip(tensors[run.tensors], target.split(chunks, 1), befores, strict=True):
                _partition_one(tensor, part, before, scale)
        else:
            _store(_join(tensors, layout, run, out), target, earlier, scale)
    if stats is not None:
        _measure(rows, layout, stats)


@lru_cache(maxsize=4096)
def _chunks_on(layout: Layout, device: torch.device) -> Tensor:
    return torch.tensor(layout.chunks, device=device)


def _measure(rows: Tensor, layout: Layout, stats: Tensor) -> None:
    sums = stats[:, 0].zero_()
    for run in _runs(layout):
        values, total = rows[:, run.columns], sums[run.tensors]
        if run.single:
            for block in _blocks(values):
                wide = values[:, block].double().flatten()
                total += wide.dot(wide)
        else:
            lengths = _chunks_on(layout, rows.device)[run.tensors]
            # `unsafe` skips a check of the lengths, which would wait for the device.
            total += torch.segment_reduce(values.double().square().sum(0), "sum", lengths=lengths, unsafe=True)
    stats[:, 1] = ~sums.isfinite()


@torch.no_grad()
def measure(flat: Tensor, layout: Layout, stats: Tensor) -> None:
    """Writes a row of `stats` for each chunk of one rank's buffer: its sum of squares, and 1 if that is not finite.

    The sum is in float64, so only an infinity, a NaN or a float64 value beyond 1e154 sets the flag.
    """
    check_flat(layout.size, flat=flat)
    check_stats(stats, layout)
    _measure(flat[None], layout, stats)


@lru_cache(maxsize=4096)
def _tensor_major_order(layout: Layout, start: int, stop: int, device: torch.device) -> Tensor:
    """For tensors `start` to `stop`, the rank-major place of each tensor-major group of `ALIGNMENT` elements."""
    ranks = torch.arange(layout.world_size)[:, None] * layout.size
    places = zip(layout.offsets[start:stop], layout.chunks[start:stop], strict=True)
    order = torch.cat([(ranks + offset + torch.arange(0, chunk, ALIGNMENT)).flatten() for offset, chunk in places])
    return (order // ALIGNMENT).to(device)


@torch.no_grad()
def gather(packed: Tensor, layout: Layout, out: Tensor) -> None:
    """Copies the rank-major buffer `packed` to the tensor-major buffer `out`, casting it if their dtypes differ."""
    ranks = layout.world_size
    check_flat(ranks * layout.size, packed=packed, out=out)
    if ranks == 1:
        out.copy_(packed)
        return
    rows = packed.view(ranks, layout.size)
    for run in _runs(layout):
        source, target = rows[:, run.columns], out[ranks * run.columns.start : ranks * run.columns.stop]
        if run.single:
            target.view_as(source).copy_(source)
        else:
            order = _tensor_major_order(layout, run.tensors.start, run.tensors.stop, out.device)
            target.copy_(packed.view(-1, ALIGNMENT).index_select(0, order).flatten())


def _gradient(grad: Tensor, weight: Tensor, factor: Tensor | None, sign: float, penalty: float) -> Tensor:
    if factor is not None:
        wide = torch.promote_types(weight.dtype, torch.float32)
        grad = grad.to(wide) * factor.to(wide)
    grad = grad.to(weight.dtype)
    grad = -grad if sign < 0 else grad
    return grad.add(weight, alpha=penalty) if penalty else grad


@torch.no_grad()
def adam(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: AdamStep,
    *,
    grad_factor: Tensor | None = None,
    copy: Tensor | None = None,
) -> None:
    """One step of `torch.optim.Adam` or `AdamW` on `grad * grad_factor`. `copy` receives the new weight, rounded."""
    check_flat(weight.numel(), weight=weight, grad=grad, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, copy=copy)
    c = adam_coefficients(step)
    for block in _blocks(weight):
        values, mean, square = weight[block], exp_avg[block], exp_avg_sq[block]
        gradient = _gradient(grad[block], values, grad_factor, c.sign, c.penalty)
        if c.shrink != 1:
            values.mul_(c.shrink)
        mean.lerp_(gradient, c.gain1)
        square.mul_(c.beta2).addcmul_(gradient, gradient, value=c.gain2)
        values.addcdiv_(mean, square.sqrt().div_(c.correction).add_(c.eps), value=-c.step_size)
        if copy is not None:
            copy[block].copy_(values)


@torch.no_grad()
def sgd(
    weight: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None,
    step: SgdStep,
    *,
    grad_factor: Tensor | None = None,
    copy: Tensor | None = None,
) -> None:
    """One step of `torch.optim.SGD` on `grad * grad_factor`. `copy` receives the new weight, rounded."""
    check_flat(weight.numel(), weight=weight, grad=grad, momentum_buffer=momentum_buffer, copy=copy)
    c, momentum_buffer = sgd_coefficients(step), momentum_in_use(momentum_buffer, step)
    for block in _blocks(weight):
        values = weight[block]
        gradient = _gradient(grad[block], values, grad_factor, c.sign, c.penalty)
        if momentum_buffer is not None:
            velocity = momentum_buffer[block]
            if step.first:
                velocity.copy_(gradient)
            else:
                velocity.mul_(c.momentum).add_(gradient, alpha=c.gain)
            gradient = gradient.add(velocity, alpha=c.momentum) if step.nesterov else velocity
        values.add_(gradient, alpha=-c.lr)
        if copy is not None:
            copy[block].copy_(values)
