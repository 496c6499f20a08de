"""The classes for `lightning.pytorch`."""

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from lightning_zero.adapters.monitoring import MonitorHooks
from lightning_zero.adapters.spawning import ReturnsWholeWeights
from lightning_zero.adapters.trainer_hooks import TrainerHooks


class _Launcher(ReturnsWholeWeights, _MultiProcessingLauncher):
    pass


class ZeroStrategy(TrainerHooks, DDPStrategy):
    """Trains what DDP trains, with optimizer state, gradients and parameters divided among the ranks."""

    _spawning_launcher = _Launcher


class ZeroMonitor(MonitorHooks, Callback):
    """Logs memory, and the time that steps spend copying and waiting for gathers, reductions and updates."""


ZeroStrategy.register_strategies(StrategyRegistry)
