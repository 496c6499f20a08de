"""Writes one ordinary checkpoint from one process, a few blocks at a time."""

from torch import Tensor

from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.file_layout import FileSave
from lightning_zero.checkpoint.packing import Packed
from lightning_zero.checkpoint.places import PathLike, Place
from lightning_zero.checkpoint.plan import Contents, Plan
from lightning_zero.checkpoint.reader import open_checkpoint
from lightning_zero.checkpoint.storages import Storage
from lightning_zero.checkpoint.team import Team


def write_file(packed: Packed, target: PathLike) -> None:
    """Writes `pack(checkpoint)` atomically, in the "file" layout."""
    shares = {key: each for key, each in enumerate(packed.storages) if isinstance(each, Tensor | Storage)}
    if len(shares) < len(packed.storages):
        raise CheckpointError("One process cannot save sharded tensors. Call full_state_dict on every rank first.")
    plan = Plan([(share.nbytes, 0) for share in shares.values()])
    FileSave(Team(), plan, Contents(packed.pickle, shares), Place.of(target)).run()


def consolidate(source: PathLike, target: PathLike, *, weights_only: bool = True) -> None:
    """Turns any checkpoint into one ordinary `.ckpt`. It needs no GPU and no process group.

    `weights_only=False` allows pickled code in a checkpoint that something else wrote, as in `torch.load`.
    """
    write_file(open_checkpoint(source).packed(weights_only), target)
