"""Draws a model, control flow and settings from a seed, and compares with DDP.

`ZERO_SEEDS=1000 pytest tests/training/test_differential.py` runs the long version.
"""

import os
import random
from functools import partial

import pytest
import torch
from ranks import launch, rank
from scenarios import Regressor, batches, same_as_ddp, trainer, use_small_units
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from lightning_zero import ZeroStrategy, full_state_dict

SEEDS = int(os.environ.get("ZERO_SEEDS", 35))
# A large eps keeps the adaptive ones from turning a rounding error in a tiny gradient into a whole step.
OPTIMIZERS = [
    partial(optim.SGD, lr=0.05),
    partial(optim.SGD, lr=0.03, momentum=0.8, weight_decay=0.01),
    partial(optim.AdamW, lr=0.003, eps=0.01),
    partial(optim.Adam, lr=0.003, eps=0.01, weight_decay=0.01, amsgrad=True, foreach=True),
    partial(optim.RMSprop, lr=0.001, eps=0.01, momentum=0.5),
    partial(optim.Adagrad, lr=0.003, eps=0.01),
]
TOLERANCES = {"32-true": 2e-5, "64-true": 1e-11, "bf16-mixed": 5e-3}


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.9))

    def forward(self, x):
        return x * self.gain


def build(seed):
    draw = random.Random(seed)
    width = draw.randint(3, 21)

    def block():
        hidden = draw.randint(1, 30)
        return draw.choice(
            [
                lambda: nn.Linear(width, width, bias=draw.random() < 0.5),
                lambda: nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width)),
                lambda: nn.LayerNorm(width, eps=0.1),
                lambda: nn.utils.parametrizations.weight_norm(nn.Linear(width, width)),
                Gain,
            ]
        )().requires_grad_(draw.random() < 0.85)

    blocks = nn.ModuleList(block() for _ in range(draw.randint(1, 9)))
    squares = [each for each in blocks if type(each) is nn.Linear]
    if len(squares) > 1 and draw.random() < 0.5:
        squares[-1].weight = squares[0].weight
    return nn.ModuleList([nn.Linear(7, width), blocks, nn.Linear(width, 5)])


class Drawn(Regressor):
    def __init__(self, seed, optimizer, ranks_differ):
        super().__init__(partial(build, seed), lambda net: optimizer(net.parameters()))
        self.seed, self.ranks_differ = seed, ranks_differ

    def training_step(self, batch, index):
        draw = random.Random(f"{self.seed} {self.current_epoch} {index} {rank() * self.ranks_differ}")
        first, blocks, last = self.net
        x = first(batch[0])
        for block in draw.choices(blocks, k=draw.randint(0, 6)):
            x = (checkpoint(block, x, use_reentrant=False) if draw.random() < 0.2 else block(x)).tanh()
        return nn.functional.mse_loss(last(x), batch[1])


def compare(seed):
    draw = random.Random(seed)
    use_small_units(draw.choice([16, 100, 500]), draw.choice([1, 3]))
    precision = draw.choice(list(TOLERANCES))
    make = partial(Drawn, seed, draw.choice(OPTIMIZERS), draw.random() < 0.6)
    arguments = {"precision": precision, "accumulate_grad_batches": draw.randint(1, 3), "limit_train_batches": 4}
    if draw.random() < 0.6:
        arguments |= {"gradient_clip_val": 0.05, "gradient_clip_algorithm": draw.choice(["norm", "value"])}
    first, second = (
        {
            "stage": draw.randint(1, 3),
            "offload": draw.choice([False, "optimizer", True]),
            "checkpoint_layout": draw.choice(["file", "sharded"]),
        }
        for _ in range(2)
    )
    stop_after = draw.choice([None, 1, 2])

    def script(strategy):
        module, path = make(), None
        if stop_after:
            run, path = trainer(strategy, max_epochs=stop_after, **arguments), f"{type(strategy).__name__}{seed}.ckpt"
            run.fit(module, batches())
            run.save_checkpoint(path)
            is_zero = isinstance(strategy, ZeroStrategy)
            module, strategy = (
                make(),
                ZeroStrategy(**second) if is_zero else type(strategy)(find_unused_parameters=True),
            )
        trainer(strategy, max_epochs=3, **arguments).fit(module, batches(), ckpt_path=path)
        return full_state_dict(module)

    try:
        same_as_ddp(script, TOLERANCES[precision], seed, **first)
    except BaseException as error:
        error.add_note(f"with seed {seed}: {arguments}, {first}, stopped after {stop_after}, then {second}")
        raise


PLACEMENTS = [(1, 1), (2, 1), (2, 2), (3, 1), (3, 3)]  # ranks and nodes


@pytest.mark.parametrize("placement", range(len(PLACEMENTS)))
@pytest.mark.parametrize("start", range(0, SEEDS, 100))
def test_drawn_runs_match_ddp(placement, start):
    seeds = range(start + placement, min(start + 100, SEEDS), len(PLACEMENTS))
    launch(lambda: [compare(seed) for seed in seeds], *PLACEMENTS[placement], limit=600)
