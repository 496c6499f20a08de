"""The networks that the benchmarks train. Each takes a batch as keywords and returns a mapping with a "loss"."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

HEAD_SIZE = 64


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)


def split_heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def loss_of(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss": F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())}


class GptBlock(nn.Module):
    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, device=device)
        self.qkv = nn.Linear(width, 3 * width, device=device)
        self.out = nn.Linear(width, width, device=device)
        self.mlp_norm = nn.LayerNorm(width, device=device)
        self.up = nn.Linear(width, 4 * width, device=device)
        self.down = nn.Linear(4 * width, width, device=device)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        x = x + self.out(attend(*(split_heads(part, HEAD_SIZE) for part in qkv)))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class LlamaBlock(nn.Module):
    """Llama's matrices and norms. Rotary positions are left out: they have no parameters to shard."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        hidden = llama_hidden_size(width)
        self.attention_norm = nn.RMSNorm(width, eps=1e-5, device=device)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, False, device) for _ in range(4))
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5, device=device)
        self.gate, self.up = (nn.Linear(width, hidden, False, device) for _ in range(2))
        self.down = nn.Linear(hidden, width, False, device)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        heads = (split_heads(layer(normed), 2 * HEAD_SIZE) for layer in (self.query, self.key, self.value))
        x = x + self.out(attend(*heads))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def llama_hidden_size(width: int) -> int:
    return width * 43 // 16  # 11008 at width 4096


class Decoder(nn.Module):
    def __init__(
        self, block: type[nn.Module], width: int, layers: int, vocabulary: int, device: torch.device, recompute: bool
    ) -> None:
        super().__init__()
        self.recompute = recompute
        self.embedding = nn.Embedding(vocabulary, width, device=device)
        self.blocks = nn.ModuleList(block(width, device) for _ in range(layers))
        self.norm = nn.LayerNorm(width, device=device)
        self.head = nn.Linear(width, vocabulary, bias=False, device=device)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x = self.embedding(input_ids)
        for block in self.blocks:
            # The reentrant form is the one that DeepSpeed's stage 3 supports.
            x = checkpoint(block, x, use_reentrant=True) if self.recompute else block(x)
        return loss_of(self.head(self.norm(x)), labels)


class MlpBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.relu(self.up(x)))


class Recommender(nn.Module):
    """Nearly all of its parameters are in one table."""

    def __init__(self, width: int, layers: int, rows: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(rows, width)
        self.blocks = nn.Sequential(*(MlpBlock(width) for _ in range(layers)))
        self.head = nn.Linear(width, classes)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return loss_of(self.head(self.blocks(self.embedding(input_ids))), labels)


class ConvBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.first_norm, self.second_norm = (nn.BatchNorm2d(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second_norm(self.second(F.relu(self.first_norm(self.first(x))))))


class ConvNet(nn.Module):
    def __init__(self, width: int, layers: int, classes: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 4, stride=4)
        self.blocks = nn.Sequential(*(ConvBlock(width) for _ in range(layers)))
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return loss_of(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)
