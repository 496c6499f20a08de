"""Cuts a model's parameters into units."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from lightning_zero.runtime.device import Device
from lightning_zero.sharding.tensor import ShardedTensor
from lightning_zero_kernels.layout import Layout


class Group(NamedTuple):
    members: dict[str, ShardedTensor]
    small: bool

    @property
    def first(self) -> ShardedTensor:
        return next(iter(self.members.values()))

    def layout(self, world_size: int) -> Layout:
        return Layout((member.numel() for member in self.members.values()), world_size)


def group(parameters: Mapping[str, ShardedTensor], kinds: Mapping[str, Hashable], device: Device) -> list[Group]:
    """Neighbours of one dtype and kind share a unit, in the order in which they were defined.

    Biases and norm weights go apart from matrices: autocast treats them differently, and so does weight decay.
    """
    groups: list[Group] = []
    filling: dict[Hashable, tuple[Group, int]] = {}
    for name, parameter in parameters.items():
        numel = parameter.numel()
        if numel >= device.alone_numel:
            groups.append(Group({name: parameter}, small=False))
            continue
        small = parameter.ndim < 2
        key = small, parameter.dtype, parameter.requires_grad, kinds[name]
        current, filled = filling.get(key, (None, 0))
        if current is None or filled + numel > device.unit_numel // (8 if small else 1):
            current, filled = Group({}, small), 0
            groups.append(current)
        current.members[name] = parameter
        filling[key] = current, filled + numel
    return groups
