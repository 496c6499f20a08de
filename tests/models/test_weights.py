"""A weight can be used, edited, copied and averaged anywhere."""

import copy
import ctypes
import io
from functools import partial

import lightning as L
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging, WeightAveraging
from ranks import rank
from scenarios import Regressor, assert_same, batches, fitted, mlp, same_as_ddp, trainer, zero
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from lightning_zero import ZeroStrategy, full_state_dict, gathered
from lightning_zero.sharding.tensor import ShardedTensor
from models.together import Scenarios

scenario = Scenarios()


def trains_alike(build=mlp, forward=None, arguments=None, tolerance=2e-5, options=None, **hooks):
    """`forward(net, x)` runs the model, and `hooks` become methods of the LightningModule."""
    if forward is not None:
        hooks["forward"] = lambda self, x: forward(self.net, x)
    make = partial(type("Module", (Regressor,), hooks), build)
    same_as_ddp(fitted(make, **{"limit_train_batches": 3, **(arguments or {})}), tolerance, **options or {})


def in_both_precisions(*args, **kwargs):
    trains_alike(*args, **kwargs)
    trains_alike(*args, arguments={"precision": "bf16-mixed"}, tolerance=5e-3, **kwargs)


def square():
    return nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 5)])


def after_each_batch(edit, build=mlp):
    trains_alike(build, on_train_batch_end=lambda self, *_: edit(self.net))


@scenario
def used_outside_its_module_and_twice():
    def forward(net, x):
        x = F.linear(net[0](net[0](x).tanh()), net[0].weight.t()) + net[1].weight[2] * net[1].bias.sum()
        return torch.einsum("bi,oi->bo", x, torch.cat([net[2].weight[:2], net[2].weight[2:].flip(0)]))

    in_both_precisions(square, forward)


@scenario
def kept_on_self_after_forward():
    def forward(net, x):
        net.kept = [net[0].weight.t(), net[1].weight.detach(), net[1].weight * 2]
        return net[2](x @ net.kept[0] @ net.kept[2])

    def after(self, *_):
        assert torch.equal(self.net.kept[0].t(), self.net[0].weight)
        assert torch.equal(self.net.kept[1], self.net[1].weight)
        assert not torch.equal(self.net.kept[2], self.net[1].weight * 2)

    trains_alike(square, forward, on_train_batch_end=after)


@scenario
def a_view_taken_before_fit_follows_its_weight():
    def make():
        module = Regressor()
        module.net = mlp()
        module.row = module.net[0].weight.data[3]
        module.forward = lambda x: module.net(x + module.row)
        return module

    same_as_ddp(fitted(make))


@scenario
def reparametrised():
    def build():
        wrappers = [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm]
        wrappers += [parametrizations.spectral_norm, parametrizations.orthogonal]
        wrappers += [lambda layer: prune.l1_unstructured(layer, "weight", 0.3)]
        return nn.Sequential(*(wrap(nn.Linear(7, 7)) for wrap in wrappers), nn.Linear(7, 5))

    trains_alike(build)


@scenario
def pruned_during_training():
    after_each_batch(lambda net: prune.l1_unstructured(net[0], "weight", 0.2))
    after_each_batch(lambda net: prune.remove(prune.l1_unstructured(net[0], "weight", 0.2), "weight"))


@scenario
def in_custom_autograd_functions():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, saved, stashed):
            context.save_for_backward(x, saved)
            context.stashed = stashed
            return x @ (saved + stashed)

        @staticmethod
        def backward(context, grad):
            x, saved = context.saved_tensors
            return grad @ (saved + context.stashed).t(), x.t() @ grad, x.t() @ grad

    class Through(torch.autograd.Function):
        forward = staticmethod(lambda context, weight: weight)
        backward = staticmethod(lambda context, grad: grad.clamp(-0.1, 0.1))

    trains_alike(square, lambda net, x: net[2](Product.apply(x, net[0].weight, Through.apply(net[1].weight))))


