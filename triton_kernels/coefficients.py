"""The scalars that the fused updates use, worked out in double precision as `torch.optim` does."""

from typing import NamedTuple

from .steps import AdamStep, SgdStep


class AdamCoefficients(NamedTuple):
    sign: float
    shrink: float  # decoupled weight decay
    penalty: float  # weight decay added to the gradient
    gain1: float
    beta2: float
    gain2: float
    correction: float
    eps: float
    step_size: float


class SgdCoefficients(NamedTuple):
    sign: float
    penalty: float
    momentum: float
    gain: float
    lr: float


def adam_coefficients(step: AdamStep) -> AdamCoefficients:
    return AdamCoefficients(
        sign=-1.0 if step.maximize else 1.0,
        shrink=1 - step.lr * step.weight_decay if step.decoupled_weight_decay else 1.0,
        penalty=0.0 if step.decoupled_weight_decay else step.weight_decay,
        gain1=1 - step.beta1,
        beta2=step.beta2,
        gain2=1 - step.beta2,
        correction=(1 - step.beta2**step.number) ** 0.5,
        eps=step.eps,
        step_size=step.lr / (1 - step.beta1**step.number),
    )


def sgd_coefficients(step: SgdStep) -> SgdCoefficients:
    return SgdCoefficients(
        -1.0 if step.maximize else 1.0, step.weight_decay, step.momentum, 1 - step.dampening, step.lr
    )
