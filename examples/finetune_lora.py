"""Fine-tune a causal language model with LoRA, then merge the adapters and save a Hugging Face model. Needs peft."""

import argparse

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from tiny_gpt import text_loader
from transformers import AutoModelForCausalLM

from lightning_zero import ZeroStrategy, gathered


class Lora(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self) -> None:
        if not hasattr(self, "model"):
            base = AutoModelForCausalLM.from_pretrained(self.hparams["name"])
            self.model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")).train()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=3e-3)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        # Bytes stand for tokens here, to keep the example short. A real task brings the model's tokenizer.
        loss = self.model(input_ids=batch[0], labels=batch[0]).loss
        if self.global_step % 10 == 0:
            self.print(f"step {self.global_step}: loss {loss:.3f}")
        return loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=31)
    parser.add_argument("--out", default="lightning_logs/merged")
    args = parser.parse_args()

    module = Lora(args.model)
    strategy = ZeroStrategy(stage=3, offload=True)
    trainer = L.Trainer(strategy=strategy, devices=torch.cuda.device_count() or 2, max_steps=args.steps)
    trainer.fit(module, text_loader(batch_size=4))

    merged = module.model.merge_and_unload()
    with gathered(merged):
        if trainer.is_global_zero:
            merged.save_pretrained(args.out)
