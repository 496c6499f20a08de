"""The same pretraining from YAML: `python examples/lightning_cli.py fit --config examples/lightning_cli.yaml`."""

from lightning.pytorch.cli import LightningCLI
from pretrain_gpt import Pretraining

if __name__ == "__main__":
    LightningCLI(Pretraining)
