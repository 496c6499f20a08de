"""One small model, the things that users do around it, and a way to run it on the simulated device or under DDP."""

import gc
import random
from dataclasses import dataclass, fields

import lightning as L
import scenarios
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from ranks import PLACE, rank
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_zero import ZeroStrategy, full_state_dict, gathered
from simulated.device import SimulatedAccelerator, SimulatedDevice, install
from simulated.memory import DEVICE, DeviceBlock
from simulated.ordering import machine

CAPACITY = 2**22
# `eps` keeps Adam from blowing the rounding error of a tiny gradient up to a whole step.
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3),
    "fused adam": lambda parameters: torch.optim.Adam(parameters, lr=0.01, eps=1e-3, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, lr=0.002, eps=1e-2),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters, lr=0.01, eps=(1e-3, 1e-3)),
}
HABITS = (
    "backpropagates late",
    "edits weights",
    "edits gradients",
    "gathers",
    "keeps gradients",
    "measures alone",
    "reads alone",
    "reads gradients",
    "reads state alone",
    "routes by rank",
    "skips a step",
    "squeezes forward",
    "squeezes backward",
    "steps twice",
    "validates",
    "writes alone",
)


@dataclass(frozen=True)
class Run:
    stage: int = 3
    offload: bool | str = True
    gpu_cache: int | str = 0
    precision: str = "32-true"
    optimizer: str = "adamw"
    accumulate: int = 1
    clip: str | None = None
    recompute: bool = False
    master_weights: bool = False
    checkpoint_layout: str = "file"
    async_checkpoint: bool = False
    habits: tuple = ()
    unit_numel: int = 600
    alone_numel: int = 600
    width: int = 23
    depth: int = 3
    steps: int = 3

    def __post_init__(self):
        assert set(self.habits) <= set(HABITS)

    def __str__(self):
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return f"Run({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @classmethod
    def drawn(cls, seed):
        choose = random.Random(seed).choice
        offload = choose([True, True, "optimizer", False])
        gpu_cache = choose([0, 12_000, "auto"]) if offload else 0
        precision, optimizer = choose(["32-true", "32-true", "bf16-mixed", "16-mixed"]), choose(list(OPTIMIZERS))
        habits = {choose(HABITS) for _ in range(3)}
        # Lightning refuses to clip when the optimizer does the unscaling.
        clips = [None] if "mixed" in precision and "fused" in optimizer else [None, "norm", "norm", "value"]
        return cls(
            stage=choose([1, 2, 3, 3]),
            offload=offload,
            gpu_cache=gpu_cache,
            precision=precision,
            optimizer=optimizer,
            accumulate=choose([1, 1, 2]),
            clip=choose(clips),
            recompute=choose([False, False, True]),
            habits=tuple(sorted(habits)),
            unit_numel=choose([300, 600, 1200]),
            alone_numel=choose([500, 2000]),
            checkpoint_layout=choose(["file", "file", "sharded"]),
            async_checkpoint=choose([False, True]),
            steps=4 if gpu_cache == "auto" else 3,
        )


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()).to(x.dtype)


class Model(L.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.layers, self.seen, self._ballast = run, None, [], None

    def configure_model(self):
        if self.layers is None:
            width = self.run.width
            self.first, self.layers = nn.Linear(7, width), nn.ModuleList(Layer(width) for _ in range(self.run.depth))
            self.last = nn.Linear(width, 5)
            self.register_buffer("shift", torch.full((width,), 0.1))

    def does(self, habit):
        return habit in self.run.habits

    def loss(self, batch, index):
        x = self.first(batch[0]).to(self.shift.dtype) + self.shift
        for number, layer in enumerate(self.layers):
            if number == 1 and self.training and self.global_step == 3:
                if self.does("squeezes forward"):
                    self._fill_the_device()
                if self.does("squeezes backward"):
                    x.register_hook(self._fill_the_device)
            if not (self.does("routes by rank") and number == (rank() + index) % len(self.layers)):
                x = layer(x)
        return F.mse_loss(self.last(x).float(), batch[1].float())

    def _fill_the_device(self, *_):
        self._ballast = torch.empty(int(0.93 * CAPACITY), dtype=torch.uint8, device=self.device)

    def training_step(self, batch, index):
        overflows = self.does("skips a step") and self.run.precision == "16-mixed" and index == 1
        return self.loss(batch, index) * (1e9 if overflows else 1)

    def test_step(self, batch, index):
        self.log("loss", self.loss(batch, index), sync_dist=True)

    validation_step = test_step

    def on_after_backward(self):
        grad = self.last.weight.grad
        if self.does("edits gradients"):
            grad.mul_(0.5)

    def on_before_optimizer_step(self, optimizer):
        if self.does("reads gradients"):
            self.seen.append(self.first.weight.grad.detach().nan_to_num(0, 0, 0).clamp(-1, 1).mean().float())
        if self.does("measures alone") and rank() == 0:
            grads = [each.grad for each in self.parameters() if each.grad is not None]
            self.seen.append(nn.utils.get_total_norm(grads, foreach=True).log().nan_to_num(0, 0, 0))

    def optimizer_step(self, epoch, index, optimizer, closure):
        late_loss = self.last.bias.sum() if self.does("backpropagates late") else None
        super().optimizer_step(epoch, index, optimizer, closure)
        if self.does("steps twice") and self.run.precision != "16-mixed":
            optimizer.optimizer.step()
        if late_loss is not None:
            optimizer.zero_grad()
            late_loss.backward()

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=not self.does("keeps gradients"))

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self._ballast = None
        if self.does("edits weights"):
            self.layers[0].up.weight.mul_(0.9)
            self.last.weight[1].fill_(0.05)
        if self.does("gathers"):
            with gathered(self.layers[1]):
                self.layers[1].down.weight.clamp_(-0.15, 0.15)
        if self.does("reads alone") and rank() == 0:
            self.seen += self.first.weight.mean(), self.layers[2].down.weight.mean()
        if self.does("reads state alone") and rank() == 0:
            state = self.trainer.optimizers[0].state.get(self.last.bias, {})
            self.seen += [value.mean().float() for value in state.values()]
        # Rank 0's write reaches every rank. Under DDP, each has to make it.
        if self.does("writes alone") and (rank() == 0 or self.device.type == "cpu"):
            for weight in (self.first.weight, self.layers[2].up.weight):
                weight.add_(0.01)
        # The other ranks serve rank 0 here, before Lightning's next `item()` has drained their streams.
        if any(habit.endswith("alone") for habit in self.run.habits):
            self.trainer.strategy.barrier()

    def configure_optimizers(self):
        return OPTIMIZERS[self.run.optimizer](self.parameters())


