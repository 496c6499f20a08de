"""The copy of a rank's shards that a background save writes, taken while the next forward and backward run."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from lightning_zero.runtime.arena import allocate_state
from lightning_zero.runtime.device import HOST


def host_copy(data: Tensor) -> Tensor:
    return allocate_state(len(data), data.dtype, HOST).copy_(data)


class Snapshot:
    """Saves with no update between them, such as the best and the last, share one."""

    def __init__(self) -> None:
        self._copies: dict[int, Future[dict[int, Tensor]]] = {}

    def add(self, shards: dict[int, Tensor]) -> None:
        new = {name: data for name, data in shards.items() if name not in self._copies}
        copier = ThreadPoolExecutor(1, "checkpoint-snapshot")
        self._copies |= dict.fromkeys(new, copier.submit(lambda: {name: host_copy(data) for name, data in new.items()}))
        copier.shutdown(wait=False)

    def wait(self) -> None:
        wait(set(self._copies.values()))

    def __getitem__(self, name: int) -> Tensor:
        return self._copies[name].result()[name]


def as_bytes(flat: Tensor) -> Tensor:
    return flat.detach().view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)
