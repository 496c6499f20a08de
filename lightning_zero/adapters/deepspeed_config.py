"""Turns a DeepSpeed config, or the arguments of `DeepSpeedStrategy`, into those of `ZeroStrategy`."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from lightning_utilities.core.rank_zero import rank_zero_warn

from lightning_zero.adapters.deepspeed_keys import (
    CONFIG_FLAGS,
    PASSED_FLAGS,
    REFUSED,
    REFUSED_FLAGS,
    TUNING,
    TUNING_FLAGS,
    ZERO,
    Refused,
)

Config = Mapping[str, Any] | str | os.PathLike[str]

_STAGE = f"{ZERO}.stage"
# The key that names a device, and the older switch that stands for "cpu".
_OPTIMIZER = f"{ZERO}.offload_optimizer.device", f"{ZERO}.cpu_offload"
_PARAMETERS = f"{ZERO}.offload_param.device", f"{ZERO}.cpu_offload_param", f"{ZERO}.cpu_offload_params"
_KEYS = {_STAGE, *_OPTIMIZER, *_PARAMETERS, *TUNING, *REFUSED}
_SECTIONS = {key.rpartition(".")[0] for key in _KEYS} - {""}
_FLAGS = {*CONFIG_FLAGS, *TUNING_FLAGS, *REFUSED_FLAGS, *PASSED_FLAGS}
_NO_NVME = "NVMe offload is not supported. Offload to 'cpu'; `lightning-zero estimate` shows the host memory it needs."


def translate(config: Config | None = None, **flags: Any) -> dict[str, Any]:
    """The constructor's arguments. One warning lists what is ignored, and one `ValueError` all that is refused."""
    if config is None:
        config = os.environ.get("PL_DEEPSPEED_CONFIG_PATH")
    review = _Review()
    settings = review.of_flags(flags, with_config=config is not None)
    if config is not None:
        settings = review.of_config(config if isinstance(config, Mapping) else _read(config))
    stage = review.stage(*settings.stage)
    optimizer, parameters = review.offloads(settings.optimizer), review.offloads(settings.parameters)
    # DeepSpeed offloads parameters only at stage 3.
    offload = True if parameters and stage == 3 else "optimizer" if optimizer else False
    if review.problems:
        raise ValueError("ZeroStrategy cannot take these DeepSpeed settings:\n- " + "\n- ".join(review.problems))
    if review.ignored:
        rank_zero_warn(f"These DeepSpeed settings have no effect here, and are ignored: {', '.join(review.ignored)}.")
    passed = {name: value for name, value in flags.items() if name in PASSED_FLAGS}
    return {"stage": stage, "offload": offload, "master_weights": True, **passed}


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        config = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"The DeepSpeed config {path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"The DeepSpeed config {path} must hold one JSON object, not a {type(config).__name__}.")
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it sets {repeated[0]!r} twice")
    return dict(pairs)


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = "bf16" if f"{prefix}{name}" == "bfloat16" else f"{prefix}{name}"
        if key in _SECTIONS and isinstance(value, Mapping):
            yield from _flattened(value, f"{key}.")
        elif value is not None:
            yield key, value


def _plain(value: Any) -> Any:
    """DeepSpeed takes numbers and switches in quotes too."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(word := value.strip().lower())
    except ValueError:
        return word


def _is_off(value: Any) -> bool:
    """A setting that is "auto" is left to the Trainer."""
    if isinstance(value, Mapping):
        return not value or _is_off(value.get("enabled", True))
    return not _plain(value) or _plain(value) == "auto"


Named = tuple[str, Any]


class _Settings(NamedTuple):
    """The stage, and the devices that were asked for."""

    stage: Named
    optimizer: list[Named]
    parameters: list[Named]


class _Review:
    """Sorts settings, and names each as the user wrote it."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.ignored: list[str] = []

    def of_flags(self, flags: dict[str, Any], with_config: bool) -> _Settings:
        for name, value in flags.items():
            if name not in _FLAGS:
                self._unknown(name, _FLAGS, "an argument of DeepSpeedStrategy")
            elif name == "remote_device" and value == "nvme":
                self.offloads([(name, value)])
            elif name in TUNING_FLAGS or (with_config and name in CONFIG_FLAGS):
                self.ignored.append(name)
            elif name in REFUSED_FLAGS:
                self._refuse_if_on(name, value, REFUSED_FLAGS[name])

        def devices(switch: str, device: str) -> list[Named]:
            return [(device, flags.get(device, "cpu"))] if flags.get(switch) else []

        return _Settings(
            ("stage", flags.get("stage", 2)) if flags.get(ZERO, True) else (ZERO, False),
            devices("offload_optimizer", "offload_optimizer_device"),
            devices("offload_parameters", "offload_params_device"),
        )

    def of_config(self, config: Mapping[str, Any]) -> _Settings:
        values = dict(_flattened(config))
        for key, value in values.items():
            if key in _SECTIONS:
                if not _is_off(value):
                    self.problems.append(f"{key} must be a section in braces, not {value!r}.")
            elif key not in _KEYS:
                self._unknown(key, _KEYS | _SECTIONS, "a DeepSpeed setting")
            elif key in TUNING or _has_no_effect(key, values):
                self.ignored.append(key)
            elif key in REFUSED:
                self._refuse_if_on(key, value, REFUSED[key])

        def devices(device: str, *switches: str) -> list[Named]:
            switched = [(key, "cpu") for key in switches if not _is_off(values.get(key))]
            return [(device, values.get(device, "none")), *switched]

        return _Settings((_STAGE, values.get(_STAGE, 0)), devices(*_OPTIMIZER), devices(*_PARAMETERS))

    def stage(self, name: str, value: Any) -> Any:
        if value is not True and _plain(value) in (1, 2, 3):
            return int(_plain(value))
        if _plain(value) == 0:
            self.problems.append(f'{name} is off or missing, so nothing is sharded. Write Trainer(strategy="ddp").')
        else:
            self.problems.append(f"{name} must be 1, 2 or 3, not {value!r}.")
        return None

    def offloads(self, devices: list[Named]) -> bool:
        for name, device in devices:
            if device not in ("cpu", "none"):
                self.problems.append(f"{name}={device!r}: {_NO_NVME if device == 'nvme' else 'use cpu or none.'}")
        return any(device == "cpu" for _, device in devices)

    def _refuse_if_on(self, name: str, value: Any, rule: Refused) -> None:
        if _is_off(value) or _plain(value) == rule.harmless:
            return
        if isinstance(rule.fix, str):
            fix = rule.fix.format(_plain(value))
        else:
            fix = rule.fix(dict(value) if isinstance(value, Mapping) else {"type": value})
        setting = name if isinstance(value, Mapping) else f"{name}={value!r}"
        self.problems.append(f"{setting}: remove it; {fix}.")

    def _unknown(self, name: str, known: Iterable[str], kind: str) -> None:
        last = name.rpartition(".")[2]
        close = [key for key in sorted(known) if key.rpartition(".")[2] == last] or get_close_matches(name, known, 1)
        self.problems.append(f"{name} is not {kind}." + (f" Did you mean {close[0]}?" if close else ""))


def _has_no_effect(key: str, values: Mapping[str, Any]) -> bool:
    if key == "train_batch_size":  # DeepSpeed derives accumulation from it, unless that is given
        return "gradient_accumulation_steps" in values or values[key] == values.get("train_micro_batch_size_per_gpu")
    section, _, name = key.partition(".")
    switch = _plain(values.get(f"{section}.enabled"))
    return section in ("fp16", "bf16") and name != "enabled" and switch != "auto" and _is_off(switch)
