"""The checkpoint hooks of a Fabric strategy."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.fabric.strategies.strategy import _validate_keys_for_strict_loading
from torch import nn
from torch.optim import Optimizer

from lightning_zero.adapters.checkpoints import check_checkpoint_options, refuse_plugin
from lightning_zero.adapters.fabric_models import unwrapped
from lightning_zero.checkpoint.errors import describe
from lightning_zero.checkpoint.places import PathLike
from lightning_zero.checkpoint.restore import read_on_all_ranks, restore_module, restore_optimizer
from lightning_zero.checkpoint.saver import Saver, current_saver
from lightning_zero.checkpoint.stored_tensor import loaded

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as _Strategy
else:
    _Strategy = object


class FabricCheckpointHooks(_Strategy):
    """List it before the strategy's base class, and call `_init_checkpoints` in the constructor."""

    def _init_checkpoints(self, checkpoint_layout: str, async_checkpoint: bool) -> None:
        check_checkpoint_options(checkpoint_layout, async_checkpoint)
        self.checkpoint_layout, self.async_checkpoint = checkpoint_layout, async_checkpoint

    def setup_environment(self) -> None:
        refuse_plugin(self.checkpoint_io)
        super().setup_environment()

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return unwrapped(module).state_dict()

    def save_checkpoint(
        self,
        path: PathLike,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        refuse_plugin(self.checkpoint_io, storage_options)
        saver, checkpoint = current_saver(), self._convert_stateful_objects_in_state(state, filter or {})
        if self.async_checkpoint:
            _finish_at_exit(saver)
            saver.finish()
        saver.save(checkpoint, path, self.checkpoint_layout, self.async_checkpoint)

    def finish_saving(self) -> None:
        """Collective. Waits for the checkpoint that is being written, and raises on every rank if it failed."""
        current_saver().release_buffers()
        current_saver().finish()

    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint = read_on_all_ranks(path, weights_only is not False)
        if isinstance(state, nn.Module | Optimizer):
            _restore(state, checkpoint, strict, path)
            return {}
        _validate_keys_for_strict_loading((state or {}).keys(), checkpoint.keys(), strict=strict)
        for name in [name for name in state or () if name in checkpoint]:
            state[name] = _restore(state[name], checkpoint.pop(name), strict, path)
        return loaded(checkpoint)


def _restore(target: Any, saved: Any, strict: bool, path: PathLike) -> Any:
    """Loads into what has a state, and replaces anything else."""
    if isinstance(target, nn.Module):
        restore_module(unwrapped(target), saved, strict, path)
    elif isinstance(target, Optimizer):
        restore_optimizer(target, saved, path)
    elif hasattr(target, "load_state_dict"):
        target.load_state_dict(loaded(saved))
    else:
        return loaded(saved)
    return target


@functools.cache
def _finish_at_exit(saver: Saver) -> None:
    """Fabric has no end of training. `atexit` comes after thread pools are closed, and not at all in a forked rank."""
    process = os.getpid()

    def finish() -> None:
        if os.getpid() != process:  # a data loader's worker
            return
        saver.wait()
        if failure := saver.take_failure():
            sys.stdout.flush()
            print(f"The last checkpoint was not saved. {describe(failure)}", file=sys.stderr, flush=True)
            os._exit(1)  # an exception here would leave the exit status at 0

    threading._register_atexit(finish)  # type: ignore[attr-defined]
