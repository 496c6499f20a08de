"""The hyperparameters of one optimizer step, frozen when `step()` is called."""

from typing import NamedTuple


class AdamStep(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool
    maximize: bool
    number: float  # 1 on a parameter's first step


class SgdStep(NamedTuple):
    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool
    first: bool  # the momentum buffer starts as the gradient
