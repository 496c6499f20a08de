"""Pretrain a small GPT on the GPUs at hand, or else on two CPU ranks."""

import argparse

import lightning as L
import torch
from tiny_gpt import Block, Gpt, text_loader
from torch.utils.data import DataLoader

from lightning_zero import ZeroStrategy


class Pretraining(L.LightningModule):
    def __init__(self, width: int = 64, layers: int = 2, learning_rate: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self) -> None:
        if not hasattr(self, "gpt"):
            self.gpt = Gpt(self.hparams["width"], self.hparams["layers"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"])

    def train_dataloader(self) -> DataLoader:
        return text_loader()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.gpt(*batch)
        if self.global_step % 10 == 0:
            self.print(f"step {self.global_step}: loss {loss:.3f}")
        return loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--nodes", type=int, default=1)
    args = parser.parse_args()
    trainer = L.Trainer(
        strategy=ZeroStrategy(stage=3, offload=True, activation_checkpointing=[Block]),
        devices=torch.cuda.device_count() or 2,
        num_nodes=args.nodes,
        gradient_clip_val=1.0,
        max_steps=args.steps,
    )
    trainer.fit(Pretraining())
