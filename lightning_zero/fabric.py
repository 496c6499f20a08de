"""The strategy for `lightning.Fabric`."""

from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from lightning.fabric.strategies.strategy import _Sharded

from lightning_zero.adapters.fabric_hooks import FabricHooks


class ZeroStrategy(FabricHooks, DDPStrategy, _Sharded):
    """`lightning_zero.ZeroStrategy`, for Fabric. It takes the same arguments."""


ZeroStrategy.register_strategies(STRATEGY_REGISTRY)