@scenario
def in_a_custom_operator():
    @torch.library.custom_op("tests::project", mutates_args=())
    def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy())

    trains_alike(square, lambda net, x: net[2](project(x, net[0].weight.detach())))


@scenario
def in_attention_and_recurrent_layers():
    def build():
        recurrent = [nn.LSTM(7, 3, 2, bidirectional=True), nn.GRU(6, 6), nn.RNN(6, 6)]
        return nn.ModuleList([*recurrent, nn.MultiheadAttention(6, 2), nn.LSTMCell(6, 5)])

    def forward(net, x):
        x = x[:, None]
        for layer in net[:3]:
            layer.flatten_parameters()
            x = layer(x)[0]
        return net[4](net[3](x, x, x)[0][:, 0])[0]

    trains_alike(build, forward)


@scenario
def in_the_fast_path_of_attention_under_inference_mode():
    def script(strategy):
        def build():
            layer = nn.TransformerEncoderLayer(6, 2, 9, batch_first=True)
            return nn.Sequential(nn.Linear(7, 6), nn.Unflatten(0, (1, -1)), nn.TransformerEncoder(layer, 2))

        module = Regressor(build).eval()
        module.predict_step = torch.inference_mode()(lambda batch, *_: module(batch[0]))
        return {"out": torch.cat(trainer(strategy).predict(module, batches(16)))}

    same_as_ddp(script)


@scenario
def in_convolutions_that_are_channels_last():
    def build():
        layers = nn.Conv2d(7, 6, 3, padding=2), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Conv2d(6, 5, 3)
        return nn.Sequential(nn.Unflatten(1, (7, 1, 1)), *layers, nn.Flatten()).to(memory_format=torch.channels_last)

    in_both_precisions(build)


@scenario
def in_sparse_embeddings():
    def build():
        return nn.ModuleList([nn.Embedding(9, 5, sparse=True), nn.EmbeddingBag(9, 5, sparse=True)])

    def forward(net, x):
        return net[0](x.argmax(1)) + net[1](x.argsort(1)[:, :2])

    trains_alike(build, forward, configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), lr=0.1))


@scenario
def in_an_embedding_that_renormalises_the_same_rows_everywhere():
    def forward(net, x):
        return x @ net(torch.arange(7))

    in_both_precisions(lambda: nn.Embedding(9, 5, max_norm=1.0), forward)


@scenario
def rows_that_any_rank_renormalises_stay_renormalised():
    class Looking(Regressor):
        def test_step(self, batch, index):
            self.net(torch.tensor([rank()]))

    module = Looking(lambda: nn.Embedding.from_pretrained(torch.full((3, 4), 2.0), max_norm=1.0))
    trainer(zero()).test(module, batches(8), verbose=False)
    torch.testing.assert_close(module.net.weight.norm(dim=1), torch.tensor([1.0, 1.0, 4.0]))


@scenario
def in_torch_func():
    def forward(net, x):
        doubled = {name: 2 * each for name, each in net[0].named_parameters()}
        x = torch.vmap(net[1])(torch.func.functional_call(net[0], doubled, x))
        return net[2](x + torch.func.jacrev(net[1])(x[0]).sum(0) + torch.func.jvp(net[0], (x,), (x,))[1])

    trains_alike(square, forward)


@scenario
def as_the_argument_of_torch_func():
    def forward(net, x):
        weights = dict(net[0].named_parameters())
        slopes = torch.func.grad(lambda each: torch.func.functional_call(net[0], each, x).square().mean())(weights)
        x = torch.func.functional_call(net[0], {name: weights[name] - slopes[name] for name in weights}, x)
        return net[2](torch.vmap(lambda row: x @ row)(net[1].weight).t())

    trains_alike(square, forward)


