"""Whatever users do around backward and the step, and any sequence of Trainer calls."""

import weakref
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from lightning.pytorch.utilities.model_summary import ModelSummary
from ranks import launch, on_ranks, rank
from scenarios import (
    Regressor,
    adamw,
    assert_same,
    batches,
    check_all,
    fitted,
    mlp,
    sgd,
    trainer,
    use_small_units,
    zero,
)
from torch import nn

from lightning_zero import full_state_dict

CASES = {}


def manual(step):
    """Registers `step(module, optimizer, batch)` as a manual training step."""

    class Manual(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            step(self, self.optimizers(), batch)

        def on_train_end(self):  # where DDP's ranks have drifted, rank 0 is the reference
            for parameter in self.parameters():
                torch.distributed.broadcast(parameter.data, 0)

    CASES[step.__name__] = fitted(Manual, limit_train_batches=4)


def automatic(module):
    CASES[module.__name__] = fitted(module, limit_train_batches=4, max_epochs=2, accumulate_grad_batches=2)


@manual
def two_backward_passes_over_one_graph(module, optimizer, batch):
    optimizer.zero_grad()
    out = module(batch[0])
    module.manual_backward(F.mse_loss(out, batch[1]), retain_graph=True)
    nn.utils.clip_grad_norm_(module.parameters(), 0.1)
    module.manual_backward(out.abs().mean())
    optimizer.step()


@manual
def gradients_zeroed_in_place_or_only_in_part(module, optimizer, batch):
    optimizer.zero_grad(set_to_none=False)
    module.net[3].zero_grad()
    module.manual_backward(module.loss(batch))
    module.net[0].bias.grad = None
    module.manual_backward(module.loss(batch))
    optimizer.step()


@manual
def gradients_read_edited_and_replaced(module, optimizer, batch):
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    module.net[0].weight.grad[1:3] = 0
    module.net[0].bias.grad.mul_(3)
    module.net[3].weight.grad = module.net[3].weight.grad.sign() * 0.01
    module.net[3].bias.grad.data = module.net[3].bias.grad.flip(0)
    nn.utils.clip_grad_norm_(module.net[:4].parameters(), 0.1)
    nn.utils.clip_grad_norm_(module.parameters(), 0.05, norm_type="inf")
    optimizer.step()


@manual
def last_steps_gradients_are_kept(module, optimizer, batch):
    earlier = [parameter.grad for parameter in module.parameters()]
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    for parameter, kept in zip(module.parameters(), earlier, strict=True):
        if kept is not None:
            parameter.grad.add_(kept)
    optimizer.step()


@manual
def gradients_are_kept_as_views_and_by_torch_and_new_ones_are_clean(module, optimizer, batch):
    first, last = module.net[0], module.net[-1]
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    view, holder = first.weight.grad.view(-1), torch.zeros(first.bias.shape)
    holder.grad = first.bias.grad
    last.bias.grad.note = "stale"
    last.weight.grad.t_()
    optimizer.zero_grad()
    module.manual_backward(module(batch[0]).abs().mean())
    assert not hasattr(last.bias.grad, "note") and last.weight.grad.shape == last.weight.shape
    first.weight.grad.add_(view.view_as(first.weight))
    first.bias.grad.add_(holder.grad)
    optimizer.step()


@manual
def sharpness_aware_steps(module, optimizer, batch):
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    with torch.no_grad():
        nudges = [0.05 * parameter.grad for parameter in module.parameters()]
        torch._foreach_add_(list(module.parameters()), nudges)
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    with torch.no_grad():
        torch._foreach_sub_(list(module.parameters()), nudges)
    optimizer.step()


@manual
def the_raw_optimizer_steps_twice(module, optimizer, batch):
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    module.clip_gradients(optimizer, 0.1, "norm")
    optimizer.optimizer.step()
    optimizer.optimizer.step()


@manual
def a_gradient_is_set_aside_while_the_rest_are_clipped(module, optimizer, batch):
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    kept, module.net[0].bias.grad = module.net[0].bias.grad, None
    torch._foreach_pow_(torch._foreach_norm([each.grad for each in module.net[1:].parameters()]), 2)
    nn.utils.clip_grad_norm_(module.parameters(), 0.05)
    module.net[0].bias.grad = kept
    optimizer.step()


@manual
def a_16_bit_copy_of_a_gradient_keeps_its_values(module, optimizer, batch):
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    copied = module.net[0].weight.grad.bfloat16()
    optimizer.zero_grad()
    module.manual_backward(module(batch[0]).abs().mean())
    module.net[0].weight.grad.add_(copied.sign(), alpha=0.01)
    optimizer.step()


@manual
def scalars_in_one_vector(module, optimizer, batch):
    parameters = [each.data for each in module.parameters()]
    torch._foreach_addcmul_(parameters, parameters, parameters, torch.linspace(0, 0.1, len(parameters)))


@manual
def each_rank_assigns_its_own_gradients(module, optimizer, batch):
    loss = module.net[0](batch[0]).mean() if rank() else module.loss(batch)
    parameters = list(module.parameters())
    for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
        parameter.grad = grad
    optimizer.step()


@manual
def ranks_disagree_on_the_last_step(module, optimizer, batch):
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    if module.global_step == 3:  # after an earlier one, DDP's ranks would differ
        optimizer.param_groups[0]["lr"] = 0.5 + rank()
        module.net[3 * rank()].zero_grad()
    optimizer.step()


@manual
def assigned_gradients_stay_the_ones_that_backward_adds_to(module, optimizer, batch):
    first, last = module.net[0].weight, module.net[5].weight
    if module.global_step == 0:
        module.held = torch.zeros(first.numel() + 1), torch.zeros_like(last)
        first.grad, last.grad = module.held[0][1:].view_as(first), module.held[1]
    torch._foreach_zero_(module.held)
    module.manual_backward(module.loss(batch))
    optimizer.step()


@manual
def a_gradient_given_new_data_is_kept(module, optimizer, batch):
    optimizer.zero_grad()
    module.manual_backward(module.loss(batch))
    kept = module.net[0].weight.grad
    kept.data = 2 * kept.data
    optimizer.zero_grad()
    module.manual_backward(module(batch[0]).abs().mean())
    module.net[0].weight.grad.add_(kept)
    optimizer.step()


class Scribbling(torch.autograd.Function):
    """Reuses the incoming gradient's memory, as fused kernels do."""

    @staticmethod
    def forward(context, x):
        return 3 * x

    @staticmethod
    def backward(context, grad):
        return grad.mul_(3)


@automatic
class AGradientThatALaterNodeOverwrites(Regressor):
    def configure_model(self):
        super().configure_model()
        self.net.register_parameter("offset", nn.Parameter(torch.zeros(4, 5)))

    def forward(self, x):
        return Scribbling.apply(self.net(x)) + self.net.offset


@automatic
class AParameterListedTwice(Regressor):
    def configure_optimizers(self):
        return torch.optim.AdamW([*self.net.parameters(), self.net[0].weight], lr=0.01, foreach=False)


@automatic
class GradientPenalties(Regressor):
    def loss(self, batch):
        x = batch[0].requires_grad_()
        loss = F.mse_loss(self(x), batch[1])
        slopes = torch.autograd.grad(loss, [x, self.net[0].weight], create_graph=True)
        return loss + sum(slope.pow(2).mean() for slope in slopes)


@automatic
class GradientHooks(Regressor):
    def configure_model(self):
        super().configure_model()
        self.net[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        self.net[3].weight.register_post_accumulate_grad_hook(self.count)
        self.register_buffer("calls", torch.zeros(()))

    def count(self, parameter):
        self.calls += parameter.grad.shape == parameter.shape

    def on_train_start(self):
        self.net[5].bias.register_hook(lambda grad: -grad)


@automatic
class LoggedNorms(Regressor):
    def on_before_optimizer_step(self, optimizer):
        norms = [*grad_norm(self, 2).values(), *grad_norm(self, 1).values()]
        self.register_buffer("norms", torch.stack(norms))


@automatic
class FrozenThenThawed(Regressor):
    def configure_optimizers(self):
        self.net[0].requires_grad_(False)
        return torch.optim.AdamW(self.net[1:].parameters(), lr=0.01)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            self.optimizers().optimizer.add_param_group({"params": list(self.net[0].parameters())})


@automatic
class OptimizerStateIsReset(Regressor):
    def configure_optimizers(self):
        return adamw(self.net)

    def on_train_epoch_end(self):
        self.optimizers().optimizer.state.clear()


@automatic
class BackwardOutsideAStepIsEachRanksOwn(Regressor):
    def on_train_epoch_end(self):
        for _ in range(1 + rank()):
            self.zero_grad()
            self(torch.full((2, 7), 1.0 + rank())).sum().backward()
        self.register_buffer("fisher", self.net[0].weight.grad ** 2)
        self.zero_grad()


class Adversarial(Regressor):
    def __init__(self):
        super().__init__(lambda: nn.ModuleList([mlp(), nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1))]))
        self.automatic_optimization = False

    def training_step(self, batch, index):
        maker, judge = self.net
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(F.softplus(sign * (judge(batch[1]) - judge(maker(batch[0])))).mean())
                optimizer.step()

    def configure_optimizers(self):
        return [sgd(part) for part in self.net]


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


