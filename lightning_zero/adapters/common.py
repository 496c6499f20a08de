"""What the Trainer's and Fabric's strategies share."""

from collections.abc import Mapping
from typing import Any, Self

import torch

from lightning_zero.session import Session

_PRECISION_PLUGINS = "Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision"
_REGISTERED: Mapping[str, dict[str, Any]] = {
    "zero_stage_1": {"stage": 1},
    "zero_stage_2": {"stage": 2},
    "zero_stage_2_offload": {"stage": 2, "offload": "optimizer"},
    "zero_stage_3": {"stage": 3},
    "zero_stage_3_offload": {"stage": 3, "offload": True},
}


class HasSession:
    _session: Session | None = None

    @property
    def session(self) -> Session:
        assert self._session is not None, "the ranks have not been launched"
        return self._session

    def _meet(self, label: str) -> None:
        """Comes before each of Lightning's collectives, where a blocked rank could serve only through its stand-in."""
        if self._session is not None and torch.distributed.is_initialized():
            self._session.world.meet(label)

    @classmethod
    def from_deepspeed(cls, config: Any = None, **flags: Any) -> Self:
        """The equivalent of `DeepSpeedStrategy(config=config, **flags)`. `config` is a dict or a JSON file's path."""
        from lightning_zero.adapters.deepspeed_config import translate

        return cls(**translate(config, **flags))

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, arguments in _REGISTERED.items():
            strategy_registry.register(name, cls, f"ZeroStrategy with {arguments}", override=True, **arguments)

    def __repr__(self) -> str:
        # A Trainer of the other package rejects this object, and shows only this text.
        return (
            f"<{type(self).__module__}.ZeroStrategy; `lightning.pytorch` takes `lightning_zero.ZeroStrategy`, "
            "`pytorch_lightning` takes `lightning_zero.pytorch_lightning.ZeroStrategy`, "
            "`lightning.fabric` takes `lightning_zero.fabric.ZeroStrategy`, "
            "and `lightning_fabric` takes `lightning_zero.lightning_fabric.ZeroStrategy`>"
        )


def refuse_precision(plugin: Any) -> None:
    stock = next(kind for kind in type(plugin).__mro__ if ".plugins.precision." in kind.__module__)
    if stock.__name__ not in _PRECISION_PLUGINS:
        raise ValueError(
            f"ZeroStrategy cannot use {type(plugin).__name__}, which replaces layers or steps the optimizer itself. "
            "Pass precision='bf16-mixed', '16-mixed', 'bf16-true', '16-true', '32-true' or '64-true'."
        )
