"""Checkpoints: writing both layouts, reading them lazily, and consolidating. Nothing here imports Lightning.

Vocabulary. A checkpoint is a pickle that refers to *storages*, the flat bytes behind its tensors. A storage is cut
into *pieces*, each written by one rank and covered by one checksum. The *manifest* lists the pieces. A *writer* is
the lowest rank that sees a given disk. A save is *staged* under a temporary name and *committed* in one step.
"""

from lightning_zero.checkpoint.consolidation import consolidate
from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.reader import open_checkpoint, read_checkpoint

__all__ = ["CheckpointError", "consolidate", "open_checkpoint", "read_checkpoint"]
