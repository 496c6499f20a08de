"""The checkpoint hooks of a Trainer strategy. It imports no Lightning, so both of its packages can mix it in."""

import inspect
import signal
import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from lightning_zero.adapters.checkpoint_choice import callbacks_of, choose_together, is_a
from lightning_zero.adapters.checkpoint_signals import HeldSignals
from lightning_zero.checkpoint.errors import CheckpointError, describe
from lightning_zero.checkpoint.foreign.optimizers import matched_by_name
from lightning_zero.checkpoint.manifest import LAYOUTS
from lightning_zero.checkpoint.places import PathLike
from lightning_zero.checkpoint.restore import read_on_all_ranks, restore_module, restore_optimizer
from lightning_zero.checkpoint.saver import current_saver
from lightning_zero.checkpoint.stored_tensor import loaded
from lightning_zero.runtime.world import current_world

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Strategy
else:
    _Strategy = object

_READ_BY_SLICE = "state_dict", "optimizer_states"


def check_checkpoint_options(checkpoint_layout: str, async_checkpoint: bool) -> None:
    if checkpoint_layout not in LAYOUTS:
        raise ValueError(f'checkpoint_layout must be "file" or "sharded", not {checkpoint_layout!r}.')
    if not isinstance(async_checkpoint, bool):
        raise TypeError(f"async_checkpoint must be True or False, not {async_checkpoint!r}.")


def refuse_plugin(checkpoint_io: object, storage_options: Any = None) -> None:
    name = type(checkpoint_io).__name__
    if name != "TorchCheckpointIO":
        advice = "Pass async_checkpoint=True to it" if "Async" in name else "Give it an fsspec URL for other storage"
        raise ValueError(
            f"ZeroStrategy cannot use the CheckpointIO plugin {name}, which needs the whole state on one rank. "
            f"Remove the plugin: the strategy writes checkpoints itself. {advice}."
        )
    if storage_options is not None:
        raise TypeError("ZeroStrategy takes no storage_options. Set them in fsspec's configuration instead.")


class CheckpointHooks(_Strategy):
    """List it before the strategy's base class, and call `_init_checkpoints` in the constructor."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__:
            package, found, _ = base.__module__.partition(".strategies.strategy")
            if found:
                connector = import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
                choose_together(connector, lambda strategy: isinstance(strategy, CheckpointHooks))

    def _init_checkpoints(self, checkpoint_layout: str, async_checkpoint: bool) -> None:
        check_checkpoint_options(checkpoint_layout, async_checkpoint)
        self.checkpoint_layout, self.async_checkpoint = checkpoint_layout, async_checkpoint
        self._signals = HeldSignals()
        self._loading: PathLike = "the checkpoint"
        self._patched: list[Any] = []
        self._is_training = False
        self._updated_in_batch = False

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def setup_environment(self) -> None:
        refuse_plugin(self.checkpoint_io)
        super().setup_environment()

    def _check_checkpoint_folders(self, trainer: Any) -> None:
        if self.checkpoint_layout == "sharded" and trainer.state.fn == "fit" and not trainer.fast_dev_run:
            for callback in callbacks_of(trainer, "ModelCheckpoint") + callbacks_of(trainer, "OnExceptionCheckpoint"):
                current_saver().require_shared_folder(callback.dirpath)

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer = self._trainer
        self._stop_training()  # the batch size finder starts over after an error
        self._check_checkpoint_folders(trainer)
        self._is_training, self._updated_in_batch = True, False
        current_world().before_write.append(self._note_update)
        if self.async_checkpoint:
            self._patched = callbacks_of(trainer, "ModelCheckpoint")
            for callback in self._patched:
                callback.file_exists = partial(_exists_or_will, callback.file_exists)
        # Lightning calls no hook between the batches of a step that takes the iterator.
        if "dataloader_iter" not in inspect.signature(trainer.lightning_module.training_step).parameters:
            self._signals.hold(self._signals_to_hold(trainer))

    def _signals_to_hold(self, trainer: Any) -> list[int]:
        numbers: list[int] = [signal.SIGTERM]
        environment: Any = self.cluster_environment
        if is_a(environment, "SLURMEnvironment") and environment.auto_requeue:
            numbers.append(environment.requeue_signal)
        saves = any(callback.save_on_exception for callback in callbacks_of(trainer, "ModelCheckpoint"))
        if saves or callbacks_of(trainer, "OnExceptionCheckpoint"):
            numbers.append(signal.SIGINT)
        return numbers

    def _note_update(self) -> None:
        self._updated_in_batch = True

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._updated_in_batch = False
        self._signals.deliver()
        super().on_train_batch_start(batch, batch_idx)

    def on_validation_start(self) -> None:
        self._signals.deliver()
        super().on_validation_start()

    def on_train_end(self) -> None:
        self._signals.deliver()
        self._stop_training()
        current_saver().finish()
        super().on_train_end()

    def _stop_training(self) -> None:
        if not self._is_training:
            return
        self._is_training = False
        self._signals.release()
        current_saver().release_buffers()
        current_world().before_write.remove(self._note_update)
        while self._patched:
            del self._patched.pop().file_exists

    def teardown(self) -> None:
        if self._is_training:
            self._stop_training()
            current_saver().wait()
            if failure := current_saver().take_failure():
                rank_zero_warn(f"A checkpoint was not saved. {describe(failure)}")
        super().teardown()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        refuse_plugin(self.checkpoint_io, storage_options)
        trainer, interruption = self._trainer, sys.exception()
        step = f" at step {trainer.global_step}"
        if interruption is None or not trainer.interrupted:
            background = self.async_checkpoint and self._is_training and not self._signals.is_delivering
            current_saver().save(checkpoint, filepath, self.checkpoint_layout, background, step)
            return
        try:
            batches = trainer.fit_loop.epoch_loop.batch_progress.current
            if self._updated_in_batch and batches.processed < batches.started:
                raise CheckpointError("Training stopped in the middle of an update.")
            current_saver().save(checkpoint, filepath, self.checkpoint_layout, label=step)
        except Exception as error:
            # The user must see the first cause, and Lightning skips the teardown when a hook raises here.
            interruption.add_note(f"No checkpoint was saved to {filepath}. {describe(error)}")
            self.on_exception(interruption)
            trainer._teardown()
        else:
            return
        raise interruption

    def remove_checkpoint(self, filepath: PathLike) -> None:
        current_saver().remove(filepath)

    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        self._loading = checkpoint_path
        checkpoint = read_on_all_ranks(checkpoint_path, weights_only is not False)
        if missing := {"state_dict", "pytorch-lightning_version"} - checkpoint.keys():
            raise CheckpointError(
                f"{checkpoint_path} is not a Lightning checkpoint: it lacks {sorted(missing)}. "
                "Load bare weights with `module.load_state_dict`."
            )
        rest = {key: value for key, value in checkpoint.items() if key not in _READ_BY_SLICE}
        current_saver().together(partial(loaded, rest), f"Reading {checkpoint_path}")
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        restore_module(self.lightning_module, checkpoint["state_dict"], strict, self._loading)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        module = self._trainer.lightning_module
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            state = matched_by_name(state, optimizer, module, checkpoint["state_dict"], self._loading)
            restore_optimizer(optimizer, state, self._loading)


def _exists_or_will(file_exists: Any, filepath: PathLike, trainer: Any) -> bool:
    """Keeps `ModelCheckpoint` from reusing the name of a checkpoint that is still being written."""
    if current_saver().is_pending(filepath):
        current_saver().wait()
    return bool(file_exists(filepath, trainer))
