"""NCCL's collectives return at once and block a stream. Here gloo's asynchronous ones stand in for them."""

import pytest
import torch
import torch.distributed as dist
from ranks import launch, on_ranks, rank
from scenarios import Regressor, batches, trainer, use_small_units, zero
from torch import nn

from lightning_zero import full_state_dict
from lightning_zero.engine.gathering import Gatherer
from lightning_zero.engine.reduction import Reducer


def record_engine_collectives(queued):
    """For each: how many of the user's this rank had started, and whether it would wait behind them on a stream."""
    log, works = [], []
    gather, reduce = Gatherer.serve, Reducer.reduce
    Gatherer.serve = lambda self, demand, *rest: (log.append((len(works), demand.mine)), gather(self, demand, *rest))
    Reducer.reduce = lambda *args, **kwargs: (log.append((len(works), True)), reduce(*args, **kwargs))

    def talk(_=None):
        works.append(dist.all_reduce(torch.ones(1), async_op=True))

    class Routed(Regressor):
        def on_train_start(self):
            self.trainer.strategy.session.world._agreement.collectives_are_queued = queued

        def forward(self, x):
            before = 1 + 6 * ((rank() + self.global_step) % 2)
            for index, layer in enumerate(self.net):
                if index == before:
                    talk()
                    x.register_hook(talk)
                x = layer(x).tanh()
            return x[:, :5]

        def on_train_batch_end(self, *_):
            for work in works:
                work.wait()

    use_small_units(60)
    module = Routed(lambda: nn.ModuleList(nn.Linear(7, 7) for _ in range(12)))
    trainer(zero(), limit_train_batches=3).fit(module, batches())
    return log


@pytest.mark.parametrize("queued", [True, False])
def test_none_of_ours_waits_behind_a_collective_that_another_rank_has_yet_to_start(queued):
    logs = launch(lambda: record_engine_collectives(queued), 2)
    stuck = [
        ranks
        for ranks in zip(*logs, strict=True)
        if any(waits and started > min(count for count, _ in ranks) for started, waits in ranks)
    ]
    assert len(logs[0]) > 60
    assert bool(stuck) is not queued, "without the rule, this run must show the hazard"


@on_ranks(2)
def test_writes_beside_a_queued_collective_are_made_once():
    class Editing(Regressor):
        def on_train_start(self):
            self.trainer.strategy.session.world._agreement.collectives_are_queued = True

        def forward(self, x):
            for index, layer in enumerate(self.net):
                if index == 4 and self.global_step > 0:
                    if rank() == 0:
                        layer.weight.data.mul_(0.5)
                    work = dist.all_reduce(torch.ones(1), async_op=True)
                    if rank() == 1 and self.global_step == 2:
                        layer.weight.data.mul_(0.5)
                x = layer(x).tanh()
            if self.global_step > 0:
                work.wait()
            return x[:, :5]

    use_small_units(60)
    layers = nn.ModuleList(nn.Linear(7, 7, bias=False) for _ in range(12))
    nn.init.ones_(layers[4].weight)
    module = Editing(lambda: layers, lambda net: torch.optim.SGD(net.parameters(), lr=0))
    trainer(zero(), limit_train_batches=3).fit(module, batches())
    assert (full_state_dict(module)["net.4.weight"] == 0.25).all()
