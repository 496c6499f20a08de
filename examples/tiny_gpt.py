"""A byte-level GPT and a corpus for it, shared by the short examples.

The text is Python's own help topics (`pydoc_data`, Python Software Foundation License), so nothing is downloaded.
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

CONTEXT = 64


def text_loader(batch_size: int = 16) -> DataLoader:
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT)
    return DataLoader(TensorDataset(rows[:, :-1], rows[:, 1:]), batch_size=batch_size, shuffle=True)


class Block(nn.TransformerEncoderLayer):
    def __init__(self, width: int) -> None:
        super().__init__(width, 4, 4 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True)


class Gpt(nn.Module):
    def __init__(self, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        length = inputs.shape[1]
        x = self.tokens(inputs) + self.positions(torch.arange(length, device=inputs.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=inputs.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())