@scenario
def in_an_inner_loop_of_gradient_steps():
    def forward(net, x):
        (slope,) = torch.autograd.grad(net[0](x).square().mean(), net[0].weight, create_graph=True)
        return net[2](F.linear(x, net[0].weight - 0.1 * slope))

    in_both_precisions(square, forward)


@scenario.needing_torchscript
def in_torchscript():
    trains_alike(lambda: torch.jit.script(mlp()))


@scenario.needing_torchscript
def saved_as_torchscript_after_fit():
    def script(strategy):
        module, x, buffer = Regressor(), torch.ones(2, 7), io.BytesIO()
        trainer(strategy, limit_train_batches=1).fit(module, batches())
        module.to_torchscript(f"traced{rank()}.pt", method="trace", example_inputs=x)
        torch.jit.save(torch.jit.script(module.net), buffer)
        loaded = {
            "traced": torch.jit.load(f"traced{rank()}.pt"),
            "scripted": torch.jit.load(io.BytesIO(buffer.getvalue())),
        }
        return {name: each(x) for name, each in loaded.items()}

    same_as_ddp(script)


@scenario
def under_both_kinds_of_checkpointing_on_a_module_called_twice():
    def forward(net, x, reentrant):
        run = partial(checkpoint, lambda x: net[1](x).tanh(), use_reentrant=reentrant)
        return net[2](run(net[1](run(net[0](x)))))

    # DDP itself refuses the reentrant kind here, so its other kind is the reference for both.
    for reentrant in (True, False):

        def choose(self, x, reentrant=reentrant):
            return forward(self.net, x, reentrant and isinstance(self.trainer.strategy, ZeroStrategy))

        same_as_ddp(fitted(partial(type("Module", (Regressor,), {"forward": choose}), square), limit_train_batches=3))


@scenario
def with_activations_saved_on_the_cpu():
    def forward(net, x):
        with torch.autograd.graph.save_on_cpu():
            return net(x)

    in_both_precisions(mlp, forward)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        first, second = nn.Linear(7, 19), parametrizations.spectral_norm(nn.Linear(19, 7))
        self.inner, self.calls = nn.Sequential(first, nn.BatchNorm1d(19), nn.Dropout(0.3), second), 0

    def forward(self, x, *, gain=1.0):
        self.calls += 1
        return x + gain * self.inner(x).tanh()


def blocks():
    return nn.ModuleList([Block(), Block(), nn.Linear(7, 5)])


@scenario
def activation_checkpointing_recomputes_and_changes_nothing():
    def forward(net, x):
        return net[2](net[0](x=net[1](net[0](x), gain=0.5)))

    in_both_precisions(blocks, forward, options={"activation_checkpointing": Block})
    module = Regressor(lambda: nn.Sequential(*blocks()))
    trainer(zero(activation_checkpointing=[Block]), limit_train_batches=1).fit(module, batches())
    assert module.net[0].calls == 2 and "forward" not in vars(module.net[0])
    with pytest.raises(ValueError, match="names Conv1d, but the model has no such module"):
        trainer(zero(activation_checkpointing=nn.Conv1d)).fit(Regressor(), batches())


@scenario
def a_copy_of_a_recomputed_block_uses_its_own_weights():
    def start(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1] + self.teacher(batch[0]))

    options = {"activation_checkpointing": Block}
    trains_alike(lambda: nn.Sequential(*blocks()), options=options, on_train_start=start, loss=loss)


@scenario
def edited_between_steps():
    def edit(net):
        net[0].weight.data.clamp_(-0.2, 0.2)
        net[0].bias.data[::2] = 0
        net.state_dict()["3.bias"].data = torch.zeros(19)  # changes only that entry
        net[3].weight.data = F.normalize(net[3].weight.data)
        net[5].load_state_dict({name: each * 0.9 for name, each in net[5].state_dict().items()})

    after_each_batch(edit)


