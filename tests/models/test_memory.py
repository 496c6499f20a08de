"""Copies of the weights that are kept for averaging are sharded like the model."""

import copy

import lightning as L
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from scenarios import Regressor, batches, trainer, zero
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel

from lightning_zero.sharding.tensor import ShardedTensor
from models.together import Scenarios, settled_bytes

scenario = Scenarios()
WIDTH, DEPTH, RANKS = 512, 24, 3


def large():
    # Only the last layer trains, so that weights are all that there is to hold.
    body = nn.Sequential(nn.Linear(7, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))).requires_grad_(False)
    return body.append(nn.Linear(WIDTH, 5))


def holds_two_sharded_copies(make, *callbacks):
    samples = []

    class Sampling(L.Callback):
        def on_before_backward(self, *_):
            samples.append(settled_bytes())

    trainer(zero(), limit_train_batches=1).fit(Regressor(), batches())  # loads whatever is loaded on first use
    before, module = settled_bytes(), make(optimize=lambda net: optim.SGD(net[-1].parameters(), lr=0.01))
    trainer(zero(), callbacks=[Sampling(), *callbacks], max_epochs=2, limit_train_batches=1).fit(module, batches())
    wholes = (max(samples) - before) / (4 * DEPTH * WIDTH**2)
    # One whole copy beside the model's slices would be 1.33, before any gathered unit.
    assert wholes < 1.25, f"{wholes:.2f} whole models on each rank"
    return module


@scenario
def weight_averaging():
    holds_two_sharded_copies(lambda **arguments: Regressor(large, **arguments), WeightAveraging())


@scenario
def stochastic_weight_averaging():
    def make(**arguments):
        module = Regressor(**arguments)
        module.net = large()
        return module

    holds_two_sharded_copies(make, StochasticWeightAveraging(0.01, swa_epoch_start=1))


@scenario
def an_averaged_model():
    class Averaging(Regressor):
        def configure_model(self):
            self.net = large()
            self.average = AveragedModel(self.net)
            assert type(self.average.module[1].weight) is ShardedTensor

        def on_train_batch_end(self, *_):
            self.average.update_parameters(self.net)

    holds_two_sharded_copies(Averaging)


@scenario
def a_teacher_copied_when_training_starts():
    class Distilling(Regressor):
        def on_train_start(self):
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

        def on_train_batch_end(self, *_):
            for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                slow.data = 0.9 * slow.data + 0.1 * fast.data

    holds_two_sharded_copies(lambda **arguments: Distilling(large, **arguments))


def test_averages_are_sharded_before_the_first_step():
    scenario.run(RANKS)
