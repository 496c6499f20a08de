"""What the Trainer's and Fabric's strategies share."""

from collections.abc import Mapping
from typing import Any, Self

import torch

from lightning_zero.engine.engine import Engine
from lightning_zero.engine.options import Offload, format_bytes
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


def summary(engine: Engine) -> str:
    world, options = engine.world, engine.options
    count = sum(sum(unit.layout.numels) for unit in engine.units)
    offload = {Offload.NOTHING: "", Offload.OPTIMIZER: ", optimizer offloaded", Offload.EVERYTHING: ", offloaded"}
    gathered = f"up to {format_bytes(engine.gathered_bytes)} of gathered weights"
    on_host = f"{format_bytes(engine.host_bytes * world.ranks_on_host)} on each host"
    if world.device.is_host:
        memory = f"{on_host}, plus {gathered} a rank"
    else:
        memory = f"{format_bytes(engine.device_bytes)} on each GPU plus {gathered}, and {on_host}"
    return (
        f"ZeRO stage {options.stage}{offload[options.offload]}: {count:,} parameters over {world.size} "
        f"rank{'s' * (world.size > 1)}. Model state: {memory}."
    )


def explain_out_of_memory(error: BaseException, session: Session) -> None:
    """Adds to a GPU's out-of-memory error what holds the memory, and the next setting to try."""
    if not isinstance(error, torch.OutOfMemoryError):
        return
    options, engine, used = session.options, session.engine, session.world.device.memory_used()
    state, gathered = (engine.bytes_on_device(), engine.gatherer.held_bytes) if engine else (used, 0)
    rest = max(used - state - gathered, 0)
    if options.gpu_cache and state > rest / 4:
        advice = "a smaller gpu_cache"
    elif options.offload is Offload.NOTHING and state > rest / 4:
        advice = "offload=True"
    elif options.stage < 3 and gathered > rest / 4:
        advice = "stage=3"
    elif options.offload is Offload.OPTIMIZER and gathered > rest / 4:
        advice = "offload=True"
    elif not options.recomputed:
        advice = "activation_checkpointing=[YourBlock]"
    else:
        advice = "a smaller batch with accumulate_grad_batches"
    error.args = (
        f"{error}\n\nOn this GPU, model state holds {format_bytes(state)}, gathered weights {format_bytes(gathered)}, "
        f"and activations and the rest {format_bytes(rest)}. Try {advice}.",
    )
