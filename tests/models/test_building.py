"""However a model is built in `configure_model`, it comes out as under DDP, bit for bit."""

import copy
import io
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from ranks import rank
from scenarios import Regressor, batches, same_as_ddp, trainer, zero
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from lightning_zero import full_state_dict, gathered
from lightning_zero.sharding.tensor import ShardedTensor
from lightning_zero_kernels.layout import chunk_size
from models.together import Scenarios

way = Scenarios()


def edited(edit, make=lambda: nn.Linear(7, 5)):
    layer = make()
    with torch.no_grad():
        edit(layer.weight)
    return layer


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        setattr(module, name, tensor)
    return module


@way
def stock_layers():
    return nn.ModuleList(
        [
            *(nn.Linear(7, 5), nn.Bilinear(3, 5, 2), nn.Conv2d(3, 5, 3), nn.ConvTranspose1d(3, 5, 3), nn.PReLU()),
            *(nn.BatchNorm1d(5), nn.LayerNorm(5), nn.RMSNorm(5), nn.Embedding(9, 5, padding_idx=2)),
            *(nn.EmbeddingBag(9, 5), nn.MultiheadAttention(6, 2, add_bias_kv=True, kdim=3), nn.GRUCell(3, 5)),
            nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
        ]
    )


@way
def a_transformer_whose_layers_are_copies():
    return nn.Transformer(6, 2, 2, 1, 9, batch_first=True)


@way
def every_initialiser():
    init = nn.init
    edits = [init.uniform_, init.normal_, init.trunc_normal_, init.ones_, init.zeros_, init.eye_, init.orthogonal_]
    edits += [init.xavier_uniform_, init.xavier_normal_, init.kaiming_uniform_, init.kaiming_normal_]
    edits += [partial(init.constant_, val=0.3), partial(init.sparse_, sparsity=0.4)]
    return nn.ModuleList([*map(edited, edits), edited(init.dirac_, lambda: nn.Conv2d(3, 5, 3))])


@way
def every_sampler():
    names = "bernoulli_", "cauchy_", "exponential_", "log_normal_", "random_"
    edits = [lambda w, name=name: getattr(w, name)() for name in names]
    edits += [lambda w: w.normal_(generator=torch.Generator().manual_seed(3)), lambda w: w.geometric_(0.3)]
    edits += [lambda w: torch.randn(5, 7, out=w.data), lambda w: w.add_(torch.randn_like(w))]
    edits += [lambda w: nn.functional.dropout(w, inplace=True), lambda w: w.bernoulli_(w.abs())]
    return nn.ModuleList(map(edited, edits))


@way
def edits_through_views():
    edits = [
        lambda w: w[1].zero_(),
        lambda w: w[:, ::2].normal_(),
        lambda w: w.t().uniform_(),
        lambda w: w.view(-1)[3:20].mul_(2),
        lambda w: w.diagonal().fill_(1),
        lambda w: w.fill_diagonal_(2),
        lambda w: [nn.init.xavier_uniform_(part) for part in w.chunk(3)],
        lambda w: w.__setitem__(([0, 2], [1, 3]), 5.0),
        lambda w: w.__setitem__(w > 0, 0.0),
        lambda w: w[:2].copy_(w[3:]),
        lambda w: w.data[0].add_(w[1]),
        lambda w: w.view(torch.int32).bitwise_and_(-65536),
        lambda w: w.index_fill_(0, torch.tensor([1]), 3.0),
    ]
    return nn.ModuleList(map(edited, edits))


@way
def edits_that_read_the_weight():
    edits = [
        lambda w: w.div_(w.norm(dim=1, keepdim=True)),
        lambda w: w.sub_(w.mean()),
        lambda w: w.mul_(1 / w.std().item()),
        lambda w: w.renorm_(2, 0, 0.1),
        lambda w: w.tril_(),
        lambda w: w.copy_(torch.linalg.svd(w, full_matrices=False).Vh),
        lambda w: w.cumsum_(1),
        lambda w: torch.clamp(w, -0.1, 0.1, out=w),
        lambda w: w.copy_(torch.from_numpy(np.sort(w.detach().numpy()))),
        lambda w: w.copy_(torch.tensor(w.tolist()[::-1])),
        lambda w: w.copy_(torch.tensor(np.asarray(w.data).cumsum(0))),
    ]
    return nn.ModuleList(map(edited, edits))


