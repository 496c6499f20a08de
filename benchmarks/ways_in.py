"""Step time through each way in, as a ratio to `Trainer(strategy=ZeroStrategy())`.

Every way trains the same model from the same weights on the same batches, in fresh processes.
Step time is the median from the start of one step to the start of the next. The reference runs first and again last,
which shows the noise. Loss gap is the largest difference from the reference's loss at any step.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import pytorch_lightning
import torch
from engines import ADAMW
from lightning.pytorch.cli import LightningCLI
from processes import Channel, Launch
from report import describe_machine, heading, markdown_table
from shapes import SHAPES, Shape
from torch import Tensor
from torch.utils.data import DataLoader
from workload import DISTINCT_BATCHES

import lightning_zero.pytorch_lightning
from lightning_zero import ZeroStrategy

LOSS_TOLERANCE = 1e-5


class Training:
    """The hooks of a `LightningModule` of either package. Fabric's loop calls them by hand."""

    def __init__(self, shape: Shape, channel: Channel) -> None:
        super().__init__()
        self.shape, self.channel = shape, channel
        self.starts: list[float] = []
        self.losses: list[float] = []

    def configure_model(self) -> None:
        torch.manual_seed(0)
        self.network = self.shape.build(torch.device("cpu"))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.network.parameters(), **ADAMW)

    def train_dataloader(self) -> DataLoader:
        first_seed, count = torch.distributed.get_rank() * DISTINCT_BATCHES, self.shape.warmup + self.shape.steps + 1
        batches: Any = [self.shape.batch(first_seed + index % DISTINCT_BATCHES) for index in range(count)]
        return DataLoader(batches, batch_size=None)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        self.starts.append(time.perf_counter())
        loss = self.network(**batch)["loss"]
        self.losses.append(loss.item())
        return loss

    def on_train_end(self) -> None:
        if torch.distributed.get_rank() == 0:
            intervals = [end - start for start, end in pairwise(self.starts[self.shape.warmup :])]
            self.channel.report(step_ms=1000 * median(intervals), losses=self.losses)


class Module(Training, L.LightningModule):
    pass


class StandaloneModule(Training, pytorch_lightning.LightningModule):
    pass


def trainer_options(shape: Shape) -> dict[str, Any]:
    options = {"accelerator": "cpu", "devices": shape.ranks, "gradient_clip_val": shape.clip, "max_epochs": 1}
    return {**options, "use_distributed_sampler": False, "barebones": True}


def with_trainer(make_strategy: Callable[[], Any], shape: Shape, channel: Channel) -> None:
    L.Trainer(strategy=make_strategy(), **trainer_options(shape)).fit(Module(shape, channel))


def with_pytorch_lightning(shape: Shape, channel: Channel) -> None:
    strategy = lightning_zero.pytorch_lightning.ZeroStrategy()
    pytorch_lightning.Trainer(strategy=strategy, **trainer_options(shape)).fit(StandaloneModule(shape, channel))


def with_cli(shape: Shape, channel: Channel) -> None:
    def module() -> Module:
        return Module(shape, channel)

    trainer = {"strategy": {"class_path": "lightning_zero.ZeroStrategy"}, **trainer_options(shape)}
    LightningCLI(module, save_config_callback=None, args={"subcommand": "fit", "fit": {"trainer": trainer}})


def with_fabric(shape: Shape, channel: Channel) -> None:
    fabric = L.Fabric(strategy=lightning_zero.fabric.ZeroStrategy(), accelerator="cpu", devices=shape.ranks)
    fabric.launch()
    training = Training(shape, channel)
    with fabric.init_module():
        training.configure_model()
    training.network, optimizer = fabric.setup(training.network, training.configure_optimizers())
    for batch in training.train_dataloader():
        fabric.backward(training.training_step(batch))
        fabric.clip_gradients(training.network, optimizer, max_norm=shape.clip)
        optimizer.step()
        optimizer.zero_grad()
    training.on_train_end()


START_METHODS = "spawn", "fork"
WAYS: dict[str, Callable[[Shape, Channel], None]] = {
    "Trainer": partial(with_trainer, ZeroStrategy),
    "name": partial(with_trainer, partial(str, "zero_stage_3")),
    "pytorch_lightning": with_pytorch_lightning,
    "Fabric": with_fabric,
    "from_deepspeed": partial(with_trainer, partial(ZeroStrategy.from_deepspeed, stage=3)),
    "LightningCLI": with_cli,
    **{method: partial(with_trainer, partial(ZeroStrategy, start_method=method)) for method in START_METHODS},
    "Trainer again": partial(with_trainer, ZeroStrategy),
}


def measure(shape: Shape, way: str, out: Path) -> dict[str, Any]:
    started = replace(shape, ranks=1) if way in START_METHODS else shape  # Lightning starts those ranks itself
    outcome = Launch(started, out / "logs" / f"{shape.name}-{way}.log", 240).run(partial(WAYS[way], shape))
    if outcome.error:
        raise SystemExit(f"{shape.name} through {way}: {outcome.error}. See {out / 'logs'}.")
    return outcome.reports[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    on_cpu = [name for name, shape in SHAPES.items() if not shape.on_gpu]
    parser.add_argument("--shapes", nargs="+", choices=on_cpu, default=["deep", "wide"])
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="folder for the table and logs")
    args = parser.parse_args()
    sections, agree = [describe_machine()], True
    for name in args.shapes:
        shape = replace(SHAPES[name], warmup=2, steps=SHAPES[name].steps * 2 // 3)  # there are nine runs of each
        results = {way: measure(shape, way, args.out) for way in WAYS}
        reference, rows = results["Trainer"], []
        for way, result in results.items():
            gap = (torch.tensor(result["losses"]) - torch.tensor(reference["losses"])).abs().max().item()
            agree &= gap <= LOSS_TOLERANCE
            step_ms = result["step_ms"]
            rows.append([way, f"{step_ms:.1f}", f"{step_ms / reference['step_ms']:.2f}", f"{gap:.0e}"])
        table = markdown_table(["Way in", "ms a step", "Ratio", "Loss gap"], rows)
        sections += [heading(shape, shape.count_parameters()), table]
    text = "\n\n".join(sections)
    (args.out / "ways_in.md").write_text(text + "\n")
    print(text)
    if not agree:
        raise SystemExit("The losses disagree.")


if __name__ == "__main__":
    main()
