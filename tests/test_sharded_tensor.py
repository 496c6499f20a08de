"""Random sequences of operators give the same values on sharded tensors as on plain ones, aliasing included."""

import random
import sys
from datetime import timedelta
from functools import partial

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from ranks import launch
from torch import nn

from lightning_zero.runtime.device import HOST
from lightning_zero.runtime.world import start_world
from lightning_zero.sharding import shard
from lightning_zero.sharding.init_context import sharded_init
from lightning_zero.sharding.tensor import ShardedTensor

SHAPES = [(), (1,), (0,), (5,), (37,), (3, 0), (7, 7), (5, 13), (2, 3, 7), (3, 2, 2, 5)]


def dimension(tensor, draw):
    return draw.randrange(max(tensor.ndim, 1))


def part(tensor, draw):
    return tensor[tuple(slice(draw.randint(0, size // 2), None, draw.randint(1, 3)) for size in tensor.shape)]


def indices(tensor, draw):
    return torch.tensor(draw.sample(range(len(tensor)), min(len(tensor), 2)), dtype=torch.long)


def assign(tensor, value):
    tensor.data = value
    return tensor


# Each takes a tensor, another of the same shape, and the source of random choices.
VIEWS = [
    lambda a, b, draw: a.data,
    lambda a, b, draw: a.detach(),
    lambda a, b, draw: part(a, draw),
    lambda a, b, draw: a.transpose(dimension(a, draw), dimension(a, draw)),
    lambda a, b, draw: a.reshape(-1),
    lambda a, b, draw: a.contiguous(),
    lambda a, b, draw: a.unsqueeze(0),
    lambda a, b, draw: a.squeeze(),
    lambda a, b, draw: a[-1],
    lambda a, b, draw: a.diagonal(),
    lambda a, b, draw: draw.choice(a.chunk(3, dimension(a, draw))),
    lambda a, b, draw: a.detach().unsqueeze_(0).transpose_(0, -1),
    lambda a, b, draw: a.to(draw.choice([torch.float32, torch.float64, torch.bfloat16])),
]
READS = [
    lambda a, b, draw: a + b,
    lambda a, b, draw: a.clone(),
    lambda a, b, draw: a.amax(dimension(a, draw)),
    lambda a, b, draw: torch.stack([a, b]),
    lambda a, b, draw: torch.where(a > b, a, 0.5),
    lambda a, b, draw: a.expand(2, *a.shape).flip(0),
    lambda a, b, draw: a[indices(a, draw)],
    lambda a, b, draw: torch.full_like(a, 3),
    lambda a, b, draw: a.sort().values,
    lambda a, b, draw: torch.tensor(a.tolist()),
    lambda a, b, draw: a.view(torch.int16).float(),
    lambda a, b, draw: torch._foreach_add([a, b], [b, a])[1],
]
WRITES = [
    lambda a, b, draw: a.mul_(-0.5),
    lambda a, b, draw: a.add_(b),
    lambda a, b, draw: a.copy_(b),
    lambda a, b, draw: a.fill_(draw.random()),
    lambda a, b, draw: a.uniform_(),
    lambda a, b, draw: a.clamp_(-0.5, 0.5),
    lambda a, b, draw: a.sub_(b.amax()),
    lambda a, b, draw: a.add_(torch.ones(a.shape[-1:])),
    lambda a, b, draw: a.masked_fill_(b > 0, 2),
    lambda a, b, draw: a.index_fill_(0, indices(a, draw), -1),
    lambda a, b, draw: a.index_put_((b < 0,), torch.tensor(1, dtype=a.dtype)),
    lambda a, b, draw: a.tril_(),
    lambda a, b, draw: torch.maximum(b, -b, out=a),
    lambda a, b, draw: torch._foreach_add_([a, b], 1) and a,
    lambda a, b, draw: assign(a, b * 2),
]


def shares_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def run_sequence(world, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shapes = draw.sample(SHAPES, 2) * 2
    plain = [torch.randn(shape) for shape in shapes]
    plain = [each.transpose(0, -1).contiguous().transpose(0, -1) if draw.random() < 0.3 else each for each in plain]
    with sharded_init(world, HOST, lambda _: None):
        sharded = list(nn.ParameterList(nn.Parameter(each.clone(), requires_grad=False) for each in plain))
    assert all(type(each) is ShardedTensor for each in sharded)
    world.computing = draw.random() < 0.5
    for step in range(25):
        operator = draw.choice(draw.choice([VIEWS, READS, WRITES]))
        first = draw.randrange(len(plain))
        # Torch leaves a write undefined when its operand overlaps its target.
        others = [i for i, each in enumerate(plain) if each.shape == plain[first].shape]
        others = [i for i in others if not (plain[i].numel() and shares_memory(plain[i], plain[first]))]
        second, state = draw.choice(others) if others else None, draw.random()

        def apply(tensors, operator=operator, first=first, second=second, state=state, step=step):
            torch.manual_seed(step)
            other = torch.randn(tensors[first].shape) if second is None else tensors[second]
            return operator(tensors[first], other, random.Random(state))

        try:
            expected = apply(plain)
        except (RuntimeError, IndexError, TypeError):  # it does not apply to this shape
            continue
        where = f"seed {seed}, step {step}, the operator on line {operator.__code__.co_firstlineno}"
        try:
            actual = apply(sharded)
        except Exception as error:
            raise AssertionError(where) from error
        if expected is not None and not any(expected is each for each in plain):
            plain.append(expected)
            sharded.append(actual)
        for ours, theirs in zip(sharded, plain, strict=True) if world.size == 1 or step % 8 == 0 else ():
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and torch.equal(ours, theirs), where
    world.computing = False


def run_sequences(seeds):
    dist.init_process_group("gloo")
    world = start_world(HOST, timedelta(seconds=60))
    shard.prepare(world)
    for seed in seeds:
        run_sequence(world, seed)


@pytest.mark.parametrize(("ranks", "seeds"), [(1, [*range(150), 629, 1402]), (3, range(150, 165))])
def test_random_sequences_of_operators_match_plain_tensors(ranks, seeds):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    launch(partial(run_sequences, seeds), ranks)
