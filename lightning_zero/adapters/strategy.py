"""The strategy for `lightning.pytorch`."""

from lightning.pytorch.strategies import DDPStrategy

from lightning_zero.adapters.trainer_hooks import TrainerHooks


class ZeroStrategy(TrainerHooks, DDPStrategy):
    """Trains what DDP trains, with optimizer state, gradients and parameters divided among the ranks."""
