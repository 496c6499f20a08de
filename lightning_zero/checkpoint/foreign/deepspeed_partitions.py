"""Finds each parameter's elements in the flat partitions that DeepSpeed's ranks hold.

At stages 1 and 2, a group's parameters lie end to end, and the ranks divide that row. At stage 3 the ranks divide each
parameter, padded to equal chunks, and a rank's chunks of one sub-group lie end to end.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_zero.checkpoint.stored_tensor import StoredTensor
from lightning_zero.checkpoint.views import Elements, Joined, Range

Shapes = Mapping[str, Sequence[int]]


def _common_dtype(partitions: Sequence[Tensor]) -> torch.dtype:
    if len({each.dtype for each in partitions}) > 1:
        raise ValueError("its ranks hold different dtypes")
    return partitions[0].dtype


def from_row(partitions: Sequence[Tensor], shapes: Shapes, paddings: Sequence[int] | None) -> dict[str, Tensor]:
    row, dtype = Joined([Range.whole(Elements(each)) for each in partitions]), _common_dtype(partitions)
    tensors: dict[str, Tensor] = {}
    start = 0
    for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        size = math.prod(shape) * dtype.itemsize
        tensors[name] = StoredTensor(Joined([Range(row, start, size)]), dtype, shape)
        start += size + padding * dtype.itemsize
    return tensors


def from_chunks(partitions: Sequence[Tensor], shapes: Shapes) -> dict[str, Tensor]:
    storages, dtype = [Elements(each) for each in partitions], _common_dtype(partitions)
    tensors: dict[str, Tensor] = {}
    start = 0
    for name, shape in shapes.items():
        size, chunk = math.prod(shape) * dtype.itemsize, -(-math.prod(shape) // len(storages)) * dtype.itemsize
        ranges = [Range(each, start, max(0, min(chunk, size - rank * chunk))) for rank, each in enumerate(storages)]
        tensors[name] = StoredTensor(Joined(ranges), dtype, shape)
        start += chunk
    return tensors


class Partitions:
    """The ranks' optimizer files. A *flat* is a group at stages 1 and 2, and a sub-group at stage 3."""

    def __init__(self, ranks: Sequence[Mapping[str, Any]], shapes: Sequence[Shapes], chunked: bool) -> None:
        self._shapes, self._chunked = shapes, chunked
        self._paddings = ranks[0].get("param_alignment_paddings") or [None] * len(shapes)
        self._masters = [each["fp32_flat_groups" if chunked else "single_partition_of_fp32_groups"] for each in ranks]
        self._optimizers = [each.get("optimizer_state_dict" if chunked else "base_optimizer_state") for each in ranks]

    def _cut(self, flat: int, partitions: Sequence[Tensor]) -> dict[str, Tensor]:
        shapes = self._shapes[flat]
        return from_chunks(partitions, shapes) if self._chunked else from_row(partitions, shapes, self._paddings[flat])

    def weights(self) -> dict[str, Tensor]:
        cuts = (self._cut(flat, [each[flat] for each in self._masters]) for flat in range(len(self._shapes)))
        return {name: tensor for cut in cuts for name, tensor in cut.items()}

    def optimizer(self) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]] | None:
        """State and groups by parameter name. An elastic checkpoint has no groups, and so gives None."""
        first = self._optimizers[0]
        if not isinstance(first, dict):
            return None
        state: dict[str, dict[str, Any]] = {name: {} for shapes in self._shapes for name in shapes}
        for flat, entry in first["state"].items():
            for key in entry:
                for name, value in self._spread(flat, key).items():
                    state[name][key] = value
        groups = [
            {**group, "params": [name for flat in group["params"] for name in self._shapes[flat]]}
            for group in first["param_groups"]
        ]
        return state, groups

    def _spread(self, flat: int, key: str) -> Mapping[str, Any]:
        values = [each["state"][flat][key] for each in self._optimizers]  # type: ignore[index]
        if isinstance(values[0], Tensor) and values[0].ndim == 1:
            return self._cut(flat, values)
        if key == "step":
            if len(steps := sorted(set(map(float, values)))) > 1:
                raise ValueError(f"its ranks' files come from different steps: {steps}")
            values = [torch.tensor(steps[0], device="cpu")]
        # Optimizers update scalars in place, so no two parameters may share one.
        return {name: values[0].clone() if isinstance(values[0], Tensor) else values[0] for name in self._shapes[flat]}
