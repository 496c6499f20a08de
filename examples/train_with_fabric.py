"""Pretrain a small GPT in a hand-written loop with Fabric, then save it and load it back."""

import argparse
from itertools import islice

import torch
from lightning.fabric import Fabric
from tiny_gpt import Gpt, text_loader

from lightning_zero.fabric import ZeroStrategy

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    fabric = Fabric(strategy=ZeroStrategy(stage=3, offload=True), devices=torch.cuda.device_count() or 2)
    fabric.launch()
    with fabric.init_module():
        gpt = Gpt()
    model, optimizer = fabric.setup(gpt, torch.optim.AdamW(gpt.parameters(), lr=3e-3))
    loader = fabric.setup_dataloaders(text_loader())

    for step, batch in enumerate(islice(loader, args.steps)):
        loss = model(*batch)
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            fabric.print(f"step {step}: loss {loss:.3f}")

    state = {"model": model, "optimizer": optimizer}
    fabric.save("lightning_logs/fabric.ckpt", state)
    fabric.load("lightning_logs/fabric.ckpt", state)
