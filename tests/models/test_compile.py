"""Compiled code gives DDP's results, is really compiled, and gathers each weight only where it is used."""

from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from ranks import rank
from scenarios import Regressor, batches, mlp, same_as_ddp, trainer, zero
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_zero import ZeroStrategy, full_state_dict
from lightning_zero.sharding.tensor import ShardedTensor
from models.together import Scenarios, private_bytes, settled_bytes

scenario = Scenarios()


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.inner(self.norm(x)).tanh()


def blocks():
    return nn.Sequential(Block(), Block(), Block(), nn.Linear(7, 5))


def compiles_alike(make, graphs, tolerance=2e-5, backend="aot_eager", options=None, **arguments):
    """`make(**options)` compiles something. That must take `graphs` graphs, and match DDP without compiling."""
    counter = CompileCounterWithBackend(backend)

    def script(strategy):
        torch.compiler.reset()
        module = make(backend=counter)
        with torch.compiler.set_stance("default" if isinstance(strategy, ZeroStrategy) else "force_eager"):
            trainer(strategy, limit_train_batches=3, **arguments).fit(module, batches())
        return full_state_dict(module)

    same_as_ddp(script, tolerance, **options or {})
    assert graphs in (None, counter.frame_count) and counter.op_count > 0


def with_compiled_blocks(**options):
    def build():
        net = blocks()
        net[0].compile(fullgraph=True, **options)
        net[1].compile(fullgraph=True, **options)
        net[2] = torch.compile(net[2], fullgraph=True, **options)
        return net

    return Regressor(build)


@scenario
def blocks_share_their_graphs():
    # The first block's input needs no gradient, so it has a graph to itself.
    compiles_alike(with_compiled_blocks, graphs=2)
    compiles_alike(with_compiled_blocks, graphs=2, backend="eager")
    compiles_alike(with_compiled_blocks, graphs=2, tolerance=5e-3, precision="bf16-mixed")


@scenario
def blocks_that_are_recomputed():
    compiles_alike(with_compiled_blocks, graphs=2, options={"activation_checkpointing": Block})


@scenario
def the_whole_module():
    compiles_alike(lambda **options: torch.compile(Regressor(blocks), **options), graphs=1, gradient_clip_val=0.1)


@scenario
def the_whole_module_with_manual_optimisation():
    class Manual(Regressor):
        def __init__(self):
            super().__init__(blocks)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            self.trainer.strategy.reduce(loss.detach().clone())
            self.clip_gradients(self.optimizers(), 0.1, "norm")
            self.optimizers().step()

    compiles_alike(lambda **options: torch.compile(Manual(), **options), graphs=None)


def calling(function, build=mlp, **options):
    module, compiled = Regressor(build), torch.compile(function, **options)
    module.forward = lambda x: compiled(module.net, x)
    return module


@scenario
def a_function_that_is_handed_weights():
    def make(**options):
        head = torch.compile(lambda x, weight, rows: F.linear(x, weight) * rows.sum(), fullgraph=True, **options)
        module = Regressor()
        module.forward = lambda x: head(module.net[:-1](x), module.net[-1].weight, module.net[0].weight[2:4])
        return module

    compiles_alike(make, graphs=1)
    compiles_alike(partial(make, dynamic=True), graphs=1, tolerance=5e-3, precision="bf16-mixed")


@scenario
def a_cast_that_only_backward_still_holds():
    def make(**options):
        head, module = torch.compile(lambda x, weight: F.linear(x, weight.float()), **options), Regressor()
        module.forward = lambda x: head(module.net[:-1](x), module.net[-1].weight.bfloat16())
        return module

    compiles_alike(make, graphs=1)


@scenario
def views_and_casts_that_cross_a_graph_break():
    def forward(net, x):
        turned, (top, bottom), narrow = net[0].weight.t(), net[3].weight.split(10), net[5].weight.bfloat16()
        x = x * 2
        torch._dynamo.graph_break()
        return F.linear(F.linear(x @ turned, torch.cat([top, bottom])).tanh(), narrow.float())

    compiles_alike(partial(calling, forward), graphs=2)


@scenario
def slices_whose_length_varies():
    def make(**options):
        module = Regressor()
        compiled = torch.compile(lambda net, x: net(x) + net[3].weight[x.shape[0] :, :5][: len(x)], **options)
        module.loss = lambda batch: compiled(module.net, batch[0][module.global_step % 3 :]).square().mean()
        return module

    compiles_alike(make, graphs=2)


@scenario
def weights_edited_inside_compiled_code():
    def forward(net, x):
        with torch.no_grad():
            net[0].weight.clamp_(-0.3, 0.3)
            net[3].weight[1].zero_()
        net[5].bias.data.mul_(0.5)
        net[0].bias.data = net[0].bias.data * 0.5
        return net(x)

    compiles_alike(partial(calling, forward), graphs=None)


@scenario
def layers_that_break_the_graph_and_ranks_that_differ():
    def build():
        return nn.ModuleList([nn.Linear(7, 7), nn.Embedding(9, 5, max_norm=1.0), nn.Linear(7, 5), nn.LSTM(7, 5)])

    def forward(net, x):
        return net[0](x) @ net[1](torch.arange(7)) + (net[2](x) if rank() else 0) + net[3](x)[0]

    compiles_alike(partial(calling, forward, build), graphs=None)


@scenario
def evaluation_after_fit():
    def script(strategy):
        torch.compiler.reset()
        module = with_compiled_blocks(backend="aot_eager")
        trainer(strategy, limit_train_batches=1).fit(module, batches())
        with torch.inference_mode():
            return {"out": module(torch.ones(2, 7))}

    same_as_ddp(script)


@scenario
def no_compiled_region_holds_all_its_weights(backend="aot_eager"):
    width, depth, samples = 1024, 12, []

    def build():
        layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        return nn.Sequential(nn.Linear(7, width), *layers, nn.Linear(width, 5))

    class Measured(Regressor):
        forward = torch.compile(lambda self, x: self.net(x), backend=backend, fullgraph=True)

        def loss(self, batch):
            before, borrow = settled_bytes(), ShardedTensor.borrow
            samples.clear()
            with mock.patch.object(
                ShardedTensor, "borrow", lambda each: samples.append(private_bytes() - before) or borrow(each)
            ):
                return super().loss(batch)

    torch.compiler.reset()
    trainer(zero(), precision="bf16-mixed", limit_train_batches=2).fit(Measured(build), batches())
    assert len(samples) > depth and max(samples) < 2 * width**2 * depth / 3, samples


def test_compiled_code_trains_as_under_ddp():
    scenario.run(2)
