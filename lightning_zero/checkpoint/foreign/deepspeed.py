"""Reads the folder that Lightning's `DeepSpeedStrategy` writes."""

import re
import warnings
from collections import OrderedDict
from typing import Any

from torch import Tensor

from lightning_zero.checkpoint.errors import CheckpointError, parsing
from lightning_zero.checkpoint.foreign.deepspeed_partitions import Partitions, from_chunks
from lightning_zero.checkpoint.foreign.files import load_saved, require_files
from lightning_zero.checkpoint.foreign.optimizers import NAMES, numbered
from lightning_zero.checkpoint.places import OpenFile, Place
from lightning_zero.checkpoint.source import Source

_STATES = re.compile(r"(?:(bf16_)?zero_pp_rank_(\d+)_)?mp_rank_(\d+)_(model|optim)_states\.pt")
_OTHER_PARALLELISM = re.compile(r"(layer_|expp_rank_).*\.pt")
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_OLD_WRAPPER = "_forward_module."  # before Lightning 2.1
# DeepSpeed puts these beside Lightning's keys.
_ENGINE_KEYS = re.compile(
    "module|buffer_names|optimizer|(frozen_)?param_shapes|shared_params|frozen_param_fragments|lr_scheduler"
    "|data_sampler|random_ltd|(sparse|csr)_tensor_module_names|skipped_steps|global_steps|global_samples"
    "|[dm]p_world_size|ds_config|ds_version|checkpoint_parallel_dimensions|universal_checkpoint_info"
)


def _tag_folder(place: Place) -> Place | None:
    """Lightning's tag is always "checkpoint". A tag's own folder is accepted too."""
    folders = place / "checkpoint", place
    return next((each for each in folders if any(_STATES.fullmatch(file.name) for file in each.children())), None)


def _model_name(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{_WHOLE_MODEL}"


class DeepSpeedFolder(Source):
    """Trained weights are the fp32 masters. Frozen ones and buffers keep the dtype that the model had."""

    @staticmethod
    def recognises(place: Place) -> bool:
        return _tag_folder(place) is not None

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._folder = folder = _tag_folder(place) or place
        names = [child.name for child in folder.children()]
        found = [match for name in names if (match := _STATES.fullmatch(name))]
        if any(int(match[3]) for match in found) or any(map(_OTHER_PARALLELISM.fullmatch, names)):
            raise CheckpointError(
                f"{place} was saved with tensor, pipeline or expert parallelism, and only ZeRO's partitions can be "
                "read. Merge it with DeepSpeed's ds_to_universal.py."
            )
        self._chunked = any(match[2] and match[4] == "model" for match in found)
        self._prefix = "bf16_" if any(match[1] for match in found) else ""
        self._first = _model_name(0) if self._chunked else _WHOLE_MODEL
        require_files(folder, 1, lambda _: self._first)

    @property
    def saved_at(self) -> float:
        return (self._folder / self._first).modified()

    def _optimizer_name(self, rank: int) -> str:
        return f"{self._prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    def _read(self, name: str, weights_only: bool) -> Any:
        return load_saved(OpenFile(self._folder / name), weights_only)

    def load(self, weights_only: bool) -> dict[str, Any]:
        with parsing(str(self.place)):
            saved = self._read(self._first, weights_only)
            checkpoint = {key: value for key, value in saved.items() if not _ENGINE_KEYS.fullmatch(key)}
            known = self._frozen(saved, weights_only) if self._chunked else {}
            if saved["param_shapes"] is not None:
                partitions = Partitions(
                    self._optimizer_files(saved, weights_only), saved["param_shapes"], self._chunked
                )
                known |= partitions.weights()
                if optimizer := partitions.optimizer():
                    checkpoint["optimizer_states"] = [_optimizer_state(*optimizer, saved)]
            return {**checkpoint, "state_dict": self._state_dict(saved, known)}

    def _optimizer_files(self, saved: dict[str, Any], weights_only: bool) -> list[dict[str, Any]]:
        count = saved["dp_world_size"]
        require_files(self._folder, count, self._optimizer_name)
        ranks = [self._read(self._optimizer_name(rank), weights_only)["optimizer_state_dict"] for rank in range(count)]
        for rank, each in enumerate(ranks):
            counts = each["partition_count"]
            if set(counts if isinstance(counts, list) else [counts]) != {count} or "ds_zero_partition_groups" in each:
                file = self._folder / self._optimizer_name(rank)
                raise CheckpointError(f"{file} is not one of {count} equal partitions. Is it left from another run?")
        return ranks

    def _frozen(self, saved: dict[str, Any], weights_only: bool) -> dict[str, Tensor]:
        require_files(self._folder, saved["dp_world_size"], _model_name)
        others = [self._read(_model_name(rank), weights_only) for rank in range(1, saved["dp_world_size"])]
        if len(steps := sorted({each["global_steps"] for each in (saved, *others)})) > 1:
            raise ValueError(f"its ranks' files come from different steps: {steps}")
        frozen: dict[str, Tensor] = {}
        for name, shape in (saved.get("frozen_param_shapes") or {}).items():
            frozen |= from_chunks([each["frozen_param_fragments"][name] for each in (saved, *others)], {name: shape})
        return frozen

    def _state_dict(self, saved: dict[str, Any], known: dict[str, Tensor]) -> dict[str, Any]:
        shared = dict(saved.get("shared_params") or {})
        known = known | {alias: known[name] for alias, name in shared.items() if name in known}
        state: Any = OrderedDict()
        lost = []
        for name, value in saved["module"].items():
            # At stage 3 the module's own entry for a parameter is an empty placeholder.
            is_empty = self._chunked and isinstance(value, Tensor) and value.shape == (0,)
            if name not in known and is_empty and name not in saved["buffer_names"]:
                lost.append(name)
            else:
                state[name.removeprefix(_OLD_WRAPPER)] = known.get(name, value)
        if lost:
            warnings.warn(f"{self.place} has no values for {lost}: DeepSpeed did not save them.", stacklevel=1)
        if hasattr(saved["module"], "_metadata"):
            state._metadata = {key.removeprefix(_OLD_WRAPPER): v for key, v in saved["module"]._metadata.items()}
        return state


def _optimizer_state(state: dict[str, Any], groups: list[dict[str, Any]], saved: dict[str, Any]) -> dict[str, Any]:
    zero = saved.get("ds_config", {}).get("zero_optimization")
    if isinstance(zero, dict) and zero.get("round_robin_gradients"):  # which shuffled each group
        order = {name: position for position, name in enumerate(saved["module"])}
        groups = [{**group, "params": sorted(group["params"], key=lambda n: order.get(n, 0))} for group in groups]
    converted = numbered(state, groups)
    return converted | {NAMES: [name.removeprefix(_OLD_WRAPPER) for name in converted[NAMES]]}
