"""The copy of a rank's shards that a background save writes, taken while the next forward and backward run."""

from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from lightning_zero.runtime.arena import allocate_lasting
from lightning_zero.runtime.device import HOST
from lightning_zero.sharding.shard import Shard


def copy_into(buffer: Tensor, data: Tensor) -> Tensor:
    return buffer.copy_(data)


class Snapshot:
    """Saves with no update between them, such as the best and the last, share one."""

    def __init__(self, buffers: MutableMapping[Shard, Tensor]) -> None:
        """`buffers` last from one snapshot to the next, since fresh memory costs more than the copy into it."""
        self._buffers = buffers
        self._copies: dict[int, Future[dict[int, Tensor]]] = {}

    def add(self, shards: Mapping[Shard, Tensor]) -> None:
        new = {shard: data for shard, data in shards.items() if shard.id not in self._copies}
        for shard in new.keys() - self._buffers.keys():
            self._buffers[shard] = allocate_lasting(len(new[shard]), torch.uint8, HOST)
        pairs = {shard.id: (self._buffers[shard], data) for shard, data in new.items()}
        copier = ThreadPoolExecutor(1, "checkpoint-snapshot")
        copied = copier.submit(lambda: {name: copy_into(*pair) for name, pair in pairs.items()})
        self._copies |= dict.fromkeys(pairs, copied)
        copier.shutdown(wait=False)

    def wait(self) -> None:
        wait(set(self._copies.values()))

    def __getitem__(self, name: int) -> Tensor:
        return self._copies[name].result()[name]


def as_bytes(flat: Tensor) -> Tensor:
    return flat.detach().view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)
