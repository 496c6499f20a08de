"""The strategy for code that imports `lightning_fabric`."""

from lightning_fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from lightning_fabric.strategies.strategy import _Sharded

from lightning_zero.adapters.fabric_hooks import FabricHooks


class ZeroStrategy(FabricHooks, DDPStrategy, _Sharded):  # type: ignore[misc]  # typed against the other package
    """`lightning_zero.ZeroStrategy`, for a `lightning_fabric.Fabric`."""


ZeroStrategy.register_strategies(STRATEGY_REGISTRY)