@way
def assignments_to_data():
    values = [
        lambda w: torch.randn(5, 7),
        lambda w: w * 2,
        lambda w: torch.randn(7, 5).t(),
        lambda w: torch.randn(3, 2),
        lambda w: w.data.double(),
        lambda w: w.data[:3],
        lambda w: w.data.t(),
        lambda w: nn.Linear(7, 5).weight.data,
    ]
    return nn.ModuleList(edited(lambda w, value=value: setattr(w, "data", value(w))) for value in values)


@way
def weights_tied_as_one_parameter():
    net = nn.ModuleList([nn.Embedding(5, 7), nn.Linear(7, 5)])
    net[1].weight = net[0].weight
    nn.init.normal_(net[1].weight)
    return net.append(net[1])


@way
def weights_tied_through_data():
    net = nn.ModuleList([nn.Linear(7, 5), nn.Linear(7, 5)])
    net[1].weight.data = net[0].weight.data
    nn.init.normal_(net[1].weight)
    return net


@way
def weights_tied_through_a_transpose():
    net = nn.ModuleList([nn.Linear(7, 5), nn.Linear(5, 7), nn.Linear(5, 7)])
    net[1].weight = nn.Parameter(net[0].weight.t())
    net[2].weight.data = net[0].weight.data.t()
    return net


@way
def parameters_that_overlap():
    flat, layer = torch.randn(20), nn.Linear(7, 5)
    return holding(a=nn.Parameter(flat[:12]), b=nn.Parameter(flat[8:]), layer=layer, row=nn.Parameter(layer.weight[2]))


@way
def parameters_cut_from_a_dropped_one():
    return nn.ParameterList(nn.Linear(7, 9).weight.detach().chunk(3))


@way
def a_buffer_over_a_weight():
    layer = nn.Linear(7, 5)
    layer.register_buffer("same", layer.weight.data)
    layer.register_buffer("initial", layer.bias.detach().clone())
    return layer


@way
def a_tensor_filled_after_it_became_a_parameter():
    values = torch.zeros(5, 7)
    module = holding(weight=nn.Parameter(values), other=nn.Linear(2, 3))
    nn.init.normal_(values)
    return module


@way
def an_array_written_through_numpy():
    layer = nn.Linear(7, 5)
    with gathered(layer):
        layer.weight.data.numpy()[1] = 4
    return layer


@way
def odd_shapes_and_dtypes():
    tensors = [torch.tensor(1.5), torch.randn(1), torch.empty(0), torch.empty(3, 0), torch.randn(4, 6)[:, ::2]]
    tensors += [torch.randn(5, dtype=dtype) for dtype in (torch.float64, torch.bfloat16, torch.complex64)]
    return nn.ParameterList([*tensors, nn.Parameter(torch.arange(5), requires_grad=False)])


@way
def containers_and_replacements():
    module = holding(table=nn.ParameterDict({"a": torch.randn(3), "b": torch.randn(2, 2)}), layer=nn.Linear(7, 5))
    module.table["a"] = nn.Parameter(module.table["a"] * 2)
    module.layer.weight = nn.Parameter(torch.cat([module.layer.weight, torch.randn(2, 7)]))
    module.layer.bias = None
    module.register_parameter("late", nn.Parameter(torch.randn(3), requires_grad=False))
    return module


@way
def conversions():
    conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    assert conv.weight.is_contiguous(memory_format=torch.channels_last)
    layers = [nn.Linear(7, 5).double(), nn.Linear(7, 5).bfloat16().float(), nn.Linear(7, 5).cpu().share_memory()]
    return nn.ModuleList([*layers, nn.LSTM(3, 5).double(), nn.Linear(7, 5).type(torch.float64), conv])


