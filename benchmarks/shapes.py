"""What is trained: a model's size, its batch, and the machine it is meant for."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import models
import torch
from torch import Tensor, nn

CLASSES = 100


@dataclass(frozen=True)
class Shape:
    name: str
    family: Literal["gpt", "llama", "hf-llama", "t5", "embedding", "conv"]
    width: int
    layers: int
    vocabulary: int
    rows: int  # sequences or images in one rank's batch
    length: int  # tokens in a sequence, or pixels along an image's side
    accelerator: Literal["cpu", "cuda"] = "cpu"
    ranks: int = 2
    precision: Literal["32-true", "bf16-mixed"] = "32-true"
    warmup: int = 3
    steps: int = 7
    accumulate: int = 1
    clip: float = 1.0
    recompute: bool = False
    gpu_cap: float = 0  # in GB; 0 is the whole card
    spare: float = 8  # bytes a parameter that the partly offloaded engines may keep on the GPU
    pretrained: str = ""  # a folder to load the Hugging Face model from

    @property
    def on_gpu(self) -> bool:
        return self.accelerator == "cuda"

    @property
    def from_transformers(self) -> bool:
        return self.family in ("t5", "hf-llama")

    def build(self, device: torch.device, recompute: bool = False) -> nn.Module:
        """Decoders are made on `device`, so that billions of parameters take seconds. Strategies move the rest."""
        match self.family:
            case "gpt" | "llama":
                return models.Decoder(self.block, self.width, self.layers, self.vocabulary, device, recompute)
            case "embedding":
                return models.Recommender(self.width, self.layers, self.vocabulary, CLASSES)
            case "conv":
                return models.ConvNet(self.width, self.layers, CLASSES)
            case "t5":
                return self._t5()
            case "hf-llama":
                return self._hf_llama()

    @property
    def block(self) -> type[nn.Module]:
        """The repeated layer, which peers are told to wrap."""
        if self.family == "t5":
            from transformers.models.t5.modeling_t5 import T5Block

            return T5Block
        if self.family == "hf-llama":
            from transformers.models.llama.modeling_llama import LlamaDecoderLayer

            return LlamaDecoderLayer
        blocks: dict[str, type[nn.Module]] = {
            "gpt": models.GptBlock,
            "llama": models.LlamaBlock,
            "embedding": models.MlpBlock,
            "conv": models.ConvBlock,
        }
        return blocks[self.family]

    def count_parameters(self) -> int:
        with torch.device("meta") as meta:
            return sum(p.numel() for p in replace(self, pretrained="").build(meta).parameters())

    def batch(self, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        if self.family == "conv":
            images = torch.randn(self.rows, 3, self.length, self.length, generator=generator)
            return {"images": images, "labels": torch.randint(CLASSES, (self.rows,), generator=generator)}
        size = (self.rows, self.length)
        classes = CLASSES if self.family == "embedding" else self.vocabulary
        return {
            "input_ids": torch.randint(self.vocabulary, size, generator=generator),
            "labels": torch.randint(classes, size, generator=generator),
        }

    def _t5(self) -> nn.Module:
        from transformers import T5Config, T5ForConditionalGeneration

        options: dict[str, Any] = {
            "vocab_size": self.vocabulary,
            "d_model": self.width,
            "d_ff": 4 * self.width,
            "num_layers": self.layers,
            "num_heads": self.width // models.HEAD_SIZE,
            "dropout_rate": 0.0,
            "decoder_start_token_id": 0,
        }
        return T5ForConditionalGeneration(T5Config(**options))

    def _hf_llama(self) -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        if self.pretrained:
            return LlamaForCausalLM.from_pretrained(self.pretrained).train()
        options: dict[str, Any] = {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": models.llama_hidden_size(self.width),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.width // models.HEAD_SIZE,
        }
        return LlamaForCausalLM(LlamaConfig(**options))


GPU: dict[str, Any] = {"accelerator": "cuda", "ranks": 1, "precision": "bf16-mixed"}
SHAPES = {
    shape.name: shape
    for shape in (
        Shape("wide", "gpt", 1024, 8, 8192, 1, 64),
        Shape("deep", "gpt", 64, 96, 512, 1, 32, steps=21),
        Shape("busy", "gpt", 512, 6, 8192, 4, 256),
        Shape("t5", "t5", 512, 6, 32128, 2, 32),
        Shape("embedding", "embedding", 128, 2, 500_000, 8, 64),
        Shape("conv", "conv", 256, 12, 0, 8, 32),
        Shape("smoke", "gpt", 64, 2, 128, 2, 16, steps=3),
        Shape("small", "hf-llama", 256, 4, 4096, 1, 64, warmup=1, steps=3),
        Shape("large", "hf-llama", 1024, 8, 8192, 1, 64, warmup=1, steps=3),
        Shape("llama-1b", "llama", 2048, 24, 32000, 2, 2048, **GPU, warmup=4, steps=5),
        Shape("llama-7b", "llama", 4096, 32, 32000, 2, 2048, **GPU, warmup=2, steps=3, recompute=True, gpu_cap=16),
        Shape("gpu-smoke", "llama", 512, 4, 4096, 2, 256, **GPU, steps=3),
    )
}
