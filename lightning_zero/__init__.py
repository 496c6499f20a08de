"""A ZeRO strategy for PyTorch Lightning."""

import sys

from lightning_zero import fabric
from lightning_zero.adapters.strategy import ZeroMonitor, ZeroStrategy
from lightning_zero.checkpoint import consolidate
from lightning_zero.sharding.whole import full_state_dict, gathered

# These register the strategy's names in Lightning's stand-alone packages.
if "pytorch_lightning" in sys.modules:
    from lightning_zero import pytorch_lightning  # noqa: F401
if "lightning_fabric" in sys.modules:
    from lightning_zero import lightning_fabric  # noqa: F401

__all__ = ["ZeroMonitor", "ZeroStrategy", "consolidate", "fabric", "full_state_dict", "gathered"]
