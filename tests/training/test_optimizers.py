"""The user's own optimizer, as written."""

import inspect
import warnings
from functools import partial

import pytest
import torch
from ranks import on_ranks, rank
from scenarios import Regressor, assert_same, batches, check_all, fitted, mlp, trainer, use_small_units, zero
from torch import optim

from lightning_zero import full_state_dict
from lightning_zero.optim.recipes import recipe_for
from lightning_zero.sharding.tensor import ShardedTensor


def using(make, **arguments):
    return fitted(partial(Regressor, optimize=lambda net: make(net.parameters())), limit_train_batches=4, **arguments)


@on_ranks(2)
def test_every_dense_optimizer_in_torch():
    use_small_units()
    kinds = [kind for kind in vars(optim).values() if inspect.isclass(kind) and issubclass(kind, optim.Optimizer)]
    cases = {}
    for kind in (kind for kind in kinds if kind not in (optim.Optimizer, optim.SparseAdam, optim.LBFGS, optim.Muon)):
        accepted = inspect.signature(kind).parameters
        for flag in ({}, {"foreach": True}, {"fused": True}):
            if flag.keys() <= accepted.keys():
                cases[f"{kind.__name__} {flag}"] = using(partial(kind, lr=0.01, **flag), gradient_clip_val=0.5)
    assert len(cases) > 25
    check_all(cases, tolerance=1e-4)


@on_ranks(2)
def test_options_of_the_fused_optimizers():
    variants = [
        partial(optim.Adam, weight_decay=0.1, maximize=True),
        partial(optim.Adam, amsgrad=True),
        partial(optim.AdamW, amsgrad=True, fused=True),
        partial(optim.AdamW, lr=torch.tensor(0.01), betas=(0.5, 0.6)),
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(optim.SGD, lr=0.1, momentum=0.5, dampening=0.3, maximize=True),
    ]
    check_all({repr(make): using(make) for make in variants})


@on_ranks(2)
def test_optimizers_that_need_whole_matrices_or_a_closure():
    from transformers import Adafactor

    class SameLoss(Regressor):
        # LBFGS decides from the loss how often to run, so under DDP too all ranks need the same one.
        def loss(self, batch):
            return super().loss(next(iter(batches())))

    lbfgs = lambda net: optim.LBFGS(net.parameters(), lr=0.1, max_iter=3)  # noqa: E731
    check_all(
        {"LBFGS": fitted(partial(SameLoss, optimize=lbfgs), limit_train_batches=2), "Adafactor": using(Adafactor)}
    )
    # Muon orthogonalises in bf16.
    check_all({"Muon": using(lambda all: optim.Muon([p for p in all if p.ndim == 2], lr=0.02))}, tolerance=5e-3)


class Halving(optim.AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99)
        return loss


class Lookahead(optim.Optimizer):
    """Written the common way, without `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters, lr=0.01)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, {}, self.inner.defaults
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure):
        loss = self.inner.step(closure)
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss


class Wrapper(optim.Optimizer):
    """Its groups are not the inner optimizer's, which it steps directly, as SAM does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = optim.Adam(parameters, lr=0.01)

    def step(self, closure):
        loss = closure()
        self.inner.step()
        return loss


def test_a_subclass_that_overrides_step_is_not_fused():
    class Renamed(optim.AdamW):
        pass

    parameters = list(mlp().parameters())
    assert recipe_for(Halving(parameters)) is None
    assert recipe_for(Renamed(parameters)) and recipe_for(optim.Adam(parameters)) and recipe_for(optim.SGD(parameters))


@on_ranks(2)
def test_subclasses_wrappers_and_step_hooks():
    def hooked(parameters):
        def after(optimizer, *_):
            first = optimizer.param_groups[0]["params"][0]
            if rank() == 0:
                assert (optimizer.state[first]["exp_avg"] * first).abs().max() > 0
            first.data.clamp_(-0.2, 0.2)

        optimizer = optim.AdamW(parameters)
        optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.02))
        optimizer.register_step_post_hook(after)
        return optimizer

    check_all({"subclass": using(Halving), "wrapper": using(Lookahead), "hooks": using(hooked)})


