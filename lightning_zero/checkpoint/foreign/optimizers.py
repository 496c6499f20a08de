"""Optimizer state that came from a format which knows parameters by name.

DeepSpeed leaves frozen parameters out of its groups and FSDP may regroup them, so positions cannot be trusted. The
converted state keeps the names under one extra key, which torch ignores.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.optim import masters

NAMES = "parameter_names"


def numbered(state: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What `optimizer.state_dict()` gives, from state and groups that refer to parameters by name."""
    names = [name for group in groups for name in group["params"]]
    numbers = {name: number for number, name in enumerate(names)}
    return {
        "state": {number: state[name] for name, number in numbers.items() if state.get(name)},
        "param_groups": [{**group, "params": [numbers[name] for name in group["params"]]} for group in groups],
        NAMES: names,
    }


def matched_by_name(
    saved: Mapping[str, Any], optimizer: Optimizer, module: nn.Module, weights: Mapping[str, Any], path: object
) -> Mapping[str, Any]:
    """Renumbers converted state for `optimizer`. Other state is returned as it is."""
    if NAMES not in saved or len(saved["param_groups"]) != len(optimizer.param_groups):
        return saved
    if not all(group.get("bias_correction", True) for group in saved["param_groups"]):
        raise CheckpointError(f"{path} was trained with bias_correction=False, which torch's Adam does not offer.")
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}
    ours = {name: positions[id(p)] for name, p in module.named_parameters(remove_duplicate=False) if id(p) in positions}
    listed = {ours.get(name) for name in saved[NAMES]}
    absent = [name for name, position in ours.items() if position not in listed and parameters[position].requires_grad]
    extra = [saved[NAMES][number] for number in saved["state"] if saved[NAMES][number] not in ours]
    if absent or extra:
        raise CheckpointError(
            f"The optimizer in {path} trains other parameters than this one: only it has {extra}, and only this one "
            f"has {absent}. To start a new optimizer, load the weights alone."
        )
    state = {}
    for number, entry in saved["state"].items():
        name = saved[NAMES][number]
        state[ours[name]] = {**entry, **_master(parameters[ours[name]], weights.get(name))}
    groups = [
        {**own, **theirs, "params": [positions[id(parameter)] for parameter in own["params"]]}
        for own, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True)
    ]
    return {"state": state, "param_groups": groups}


def _master(parameter: Tensor, weight: Tensor | None) -> dict[str, Tensor]:
    """A DeepSpeed checkpoint's weights are its fp32 masters, which a 16-bit parameter alone would round."""
    is_wider = weight is not None and weight.dtype.itemsize > parameter.dtype.itemsize
    return {masters.KEY: weight} if weight is not None and is_wider and masters.wants_master(parameter) else {}
