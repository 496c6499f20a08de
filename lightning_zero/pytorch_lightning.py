"""The classes for code that imports `pytorch_lightning`."""

from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

from lightning_zero.adapters.monitoring import MonitorHooks
from lightning_zero.adapters.spawning import ReturnsWholeWeights
from lightning_zero.adapters.trainer_hooks import TrainerHooks


class _Launcher(ReturnsWholeWeights, _MultiProcessingLauncher):
    pass


class ZeroStrategy(TrainerHooks, DDPStrategy):  # type: ignore[misc]  # the hooks are typed against the other package
    """`lightning_zero.ZeroStrategy`, for a `pytorch_lightning.Trainer`."""

    _spawning_launcher = _Launcher


class ZeroMonitor(MonitorHooks, Callback):
    """`lightning_zero.ZeroMonitor`, for a `pytorch_lightning.Trainer`."""


ZeroStrategy.register_strategies(StrategyRegistry)
