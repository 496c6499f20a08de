"""Where each tensor's slices lie in a flat buffer."""

from collections.abc import Iterable
from itertools import accumulate

# Eight 16-bit elements are 16 bytes, the widest load that a GPU thread makes.
ALIGNMENT = 8


def chunk_size(numel: int, world_size: int) -> int:
    """Elements that each rank sets aside for a tensor, padding included."""
    return -(-numel // (world_size * ALIGNMENT)) * ALIGNMENT


def span(numel: int, world_size: int, rank: int) -> tuple[int, int]:
    """The range of a flat tensor that `rank` owns. It is short or empty on the last ranks."""
    chunk = chunk_size(numel, world_size)
    return min(rank * chunk, numel), min((rank + 1) * chunk, numel)


class Layout:
    """Several flat tensors, cut for `world_size` ranks.

    A rank's buffer has `size` elements, with its chunk of tensor `i` at `offsets[i]`.
    A *rank-major* buffer is all ranks' buffers end to end, as collectives want them.
    A *tensor-major* buffer has the same length, with all of tensor `i` at `world_size * offsets[i]`.
    """

    def __init__(self, numels: Iterable[int], world_size: int) -> None:
        self.numels = tuple(numels)
        self.world_size = world_size
        self.chunks = tuple(chunk_size(numel, world_size) for numel in self.numels)
        *offsets, self.size = accumulate(self.chunks, initial=0)
        self.offsets = tuple(offsets)
        self._hash = hash((self.numels, world_size))

    # Layouts are cache keys, and a model that is built again must not add entries.
    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self.numels, self.world_size) == (other.numels, other.world_size)