def batches(count):
    generator, rows = torch.Generator().manual_seed(1), 4 * count * PLACE["WORLD_SIZE"]
    data = TensorDataset(torch.randn(rows, 7, generator=generator), torch.randn(rows, 5, generator=generator))
    return DataLoader(data, batch_size=4)


def trainer(run, device=DEVICE, **arguments):
    """On the CPU, it runs DDP, unless there are master weights, which DDP lacks."""
    if run.precision.endswith("mixed"):
        scaler = torch.amp.GradScaler(device, init_scale=256.0) if run.precision == "16-mixed" else None
        arguments["plugins"] = [MixedPrecision(run.precision, device, scaler)]
    else:
        arguments["precision"] = run.precision
    if run.clip:
        arguments |= {"gradient_clip_algorithm": run.clip, "gradient_clip_val": 0.5 if run.clip == "norm" else 0.05}
    if "validates" in run.habits:
        arguments["val_check_interval"] = 1
    arguments |= {"accumulate_grad_batches": run.accumulate, "inference_mode": device == DEVICE}
    if device == "cpu" and not run.master_weights:
        return scenarios.trainer(scenarios.ddp(), **arguments)
    recomputed, saving = Layer if run.recompute else None, (run.checkpoint_layout, run.async_checkpoint)
    strategy = ZeroStrategy(run.stage, run.offload, run.gpu_cache, recomputed, *saving, run.master_weights)
    return scenarios.trainer(strategy, accelerator=SimulatedAccelerator() if device == DEVICE else "cpu", **arguments)


def begin(run):
    """Leaves the device idle, with nothing in its log."""
    install()
    gc.collect()
    if not gc.get_freeze_count():
        gc.freeze()  # so that later collections need not walk torch and Lightning
    SimulatedDevice.unit_numel, SimulatedDevice.alone_numel = run.unit_numel, run.alone_numel
    SimulatedDevice.capacity, DeviceBlock.peak = DeviceBlock.used + CAPACITY, DeviceBlock.used
    machine.restart()
    L.seed_everything(7, verbose=False)


def fit(run, device=DEVICE, **arguments):
    begin(run)
    model, fitter = Model(run), trainer(run, device, **arguments)
    fitter.fit(model, batches(run.steps * run.accumulate), batches(1) if model.does("validates") else None)
    return model, fitter


def outcome(model):
    return {**full_state_dict(model), **{f"reading {n}": value.cpu() for n, value in enumerate(model.seen)}}


def fit_resume_and_test(run, device):
    model, fitter = fit(run, device)
    path = f"{device}-{run.checkpoint_layout}.ckpt"
    fitter.save_checkpoint(path)
    resumed, resumer = Model(run), trainer(run, device, max_epochs=2)
    resumer.fit(resumed, batches(run.accumulate), ckpt_path=path)
    (metrics,) = resumer.test(resumed, batches(2), verbose=False)
    results = {f"first {name}": value for name, value in outcome(model).items()}
    return {**results, **outcome(resumed), "test loss": torch.tensor(metrics["loss"])}


def assert_no_race(run):
    assert not machine.races, "\n".join([f"{run} races:", *machine.races.values()])
