"""Each stage, offload setting and precision reaches DDP's weights, in the memory and traffic that it should."""

from collections import Counter
from functools import partial

import lightning as L
import pytest
import torch
from ranks import launch, on_ranks, rank
from scenarios import Regressor, adamw, batches, check_all, fitted, mlp, same_as_ddp, trainer, use_small_units, zero
from torch import nn

from lightning_zero.engine.gathering import Gatherer
from lightning_zero.engine.reduction import Reducer

SETTINGS = [(1, False), (2, False), (2, "optimizer"), (3, False), (3, "optimizer"), (3, True)]


@pytest.mark.parametrize(("ranks", "nodes"), [(1, 1), (2, 1), (3, 3)])
def test_stages_with_clipping_and_a_short_accumulation_window(ranks, nodes):
    def body():
        use_small_units()
        cases = {
            "norm": fitted(accumulate_grad_batches=5, gradient_clip_val=0.2),
            "value": fitted(
                partial(Regressor, optimize=adamw), gradient_clip_val=0.02, gradient_clip_algorithm="value"
            ),
        }
        for stage, offload in SETTINGS:
            check_all(cases, stage=stage, offload=offload)

    launch(body, ranks, nodes)


@on_ranks(2)
def test_precisions_mean_what_they_mean_under_ddp():
    use_small_units()
    for precision, tolerance in {"64-true": 1e-12, "bf16-mixed": 5e-3, "bf16-true": 1e-2, "16-true": 2e-3}.items():
        check_all({precision: fitted(precision=precision, gradient_clip_val=0.2)}, tolerance=tolerance)
    check_all({"Adam": fitted(partial(Regressor, optimize=adamw), precision="bf16-true")}, tolerance=1e-2)


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_everywhere():
    class Overflowing(Regressor):
        def training_step(self, batch, index):
            return self.loss(batch) + self.net[0].bias[-1] * (3e38 if (index, rank()) == (2, 1) else 0)

    def script(strategy, optimize, **arguments):
        plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        weights = fitted(partial(Overflowing, optimize=optimize), plugins=[plugin], **arguments)(strategy)
        assert plugin.scaler.get_scale() == 32
        return weights

    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    cases = {
        "clipped": partial(script, optimize=lambda net: sgd(net.parameters()), gradient_clip_val=0.2),
        "fused": partial(script, optimize=lambda net: sgd(net.parameters(), fused=True)),
    }
    check_all(cases, tolerance=2e-3)


@on_ranks(3)
def test_parameters_that_are_scalar_empty_or_smaller_than_the_world():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp()
            self.scalar, self.pair = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(2))
            self.empty, self.no_rows = nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0, 4))
            self.phase = nn.Parameter(torch.randn(9, dtype=torch.cfloat))
            self.count = nn.Parameter(torch.arange(3), requires_grad=False)

        def forward(self, x):
            rest = self.empty.sum() + self.no_rows.sum() + self.pair.prod() + self.phase.abs().mean() + self.count[1]
            return self.inner(x) * self.scalar + 0.1 * rest

    def trained(net):
        return torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=0.01)

    check_all({"SGD": fitted(partial(Regressor, Odd)), "AdamW": fitted(partial(Regressor, Odd, trained))})


def stack():
    return nn.Sequential(nn.Linear(7, 24), *(nn.Linear(24, 24) for _ in range(12)), nn.Linear(24, 5))


@on_ranks(2, nodes=2)
def test_each_stage_communicates_no_more_than_it_must():
    use_small_units(600)
    calls, gather, reduce = Counter(), Gatherer._gather, Reducer.reduce
    Gatherer._gather = lambda self, unit, *rest: calls.update([("gather", unit.number)]) or gather(self, unit, *rest)
    Reducer.reduce = lambda self, slab, *a, **k: (
        calls.update([("reduce", slab.unit.number)]) or reduce(self, slab, *a, **k)
    )
    steps, batches_in_all = 2, 6
    for stage, gathers, reductions in ((1, steps, steps), (2, steps, batches_in_all), (3, 12, batches_in_all)):
        calls.clear()
        fitted(partial(Regressor, stack), accumulate_grad_batches=3)(zero(stage=stage))
        assert max(count for (kind, _), count in calls.items() if kind == "gather") == gathers, (stage, calls)
        assert {count for (kind, _), count in calls.items() if kind == "reduce"} == {reductions}, (stage, calls)


@on_ranks(2, nodes=2)
def test_gathers_are_prefetched_and_reductions_start_during_backward():
    use_small_units(600)
    seen = []

    class Watched(Regressor):
        def forward(self, x):
            engine = self.trainer.strategy.session.engine
            x = self.net[:3](x)
            following = self.net[3].weight.shard.home.unit.number
            prefetched = (following, torch.float32) in engine.gatherer._held
            x.register_hook(lambda _: seen.append((prefetched, len(engine.backward._reduced))))
            return self.net[3:](x)

    fitted(partial(Watched, stack), limit_train_batches=2)(zero())
    assert seen[1][0] and seen[1][1] >= 10, seen


@on_ranks(2)
def test_state_is_divided_and_frozen_parameters_carry_none():
    def build():
        net = nn.Sequential(nn.Linear(7, 256), nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, 5))
        net[1].requires_grad_(False)
        return net

    class Measured(Regressor):
        def on_train_end(self):
            engine = self.trainer.strategy.session.engine
            held = sum(slab.buffer.nbytes for unit in engine.units for slab in unit.slabs if slab.buffer is not None)
            expected = sum(p.numel() * (16 if p.requires_grad else 4) for p in self.parameters()) / 2
            assert held == engine.host_bytes == pytest.approx(expected, rel=0.01)

    trainer(zero(), limit_train_batches=2).fit(Measured(build, adamw), batches())


@on_ranks(2)
def test_buffers_follow_rank_zero():
    def script(strategy):
        build = lambda: nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.Linear(9, 5))  # noqa: E731
        module, run = Regressor(build), trainer(strategy, max_epochs=2, accumulate_grad_batches=2)
        run.fit(module, batches(), batches())
        return {**run.callback_metrics, **dict(module.named_buffers())}

    same_as_ddp(script)


@on_ranks(2, nodes=2)
def test_nothing_is_gathered_again_while_it_is_held():
    calls, gather = Counter(), Gatherer._gather
    Gatherer._gather = lambda self, unit, *rest: calls.update([unit.number]) or gather(self, unit, *rest)

    class Generating(Regressor):
        def predict_step(self, batch, index):
            return [self(batch[0]) for _ in range(5)]

    use_small_units(600, held=20)
    trainer(zero()).predict(Generating(stack), batches())
    assert set(calls.values()) == {1}

    class Block(nn.Sequential):
        pass

    def blocks():
        return nn.Sequential(nn.Linear(7, 24), *(Block(*stack()[1:7]) for _ in range(3)), nn.Linear(24, 5))

    use_small_units(600, held=3)
    calls.clear()
    fitted(partial(Regressor, blocks), limit_train_batches=3)(zero(activation_checkpointing=[Block]))
    assert max(calls.values()) == 2 * 3, "once in forward, and once for both the recomputation and backward"