@way
def conversions_that_swap_tensors():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        layer = nn.Linear(7, 5).double().cpu()
        layer.load_state_dict(nn.Linear(7, 5).state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return layer


@way
def from_the_meta_device():
    with torch.device("meta"):
        first, second = nn.Linear(7, 5), nn.Linear(7, 5)
    first.to_empty(device="cpu").reset_parameters()
    second.load_state_dict({"weight": torch.randn(5, 7), "bias": torch.randn(5)}, assign=True)
    third, fourth = nn.utils.skip_init(nn.Linear, 7, 5), nn.Linear(7, 5).to("meta").to_empty(device="cpu")
    fifth = nn.Linear(7, 5).to_empty(device="cpu")
    for layer in (third, fourth, fifth):
        layer.reset_parameters()
    return nn.ModuleList([first, second, third, fourth, fifth])


@way
def lazy_layers_after_one_batch():
    net = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d())
    net(torch.randn(4, 7))
    return net


@way
def initialised_from_a_batch():
    layer = nn.Linear(7, 5)
    layer(torch.randn(4, 7)).square().sum().backward()
    with torch.no_grad():
        layer.weight.sub_(layer.weight.grad).div_(layer(torch.randn(9, 7)).std())
    return layer


@way
def copies():
    first = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7), nn.GRU(3, 5)])
    first[1].weight = first[0].weight
    second = copy.deepcopy(first)
    nn.init.normal_(second[0].weight)
    return nn.ModuleList([first, second, copy.copy(first[0]), copy.deepcopy(first[1]).requires_grad_(False)])


@way
def loaded_from_other_modules():
    source, copied, assigned = nn.Linear(7, 5), nn.Linear(7, 5), nn.Linear(7, 5)
    copied.load_state_dict(source.state_dict())
    assigned.load_state_dict(nn.Linear(7, 5).state_dict(), assign=True)
    kept = copy.deepcopy(source.state_dict())
    source.reset_parameters()
    copied.load_state_dict({"bias": kept["bias"] + 1}, strict=False)
    return nn.ModuleList([source, copied, assigned, nn.Embedding.from_pretrained(source.weight.clone(), freeze=False)])


@way
def loaded_from_a_file():
    layer, file = nn.Linear(7, 5), io.BytesIO()
    torch.save({"weight": torch.randn(5, 7).double(), "bias": torch.randn(5)}, file)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return layer


@way
def loaded_on_rank_0_alone():
    net = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    if rank() == 0:
        net.load_state_dict({name: torch.full_like(each, 2) for name, each in net.state_dict().items()})
        net[2].weight.data = torch.ones(3, 5)
        net[2].bias.data[1] = 7
    return net.append(nn.Linear(3, 2))


@way
def replaced_on_rank_0_alone():
    net = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7))
    if rank() == 0:
        net[0].load_state_dict({"weight": torch.ones(7, 7), "bias": torch.ones(7)}, assign=True)
        net[1].weight = nn.Parameter(torch.eye(7))
    return net.append(nn.Linear(7, 7))


@way
def copied_on_rank_0_from_a_model_that_only_it_builds():
    net = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))
    if rank() == 0:
        net.load_state_dict(nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)).state_dict())
    return net.append(nn.Linear(7, 7))


@way
def built_in_another_order_on_each_rank():
    layers = [nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)]
    return nn.ModuleList(layers[::-1] if rank() else layers)


@way
def edited_on_rank_1_alone():
    layer = nn.Linear(7, 5)
    if rank() == 1:
        nn.init.zeros_(layer.weight)
    return layer


@way
def edited_differently_on_each_rank():
    edits = [
        lambda w: w.fill_(rank() + 1),
        lambda w: w.add_(torch.full((7,), rank() + 1.0)),
        lambda w: w[rank()].zero_(),
    ]
    return nn.ModuleList(map(edited, edits))


@way
def broadcast_by_hand():
    layer = nn.Linear(7, 5)
    for parameter in layer.parameters():
        torch.distributed.broadcast(parameter.data, 0)
    return layer


@way
def through_a_vector():
    layer = nn.Linear(7, 5)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(layer.parameters()).flip(0), layer.parameters())
    return layer


@way
def reparametrised():
    wrappers = [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm]
    wrappers += [parametrizations.spectral_norm, parametrizations.orthogonal]
    wrappers += [lambda layer: prune.l1_unstructured(layer, "weight", 0.3)]
    wrappers += [lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh())]
    return nn.ModuleList(wrap(nn.Linear(7, 5)) for wrap in wrappers)