@on_ranks(2)
def test_state_is_sharded_however_it_is_made():
    class Replacing(Regressor):
        def on_train_epoch_start(self):
            self.trainer.optimizers = [optim.Adam(self.parameters())]

    wrapping = Regressor(optimize=lambda net: Wrapper(list(net.parameters())))
    for module in (Replacing(), wrapping):
        trainer(zero(), limit_train_batches=1).fit(module, batches())
        (optimizer,) = module.trainer.optimizers
        assert type(getattr(optimizer, "inner", optimizer).state[module.net[0].weight]["exp_avg"]) is ShardedTensor
    for make in (optim.Adagrad, optim.RMSprop, optim.AdamW):
        run = trainer(zero(), limit_train_batches=1)
        run.fit(Regressor(optimize=lambda net, make=make: make(net.parameters())), batches())
        values = [value for state in run.optimizers[0].state.values() for value in state.values() if value.ndim]
        assert values and all(isinstance(value, ShardedTensor) for value in values)


@on_ranks(1)
def test_optimizers_that_cannot_work_are_refused_before_a_step():
    quantised = type("Adam8bit", (optim.Adam,), {"__module__": "bitsandbytes.optim.adam"})
    for make, fix in ((optim.SparseAdam, "torch.optim.Adam"), (quantised, "torch.optim.AdamW")):
        with pytest.raises(TypeError, match=fix):
            using(make)(zero())


@on_ranks(2)
def test_a_gather_on_every_step_is_reported_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(partial(Regressor, optimize=lambda net: optim.Adafactor(net.parameters())), max_epochs=2)(zero())
        fitted(gradient_clip_val=0.1, max_epochs=2)(zero())
    reports = [str(each.message) for each in caught if "on every step" in str(each.message)]
    assert len(reports) == (rank() == 0) and all("gradient of net.0.weight" in report for report in reports), reports


class WithMasters(optim.Optimizer):
    """fp32 weights behind 16-bit ones, written out by hand."""

    def __init__(self, parameters, make):
        super().__init__(parameters, {})
        self.pairs = [(each, each.detach().float()) for each in self.param_groups[0]["params"]]
        self.inner = make([master for _, master in self.pairs])

    def step(self, closure):
        loss = closure()
        for parameter, master in self.pairs:
            master.copy_(torch.where(master.bfloat16() == parameter.data, master, parameter.data))
            master.grad = parameter.grad.float()
        self.inner.step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master)
        return loss


@on_ranks(2)
def test_master_weights_keep_small_updates_follow_edits_and_resume():
    from scenarios import ddp

    class Edited(Regressor):
        def on_train_epoch_end(self):
            self.net[0].weight.data[0] = 0.25

    def run(strategy, make, epochs=2, **arguments):
        torch.manual_seed(0)
        module = Edited(optimize=lambda net: make(net.parameters()))
        session = trainer(strategy, precision="bf16-true", max_epochs=epochs)
        session.fit(module, batches(), **arguments)
        return session, full_state_dict(module)

    for make in (partial(optim.AdamW, lr=1e-4), partial(optim.RMSprop, lr=3e-5), partial(optim.SGD, lr=3e-3)):
        reference, _ = run(ddp(), partial(WithMasters, make=make))
        session, weights = run(zero(master_weights=True), make)
        masters = [state["master_weight"].whole() for state in session.optimizers[0].state.values()]
        assert_same(dict(enumerate(masters)), dict(enumerate(m for _, m in reference.optimizers[0].pairs)), 1e-4)
        run(zero(master_weights=True), make, epochs=1)[0].save_checkpoint("half.ckpt")
        assert_same(run(zero(master_weights=True), make, ckpt_path="half.ckpt")[1], weights, 0)


@on_ranks(1)
def test_optimizers_with_master_weights_keep_each_others_updates():
    class Shared(Regressor):
        def __init__(self):
            super().__init__(optimize=lambda net: [optim.SGD(net.parameters(), lr=0.25) for _ in range(2)])
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(self.net[1].weight.sum())
            for optimizer in self.optimizers():
                optimizer.step()

    weights = fitted(Shared, precision="bf16-true", limit_train_batches=3)(zero(master_weights=True))
    assert (weights["net.1.weight"] == 1 - 6 * 0.25).all()
    results = []
    for make in (lambda parameters: Wrapper(list(parameters)), partial(optim.Adam, lr=0.01)):
        torch.manual_seed(0)
        results.append(using(make, precision="bf16-true")(zero(master_weights=True)))
    assert_same(*results, 0)