@scenario
def edited_inside_forward():
    def forward(net, x):
        net[0].weight.data = net[0].weight.data.sign() * 0.1
        with torch.no_grad():
            net[1].weight.div_(net[1].weight.norm())
        return net[2](net[1](net[0](x)))

    in_both_precisions(square, forward)


@scenario
def an_edit_that_spoils_backward_is_an_error():
    def forward(self, x):
        out = self.net(x)
        with torch.no_grad():
            self.net[3].weight.mul_(2)
        return out

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fitted(type("Spoiling", (Regressor,), {"forward": forward}))(zero())


@scenario
def swapped_out_and_back():
    def swap(net):
        net[0].weight.data, net[1].weight.data = net[1].weight.data, net[0].weight.data
        kept = net[2].weight.data
        net[2].weight.data = torch.zeros(5, 7)
        assert not net[2].weight.any()
        net[2].weight.data = kept

    trains_alike(square, lambda net, x: net[2](net[1](net[0](x))), on_train_batch_end=lambda self, *_: swap(self.net))


@scenario
def tied_through_data_during_training():
    def tie(self, *_):
        if self.global_step == 1:
            self.net[1].weight.data = self.net[0].weight.data

    trains_alike(lambda: nn.Sequential(*square()), on_train_batch_end=tie)


@scenario
def restored_from_a_copy_of_the_state_dict():
    def remember(self):
        self.best = copy.deepcopy(self.state_dict()), {k: v.cpu().clone() for k, v in self.state_dict().items()}

    def restore(self, *_):
        if self.global_step < 3:
            self.load_state_dict(self.best[self.global_step - 1])

    trains_alike(on_train_start=remember, on_train_batch_end=restore)


@scenario
def edited_inside_gathered():
    def edit(net):
        with gathered(net), gathered(net[0]):
            assert {type(each) for each in net.parameters()} == {nn.Parameter}
            net[0].weight.data.numpy()[1] *= 0.5
            net[3].bias.data = net[3].bias.data + 1
            torch.save(net.state_dict(), io.BytesIO())

    after_each_batch(edit)


@scenario
def gathered_between_forward_and_backward_and_before_the_step():
    def look(self, *_):
        with gathered(self.net):
            self.net[0].weight.detach().numpy()

    trains_alike(on_before_backward=look, on_before_optimizer_step=look)


@scenario
def gathered_inside_forward():
    def forward(net, x):
        with gathered(net[3]):
            return net(x)

    in_both_precisions(mlp, forward)


@scenario
def backward_inside_gathered_is_refused():
    class Manual(Regressor):
        automatic_optimization = False

        def training_step(self, batch, index):
            with gathered(self):
                self.manual_backward(self.loss(batch))

    with pytest.raises(RuntimeError, match="End that block before backward"):
        fitted(Manual)(zero())


@scenario
def gathered_keeps_rank_0s_edits_and_survives_an_error():
    module = Regressor()
    trainer(zero(), limit_train_batches=1).fit(module, batches())
    with gathered(module):
        module.net[0].bias.data.fill_(rank() + 1)
        module.net[5].bias.data = torch.ones(3)
    with pytest.raises(KeyError), gathered(module):
        raise KeyError
    assert type(module.net[0].bias) is ShardedTensor and module.net[0].bias.eq(1).all()
    assert module.net[5].bias.shape == (3,)


@scenario
def full_state_dict_is_plain_tied_and_a_copy():
    def build():
        net = square()
        net[1].weight = net[0].weight
        return nn.Sequential(*net, nn.BatchNorm1d(5))

    module = Regressor(build)
    trainer(zero(), limit_train_batches=1).fit(module, batches())
    state, only = full_state_dict(module), full_state_dict(module, rank0_only=True)
    assert {type(each) for each in state.values()} == {torch.Tensor}
    assert state["net.0.weight"].data_ptr() == state["net.1.weight"].data_ptr()
    assert list(only) == ([] if rank() else list(state))
    state["net.2.bias"].zero_()
    assert module.net[2].bias.any()
    with pytest.raises(RuntimeError, match="full_state_dict"):
        torch.save(module.state_dict(), io.BytesIO())


