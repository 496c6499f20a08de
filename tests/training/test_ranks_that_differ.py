"""Ranks may run different code. Where they truly cannot go on, the error says who waits for what."""

import gc
import os
import time
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_functional
import torchmetrics
from ranks import launch, on_ranks, rank
from scenarios import Regressor, adamw, assert_same, batches, check_all, fitted, trainer, use_small_units, zero
from torch import nn

from lightning_zero import full_state_dict
from lightning_zero.errors import RankLost, RanksDisagree
from lightning_zero.runtime import agreement


def layers():
    return nn.ModuleList([nn.Linear(7, 7) for _ in range(12)] + [nn.Linear(7, 5)])


class Routed(Regressor):
    def route(self):
        generator = torch.Generator().manual_seed(100 * self.global_step + rank())
        return torch.randint(11, (2 + 4 * rank(),), generator=generator).tolist()

    def forward(self, x):
        for index in self.route():
            x = self.net[index](x).tanh()
        return self.net[-1](x)

    def on_before_optimizer_step(self, optimizer):
        assert self.net[11].weight.grad is None, "no rank used it"


@pytest.mark.parametrize(("stage", "nodes"), [(1, 1), (2, 3), (3, 1), (3, 3)])
def test_experts_orders_and_unequal_batch_counts(stage, nodes):
    def evaluated(strategy):
        module, run = Routed(layers, adamw), trainer(strategy, accumulate_grad_batches=2, gradient_clip_val=0.3)
        run.fit(module, batches(), batches())
        loss = run.callback_metrics["loss"]
        return {"loss": loss, "out": torch.cat(run.predict(module, batches(13))), **full_state_dict(module)}

    def body():
        use_small_units(60)
        check_all({"routed": evaluated}, stage=stage)

    launch(body, 3, nodes)


@on_ranks(2)
def test_the_users_own_collectives_among_different_routes():
    class Talking(Routed):
        def forward(self, x):
            for index in self.route():
                x = self.net[index](x).tanh()
            # In forward and again in backward, as SyncBatchNorm does.
            return self.net[-1](x - dist_functional.all_reduce(x.mean(0)) / 2)

        def training_step(self, batch, index):
            metric = torchmetrics.MeanMetric()
            metric.update(self.all_gather(self.net[rank()].bias.detach()).sum())
            self.log("mean", metric.compute(), sync_dist=True)
            return self.loss(batch)

    use_small_units(60)
    check_all({"collectives": fitted(partial(Talking, layers), limit_train_batches=2)})


@on_ranks(2)
def test_reads_on_rank_zero_alone_see_the_values_of_their_moment():
    def script(strategy):
        seen = {}

        class Logging(Regressor):
            def note(self, where):
                if rank() == 0:
                    time.sleep(0.15)  # long enough for the other rank to run ahead, if it could
                    seen[f"{where} {self.global_step}"] = self.net[3].weight.detach().clone()

            def on_before_optimizer_step(self, optimizer):
                self.note("before the step")
                if rank() == 0:
                    seen[f"gradient {self.global_step}"] = self.net[0].weight.grad.clone()

            def on_train_batch_end(self, *_):
                self.note("before an edit")
                self.net[3].weight.data.mul_(0.9)
                self.note("while the other is in Lightning's broadcast")

            def on_fit_end(self):
                self.note("after fit")

        module = Logging()
        trainer(strategy, limit_train_batches=2).fit(module, batches())
        dist.barrier()
        return {**seen, **full_state_dict(module)}

    check_all({"lone reads": script})


@on_ranks(2)
def test_a_write_on_rank_zero_alone_reaches_every_slice():
    class Editing(Regressor):
        def on_train_batch_end(self, *_):
            if rank() == 0:
                self.net[0].weight.data.mul_(0).add_(0.5)

    assert (fitted(Editing, limit_train_batches=2)(zero())["net.0.weight"] == 0.5).all()


@on_ranks(2)
def test_a_read_after_another_rank_has_exited_names_full_state_dict(tmp_path):
    module = Regressor()
    trainer(zero(), limit_train_batches=1).fit(module, batches())
    if rank() == 0:
        while os.path.exists(f"/proc/{os.getppid()}") and not (tmp_path / "gone").exists():
            time.sleep(0.01)
        time.sleep(0.2)
        with pytest.raises(RankLost, match="full_state_dict"):
            module.net[0].weight.sum()
    (tmp_path / "gone").touch()


@on_ranks(2, limit=60)
def test_a_rank_that_fails_and_starts_again_at_once_hangs_no_other():
    class FailingInForward(Regressor):
        def training_step(self, batch, index):
            time.sleep(rank() == 0)
            assert rank() == 0, "a bad batch"
            return self.loss(batch)

    class FailingBeforeTheStep(Regressor):
        def on_before_optimizer_step(self, optimizer):
            assert (rank(), self.global_step) != (1, 1), "a bad batch"

    for failing in (FailingBeforeTheStep, FailingInForward):
        with pytest.raises((RankLost, RanksDisagree, AssertionError)):
            fitted(failing)(zero())
        gc.collect()
        for _ in range(2):  # the other rank may take this one's start for the end of its own run
            with suppress(RanksDisagree):
                weights = fitted(limit_train_batches=1)(zero())
                break
        assert weights.pop("net.0.weight").isfinite().all()


@on_ranks(2)
def test_ranks_that_cannot_go_on_say_who_waits_for_what():
    agreement.STALEMATE_SECONDS = 0.5

    class Lopsided(Regressor):
        def on_train_epoch_end(self):
            if rank() == 0:
                full_state_dict(self)

    class Failing(Regressor):
        def training_step(self, batch, index):
            assert (rank(), index) != (1, 2), "a bad batch"
            return self.loss(batch)

    with pytest.raises(RanksDisagree, match=r"rank 0 waits for full_state_dict; rank 1 waits for"):
        fitted(Lopsided)(zero())
    with pytest.raises((RankLost, AssertionError), match="a bad batch"):
        fitted(Failing)(zero())
    dist.barrier()
    weights = [torch.manual_seed(0) and fitted()(zero()) for _ in range(2)]
    assert_same(*weights, tolerance=0)
    module = Regressor()
    trainer(zero(), limit_train_batches=1).fit(module, batches())
    if rank() == 0:
        with pytest.raises(RanksDisagree, match=r"rank 1 is in a torch\.distributed collective"):
            full_state_dict(module)
    dist.barrier()
