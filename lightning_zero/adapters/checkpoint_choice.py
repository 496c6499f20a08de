"""The one correction to Lightning: all ranks choose the checkpoint to resume from together.

Lightning resolves "last" on each rank alone, before there is a process group, and never tells the strategy of a rank
that found nothing. It has no hook there, so two methods of its connector are wrapped. Other strategies pass through.
"""

import os
import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from lightning_zero.checkpoint.newest import Search, find_last
from lightning_zero.checkpoint.stored_tensor import DataAssignment
from lightning_zero.runtime.world import current_world

_LAST = "last"


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` for a class that `lightning.pytorch` and `pytorch_lightning` each have their own copy of."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def callbacks_of(trainer: Any, class_name: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, class_name)]


def _searches(trainer: Any) -> list[Search]:
    searches = []
    for callback in callbacks_of(trainer, "ModelCheckpoint"):
        any_name = rf"[^.].*{re.escape(callback.FILE_EXTENSION)}"
        last = rf"{callback.CHECKPOINT_NAME_LAST}.*{re.escape(callback.FILE_EXTENSION)}"
        searches.append(Search(os.fspath(callback.dirpath), last, any_name if callback.save_last else None))
    for callback in callbacks_of(trainer, "OnExceptionCheckpoint"):
        folder, name = os.path.split(callback.ckpt_path)
        searches.append(Search(folder, re.escape(name)))
    return searches


def _choose(trainer: Any, path: Any) -> Any:
    offers = current_world().exchange(os.fspath(path) if path else None, "choosing a checkpoint")
    # A path beats "last": only the nodes that hold the checkpoint of a requeued job will have offered it.
    if chosen := next((offer for offer in offers if offer not in (None, _LAST)), None):
        return path if path and os.fspath(path) == chosen else chosen
    if _LAST not in offers:
        return None
    found = find_last(_searches(trainer))
    if found is None:
        rank_zero_warn(
            'ckpt_path="last" is set, but there is no last checkpoint available. No checkpoint will be loaded. '
            "HINT: Set `ModelCheckpoint(..., save_last=True)`."
        )
    return found


def choose_together(connector: Any, applies_to: Callable[[Any], bool]) -> None:
    """Wraps the class `connector`, once, for the strategies that `applies_to` accepts."""
    parse, restore = connector._parse_ckpt_path, connector._restore_modules_and_callbacks
    if getattr(restore, "chooses_together", False):
        return

    @wraps(parse)
    def leave_last_open(self: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        if applies_to(self.trainer.strategy):
            implied = ckpt_path is None and state_fn == "fit" and callbacks_of(self.trainer, "OnExceptionCheckpoint")
            if ckpt_path == _LAST or (implied and self._hpc_resume_path is None):
                return _LAST
        return parse(self, state_fn, ckpt_path, *args, **kwargs)

    @wraps(restore)
    def resume_together(self: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        if not applies_to(self.trainer.strategy):
            return restore(self, checkpoint_path, *args, **kwargs)
        with DataAssignment():
            return restore(self, _choose(self.trainer, checkpoint_path), *args, **kwargs)

    resume_together.chooses_together = True  # type: ignore[attr-defined]
    connector._parse_ckpt_path, connector._restore_modules_and_callbacks = leave_last_open, resume_together