def at_pointer(address, shape):
    return torch.from_numpy(np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape))


@scenario
def read_through_raw_pointers():
    def forward(net, x):
        # A kernel's launch takes all its pointers first, and reads them afterwards.
        pointers = [(layer.weight.data_ptr(), layer.weight.shape) for layer in net[:-1]]
        scratch = [torch.zeros(2**17) for _ in range(4)]
        return net[-1](x * sum(at_pointer(*each).mean() for each in pointers) * 100 + sum(scratch)[0])

    trains_alike(lambda: nn.ModuleList([*(nn.Linear(512, 256) for _ in range(7)), nn.Linear(7, 5)]), forward)


@scenario
def pointers_tell_tied_weights_from_others():
    def check(self, *_):
        first, again = self.state_dict(), self.state_dict()
        assert len({each.data_ptr() for each in first.values()}) == len(first)
        assert all(first[name].data_ptr() == again[name].data_ptr() for name in first)
        weight = self.net[0].weight
        assert weight[1].data_ptr() == weight.data_ptr() + 28
        assert torch.equal(at_pointer(weight.data_ptr(), weight.shape), weight)
        assert torch.equal(at_pointer(weight.untyped_storage().data_ptr(), weight.shape), weight)
        assert torch.equal(at_pointer(weight.grad.data_ptr(), weight.shape), weight.grad)
        assert torch.equal(torch.from_dlpack(weight.detach()), weight)
        assert np.array_equal(np.from_dlpack(weight.detach()), weight.detach().numpy())

    trains_alike(on_after_backward=check, on_train_batch_end=check, arguments={"gradient_clip_val": 0.1})


@scenario
def a_write_through_a_pointer_is_not_lost_in_silence():
    class Scribbling(Regressor):
        def on_train_batch_end(self, *_):
            at_pointer(self.net[0].weight.data_ptr(), (29, 7)).zero_()

    with pytest.raises(RuntimeError, match=r"raw pointer.*gathered"):
        fitted(Scribbling)(zero())


@scenario
def native_code_that_wants_the_memory_is_told_the_fix():
    module = Regressor()
    trainer(zero()).validate(module, batches(8), verbose=False)
    for tensor in (module.net[0].weight, module.net[0].weight.data):
        with pytest.raises(RuntimeError, match="custom op"):
            torch.utils.dlpack.to_dlpack(tensor)


@scenario
def written_by_safetensors_on_one_rank():
    module = Regressor()
    trainer(zero(), limit_train_batches=1).fit(module, batches())
    expected = full_state_dict(module)
    if rank() == 1:
        assert_same(safetensors.torch.load(safetensors.torch.save(module.state_dict())), expected, 0)
        safetensors.torch.save_model(module, "model.safetensors")
        assert_same(safetensors.torch.load_file("model.safetensors"), expected, 0)
    torch.distributed.barrier()
    safetensors.torch.load_model(module, "model.safetensors")
    assert_same(full_state_dict(module), expected, 0)


@scenario
def exported_and_copied_after_fit():
    def script(strategy):
        module, x = Regressor(), torch.ones(2, 7)
        trainer(strategy, limit_train_batches=1).fit(module, batches())
        with gathered(module):
            exported = torch.export.export(module.net, (x,)).module()(x)
        return {"exported": exported, "copied": copy.deepcopy(module.net).double()(x.double())}

    same_as_ddp(script)


class Packed(nn.Parameter):
    """Like a 4-bit weight: integers, and a scale that lives on the parameter."""

    def __new__(cls, values):
        self = super().__new__(cls, (values * 100).to(torch.int8), requires_grad=False)
        self.scale = 0.01
        return self


class Marked(nn.Parameter):
    pass