@way
def reparametrised_and_back():
    return nn.ModuleList(
        [
            nn.utils.remove_weight_norm(nn.utils.weight_norm(nn.Linear(7, 5))),
            nn.utils.remove_spectral_norm(nn.utils.spectral_norm(nn.Linear(7, 5))),
            prune.remove(prune.random_unstructured(nn.Linear(7, 5), "weight", 0.3), "weight"),
            parametrize.remove_parametrizations(parametrizations.spectral_norm(nn.Linear(7, 5)), "weight"),
            parametrize.remove_parametrizations(parametrizations.weight_norm(nn.Linear(7, 5)), "weight"),
            nn.utils.fuse_conv_bn_eval(nn.Conv2d(3, 5, 3).eval(), nn.BatchNorm2d(5).eval()),
        ]
    )


@way
def reshaped_in_place():
    edits = [lambda w: w.unsqueeze_(0), lambda w: w.t_(), lambda w: w.set_(torch.randn(3, 2))]
    edits += [lambda w: w.data.unsqueeze_(0)[0, 1].zero_(), lambda w: w.data.transpose_(0, 1)[2].zero_()]
    return nn.ModuleList(map(edited, edits))


@way
def attributes_and_hooks_on_parameters():
    weight = nn.Parameter(torch.randn(5, 7))
    weight.no_decay = True
    weight.register_hook(lambda grad: grad * 2)
    module = holding(weight=weight)
    assert module.weight is weight and weight.no_decay and isinstance(weight, nn.Parameter)
    return module


@way
def under_other_defaults():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("cpu"), torch.autocast("cpu"), torch.no_grad():
            return nn.Linear(7, 5)
    finally:
        torch.set_default_dtype(torch.float32)


@way.needing_torchscript
def scripted():
    return torch.jit.script(nn.Linear(7, 5))


class Shrinking(Regressor):
    """Every rank has the same gradient, so its mean is exact. A step shows what is tied and what is frozen."""

    def loss(self, batch):
        return sum((each.abs().square().sum() / 8).float() for each in self.parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def check(build):
    def script(strategy):
        L.seed_everything(7 + rank(), verbose=False)
        module = Shrinking(build)
        trainer(strategy, limit_train_batches=1).fit(module, batches())
        layout = {f"{name} layout": torch.tensor(each.dim_order()) for name, each in module.named_parameters()}
        # Later draws show that building took the same random numbers from this rank's generator.
        return {**full_state_dict(module), **layout, "next": torch.rand(3)}

    same_as_ddp(script, tolerance=0)


def test_every_way_to_build_matches_ddp_on_ranks_with_different_seeds():
    way.run(2, check)


rule = Scenarios()


@rule
def each_parameter_is_sharded_as_it_is_made():
    def build():
        with torch.device("meta"):
            late = nn.Linear(7, 5)
        layers = [copy.deepcopy(late).to_empty(device="cpu"), late.to_empty(device="cpu")]
        net = nn.ModuleList([*layers, nn.Linear(7, 5).double(), copy.deepcopy(nn.Linear(7, 5)), nn.Linear(7, 5)])
        for name, each in net.named_parameters():
            assert isinstance(each, ShardedTensor) and len(each.shard.read()) <= chunk_size(each.numel(), 3), name
        return nn.Linear(7, 5)

    trainer(zero()).validate(Regressor(build), batches(), verbose=False)


@rule
def ranks_that_build_different_models_are_refused():
    with pytest.raises(RuntimeError, match=r"different models: rank 0 has net.weight \(5, 7\)"):
        trainer(zero()).fit(Regressor(lambda: nn.Linear(7, 5 + rank())), batches())


@rule
def parameters_without_values_are_refused():
    for build, fix in (
        (lambda: nn.LazyLinear(5), "Run one batch"),
        (partial(nn.Linear, 7, 5, device="meta"), "no values"),
    ):
        with pytest.raises(RuntimeError, match=fix):
            trainer(zero()).fit(Regressor(build), batches())


def test_the_rules_of_building_on_three_ranks():
    rule.run(3)
