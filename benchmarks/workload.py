"""The one LightningModule and Trainer that every engine runs."""

import os
from typing import Any

import lightning.pytorch as pl
import torch
from deepspeed_engines import DeepSpeed
from engines import Ddp, Engine, Fsdp2, Zero
from shapes import Shape
from torch import Tensor, nn
from torch.utils.data import DataLoader

ENGINES: dict[str, Engine] = {
    "plain": Engine(),
    "ddp": Ddp(),
    "zero": Zero(),
    "zero-1": Zero({"stage": 1}),
    "zero-2": Zero({"stage": 2}),
    "zero-network": Zero(over_network=True),
    "zero-offload": Zero({"offload": True}),
    "zero-offload-optimizer": Zero({"offload": "optimizer"}),
    "zero-cache": Zero({"offload": True}, use_spare=True),
    "zero-cache-auto": Zero({"offload": True, "gpu_cache": "auto"}),
    "zero-sharded": Zero({"checkpoint_layout": "sharded"}),
    "zero-async": Zero({"async_checkpoint": True}),
    "fsdp2": Fsdp2(),
    "fsdp2-offload": Fsdp2(offload=True),
    "deepspeed-1": DeepSpeed(stage=1),
    "deepspeed-2": DeepSpeed(stage=2),
    "deepspeed-3": DeepSpeed(),
    "deepspeed-2-offload": DeepSpeed(stage=2, offload_optimizer=True),
    "deepspeed-3-offload": DeepSpeed(offload_optimizer=True, offload_parameters=True),
    "deepspeed-3-partial": DeepSpeed(offload_optimizer=True, use_spare=True),
    "reflow": DeepSpeed(offload_optimizer=True, offload_parameters=True, reflow=True),
    "reflow-gpu-weights": DeepSpeed(offload_optimizer=True, reflow=True),
}

# Few enough that the model learns them and the loss moves, so that a wrong update shows.
DISTINCT_BATCHES = 2


class Workload(pl.LightningModule):
    network: nn.Module

    def __init__(self, shape: Shape, engine: Engine) -> None:
        super().__init__()
        self.shape = shape
        self.engine = engine
        self.losses: list[Tensor] = []

    def configure_model(self) -> None:
        torch.manual_seed(0)
        self.network = self.engine.build(self.shape, self.trainer.strategy)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.network(**batch)["loss"]
        self.losses.append(loss.detach().clone())
        return loss

    def validation_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.network(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.engine.optimizer(self.parameters())

    def configure_gradient_clipping(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        if self.shape.clip:
            self.engine.clip(self, optimizer, self.shape.clip)

    def batches(self, count: int) -> DataLoader:
        """This rank's batches, pinned on a GPU so that moving one does not wait for the stream."""
        first_seed = int(os.environ["RANK"]) * DISTINCT_BATCHES
        batches: Any = [self.shape.batch(first_seed + index % DISTINCT_BATCHES) for index in range(count)]
        return DataLoader(batches, batch_size=None, pin_memory=self.shape.on_gpu)


def make_trainer(shape: Shape, engine: Engine, callback: pl.Callback, epochs: int = 1) -> pl.Trainer:
    if shape.on_gpu and shape.gpu_cap:
        device = int(os.environ["LOCAL_RANK"])
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(shape.gpu_cap * 1e9 / total, 1.0), device)
    return pl.Trainer(
        accelerator=shape.accelerator,
        strategy=engine.strategy(shape),
        **engine.trainer_options(shape),
        gradient_clip_val=shape.clip,
        accumulate_grad_batches=shape.accumulate,
        max_epochs=epochs,
        callbacks=[callback],
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