@scenario
def parameter_subclasses_stay_whole_and_train():
    def build():
        net = square()
        net[0].weight, net[1].weight = Packed(torch.randn(7, 7) / 3), Marked(torch.randn(7, 7) / 3)
        return net

    def forward(net, x):
        assert (type(net[0].weight), type(net[1].weight)) == (Packed, Marked)
        return net[2](net[1](F.linear(x, net[0].weight * net[0].weight.scale, net[0].bias)))

    trains_alike(build, forward, arguments={"accumulate_grad_batches": 2, "gradient_clip_val": 0.1})


class Quantised(nn.Parameter):
    """Built as bitsandbytes builds its weights."""

    def __new__(cls, data):
        self = torch.Tensor._make_subclass(cls, data, False)
        self.data = data
        return self


class Opaque(TwoTensor):
    """Like torchao's weights, it keeps its values in plain tensors, and cannot be reshaped."""

    def reshape(self, *_):
        raise NotImplementedError


@scenario
def quantised_weights_are_made_from_sharded_ones():
    def build():
        net = square()
        net[0].weight = Quantised(net[0].weight.data)
        return net

    trains_alike(build, lambda net, x: net[2](net[1](net[0](x))))


@scenario
def quantised_weights_take_rank_0s_values():
    module = Regressor()
    module.frozen = nn.Parameter(Opaque(*(torch.ones(3) + rank() for _ in range(2))), requires_grad=False)
    trainer(zero(), limit_train_batches=1).fit(module, batches())
    assert module.frozen.a.tolist() == module.frozen.b.tolist() == [1, 1, 1]


@scenario
def viewed_as_complex_numbers():
    def forward(net, x):
        mixing = torch.view_as_complex(net[0].weight.flatten()[:32].view(4, 4, 2))
        return net[2](torch.fft.irfft(torch.fft.rfft(x) @ mixing, 7))

    trains_alike(square, forward)


@scenario
def cast_and_then_edited():
    def forward(net, x):
        return net[1:](F.linear(x, net[0].weight.bfloat16().mul_(3)))

    trains_alike(forward=forward, arguments={"precision": "bf16-mixed"}, tolerance=5e-3)


@scenario
def as_running_statistics():
    def forward(net, x):
        return net[2](F.batch_norm(x, net[0].bias.data, net[1].bias.data, training=True))

    trains_alike(square, forward, arguments={"use_distributed_sampler": False})


@scenario
def handed_to_plain_tensors():
    def script(strategy):
        module, given, inferred = Regressor(), torch.empty(0), torch.empty(0)
        trainer(strategy, limit_train_batches=1).fit(module, batches())
        bias = module.net[0].bias
        given.data = bias.data
        with torch.inference_mode():
            inferred.data = bias.data
        listed = torch.tensor([bias[0], bias[1]])
        return {"given": given + 0, "inferred": inferred + 0, "listed": listed, "copied": copy.copy(bias) + 0}

    same_as_ddp(script)


@scenario
def averaged_through_lists_made_before_sharding():
    def start(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.lists = [list(each.state_dict().values()) for each in (self.teacher, self.net)]

    trains_alike(on_train_start=start, on_train_batch_end=lambda self, *_: torch._foreach_lerp_(*self.lists, 0.5))


def normalised():
    return nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Tanh(), nn.Linear(13, 5))


class Prebuilt(Regressor):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.net = normalised()


@scenario
def averaged_by_lightnings_callbacks():
    callbacks = [WeightAveraging, partial(WeightAveraging, use_buffers=False), partial(EMAWeightAveraging, decay=0.5)]
    for make in (Prebuilt, partial(Regressor, normalised)):
        for callback in callbacks:

            def script(strategy, make=make, callback=callback):
                module, run = make(), trainer(strategy, callbacks=[callback()], max_epochs=2, limit_train_batches=2)
                run.fit(module, batches(), batches(8))
                return {**full_state_dict(module), **run.callback_metrics}

            same_as_ddp(script)


