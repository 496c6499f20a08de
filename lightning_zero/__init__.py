"""A ZeRO strategy for PyTorch Lightning."""

from lightning_zero.adapters.strategy import ZeroStrategy
from lightning_zero.checkpoint import consolidate
from lightning_zero.sharding.whole import full_state_dict, gathered

__all__ = ["ZeroStrategy", "consolidate", "full_state_dict", "gathered"]
