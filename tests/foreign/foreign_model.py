"""The model behind the checkpoints in `written/`: frozen, tied and uneven parameters, buffers, and two groups."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn

SAVED_STEP, LAST_STEP = 2, 4
WRITTEN = Path(__file__).resolve().parent / "written"


class Model(pl.LightningModule):
    def __init__(self, width=5, optimizer_class=torch.optim.AdamW):
        super().__init__()
        self.save_hyperparameters("width")
        self.optimizer_class = optimizer_class
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(1))  # smaller than the number of ranks
        self.embed = nn.Embedding(7, width)
        self.first = nn.Linear(width, 3)
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.second = nn.Linear(3, width)
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(3))
        self.register_buffer("batches", torch.tensor(0))
        self.register_buffer("scratch", torch.ones(2), persistent=False)

    def training_step(self, batch, _):
        self.batches += 1
        hidden = self.frozen(self.first(self.embed(batch)).tanh() + self.shift.to(self.gain.dtype))
        return nn.functional.cross_entropy(self.head(self.second(hidden) * self.gain).float(), batch.roll(1))

    def train_dataloader(self):
        # Every batch is the same on every rank, so a run continues alike on any number of ranks.
        return torch.utils.data.DataLoader([torch.arange(7)] * SAVED_STEP, batch_size=None)

    def configure_optimizers(self):
        matrices = [p for name, p in self.named_parameters() if name.endswith("weight")]
        vectors = [p for name, p in self.named_parameters() if not name.endswith("weight")]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}]
        optimizer = self.optimizer_class(groups, lr=0.01, betas=(0.8, 0.9))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def trainer(strategy, devices, steps=LAST_STEP, **options):
    options |= dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options["use_distributed_sampler"] = False
    return pl.Trainer(accelerator="cpu", devices=devices, strategy=strategy, max_steps=steps, **options)