@scenario
def averaged_stochastically():
    def script(strategy):
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)
        return fitted(Prebuilt, callbacks=[averaging], max_epochs=3, limit_train_batches=2)(strategy)

    same_as_ddp(script)


@scenario
def averages_are_saved_and_resumed():
    for callback in (partial(EMAWeightAveraging, decay=0.5), partial(StochasticWeightAveraging, 0.05, 1)):

        def script(strategy, callback=callback):
            saving = L.pytorch.callbacks.ModelCheckpoint(type(strategy).__name__, "{epoch}", save_top_k=-1)
            saving._enable_version_counter = False
            run = trainer(strategy, callbacks=[callback(), saving], max_epochs=3, limit_train_batches=2)
            run.fit(Prebuilt(), batches())
            module, run = Prebuilt(), trainer(strategy=type(strategy)(), callbacks=[callback()], max_epochs=3)
            run.fit(module, batches(16), ckpt_path=f"{type(strategy).__name__}/epoch=1.ckpt", weights_only=False)
            return full_state_dict(module)

        same_as_ddp(script)


@scenario
def averaged_by_torch():
    for arguments in ({}, {"multi_avg_fn": get_ema_multi_avg_fn(0.5), "use_buffers": True}):

        class Averaging(Regressor):
            def configure_model(self, arguments=arguments):
                self.net = normalised()
                self.average = AveragedModel(self.net, **arguments)

            def on_train_batch_end(self, *_):
                self.average.update_parameters(self.net)

            def on_train_end(self):
                update_bn(batches(), self.average)

        same_as_ddp(fitted(Averaging, limit_train_batches=3))


@scenario
def averaged_by_hand():
    def start(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.shadow = [each.detach().clone() for each in self.net.parameters()]

    @torch.no_grad()
    def follow(self, *_):
        slow, fast = list(self.teacher.parameters()), list(self.net.parameters())
        torch._foreach_mul_(slow, 0.9)
        torch._foreach_add_(slow, fast, alpha=0.1)
        for teacher, student, shadow in zip(slow, fast, self.shadow, strict=True):
            shadow.sub_(0.5 * (shadow - student))
            teacher.lerp_(shadow, 0.2)
            teacher.data = 0.9 * teacher.data + 0.1 * student.data

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1] + self.teacher(batch[0]))

    trains_alike(on_train_start=start, on_train_batch_end=follow, loss=loss)


@scenario
def averaged_by_a_callback_on_every_rank_or_on_one():
    for ranks in ((0, 1), (0,)):

        class Averaging(L.Callback):
            def on_fit_start(self, trainer, module, ranks=ranks):
                self.average = copy.deepcopy(module.net) if rank() in ranks else nn.Identity()

            @torch.no_grad()
            def on_train_batch_end(self, trainer, module, *_):
                for slow, fast in zip(self.average.parameters(), module.parameters(), strict=False):
                    slow.mul_(0.5).add_(fast, alpha=0.5)

        def script(strategy, ranks=ranks):
            weights = fitted(callbacks=[callback := Averaging()], limit_train_batches=3)(strategy)
            sharded = {type(each) is ShardedTensor for each in callback.average.parameters()}
            assert sharded <= {isinstance(strategy, ZeroStrategy) and len(ranks) == 2}
            return weights | {name: each.clone() for name, each in callback.average.state_dict().items()}

        same_as_ddp(script)


@scenario
def a_module_that_one_rank_adds_during_training():
    def add(self):
        if rank() == 1:
            self.judge = normalised()

    def script(strategy):
        module = type("Module", (Regressor,), {"on_train_start": add})(normalised)
        trainer(strategy, limit_train_batches=3).fit(module, batches())
        return {name: each.clone() for name, each in module.state_dict().items()}

    same_as_ddp(script)


def test_weights_work_anywhere():
    scenario.run(2)
