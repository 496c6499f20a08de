"""The one interface through which tensors move between ranks.

A call starts a collective and returns a function that finishes it. On a device, both halves only queue work on the
current stream. Every rank must start the same collectives in the same order, which the agreement sees to.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero.runtime.device import HOST, allocate, device_for

Finish = Callable[[], object]


def finished() -> None:
    pass


class Collectives:
    """The backend's own collectives, as NCCL does them best."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()

    def shared_buffers(self, sizes: Sequence[int]) -> Sequence[Tensor | None]:
        """Zeroed bytes that all ranks see, where the transport has such. Rows written there need no all-gather."""
        return [None] * len(sizes)

    def signal(self) -> Finish:
        """Once it is finished, this rank sees all that the others had written to shared buffers when they began it."""
        return finished

    def all_gather(self, out: Tensor, local: Tensor) -> Finish:
        # `all_gather_into_tensor` is deprecated in torch 2.13, and 2.11 lacks its successor.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(out, local, group=self.group)
        return finished

    def reduce_scatter(self, out: Tensor, packed: Tensor) -> Finish:
        """Sums. `packed` must stay unchanged until the collective is finished."""
        reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        reduce(out, packed, group=self.group)
        return finished

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: Sequence[int], source_sizes: Sequence[int]) -> Finish:
        dist.all_to_all_single(out, source, list(out_sizes), list(source_sizes), group=self.group)
        return finished

    def all_reduce(self, tensor: Tensor) -> Finish:
        dist.all_reduce(tensor, group=self.group)
        return finished

    def broadcast(self, tensor: Tensor) -> Finish:
        """From rank 0."""
        dist.broadcast(tensor, 0, group=self.group)
        return finished


class HostCollectives(Collectives):
    """Direct sends between host buffers: on gloo, they are 2 to 3 times as fast as its all-gather."""

    def _swap(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> Finish:
        """Receives `incoming[peer]` from each peer, and sends it `outgoing[peer]`."""
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        works = [self.group.recv([incoming[peer]], peer, 0) for peer in peers if incoming[peer].numel()]
        works += [self.group.send([outgoing[peer]], peer, 0) for peer in peers if outgoing[peer].numel()]

        def finish() -> None:
            while works:
                works.pop().wait()

        return finish

    def all_gather(self, out: Tensor, local: Tensor) -> Finish:
        rows = out.view(self.size, len(local)).unbind()
        finish = self._swap(rows, [local] * self.size)
        rows[self.rank].copy_(local)
        return finish

    def reduce_scatter(self, out: Tensor, packed: Tensor) -> Finish:
        rows = packed.view(self.size, len(out)).unbind()
        others = [out, *(device_for(HOST).empty(len(out), out.dtype) for _ in range(self.size - 2))]
        arrive = self._swap([*others[: self.rank], rows[self.rank], *others[self.rank :]], rows)

        def finish() -> None:
            arrive()
            for part in (*others[1:], rows[self.rank]):
                out.add_(part)

        return finish

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: Sequence[int], source_sizes: Sequence[int]) -> Finish:
        incoming, outgoing = out.split(list(out_sizes)), source.split(list(source_sizes))
        incoming[self.rank].copy_(outgoing[self.rank])
        return self._swap(incoming, outgoing)

    def all_reduce(self, tensor: Tensor) -> Finish:
        if tensor.nbytes * self.size > 2**20:
            return super().all_reduce(tensor)
        rows = allocate(self.size * tensor.numel(), tensor.dtype, HOST)
        self.all_gather(rows, tensor.view(-1))()
        torch.sum(rows.view(self.size, -1), 0, out=tensor.view(-1))
        return finished


class StagedCollectives(Collectives):
    """A device's tensors over gloo, through host memory. The host waits for each collective."""

    def __init__(self, host: HostCollectives) -> None:
        super().__init__(host.group)
        self._host = host

    def _through_host(self, collective: Callable[..., Finish], out: Tensor, source: Tensor, *sizes: object) -> Finish:
        staged = allocate(out.numel(), out.dtype, HOST)
        collective(staged, source.to(HOST), *sizes)()
        out.copy_(staged)
        return finished

    def _in_place(self, collective: Callable[[Tensor], Finish], tensor: Tensor) -> Finish:
        staged = allocate(tensor.numel(), tensor.dtype, HOST).view(tensor.shape).copy_(tensor)
        collective(staged)()
        tensor.copy_(staged)
        return finished

    def all_gather(self, out: Tensor, local: Tensor) -> Finish:
        return self._through_host(self._host.all_gather, out, local)

    def reduce_scatter(self, out: Tensor, packed: Tensor) -> Finish:
        return self._through_host(self._host.reduce_scatter, out, packed)

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: Sequence[int], source_sizes: Sequence[int]) -> Finish:
        return self._through_host(self._host.all_to_all, out, source, out_sizes, source_sizes)

    def all_reduce(self, tensor: Tensor) -> Finish:
        return self._in_place(self._host.all_reduce, tensor)

    def broadcast(self, tensor: Tensor) -> Finish:
        return self._in_place(self._host.broadcast, tensor)