def finetuned(strategy):
    module = Regressor(optimize=lambda net: torch.optim.Adam(p for p in net.parameters() if p.requires_grad))
    module.configure_model()
    # DDP never averages what was frozen when it started, so it is a reference only if all ranks see the same data.
    trainer(strategy, callbacks=[Thaw()], max_epochs=2, use_distributed_sampler=False).fit(module, batches())
    return full_state_dict(module)


CASES |= {"two optimizers": fitted(Adversarial), "BaseFinetuning": finetuned}


@pytest.mark.parametrize("stage", [1, 3])
def test_the_optimisation_loop(stage):
    def body():
        use_small_units()
        check_all(CASES, stage=stage)

    launch(body, 2)


@on_ranks(1)
def test_gradient_tensors_that_nobody_kept_serve_again():
    seen = []

    class Watching(Regressor):
        def on_after_backward(self):
            seen.append(weakref.ref(self.net[0].weight.grad))
            assert seen[0]() is seen[-1]()

    fitted(Watching, limit_train_batches=3)(zero())
    assert len(seen) == 3


@on_ranks(1)
def test_a_step_that_returns_none_and_a_stale_graph():
    class Skipping(Regressor):
        def training_step(self, batch, index):
            return None if index % 3 == 1 else self.loss(batch)

    class Stale(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            loss = self.loss(batch)
            self.manual_backward(loss, retain_graph=True)
            self.optimizers().step()
            self.manual_backward(loss)

    check_all({"None": fitted(Skipping)})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fitted(Stale)(zero())


@on_ranks(1)
def test_freezing_after_forward_and_retrying_a_failed_backward():
    class Unusual(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            with suppress(ZeroDivisionError):
                hidden = self.net[:3](batch[0])
                hidden.register_hook(lambda _: 1 / 0)
                self.net[3:](hidden).sum().backward()
            self.optimizers().zero_grad()
            loss = self.loss(batch)
            self.net[0].requires_grad_(False)
            loss.backward()
            self.net[0].requires_grad_(True)
            self.optimizers().step()

    for precision, tolerance in (("32-true", 2e-5), ("bf16-mixed", 5e-3)):
        results = []
        for strategy in ("auto", zero()):  # DDP does not survive a failed backward pass
            torch.manual_seed(0)
            results.append(fitted(Unusual, precision=precision, use_distributed_sampler=False)(strategy))
        assert_same(*results, tolerance)
        assert torch.equal(results[0]["net.0.weight"], results[1]["net.0.weight"])


@on_ranks(2)
def test_any_sequence_of_trainer_calls():
    class Inferring(Regressor):
        @torch.inference_mode()  # as Lightning does with NCCL
        def validation_step(self, batch, index):
            assert self.loss(batch) > 0

    def many_calls(strategy):
        module, run = Inferring(optimize=adamw), trainer(strategy, precision="64-true")
        run.validate(module, batches(), verbose=False)
        run.fit(module, batches(), batches())
        run.test(module, batches(), verbose=False)
        run.fit_loop.max_epochs = 2
        run.fit(module, batches())
        trainer(type(strategy)(), fast_dev_run=True).fit(module.float(), batches(), batches())
        module(torch.ones(2, 7)).sum().backward()
        counted = torch.tensor(ModelSummary(module).total_parameters)
        return {**full_state_dict(module), "out": module(torch.ones(2, 7)).detach(), "counted": counted}

    def tuned_and_stopped_early(strategy):
        module = Regressor()
        run = trainer(strategy, max_epochs=9, callbacks=[EarlyStopping("loss", min_delta=9, patience=1)])
        Tuner(run).lr_find(module, batches(), batches(), num_training=5, update_attr=False)
        run.fit(module, batches(), batches())
        return full_state_dict(module)

    use_small_units()
    check_all({"many calls": many_calls, "tuned": tuned_and_stopped_early})
